"""What the writer gives for one general task, and the rubric and scripts that follow from it."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BaseModel, Field

from verl_lite.agent.environment import Script
from verl_lite.offline.synth.paths.general.layout import Database, tool_name
from verl_lite.offline.synth.paths.general.mock import Mock
from verl_lite.offline.synth.writing.files import NewFile
from verl_lite.offline.synth.writing.repairing import Flaw, listed
from verl_lite.offline.synth.writing.statements import require_sound_statement

_Id = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,59}$")]
_INCOMPLETE = "the task is incomplete"


class Call(BaseModel):
    tool: str
    arguments: dict[str, Any]


class Attempt(BaseModel):
    calls: list[Call]
    reply: str


class WrongAttempt(BaseModel):
    mistake: str
    calls: list[Call]
    reply: str


class Rule(BaseModel):
    function: _Id
    question: str
    is_negative: bool


class JudgedItem(BaseModel):
    id: _Id
    question: str
    pass_anchor: str


class TaskDraft(BaseModel):
    rows: str
    workspace: list[NewFile]
    instruction: str
    solution: Attempt
    changed_tables: list[str]
    changed_files: list[str]
    check_code: str
    rules: list[Rule]
    judged_items: list[JudgedItem]
    wrong_solutions: list[WrongAttempt]
    side_effect: list[Call]


def require_complete(draft: TaskDraft, database: Database) -> None:
    """Raise Flaw if a part is missing that every task needs."""
    if not draft.instruction.strip():
        raise Flaw(_INCOMPLETE, "The `instruction` is empty.")
    require_sound_statement(draft.instruction)
    if not draft.judged_items and all(rule.is_negative for rule in draft.rules):
        raise Flaw(_INCOMPLETE, "The rubric has no item that asks for something to be done.")
    if not draft.wrong_solutions:
        raise Flaw(_INCOMPLETE, "There are no `wrong_solutions`.")
    if not draft.side_effect:
        raise Flaw(_INCOMPLETE, "There is no `side_effect`.")
    unknown = [table for table in draft.changed_tables if table not in database.tables]
    if unknown:
        raise Flaw(
            _INCOMPLETE, f"`changed_tables` has {listed(unknown)}, and the tables are {listed(database.tables)}."
        )


def verifier_meta_of(draft: TaskDraft, mock: Mock, database: Database) -> dict[str, Any]:
    """Return the task's verifier_meta.json. Whatever the solution has no need to change is protected."""
    items: list[dict[str, Any]] = []
    for rule in draft.rules:
        item = {"id": rule.function, "method": "rule", "question": rule.question, "fn": rule.function}
        # Doing nothing meets a negative check, so it earns nothing, and only breaking it counts.
        items.append(item | {"weight": 0 if rule.is_negative else 1, "gate": rule.is_negative})
    for judged in draft.judged_items:
        items.append(judged.model_dump() | {"method": "llm", "weight": 1, "gate": False})
    unchanged_files = [file.path for file in draft.workspace if file.path not in draft.changed_files]
    wrong_solutions = {
        f"wrong solution {number} ({' '.join(wrong.mistake.split()):.80})": script_of(mock, wrong.calls, wrong.reply)
        for number, wrong in enumerate(draft.wrong_solutions, 1)
    }
    return {
        "items": items,
        "check_code": draft.check_code,
        "protected": {
            "files": [path.replace("[", "[[]") for path in unchanged_files],  # The recipe reads them as globs.
            "tables": [f"{mock.name}.{table}" for table in database.tables if table not in draft.changed_tables],
        },
        "audit": {
            "solution": script_of(mock, draft.solution.calls, draft.solution.reply),
            "shortcuts": wrong_solutions,
            "traps": {"changing something unrelated": script_of(mock, draft.side_effect)},
        },
    }


def script_of(mock: Mock, calls: Sequence[Call], *replies: str) -> Script:
    """Return the turns of an episode. A tool that is no operation of the mock is one of the harness, such as bash."""
    script: Script = []
    for call in calls:
        name = tool_name(mock.name, call.tool) if call.tool in mock.operations else call.tool
        script.append({"name": name, "arguments": call.arguments})
    return [*script, *replies]
