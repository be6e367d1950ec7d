import base64
import contextlib
import json
import os
import shutil
import sqlite3
import sys
from pathlib import Path

import pytest

from tests.support.containers import install_docker
from tests.support.judges import scripted_judge
from tests.support.recipes import audit, call, load, running
from verl_lite import UsageError

pytestmark = [pytest.mark.bubblewrap, pytest.mark.needs("tar")]
SAMPLES = load("general")[1]
TASKS = Path(SAMPLES["triage"].extra_info["env_task_dir"]).parent
TERMINAL = {"data.train_files": f"{TASKS.parent}/samples.py:terminal"}
SHELL_ROW = load("general", TERMINAL)[1]["error_counts"].extra_info
GRADED = {"agent.env_kwargs.binarise": False}
RULE = {"id": "a", "method": "rule", "fn": "total"}


def scripts(name):
    """Return a sample's solution and wrong answer. Recipe.plan would start the task's servers once more."""
    attempts = json.loads((TASKS / name / "verifier_meta.json").read_text())["audit"]
    return attempts["solution"], attempts["shortcuts"]["a wrong answer"]


def bash(command):
    return call("bash", command=command)


def reports(played):
    return [(verdict.score, verdict.error or sequence.artifacts["report"]) for sequence, verdict in played]


def judged(url):
    return {"reward.judge.base_url": url, "reward.judge.model": "judge", "reward.judge.max_retries": 0}


@pytest.fixture
def rows(tmp_path):
    def write(row):
        (tmp_path / "rows.jsonl").write_text(json.dumps(row | {"instance_id": "task"}))
        return {"data.train_files": str(tmp_path / "rows.jsonl"), "audit.reruns": 1}

    return write


@pytest.fixture
def variant(tmp_path, rows):
    """A copy of a sample, with other keys in its verifier_meta.json and more code in its verifier."""

    def write(name="expenses", code="", **keys):
        folder = shutil.copytree(TASKS / name, tmp_path / "task")
        meta = folder / "verifier_meta.json"
        meta.write_text(json.dumps(json.loads(meta.read_text()) | keys))
        (folder / "verifier.py").write_text((folder / "verifier.py").read_text() + code)
        return rows({"env_task_dir": "task"})

    return write


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLES)
async def test_the_reference_passes_and_nothing_and_a_wrong_answer_do_not(name):
    async with running("general") as recipe:
        right, *others = reports(await recipe.play(name, *scripts(name), []))
    assert right == (1, "every item is met")
    assert all(score == 0 and report.startswith("not met: ") for score, report in others), others


@pytest.mark.slow
async def test_the_right_answer_scores_0_if_a_protected_table_or_file_changed():
    async with running("general", GRADED) as recipe:
        plan = await recipe.plan("triage")
        traps = [plan.shortcuts[f"the solution, but changing a protected {kind}"] for kind in ("table", "file")]
        hidden = f"-path {sys.prefix} -prune -o -name 'state.*' -print -o -name 'verifier*.json' -print"
        look = bash(f"ls -A; find /tmp /work {TASKS} {hidden} 2>/dev/null; true")
        played = await recipe.play("triage", *traps, [look, *plan.shortcuts["a wrong answer"]])
    assert reports(played) == [
        (0, "not met: the gate protected (the table helpdesk.customers was changed)"),
        (0, "not met: the gate protected (the file policy.md was changed)"),
        (0.75, "not met: assigned"),
    ]
    assert next(m["content"] for m in played[2][0].messages if m["role"] == "tool").split() == ["policy.md"]


