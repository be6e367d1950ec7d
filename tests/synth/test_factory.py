"""The pipeline and its output folder, around a stand-in for the path and the gates. test_command.py has real ones."""

import json
import os
import signal
import subprocess

import pytest

from tests.support.factory import StandIns, lines_of, synthesize, write_files
from verl_lite.core.errors import InfraError, RunError, UsageError
from verl_lite.core.redaction.known import SECRETS
from verl_lite.offline.audit.gates import GateReport
from verl_lite.offline.synth import factory
from verl_lite.offline.synth.folder import OutputFolder
from verl_lite.offline.synth.protocol import Rejected
from verl_lite.offline.synth.settings import synth_config
from verl_lite.storage.run_folder import RunFolder

pytestmark = [pytest.mark.slow, pytest.mark.bubblewrap]
MIXED = "audit.mixed_attempts=4"


@pytest.fixture
def stand_ins(monkeypatch):
    return StandIns(monkeypatch, [{"instance_id": name} for name in "abcde"])


@pytest.fixture
def repo(tmp_path):
    return write_files(tmp_path / "repo", {"main.py": "answer = 42\n"})


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(stand_ins, repo, out):
    return lambda *arguments: synthesize(repo, out, "harbor=false", *arguments)


def admitted(out):
    return "".join(row["instance_id"] for row in lines_of(out / "tasks.jsonl"))


def test_each_rejection_is_kept_with_its_reason_and_counted(run, stand_ins, out):
    SECRETS.add("hunter2-hunter2", "${KEY}", is_likely=True)
    stand_ins.faults["build", "b"] = Rejected("no test covers it", "It printed hunter2-hunter2.")
    stand_ins.rejections["d"] = "reruns"
    yields = run()

    assert admitted(out) == "ace"
    assert lines_of(out / "rejected.jsonl") == [
        {"id": "b", "gate": "build", "stage": "no test covers it", "reason": "It printed ${KEY}.", "task": None},
        {"id": "d", "gate": "reruns", "stage": "reruns", "reason": "It fails reruns.", "task": {"instance_id": "d"}},
    ]
    stored = json.loads((out / "yields.json").read_text())
    counts = {gate["name"]: (gate["passed"], gate["rejected"]) for gate in stored["gates"]}
    assert (counts["build"], counts["reruns"], counts["attempts"]) == ((4, 1), (3, 1), (0, 0))
    text = " ".join(yields.describe().split())
    assert "build 4 1 0 80%" in text and "reruns 3 1 0 75%" in text and "hack loop off" in text
    assert "were skipped, so no task has passed them: specification by judge (reward.judge.base_url), " in text
    assert "of the workers' time, 4 calls of reward.judge with 400 prompt and 28 output tokens" in text


def test_a_failure_neither_admits_nor_rejects_and_the_next_run_goes_on_from_it(run, stand_ins, repo, out):
    stand_ins.faults = {("build", "a"): KeyError("odd"), ("reruns", "b"): InfraError("the judge is down")}
    yields = run()
    assert (admitted(out), lines_of(out / "rejected.jsonl"), yields.failed) == ("cde", [], 2)
    with pytest.raises(RunError, match=r"2 candidates could not be checked.* b: the judge is down"):
        factory.conclude(synth_config([f"repo={repo}", f"out={out}"]), yields)

    stand_ins.calls.clear()
    assert (run().failed, admitted(out)) == (0, "abcde")
    assert stand_ins.calls == [("build", "a"), ("reruns", "a"), ("reruns", "b")]


def test_failures_in_a_row_stop_the_run_and_do_not_block_the_next(run, stand_ins, out, monkeypatch):
    monkeypatch.setattr(factory, "_MAX_FAILURES_IN_A_ROW", 2)
    faults = {("build", name): InfraError("no sandbox") for name in "ab"}
    stand_ins.faults = dict(faults)
    with pytest.raises(RunError, match="2 candidates in a row have failed"):
        run()
    assert ("build", "c") not in stand_ins.calls
    stand_ins.faults = dict(faults)
    assert (run().failed, admitted(out)) == (2, "cde")


def test_failures_in_a_row_stop_the_policys_gates_too(run, out, monkeypatch):
    async def without_judge(config, folder, rows, take):
        for row in rows:
            take(GateReport(row, error="the judge is down"))

    monkeypatch.setattr(factory, "_MAX_FAILURES_IN_A_ROW", 2)
    monkeypatch.setattr(factory, "check_with_policy", without_judge)
    with pytest.raises(RunError, match=r"2 candidates in a row have failed\. The last: the judge is down"):
        run(MIXED)
    yields = json.loads((out / "yields.json").read_text())
    assert (yields["admitted"], yields["failed"], yields["waiting"]) == (0, 2, 3)


def test_ids_that_differ_only_in_case_get_files_of_their_own(run, stand_ins, out):
    async def build(candidate, workshop):
        return {"instance_id": candidate.id}

    stand_ins.rows = dict.fromkeys(["Compose", "compose"])
    stand_ins.build = build
    run()
    assert [row["instance_id"] for row in lines_of(out / "tasks.jsonl")] == ["Compose", "compose-2"]
    assert sorted(path.stem for path in (out / "records").iterdir()) == ["Compose", "compose-2"]


def test_the_limit_stops_the_work_and_can_be_raised(run, stand_ins, out):
    stand_ins.rejections["a"] = "reruns"
    assert (run("limit=2").waiting, admitted(out)) == (2, "bc")
    stand_ins.calls.clear()
    run("limit=2")
    assert stand_ins.calls == []
    run("limit=3")
    assert admitted(out) == "bcd"


