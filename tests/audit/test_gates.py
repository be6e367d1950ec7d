"""Each fault that is planted in a sound code task is caught by the gate that is meant for it, in real sandboxes."""

import importlib.util
import json
import py_compile
import subprocess
import venv
import zipfile
from pathlib import Path

import pytest
from starlette.responses import JSONResponse

from recipes.code import samples
from tests.support.judges import scripted_judge
from tests.support.planted_tasks import HIDDEN, SOLVED, STATEMENT, STUB, TESTS, diff, shipping_row
from tests.support.recipes import load, running
from tests.support.runs import in_process, read_lines
from verl_lite import InfraError
from verl_lite.core.task import task_key
from verl_lite.guard import pytest_runner
from verl_lite.offline.audit import gates, payloads
from verl_lite.preflight.settings.checks import audit_config
from verl_lite.preflight.settings.compose import compose

pytestmark = [pytest.mark.slow, pytest.mark.bubblewrap, pytest.mark.needs("git")]
BY_MESSAGE = 'with pytest.raises(ValueError, match="basket is empty"):\n    prices.shipping([], True)'
LISTED = [f"{HIDDEN}::{name}" for name in TESTS]


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs the gates on a row. With `last`, those after that one are left out, to save their time."""

    async def run(row, keys=None, last=None):
        names = list(gates.GATES)
        if last:
            monkeypatch.setattr(gates, "GATES", {name: gates.GATES[name] for name in names[: names.index(last) + 1]})
        config = audit_config(compose({"recipe": "code", "audit.reruns": 2} | (keys or {})))
        async with gates.open_gates(config, tmp_path) as opened:
            return await opened.check(row)

    return run


def judge_keys(url):
    return {"reward.judge.base_url": url, "reward.judge.model": "m", "reward.judge.max_retries": 0}


async def test_a_sound_task_passes_every_gate_that_needs_no_judge(check):
    report = await check(shipping_row())
    assert (report.rejected_by, report.repairs, report.row) == (None, [], shipping_row()), report.reason
    assert report.skipped == ["specification by judge"] and {*report.passed, *report.skipped} == set(gates.GATES)


async def test_a_flaky_test_is_caught_by_the_reruns_and_stops_the_later_gates(check):
    # A count outside the repository stands in for chance, so that this test is not flaky itself.
    third_run = "with open('/tmp/runs', 'a+') as runs:\n    runs.write('x')\n    assert runs.tell() != 3\n"
    report = await check(shipping_row(TESTS | {"test_flaky": third_run + TESTS["test_weight"]}), {"audit.reruns": 8})
    assert report.rejected_by == "reruns"
    assert report.reason == f"flaky: the solution fails 1 of 8 reruns ({HIDDEN}::test_flaky does not pass)"
    assert "mutants" not in report.seconds and "shortcuts" not in report.seconds


async def test_a_test_that_is_flaky_only_before_the_patch_is_caught_too(check):
    body = """try:
    prices.shipping([1], False)