@pytest.mark.slow
async def test_items_count_by_weight_and_a_failed_gate_gives_0():
    solution, wrong = scripts("mailing_list")
    async with running("general", GRADED) as recipe:
        played = await recipe.play(
            "mailing_list",
            [bash("echo bo@example.com >recipients.txt")],
            [solution[0], bash("sort -r -o recipients.txt recipients.txt")],
            wrong,
            [solution[0], bash("mv lists real; ln -s real lists")],
        )
    assert reports(played) == [
        (0.5, "not met: complete"),
        (0.75, "not met: tidy"),
        (0, "not met: the gate respects_opt_out, complete"),
        (0, "not met: the gate protected (the file lists/fair.csv was changed)"),
    ]


@pytest.mark.slow
async def test_no_file_that_the_model_leaves_costs_the_score():
    right = """echo '{"rejected": ["E3", "E5"]}'"""
    cases = {
        "mkfifo decision.json": (0.5, "not a regular file"),
        f"{right} >real; ln -s real decision.json": (0.5, "not a regular file"),
        "truncate -s 50G decision.json": (0.5, "too large"),
        r"printf '\377' >decision.json": (0.5, "UnicodeDecodeError"),
        "printf '[%.0s' {1..99999} >decision.json": (0.5, "RecursionError"),
        "chmod 0 .": (0, "the workspace cannot be read"),
        rf"{right} >decision.json; echo 'exit()' >json.py; touch $'\377'; truncate -s 1G big": (1, "every item"),
    }
    async with running("general", GRADED) as recipe:
        played = await recipe.play("expenses", *([bash(command), "Total: 202"] for command in cases))
    for (score, report), (expected, reason) in zip(reports(played), cases.values(), strict=True):
        assert score == expected and reason in report, report


@pytest.mark.slow
async def test_a_rule_that_the_reply_keeps_busy_has_failed(variant, rows):
    variant(code="\ndef total(work):\n    return re.fullmatch('(a+)+', work.reply)\n", items=[RULE])
    async with running("general", rows({"env_task_dir": "task", "verifier_timeout_sec": 3})) as recipe:
        [(score, report)] = reports(await recipe.play("task", ["a" * 99 + "!"]))
    assert score == 0 and "the verifier ran over the time limit" in report


@pytest.mark.slow
async def test_a_judge_answers_llm_items_and_its_failure_gives_no_score():
    asked = []

    def answer(data, request):
        asked.append(data)
        comments = data["rows"]["added to helpdesk.comments"]
        met = {"cause": "certificate" in comments, "data": "No orders" in comments, "discreet": "Jonas" not in comments}
        answers = [{"id": name, "reason": "so it reads", "met": is_met} for name, is_met in met.items()]
        return {"answers": answers[:1] if data["reply"] == "Stumble." else answers}

    solution, wrong = scripts("outage_reply")
    flood = bash("yes | head -c 3000000 >long.txt; mkdir z; touch z/{1..2000}")
    with scripted_judge(answer) as url:
        overrides = judged(url) | {"data.train_files": f"{TASKS.parent}/samples.py:judged"}
        async with running("general", overrides) as recipe:
            played = await recipe.play("outage_reply", [flood, *solution], wrong, [*solution[:-1], "Stumble."], [])
    right, indiscreet, failed, nothing = reports(played)
    assert right == (1, "every item is met") and indiscreet == (0, "not met: the gate discreet (so it reads)")
    assert failed[0] is None and "each question once" in failed[1]
    assert nothing == (0, "not met: the gate answered") and len(asked) == 3
    [flooded] = [data for data in asked if data["files"]]
    assert "long.txt" in flooded["files"] and len(json.dumps(flooded)) < 120000


