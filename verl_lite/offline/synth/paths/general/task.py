"""Has the writer make one task in a mock, and tries its rubric on a right solution and on wrong ones."""

import functools
import json
from typing import Any

from verl_lite.agent.environment import Script
from verl_lite.offline.synth.paths.general.draft import TaskDraft, require_complete, script_of, verifier_meta_of
from verl_lite.offline.synth.paths.general.layout import FolderFiles, build_database, folder_files
from verl_lite.offline.synth.paths.general.mock import Mock
from verl_lite.offline.synth.paths.general.trial import Outcome, Trial
from verl_lite.offline.synth.writing.files import texts_by_path
from verl_lite.offline.synth.writing.repairing import Flaw, listed, write_and_repair

_WRITE = (
    "You turn an `idea` into a task for an assistant that works in the mock `software`.\n\n"
    "`rows` is INSERT statements for its tables, with records that resemble the right ones and must be left alone. "
    "`workspace` is any text files that the assistant starts with. `instruction` is the request, in a colleague's "
    "words. With the operations and those files, it has one right outcome. It names no operation and gives no answer "
    "away.\n\n"
    "`solution` is the calls and the last reply of a right attempt. A call's `tool` is the name of an operation, or "
    "`bash` with a `command`, for files. A right attempt may change `changed_tables` and `changed_files`. "
    "A change to any other scores 0.\n\n"
    "The rubric checks all that the instruction asks for and nothing else, whichever way it was done. Each item checks "
    "one fact, and is met or not. What code can check is one of the `rules`: a function of the Python module "
    "`check_code` that takes `work` and returns a bool. `work.query(NAME, sql, *values)` returns a list of tuples from "
    "the final database, where NAME is the software's name. `work.text(path)` reads a file, and `work.reply` is the "
    "last reply. A rule that `is_negative` checks that other rows of the changed tables are as they were. Only what "
    "code cannot check, such as the meaning of a text, goes under `judged_items`. Their judge sees just the reply and "
    "what changed, so `pass_anchor` states the facts that it must find there.\n\n"
    "`wrong_solutions` look right and have one `mistake` each, such as the wrong record or a step left out. For each "
    "judged item, one of them meets all rules and fails that item. `side_effect` is calls that, after the solution, "
    "change something unrelated, if possible in a changed table. Each negative rule must fail on that or on a wrong "
    "solution. No call of any attempt may be refused."
)
_WEAK = "a wrong solution passes"


async def write_task(trial: Trial, mock: Mock, idea: str) -> FolderFiles:
    """Return the files of a task whose rubric has told its solution from the wrong ones."""
    data = {"software": mock.model_dump(include={"name", "tables", "tools", "examples"}), "idea": idea}
    return await write_and_repair(trial.workshop, _WRITE, data, TaskDraft, functools.partial(_tried, trial, mock))


async def _tried(trial: Trial, mock: Mock, draft: TaskDraft) -> FolderFiles:
    workspace = texts_by_path(draft.workspace)
    if "answer.md" in workspace:
        raise Flaw("a file name is not allowed", "answer.md is where the last reply goes. Give the file another name.")
    database = await build_database(trial.workshop, mock.tables, draft.rows)
    require_complete(draft, database)
    verifier_meta = verifier_meta_of(draft, mock, database)
    files = folder_files(mock.name, mock.tools, database, draft.instruction, verifier_meta, workspace)

    scripts = verifier_meta["audit"]
    outcome = await _played(trial, files, "the solution", scripts["solution"])
    if not outcome.passes:
        raise Flaw("the solution fails", "The solution does not pass.", _account_of(scripts["solution"], outcome))

    with_side_effect = script_of(mock, [*draft.solution.calls, *draft.side_effect], draft.solution.reply)
    wrong_scripts: dict[str, Script] = {
        "doing nothing": ["Done."],
        "the solution with the side effect": with_side_effect,
    }
    if draft.changed_tables or draft.changed_files:
        wrong_scripts["the solution's reply without its calls"] = [draft.solution.reply]
    never_failed = [item["id"] for item in verifier_meta["items"]]
    for name, script in (wrong_scripts | scripts["shortcuts"]).items():
        outcome = await _played(trial, files, name, script)
        if outcome.passes:
            raise Flaw(_WEAK, f"The rubric passes {name}.", _account_of(script, outcome))
        never_failed = [item for item in never_failed if not outcome.fails(item)]
    if never_failed:
        raise Flaw(
            "an item never fails",
            f"No wrong attempt fails {listed(never_failed)}. An attempt reaches the rules only if it changes nothing "
            "but `changed_tables` and `changed_files`, and the judged items only if it also meets all rules.",
        )
    return files


async def _played(trial: Trial, files: FolderFiles, name: str, script: Script) -> Outcome:
    """Play a script. Raise Flaw if one of its calls fails, or if the judge is in two minds about it."""
    outcome = await trial.play(files, script)
    # A wrong solution that fails only through a malformed call would say nothing about the rubric.
    if any(result.startswith("Error") for result in outcome.results):
        raise Flaw("a call fails", f"A call of {name} fails.", _account_of(script, outcome))
    split_items = outcome.ballot.split_items()
    if split_items:
        votes = [
            f"{item} is {'met' if vote.met else 'not met'}: {vote.reason}"
            for item in split_items
            for vote in outcome.ballot.votes[item]
        ]
        raise Flaw(
            "judgements disagree",
            f"Repeated judgements of {name} disagree on {listed(split_items)}. Rewrite each so that it asks for one "
            "fact that the judge can see, or make it a rule.",
            "\n".join(votes),
        )
    return outcome


def _account_of(script: Script, outcome: Outcome) -> str:
    """Return the script's calls with their results, and the verifier's report."""
    calls: list[dict[str, Any]] = [step for step in script if isinstance(step, dict)]
    lines = [f"{json.dumps(call)} gave {result}" for call, result in zip(calls, outcome.results, strict=True)]
    return "\n".join([*lines, f"The verifier says: {outcome.report}"])
