"""The general path, with a scripted writer and judge, the real general recipe and the real gates."""

import asyncio
import itertools
import json

import pytest
from starlette.responses import JSONResponse

from tests.support.writers import ScriptedWriter, build_first, open_workshop, run_factory, write_rows
from verl_lite import InfraError
from verl_lite.offline.synth.paths.general import GeneralPath
from verl_lite.offline.synth.protocol import Rejected

pytestmark = [pytest.mark.slow, pytest.mark.bubblewrap]


def call(tool, **arguments):
    return {"tool": tool, "arguments": arguments}


TOOLS = '''
def list_loans() -> list:
    """Lists the loans."""
    return db.execute("SELECT * FROM loans").fetchall()


def renew(loan: int) -> str:
    """Extends a loan by 14 days."""
    if not db.execute("UPDATE loans SET days = days + 14 WHERE id = ?", (loan,)).rowcount:
        raise ValueError(f"E404: no loan {loan}")
    return "Renewed."
'''
ROWS = "INSERT INTO loans VALUES (1, 'Ada', 2), (2, 'Adam', 3); INSERT INTO members VALUES ('Ada'), ('Adam')"
MOCK = {
    "name": "library",
    "tables": "CREATE TABLE loans (id INTEGER PRIMARY KEY AUTOINCREMENT, member, days); CREATE TABLE members (name)",
    "tools": TOOLS,
    "sample_rows": ROWS,
    "examples": [
        call("list_loans") | {"is_refused": False},
        call("renew", loan=1) | {"is_refused": False},
        call("renew", loan=9) | {"is_refused": True},
    ],
}
RULES = """
def renewed(work):
    return work.query("library", "SELECT days FROM loans WHERE id = 1") == [(16,)]


def others_unchanged(work):
    return work.query("library", "SELECT * FROM loans WHERE id != 1") == [(2, "Adam", 3)]
"""
TASK = {
    "rows": ROWS,
    "workspace": [{"path": "notes/policy [1].md", "text": "A loan is renewed once."}],
    "instruction": "Renew Ada's loan, and tell me how many days she then has.",
    "solution": {"calls": [call("list_loans"), call("renew", loan=1)], "reply": "She has 16 days."},
    "changed_tables": ["loans"],
    "changed_files": [],
    "check_code": RULES,
    "rules": [
        {"function": "renewed", "question": "Is Ada's loan renewed once?", "is_negative": False},
        {"function": "others_unchanged", "question": "Are the other loans unchanged?", "is_negative": True},
    ],
    "judged_items": [{"id": "says_days", "question": "Does the reply give the days?", "pass_anchor": "It says 16."}],
    "wrong_solutions": [{"mistake": "the wrong number", "calls": [call("renew", loan=1)], "reply": "She has 14 days."}],
    "side_effect": [call("renew", loan=2)],
}
WITH_IDLE_RULE = {
    "check_code": f"{RULES}\n\ndef has_loans(work):\n    return work.query('library', 'SELECT COUNT(*) FROM loans')\n",
    "rules": [*TASK["rules"], {"function": "has_loans", "question": "Are there loans?", "is_negative": False}],
}
IDEAS = {"ideas": ["Renew a loan.", "Renew another."]}


def judge():
    """It is sure of a question that names the fact to find, and wavers on any other."""
    wavering = itertools.cycle([True, False])

    def answer(data):
        verdicts = {
            name: "16" in data["reply"] if "16" in question else next(wavering)
            for name, question in data["questions"].items()
        }
        return {"answers": [{"id": name, "reason": "It seems so.", "met": met} for name, met in verdicts.items()]}

    return answer


def writer_of(mocks=(MOCK,), tasks=(TASK,), answer=None):
    return ScriptedWriter(MockDraft=mocks, Ideas=[IDEAS], TaskDraft=tasks, Answers=[answer or judge()])


def arguments_in(tmp_path, tasks=1):
    descriptions = write_rows(tmp_path / "software.jsonl", {"description": "A library lends books and renews loans."})
    return ["path=general", f"input={descriptions}", f"tasks_per_input={tasks}"]