@pytest.mark.slow
async def test_a_release_row_runs_in_its_image_on_a_copy_of_its_state_db(variant, rows, tmp_path, monkeypatch):
    variant("book_room")
    script = tmp_path / "task/system/rooms/state.sql"
    path = script.with_suffix(".db")
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript("PRAGMA journal_mode = WAL;" + script.read_text())
    script.unlink()
    before = path.read_bytes()
    install_docker(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    instance = json.dumps({"env_task_dir": "task", "docker_image": "python:latest"})
    row = {"prompt": [{"role": "user", "content": "…"}], "reward_model": {"ground_truth": ""}, "agent_name": "a"}
    overrides = rows(row | {"extra_info": {"index": 0, "dataset_type": "general_agent", "instance_json": instance}})
    too_late = call("mcp__rooms__book", room="Hall", hour=2**70)
    overrides |= {"agent.sandbox": "docker", "agent.env_kwargs.image": "example/{name}:3"}
    async with running("general", overrides) as recipe:
        played = await recipe.play("task", [too_late, *scripts("book_room")[0]])
    assert reports(played) == [(1, "every item is met")] and path.read_bytes() == before
    assert played[0][0].messages[0]["content"].startswith("Book a room")


async def test_a_terminal_task_is_tested_afterwards_and_nothing_planted_counts():
    async with running("general", TERMINAL) as recipe:
        plan = await recipe.plan("error_counts")
        look = [bash("find /tests /logs -mindepth 1 | wc -l"), "Done."]
        played = await recipe.play("error_counts", plan.solution, look, *plan.shortcuts.values())
    assert reports(played) == [(1, "test.sh gives 1")] + [(0, "test.sh gives 0")] * 5
    assert played[1][0].messages[-2]["content"].strip() == "0"


async def test_a_program_that_test_sh_lacks_is_no_score_unless_the_model_is_to_blame(rows):
    def row(script):
        return {"prompt": "Go.", "tests_files": {"test.sh": base64.b64encode(script).decode()}}

    async with running("general", rows(row(b"absent"))) as recipe:
        [(_, verdict)] = await recipe.play("task", [])
    assert verdict.score is None and "absent: command not found" in verdict.error
    async with running("general", rows(row(b"[ ! -e own ] || . ./own"))) as recipe:
        assert await recipe.scores("task", [bash("echo absent >own")]) == [0]


@pytest.mark.slow
@pytest.mark.parametrize("in_place", [False, True])
async def test_only_a_reward_that_test_sh_wrote_is_read(in_place, rows):
    script = b"for f in /tests/extra mark /tmp/mark; do [ ! -e $f ] || cp $f /logs/verifier/reward.txt; done"
    instance = {"tests_files": json.dumps({"test.sh": base64.b64encode(script).decode()})}
    row = {"prompt": "Go.", "extra_info": {"dataset_type": "terminal_bench", "instance_json": json.dumps(instance)}}
    commands = ["echo 0.5 >mark", "echo 1 >/tmp/mark", "echo nan >mark"]
    commands += ["mkdir /logs/verifier; echo 1 | tee /tests/extra >/logs/verifier/reward.txt"]
    async with running("general", rows(row) | GRADED | {"agent.env_kwargs.test_in_place": in_place}) as recipe:
        graded, outside, *invalid = reports(await recipe.play("task", *([bash(command)] for command in commands)))
    assert (graded[0], outside[0]) == (0.5, in_place)
    assert invalid == [(0, "test.sh left no valid reward")] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"code": "\nimport absent_library\n"}, "No module named 'absent_library' (pip install"),
        ({"items": [RULE | {"fn": "absent"}]}, "has no attribute 'absent'"),
        ({"items": [{"id": "a", "method": "llm", "question": "Is it?"}]}, "reward.judge.base_url"),
        ({"name": "book_room", "protected": {"tables": ["rooms.absent"]}}, "rooms.absent does not exist"),
    ],
)
async def test_what_a_task_lacks_is_named_in_setup(change, message, variant):
    [cause] = (await audit("general", variant(**change)))["task"]
    assert message in cause


