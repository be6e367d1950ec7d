"""What the paths with a writer share: their input files, the names of files, edits, excerpts and repairs."""

from types import SimpleNamespace

import pytest
from starlette.responses import JSONResponse

from tests.support.factory import write_files
from tests.support.judges import never
from tests.support.writers import SHOP, ScriptedWriter, build_first, open_workshop, write_rows
from verl_lite import InfraError, UsageError
from verl_lite.offline.synth.protocol import Rejected
from verl_lite.offline.synth.writing.change import growing_task
from verl_lite.offline.synth.writing.edits import Edit, with_edits
from verl_lite.offline.synth.writing.files import NewFile, texts_by_path, write_folder
from verl_lite.offline.synth.writing.inputs import read_texts
from verl_lite.offline.synth.writing.repairing import Flaw, write_and_repair
from verl_lite.offline.synth.writing.view import view_of

FILE = {"path": "a", "text": "b"}


def requests_in(path):
    judge = SimpleNamespace(max_chars=400)
    config = SimpleNamespace(synth=SimpleNamespace(input=str(path)), reward=SimpleNamespace(judge=judge))
    return read_texts(config, "request")


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.md", "Größe\n\nAdd it.\n".encode()),
        ("a.TXT", "Größe\r\n\r\nAdd it.".encode("utf-8-sig")),
        ("a.txt", "Größe\r\n\r\nAdd it.".encode("utf-16")),
        ("a.jsonl", '{"Request": "Größe\\n\\nAdd it."}\n'.encode()),
        ("a.json", '[{"number": 7, "title": "Größe", "body": "Add it."}]'.encode()),
    ],
)
def test_a_request_has_the_same_text_and_id_in_every_form(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert requests_in(tmp_path / name) == {"gr-e-add-it-8286ee08": "Größe\n\nAdd it."}


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.md", b"Gr\xf6\xdfe", "is not UTF-8"),
        ("a.md", b" \n", "the request is empty"),
        ("a.md", b"x" * 101, "quarter of reward.judge.max_chars"),
        ("a.jsonl", b'{"request": "a"}\n{"text": "b"}', "row 2 needs the field request"),
        ("a.jsonl", b'{"request": ["a"]}', "must be text, not list"),
        ("a.jsonl", b"", "has no rows"),
    ],
)
def test_a_bad_input_is_refused_with_its_cause(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UsageError, match=message):
        requests_in(tmp_path / name)


@pytest.mark.parametrize(
    "path", ["../up", "a/../../up", "", "a//b", ".git/config", "a/.GIT/b", "a\\b", "-rf", "a\nb", "é" * 150, "kept/b"]
)
def test_a_file_name_stays_inside_its_folder(tmp_path, path):
    with pytest.raises(Flaw):
        texts_by_path([NewFile(path=path, text="")], taken={"kept"})
    with pytest.raises(Flaw):
        write_folder(tmp_path / "one/two", {"kept": "", path: ""})
    assert not list(tmp_path.iterdir())


def test_an_absolute_file_name_is_refused(tmp_path):
    with pytest.raises(Flaw, match="relative path"):
        write_folder(tmp_path / "folder", {str(tmp_path / "beside"): ""})
    assert not list(tmp_path.iterdir())


async def repaired(tmp_path, writer, try_out, *overrides):
    arguments = ["path=general", f"input={write_rows(tmp_path / 'in.jsonl')}", "reward.judge.max_retries=1"]
    async with open_workshop(writer, tmp_path / "out", *arguments, *overrides) as workshop:
        return await write_and_repair(workshop, "Write.", {"task": 1}, NewFile, try_out)


@pytest.mark.slow
async def test_repairs_are_bounded_and_show_the_writer_its_draft_and_the_evidence(tmp_path):
    async def try_out(draft):
        raise Flaw("it fails", "It fails.", "assert 1 == 2")

    writer = ScriptedWriter(NewFile=[FILE])
    with pytest.raises(Rejected, match=r"It fails\.\nassert 1 == 2") as raised:
        await repaired(tmp_path, writer, try_out)
    assert raised.value.stage == "it fails"
    repair = {"task": 1, "last_answer": FILE, "flaw": "It fails.", "evidence": "assert 1 == 2"}
    assert writer.questions["NewFile"] == [{"task": 1}, repair]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reply", "error", "message"),
    [
        ('{"path": "cut o', Rejected, "raise reward.judge.max_tokens"),
        ('Here it is: {"path": "a", "text": "b"} Enjoy!', Rejected, "had the right form"),
        (JSONResponse({"error": "the context is too long"}, 400), Rejected, "lower reward.judge.max_chars"),
        (JSONResponse({"error": "out of order"}, 500), InfraError, "out of order"),
    ],
)
async def test_only_a_failure_that_the_material_causes_rejects(tmp_path, reply, error, message):
    with pytest.raises(error, match=message):
        await repaired(tmp_path, ScriptedWriter(NewFile=[reply]), None)