def test_the_policys_gates_can_be_added_later_and_then_bind(run, stand_ins, out):
    run()
    (out / "harbor/b").mkdir(parents=True)
    stand_ins.rejections["b"] = "mixed outcomes"
    stand_ins.faults["mixed outcomes", "d"] = InfraError("the engine died")
    with pytest.raises(RunError, match="the engine died"):
        run(MIXED)
    assert admitted(out) == "ac" and not (out / "harbor/b").exists()

    stand_ins.calls.clear()
    run(MIXED)
    assert (admitted(out), stand_ins.calls) == ("acde", [("mixed outcomes", "d"), ("mixed outcomes", "e")])
    for arguments, key in [([], "audit.mixed_attempts (4, now unused)"), ([MIXED, "model.path=other"], "model.path")]:
        with pytest.raises(UsageError) as refusal:
            run(*arguments)
        assert key in str(refusal.value)


@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_leaves_the_tasks_so_far(number, error, run, stand_ins, out):
    check = stand_ins.check

    async def interrupted(row):
        if row["instance_id"] == "c":
            stand_ins.check = check
            signal.raise_signal(number)
        return await check(row)

    stand_ins.check = interrupted
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    try:
        with pytest.raises(error):
            run()
    finally:
        signal.signal(signal.SIGINT, previous)
    assert admitted(out) == "ab"
    run()
    assert admitted(out) == "abcde"


def test_a_kill_at_any_write_gives_the_same_tasks_in_the_end(stand_ins, repo, tmp_path, monkeypatch):
    stand_ins.rows = {name: stand_ins.rows[name] for name in "ab"}
    stand_ins.rejections["a"] = "reruns"
    write = RunFolder.write
    writes = 8  # the lock, the marker, the candidates, two records, two lists and the yields

    def killed_at(number, out):
        def dying_write(folder, name, content):
            nonlocal number
            number -= 1
            if number < 0:
                write(folder, f"{name}.tmp", content[:5])
                os._exit(9)
            write(folder, name, content)

        child = os.fork()
        if not child:
            try:
                monkeypatch.setattr(RunFolder, "write", dying_write)
                synthesize(repo, out, "harbor=false")
            finally:
                os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    for number in range(writes):
        out = tmp_path / str(number)
        assert killed_at(number, out) == 9
        synthesize(repo, out, "harbor=false")
        assert (admitted(out), len(lines_of(out / "rejected.jsonl"))) == ("b", 1)


def test_other_inputs_or_settings_are_refused_and_a_move_is_not(run, repo, out, tmp_path):
    subprocess.run("git init -q && git add -A", shell=True, cwd=repo, check=True)
    run("limit=1")
    before = (out / "synth.json").read_text()
    for key, named in [("audit.reruns=2", r"audit.reruns \(8, now 2\)"), ("test_command=pytest", "test_command")]:
        with pytest.raises(UsageError, match=named):
            run(key)
    (repo / "main.py").write_text("answer = 43\n")
    with pytest.raises(UsageError, match=r"other inputs or settings: synth\.repo\."):
        run()
    assert (out / "synth.json").read_text() == before

    (repo / "main.py").write_text("answer = 42\n")
    (repo / "untracked.txt").write_text("notes")
    synthesize(repo.rename(tmp_path / "moved repo"), out.rename(tmp_path / "moved"), "harbor=false")
    assert admitted(tmp_path / "moved") == "abcde"


def test_in_a_folder_of_a_larger_repository_only_tracked_files_count(run, repo, tmp_path):
    subprocess.run("git init -q && git add repo", shell=True, cwd=tmp_path, check=True)
    run("limit=1")
    (repo / "built.js").write_text("made by the tests")
    assert run("limit=2").admitted == 2
    (repo / "main.py").write_text("answer = 43\n")
    with pytest.raises(UsageError, match=r"synth\.repo"):
        run()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tasks.jsonl": "mine"}, "has files that verl-lite synth did not write"),
        ({"synth.json": "[]"}, "has files that verl-lite synth did not write"),
        ({"synth.json": '{"format": 2, "settings": {}, "policy": {}}'}, "has the format 2"),
    ],
)
def test_a_folder_that_is_not_ours_is_left_alone(files, message, run, out):
    write_files(out, files)
    with pytest.raises(UsageError, match=message):
        run()
    assert {path.name: path.read_text() for path in out.iterdir()} == files


def test_a_folder_that_is_in_use_is_refused(run, repo, out):
    folder = OutputFolder(synth_config([f"repo={repo}", f"out={out}"]))
    with folder.claimed(), pytest.raises(UsageError, match="is in use by process"):
        run()


@pytest.mark.parametrize("error", [UsageError, KeyboardInterrupt])
def test_a_mistake_in_the_first_command_does_not_bind_the_folder(error, run, stand_ins, out):
    stand_ins.faults["list", None] = error("no test passes")
    with pytest.raises(error, match="no test passes"):
        run("test_command=pytets")
    assert list(out.iterdir()) == []
    assert run("test_command=pytest").admitted == 5


@pytest.mark.parametrize("key", ["repo", "out"])
def test_a_sandbox_that_can_read_the_answers_is_refused(key, run, repo, out):
    out.mkdir()
    with pytest.raises(UsageError, match=f"{key}: the model's sandbox can read"):
        run(f"sandbox.mounts={repo if key == 'repo' else out}")