def test_a_description_becomes_an_admitted_task_whose_unsteady_item_was_rewritten(tmp_path):
    vague = TASK | {"judged_items": [{"id": "says_days", "question": "Is the reply good?", "pass_anchor": ""}]}
    without_negative_check = TASK | {"rules": TASK["rules"][:1]}
    writer = writer_of(
        [MOCK | {"tools": TOOLS.replace("FROM loans", "FROM lones")}, MOCK], [vague, without_negative_check, TASK]
    )
    rows, rejected = run_factory(writer, tmp_path / "out", *arguments_in(tmp_path))
    assert rejected == []
    assert "no such table: lones" in writer.questions["MockDraft"][1]["evidence"]
    first, second, _ = writer.questions["TaskDraft"]
    assert first["software"]["examples"][2]["result"] == "Error: ValueError: E404: no loan 9"
    assert "disagree on says_days" in second["flaw"] and "says_days is not met" in second["evidence"]
    assert writer.flaws("TaskDraft")[1] == "The rubric passes the solution with the side effect."
    assert writer.temperatures["Answers"] == {1.0, 0.0}  # The repeated judgements are sampled, and the gates' are not.

    [row] = rows
    folder = tmp_path / "out" / row["env_task_dir"]
    assert sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()) == [
        *("instruction.md", "system/library/state.db", "tools/_database.py", "tools/library.py"),
        *("verifier_meta.json", "workspace/notes/policy [1].md"),
    ]
    meta = json.loads((folder / "verifier_meta.json").read_text())
    assert meta["protected"]["tables"] == ["library.members"] and len(meta["protected"]["files"]) == 1
    assert [(item["method"], item["weight"], item["gate"]) for item in meta["items"]] == [
        ("rule", 1, False),
        ("rule", 0, True),
        ("llm", 1, False),
    ]
    assert not list((tmp_path / "out").glob(".draft-*"))


@pytest.mark.parametrize(
    ("change", "stage", "reason"),
    [
        ({"workspace": [{"path": "../tools/library.py", "text": ""}]}, "a file name is not allowed", "relative path"),
        ({"rows": "INSERT INTO books VALUES (1)"}, "the SQL fails", "no such table: books"),
        ({"check_code": "import not_installed"}, "the task does not run", "not_installed"),
        ({"changed_tables": []}, "the solution fails", "library.loans was changed"),
        ({"side_effect": [call("renew", loan=9)]}, "a call fails", "E404"),
        ({"wrong_solutions": [{"mistake": "", "calls": [], "reply": ""}]}, "an item never fails", "fails says_days"),
        ({"check_code": RULES.replace("== [(16,)]", "")}, "a wrong solution passes", "reply without its calls"),
        (WITH_IDLE_RULE, "an item never fails", r"fails has_loans\."),
        ({"instruction": "Renew the loan. " * 9}, "the statement repeats itself", "again and again"),
    ],
)
async def test_a_flawed_task_is_rejected_for_its_flaw(tmp_path, change, stage, reason):
    arguments = [*arguments_in(tmp_path), "reward.judge.max_retries=0"]
    with pytest.raises(Rejected, match=reason) as raised:
        await build_first(writer_of(tasks=[TASK | change]), tmp_path / "out", *arguments)
    assert raised.value.stage == stage
    assert not (tmp_path / "out/environments").exists()


async def test_a_judge_that_is_down_rejects_nothing(tmp_path):
    writer = writer_of(answer=JSONResponse({"error": "out of order"}, 500))
    with pytest.raises(InfraError, match="out of order"):
        await build_first(writer, tmp_path / "out", *arguments_in(tmp_path), "reward.judge.max_retries=0")


async def test_the_tasks_of_a_description_share_one_try_at_its_mock(tmp_path):
    writer = writer_of([MOCK | {"examples": MOCK["examples"][:2]}])
    arguments = [*arguments_in(tmp_path, tasks=2), "reward.judge.max_retries=0"]
    async with open_workshop(writer, tmp_path / "out", *arguments) as workshop:
        path = GeneralPath()
        builds = [path.build(candidate, workshop) for candidate in await path.candidates(workshop)]
        results = await asyncio.gather(*builds, return_exceptions=True)
    reason = "The software has no working mock. No example shows one of the software's errors."
    assert list(map(str, results)) == [reason, reason]
    assert len(writer.questions["MockDraft"]) == 1