@pytest.mark.slow
async def test_a_writer_that_runs_out_of_time_rejects_nothing_and_the_keys_are_named(tmp_path):
    with pytest.raises(InfraError, match=r"no answer in 0\.2 s.*raise reward\.judge\.timeout_s"):
        await repaired(tmp_path, lambda data, request: never(request), None, "reward.judge.timeout_s=0.2")


@pytest.mark.slow
@pytest.mark.parametrize("path", ["request", "spec", "long-horizon", "general"])
async def test_a_writers_code_never_runs_on_the_host(tmp_path, path):
    arguments = [f"path={path}", f"input={write_rows(tmp_path / 'in.jsonl')}", "agent.sandbox=none"]
    arguments += [f"repo={tmp_path}"] if path in ("request", "spec") else []
    with pytest.raises(UsageError, match=r"agent\.sandbox cannot be none"):
        await build_first(ScriptedWriter(), tmp_path / "out", *arguments)


def workshop_on(tmp_path, writer, files, *arguments):
    write_files(tmp_path / "out/repository", files)
    places = [f"repo={tmp_path / 'out/repository'}", f"input={write_rows(tmp_path / 'in.jsonl')}"]
    return open_workshop(writer, tmp_path / "out", "path=request", *places, *arguments)


ROW = {"repository": "repository", "test_command": "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python3 -m pytest -q"}


@pytest.mark.slow
@pytest.mark.bubblewrap
async def test_the_writer_sees_the_relevant_parts_of_a_large_repository(tmp_path):
    filler = "".join(f"def helper_{number}(value):\n    return value\n\n\n" for number in range(300))
    files = SHOP | {f"misc/module_{number}.py": filler[:900] for number in range(80)}
    files["money/long.py"] = f"import decimal\n{filler}def round_to_nickel(cents):\n    return cents\n{filler}"
    files["zoo/chosen.py"] = "RATE = 19\n"
    files["zoo/searched.py"] = "def bankers_rule():\n    pass\n"
    writer = ScriptedWriter(Choice=[{"read": ["zoo/chosen.py", "../in.jsonl"], "search": ["bankers_rule"]}])
    async with workshop_on(tmp_path, writer, files, "reward.judge.max_chars=12000") as workshop:  # noqa: SIM117
        async with growing_task(workshop, ROW) as task:
            view = await view_of(workshop, task.start, "Make round_to_nickel round up.")
    assert writer.questions["Choice"][0]["paths"][0] == "money/long.py"
    shown = view["files"]
    assert {"zoo/chosen.py", "zoo/searched.py", "tests/test_receipts.py"} < shown.keys() < files.keys()
    assert shown["money/long.py"].startswith("import decimal") and "def round_to_nickel" in shown["money/long.py"]
    assert sum(map(len, [*shown, *shown.values(), *view["other_paths"]])) < 6200


@pytest.mark.slow
@pytest.mark.bubblewrap
async def test_edits_keep_line_ends_and_modes_and_touch_only_what_the_verifier_takes(tmp_path):
    files = SHOP | {"windows.py": "a = 1\r\nb = 2\r\n", "run.sh": "true\n", ".gitignore": "generated/\n"}
    async with workshop_on(tmp_path, ScriptedWriter(), files) as workshop:
        (tmp_path / "out/repository/run.sh").chmod(0o755)
        (tmp_path / "out/repository/link").symlink_to("tests")
        async with growing_task(workshop, ROW) as task:
            edits = [Edit(path="windows.py", old="1\nb", new="3\nc"), Edit(path="run.sh", old="true", new="false")]
            tree = await with_edits(task.start, edits)
            assert await tree.read("windows.py") == "a = 3\r\nc = 2\r\n"
            assert tree.entries["run.sh"].mode == "100755"
            for path, old, message in [
                ("link/new.py", "", "through a file or a link"),
                ("link", "tests", "cannot be edited"),
                ("prices.py", "prices", "occurs 2 times"),
                ("prices.py", "", "exists"),
                ("missing.py", "a", "There is no file"),
                ("tests/test_receipts.py", "Total", "may not change tests"),
                ("conftest.py", "", "may not change tests"),
                ("generated/new.py", "", "gitignore"),
            ]:
                with pytest.raises(Flaw, match=message):
                    await task.edited([Edit(path=path, old=old, new="x")])