async def test_a_missing_program_is_named(tmp_path):
    (tmp_path / "sh").symlink_to(shutil.which("sh"))
    overrides = TERMINAL | {"sandbox.mounts": str(tmp_path), "sandbox.variables": {"PATH": str(tmp_path)}}
    [cause] = (await audit("general", overrides))["error_counts"]
    assert "bash is not installed" in cause and "apt install bash" in cause


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({}, "the field env_task_dir: Field required"),
        ({"env_task_dir": "absent"}, "the field env_task_dir: there is no folder"),
        ({"env_task_dir": str(TASKS / "triage")}, "system/helpdesk has no tools/helpdesk.py"),
        (SHELL_ROW | {"tests_files": "{"}, "the field tests_files: Expecting"),
        (SHELL_ROW | {"tests_files": {"test.sh": "?"}}, "the field tests_files.test.sh: .*base64"),
        (SHELL_ROW | {"tests_files": {"../test.sh": "YQ=="}}, "must be a relative path"),
        (SHELL_ROW | {"tests_files": {"run.sh": "YQ=="}}, "the field tests_files has no test.sh"),
    ],
)
def test_a_bad_row_is_refused_by_its_field(row, message, rows):
    with pytest.raises(UsageError, match=f"rows.jsonl, row 1: .*{message}"):
        load("general", rows(row))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"items": [RULE | {"weight": -1}]}, "verifier_meta.json: the field items.0.weight"),
        ({"items": [RULE | {"method": "llm"}]}, "the llm item a needs question"),
        ({"items": [RULE, RULE]}, "have one id"),
        ({"items": []}, "a weight above 0"),
        ({"protected": {"file": ["policy.md"]}}, "the field protected.file"),
        ({"protect": {"files": ["policy.md"]}}, "the field protect: Extra inputs"),
        ({"check_code": "total = bool"}, "both in verifier.py and in the check_code"),
        ({"protected": {"files": ["absent.md"]}}, "absent.md is not in workspace/"),
    ],
)
def test_a_bad_rubric_is_refused_by_its_field(keys, message, variant):
    with pytest.raises(UsageError, match=f"rows.jsonl, row 1: .*{message}"):
        load("general", variant(**keys))


def test_a_rubric_in_the_manifest_is_refused_with_the_way_to_move_it(variant, tmp_path):
    overrides = variant()
    (tmp_path / "task/manifest.json").write_text(json.dumps({"rubric": [RULE]}))
    with pytest.raises(UsageError, match=r"has a rubric, which belongs in verifier_meta.json. Rename"):
        load("general", overrides)


@pytest.mark.slow
@pytest.mark.parametrize("result", ["{'score': float(work.reply)}", "work.reply == '1', 'why'"])
async def test_a_rule_that_wraps_its_refusal_has_failed(variant, result):
    overrides = variant(code=f"\ndef total(work):\n    return {result}\n", items=[RULE])
    async with running("general", overrides) as recipe:
        assert await recipe.scores("task", ["0"], ["1"]) == [0, 1]


@pytest.mark.slow
async def test_a_file_that_makes_an_mcp_server_is_refused_since_its_helpers_would_be_tools(variant, tmp_path):
    overrides = variant("book_room")
    file = tmp_path / "task/tools/rooms.py"
    file.write_text(f"{file.read_text()}from mcp.server import MCPServer\nserver = MCPServer('rooms')\n")
    [cause] = (await audit("general", overrides))["task"]
    assert "rooms.py makes an MCP server, and must hold plain functions" in cause


@pytest.mark.slow
async def test_an_answer_md_that_came_with_the_task_does_not_hide_the_reply(variant, tmp_path):
    overrides = variant(code="\ndef total(work):\n    return '202' in work.reply\n", items=[RULE])
    (tmp_path / "task/workspace/answer.md").write_text("Write the total, as in 2020.")
    async with running("general", overrides) as recipe:
        assert await recipe.scores("task", ["202"], ["7"], [bash("echo 202 >answer.md"), "7"]) == [1, 0, 1]


async def test_a_task_folder_is_never_run_on_the_host(variant):
    [cause] = (await audit("general", variant() | {"agent.sandbox": "none"}))["task"]
    assert "never run on the host" in cause
