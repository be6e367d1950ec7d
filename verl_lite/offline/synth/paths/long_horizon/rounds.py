"""One round of the long-horizon path: a further requirement that builds on the earlier ones, with its tests."""

from pydantic import BaseModel

from verl_lite.offline.synth.writing.change import HOW_TO_CHANGE, GrowingTask
from verl_lite.offline.synth.writing.edits import Edit
from verl_lite.offline.synth.writing.files import NewFile
from verl_lite.offline.synth.writing.repairing import Flaw, listed, write_and_repair
from verl_lite.offline.synth.writing.statements import require_sound_statement
from verl_lite.offline.synth.writing.view import view_of

_WRITE = (
    "You extend a programming task by one more part. You get its `parts` so far, and some `files` of the repository "
    "with those parts solved.\n\n"
    "Write a new `requirement` that users of this software could want. It must need what the earlier parts add, and "
    "connect that with another component: its solution changes several source files, or one that is not among "
    "`solved_files`. It contradicts no earlier part. The solver will see neither the tests nor these solved files. So "
    "the requirement states each name, signature and edge case that the tests rely on, and not how to implement them."
    f"\n\n{HOW_TO_CHANGE}"
)


class RoundDraft(BaseModel):
    requirement: str
    solution: list[Edit]
    tests: list[NewFile]


async def extended(task: GrowingTask, parts: list[str]) -> tuple[GrowingTask, str]:
    """Return the task with one more part, and that part's text."""
    solved_files = await task.start.paths_changed_in(task.solved)

    async def try_out(draft: RoundDraft) -> tuple[GrowingTask, str]:
        requirement = draft.requirement.strip()
        if not requirement or requirement in parts:
            raise Flaw("no new requirement", "The `requirement` is empty, or repeats an earlier part.")
        require_sound_statement(requirement, draft.tests)
        grown = await task.with_change(draft.tests, draft.solution)
        await _require_another_component(task, grown, solved_files)
        await _require_dependency(task, grown)
        return grown, requirement

    view = await view_of(task.workshop, task.tested, statement_of(parts), first=solved_files)
    data = view | {"test_command": task.row["test_command"], "solved_files": solved_files, "parts": parts}
    return await write_and_repair(task.workshop, _WRITE, data, RoundDraft, try_out)


def statement_of(parts: list[str]) -> str:
    """Return the statement of a task that has these parts."""
    return "\n\n".join(f"## Part {number}\n\n{text}" for number, text in enumerate(parts, 1))


async def _require_another_component(earlier: GrowingTask, grown: GrowingTask, solved_files: list[str]) -> None:
    sources = list(filter(grown.language.is_source, await earlier.solved.paths_changed_in(grown.solved)))
    if len(sources) < 2 and set(sources) <= set(solved_files):
        raise Flaw(
            "the part stays in one component",
            f"The solution must change several source files, or one other than {listed(solved_files)}.",
        )


async def _require_dependency(earlier: GrowingTask, grown: GrowingTask) -> None:
    """Raise Flaw if the new part's solution passes its tests without those of the earlier parts."""
    alone = await grown.start.with_patch(await earlier.solved.patch_to(grown.solved))
    if not alone:  # It changes lines that an earlier part wrote.
        return
    run = await grown.run_new_tests(alone)
    if set(grown.new_failures) <= set(run.passed):
        raise Flaw(
            "the part needs no earlier one",
            "The new tests pass with the new solution alone. The requirement must need what the earlier parts add.",
        )
