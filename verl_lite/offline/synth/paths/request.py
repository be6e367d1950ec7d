"""The request path: for a development request about a repository, the writer makes the tests and a reference."""

from typing import ClassVar

from pydantic import BaseModel

from verl_lite.offline.synth.protocol import Candidate, Row, Workshop
from verl_lite.offline.synth.spellings import mentions
from verl_lite.offline.synth.writing.change import HOW_TO_CHANGE, GrowingTask, growing_task, starting_row, tests_named
from verl_lite.offline.synth.writing.edits import Edit
from verl_lite.offline.synth.writing.files import NewFile
from verl_lite.offline.synth.writing.inputs import read_texts
from verl_lite.offline.synth.writing.repairing import Flaw, listed, require_isolation, write_and_repair
from verl_lite.offline.synth.writing.statements import require_sound_statement
from verl_lite.offline.synth.writing.tree import Tree
from verl_lite.offline.synth.writing.view import view_of

_WRITE = (
    "You turn a `request` about a repository, of which you see some `files`, into a task with hidden tests.\n\n"
    "The solver will read the request and your `details`, and will not see the tests. So `details` states each name, "
    "signature, message and edge case that the tests rely on and the request leaves open. It says nothing of how to "
    "implement them, and is empty if nothing is left open.\n\n"
    f"{HOW_TO_CHANGE}\n\n"
    "`outdated_tests` names the existing tests that the request itself contradicts. It is usually empty."
)


class RequestDraft(BaseModel):
    details: str
    solution: list[Edit]
    tests: list[NewFile]
    outdated_tests: list[str]


class RequestPath:
    """Makes one task of each request in synth.input. The request's own words stay in the statement."""

    recipe: ClassVar[str] = "code"
    required_keys: ClassVar[tuple[str, ...]] = ("repo", "input")
    optional_keys: ClassVar[tuple[str, ...]] = ("test_command",)
    needs_writer: ClassVar[bool] = True

    async def candidates(self, workshop: Workshop) -> list[Candidate]:
        require_isolation(workshop.config)
        requests = read_texts(workshop.config, "request")
        row = await starting_row(workshop)
        return [Candidate(request_id, {"request": text, "row": row}) for request_id, text in requests.items()]

    async def build(self, candidate: Candidate, workshop: Workshop) -> Row:
        request = candidate.details["request"]
        async with growing_task(workshop, candidate.details["row"]) as task:

            async def try_out(draft: RequestDraft) -> Row:
                require_sound_statement(draft.details, draft.tests)
                outdated = tests_named(draft.outdated_tests, task.passing)
                grown = await task.with_change(draft.tests, draft.solution, outdated)
                statement = f"{request}\n\n{draft.details.strip()}".strip()
                broken = [test for test in outdated if test not in grown.passing]
                if broken:
                    await _require_asked_removals(grown, request)
                return await grown.finished(candidate.id, statement, outdated_tests=broken)

            view = await view_of(workshop, task.start, request)
            data = view | {"test_command": task.row["test_command"], "request": request}
            return await write_and_repair(workshop, _WRITE, data, RequestDraft, try_out)


async def _require_asked_removals(task: GrowingTask, request: str) -> None:
    """Raise Flaw if the reference removes a public name that the request does not mention.

    A writer that has overwritten a function by mistake may call its tests outdated, rather than put it back.
    """
    changed = await task.start.paths_changed_in(task.solved)

    async def public_names(tree: Tree) -> set[str]:
        sources = [await tree.read(path) or "" for path in changed]
        definitions = [definition for source in sources for definition in task.language.definitions(source)]
        parts = [part for definition in definitions for part in (definition, *definition.members)]
        return {part.name for part in parts if part.is_public}

    removed = await public_names(task.start) - await public_names(task.solved)
    # A class that goes takes its methods with it.
    outermost = [name for name in sorted(removed) if name.rpartition(".")[0] not in removed]
    unasked = [name for name in outermost if not mentions(request, name.rpartition(".")[2])]
    if unasked:
        reason = f"The solution removes {listed(unasked)}, which the request does not ask for."
        raise Flaw("the reference breaks earlier tests", reason)