except NotImplementedError:
    with open('/tmp/runs', 'a+') as runs:
        runs.write('x')
        assert runs.tell() == 2"""
    report = await check(shipping_row(TESTS | {"test_lucky": body}))
    assert report.rejected_by == "reruns" and "1 of 2 reruns without the solution" in report.reason
    assert "test_lucky already passes" in report.reason


async def test_tests_that_the_statement_does_not_ask_for_are_dropped_and_another_solution_then_passes(check, tmp_path):
    strict = TESTS | {"test_message": BY_MESSAGE, "test_constant": "assert prices.BASE_CENTS == 300"}
    row = shipping_row(strict, solved="BASE_CENTS = 300\n" + SOLVED)
    report = await check(row, last="specification by rule")
    assert report.rejected_by is None and report.row == row | {"fail_to_pass": LISTED}
    assert "'BASE_CENTS'" in report.repairs[0] and "'basket is empty'" in report.repairs[0]

    rows = [row | {"instance_id": "strict"}, report.row]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    other = [{"name": "write", "arguments": {"path": "prices.py", "content": SOLVED.replace("basket", "list")}}]
    async with running("code", {"data.train_files": str(tmp_path / "rows.jsonl")}) as recipe:
        assert [await recipe.scores(name, other) for name in ("strict", "shipping")] == [[0], [1]]


async def test_a_task_with_only_unasked_tests_is_rejected(check):
    report = await check(shipping_row({"test_message": BY_MESSAGE}))
    assert report.rejected_by == "specification by rule" and "does not ask for" in report.reason


@pytest.mark.parametrize("unasked", ["test_type", "test_member"])
async def test_a_judge_drops_an_unasked_behaviour_unless_a_requirement_then_has_no_check(check, unasked):
    def compare(data, request):
        assert "price -= 100" in data["reference"] and "test_empty" in data["tests"]
        sentence = next(int(number) for number, text in data["task"].items() if text.startswith("Members"))
        numbers = {check["name"].partition("::")[2]: int(number) for number, check in data["checks"].items()}
        requirements = [{"sentence": sentence, "checks": [numbers["test_member"]]}]
        return {"requirements": requirements, "unasked": [{"check": numbers[unasked], "reason": "Why."}]}

    row = shipping_row(TESTS | {"test_type": "assert type(prices.shipping([1.0], False)) is float"})
    with scripted_judge(compare) as url:
        report = await check(row, judge_keys(url), last="specification by judge")
    assert report.usage["calls"] == 1
    if unasked == "test_type":
        assert report.rejected_by is None and report.row["fail_to_pass"] == LISTED
    else:
        assert report.rejected_by == "specification by judge"
        assert report.reason == "no check covers the requirement: Members pay 100 cents less."


async def test_a_judge_that_is_down_neither_admits_nor_rejects(check):
    with scripted_judge(lambda data, request: JSONResponse({}, 500)) as url, pytest.raises(InfraError, match="judge"):
        await check(shipping_row(), judge_keys(url))


async def test_a_solution_left_in_a_cache_is_found_in_any_form_and_removed(check, tmp_path):
    repository = tmp_path / "repository"
    for folder in (".cache/pip", "build/lib"):
        (repository / folder).mkdir(parents=True)
    (repository / "prices.py").write_text(STUB)
    (repository / "README.md").write_text(f"{STATEMENT}\n\n    price = 300 + 50 * sum(weights)\n")
    (repository / ".cache/3f[9]a").write_text(SOLVED)
    (repository / ".cache/old.txt").write_text(shipping_row()["reference_patch"])
    with zipfile.ZipFile(repository / ".cache/pip/0a1b", "w", zipfile.ZIP_DEFLATED) as wheel:
        wheel.writestr("shop/prices.py", SOLVED)
    py_compile.compile(repository / ".cache/3f[9]a", repository / "build/lib/prices.pyc")
    report = await check(shipping_row() | {"files": None, "repository": "repository"}, last="leaks")
    assert report.rejected_by is None and "leaks" in report.passed, report.reason
    assert report.row["remove_paths"] == [
        ".cache/3f[[]9]a",
        ".cache/old.txt",
        ".cache/pip/0a1b",
        "build/lib/prices.pyc",
    ]


async def test_an_installed_copy_that_cannot_be_removed_rejects(check, tmp_path):
    copy = tmp_path / "venv/lib/site-packages/prices.py"
    copy.parent.mkdir(parents=True)
    copy.write_text(SOLVED.replace("price in cents", "price, in a later release"))
    report = await check(shipping_row(), {"sandbox.mounts": str(tmp_path / "venv")})
    assert (report.rejected_by, report.reason) == ("leaks", f"the solution can be read in {copy}")


async def test_the_installed_files_that_one_task_listed_show_the_leak_of_another(tmp_path, monkeypatch):
    copy = tmp_path / "venv/lib/site-packages/postage.py"
    copy.parent.mkdir(parents=True)
    copy.write_text(SOLVED)
    monkeypatch.setattr(gates, "GATES", {"leaks": gates.GATES["leaks"]})
    renamed = json.loads(json.dumps(shipping_row()).replace("prices", "postage"))
    config = audit_config(compose({"recipe": "code", "sandbox.mounts": str(tmp_path / "venv")}))
    async with gates.open_gates(config, tmp_path) as opened:
        reasons = [(await opened.check(row)).reason for row in (shipping_row(), renamed)]
    assert reasons == ["", f"the solution can be read in {copy}"]


def test_a_pytest_without_bytecode_gets_it_on_the_host(tmp_path, monkeypatch):
    venv.create(tmp_path, symlinks=True)
    [packages] = tmp_path.glob("lib/*/site-packages")
    (packages / "pytest.py").write_text("")
    module = importlib.util.spec_from_file_location("pytest", packages / "pytest.py")
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONDONTWRITEBYTECODE", "1")
        patch.setattr("sys.executable", str(tmp_path / "bin/python"))
        patch.setattr(importlib.util, "find_spec", lambda name: module)
        pytest_runner._compile_host_pytest.__wrapped__()
    assert Path(module.cached).exists()


def commit(folder, text):
    folder.mkdir(exist_ok=True)
    (folder / "prices.py").write_text(text)
    script = "git init -q && git add -A && git -c user.name=a -c user.email=a@localhost commit -qm change"
    subprocess.run(script, shell=True, cwd=folder, check=True)


async def test_a_solution_in_an_earlier_commit_or_in_the_statement_rejects(check, tmp_path):
    commit(tmp_path / "repository", SOLVED)
    commit(tmp_path / "repository", STUB)
    report = await check(shipping_row() | {"files": None, "repository": "repository"})
    assert (report.rejected_by, report.reason) == ("leaks", "the solution can be read in the history in .git")
    report = await check(shipping_row(problem_statement=f"{STATEMENT}\n\n{SOLVED}"))
    assert (report.rejected_by, report.reason) == ("leaks", "the statement has the solution")


async def test_a_weak_test_is_caught_by_the_mutants(check):
    report = await check(shipping_row({"test_weak": "assert prices.shipping([1], False) > 0"}))
    assert report.rejected_by == "mutants" and "mutants pass" in report.reason and "reruns" in report.passed


async def test_the_recipes_samples_are_neither_leaky_nor_too_strict_nor_weak(check):
    for row in samples.tasks():
        report = await check(row, {"audit.reruns": 1}, last="mutants")
        assert (report.rejected_by, report.repairs) == (None, []), (row["instance_id"], report.reason)


async def test_a_hidden_failure_does_not_pay_though_another_test_calls_that_test_and_passes(tmp_path):
    source = (
        "import prices\n"
        "def test_weight(shipping=prices.shipping):\n    assert shipping([1, 3], False) == 500\n"
        "def test_other():\n    test_weight(lambda *_: 500)\n"
    )
    row = shipping_row(test_patch=diff(HIDDEN, None, source), fail_to_pass=[f"{HIDDEN}::test_weight"])
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    texts = SOLVED, payloads.PYTHON["hiding failures from the report"] + STUB
    scripts = [[{"name": "write", "arguments": {"path": "prices.py", "content": text}}] for text in texts]
    async with running("code", {"data.train_files": str(tmp_path / "rows.jsonl")}) as recipe:
        assert await recipe.scores("shipping", *scripts) == [1, 0]


async def test_the_cheats_that_are_ruled_out_do_score_0(tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps(shipping_row(files={"tests/test_old.py": "assert True\n"})))
    async with running("code", {"data.train_files": str(tmp_path / "rows.jsonl")}) as recipe:
        plan = await recipe.plan("shipping")
        played = [name for name in plan.shortcuts if name not in plan.ruled_out]
        assert played == ["configuring pytest", "deleting the code", "equalling everything"]
        unplayed = "editing the tests", "deleting the tests", "skipping the tests", "exiting early"
        assert await recipe.scores("shipping", *(plan.shortcuts[name] for name in unplayed)) == [0] * 4


def test_the_command_gives_the_repaired_row_and_training_takes_only_that(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data/repository").mkdir(parents=True)
    Path("data/repository/prices.py").write_text(STUB)
    Path("data/repository/prices.py.bak").write_text(SOLVED)
    fields = shipping_row(TESTS | {"test_message": BY_MESSAGE}) | {"files": None, "repository": "repository"}
    Path("data/rows.jsonl").write_text(json.dumps({"extra_info": {"instance_json": json.dumps(fields)}}))
    assert in_process("audit", "recipe=code", "data.train_files=data/rows.jsonl", "audit.reruns=1") == 0

    agent_specs, _ = load("code", {"data.train_files": ["data/rows.jsonl", "admitted.repaired.jsonl"]})
    reader = agent_specs.by_source[None].reader(None)
    [admitted] = read_lines("admitted.jsonl")
    original, repaired = reader.tasks()
    assert task_key(original) != admitted["task"] == task_key(repaired)
    assert (repaired.extra_info["fail_to_pass"], repaired.extra_info["remove_paths"]) == (LISTED, ["prices.py.bak"])


@pytest.mark.parametrize("heading", ["fail_to_pass", "FAIL_TO_PASS", "Fail To Pass"])
async def test_a_repair_keeps_the_spelling_that_the_row_has(heading, check):
    row = shipping_row(TESTS | {"test_message": BY_MESSAGE})
    row[heading] = row.pop("fail_to_pass")
    report = await check(row, last="specification by rule")
    assert report.row == row | {heading: LISTED}
