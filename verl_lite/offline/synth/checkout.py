"""Puts a repository into the output folder, and runs its tests in sandboxes as the code recipe's verifier will."""

import asyncio
import contextlib
import math
import re
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from verl_lite.core.errors import InfraError, UsageError
from verl_lite.guard import Guard, files_in, scrub_repository
from verl_lite.offline.synth.languages import language_of_command, language_of_files
from verl_lite.offline.synth.languages.protocol import file_of
from verl_lite.offline.synth.protocol import Rejected, Row, Workshop
from verl_lite.offline.synth.snapshots import copy_working_tree, read_texts
from verl_lite.sandbox.protocol import Sandbox

REPOSITORY = "repository"  # the folder of the output folder that has the files of synth.repo
# A task's verifier may take this many times as long as its reference did, since training loads the machine.
_TIME_MARGIN = 10
_MIN_VERIFIER_TIMEOUT_S = 20
_LEFT_OUT = re.compile(r"--(ignore|deselect)[= ]+\S+")  # With these, pytest names a file in order not to run it.


@dataclass(frozen=True)
class TestRun:
    """One run of a test command."""

    __test__ = False  # pytest would take this class for one of tests.

    outcomes: dict[str, str]  # "passed", "failed" or "skipped" by the test's id. A test that never ran has none.
    output: str  # the end of what the tests printed, or why they came to no end
    seconds: float = 0.0
    has_ended: bool = True  # It is False if they ran over a limit of the sandbox.

    @property
    def passed(self) -> list[str]:
        """The ids of the tests that passed, in the order in which they ran."""
        return [test for test, outcome in self.outcomes.items() if outcome == "passed"]


def source_folder(workshop: Workshop) -> Path:
    """Return the folder that synth.repo names."""
    folder = Path(workshop.config.synth.repo or "").expanduser()
    if not (workshop.config.synth.repo and folder.is_dir()):
        raise UsageError(f"synth.repo must be the folder of a repository, and there is no folder {folder}")
    return folder


async def add_repository(workshop: Workshop) -> str:
    """Copy synth.repo into the output folder, unless it is there, and return the `repository` of its tasks' rows."""
    target = workshop.out / REPOSITORY
    if not target.exists():
        workshop.out.mkdir(parents=True, exist_ok=True)
        await asyncio.to_thread(copy_working_tree, source_folder(workshop), target)
    return REPOSITORY


async def test_command_of(workshop: Workshop) -> str:
    """Return synth.test_command, or else the command that runs all tests of synth.repo."""
    if workshop.config.synth.test_command:
        return workshop.config.synth.test_command
    repository = await add_repository(workshop)
    files = await asyncio.to_thread(read_texts, workshop.out / repository)
    return await language_of_files(files).test_command(workshop, files)


@contextlib.asynccontextmanager
async def checked_out(
    workshop: Workshop,
    repository: str,
    patches: Sequence[str] = (),
    base_commit: str | None = None,
    *,
    start_patch: str = "",
    remove_paths: Sequence[str] = (),
) -> AsyncIterator[Sandbox]:
    """Yield a sandbox with the repository as a task with these fields starts, and then with the patches in order.

    Raise Rejected if one of `patches` does not apply.
    """
    async with workshop.new_sandbox() as sandbox:
        await sandbox.copy_in(workshop.out / repository)
        await scrub_repository(
            sandbox, base_commit, keeps_untracked=False, start_patch=start_patch, remove_paths=remove_paths
        )
        for patch in filter(str.strip, patches):
            result = await sandbox.run(["git", "apply", "--whitespace=nowarn"], stdin=patch.removesuffix("\n") + "\n")
            if result.exit_code:
                raise Rejected("a patch does not apply", f"A patch does not apply: {result.output.strip()[-300:]}")
        yield sandbox


def named_in(test_command: str, paths: Sequence[str]) -> list[str]:
    """Return those of the paths that a command names in order to run them."""
    selection = _LEFT_OUT.sub("", test_command)
    return [path for path in paths if path in selection]


async def run_suite(sandbox: Sandbox, test_command: str, timeout_s: float | None = None) -> TestRun:
    """Run the tests of the repository in a sandbox, under the guard. The default time is agent.tool_timeout_s."""
    paths = await files_in(sandbox)
    language = language_of_command(test_command) or language_of_files(paths)
    test_paths = [path for path in paths if language.runner.is_test_file(path)]
    named_paths = named_in(test_command, test_paths)
    test_files = {path: await sandbox.read_file(path) for path in named_paths or test_paths}
    guard = await Guard.before_work(sandbox, [test_command], prompt="")
    start = time.monotonic()
    run = await language.runner.run(guard, test_command, test_files, timeout_s=timeout_s)
    seconds = time.monotonic() - start
    if run.result.missing:
        raise InfraError(f"the tests need a program that is not installed: {run.result.missing:.200}")
    outcomes = {}
    for test, outcome in (run.outcomes or {}).items():
        # A row can list only a test that has an id, and whose end the guard has seen.
        has_id = file_of(test) in test_files
        if outcome != "passed":
            outcomes[test] = outcome
        elif has_id:
            outcomes[test] = "passed" if run.passes(test) else "failed"
    return TestRun(outcomes, run.result.failure or run.result.output, seconds, has_ended=not run.result.failure)


async def run_tests(workshop: Workshop, repository: str, test_command: str, patches: Sequence[str] = ()) -> TestRun:
    """Run the tests in a new sandbox, after applying the patches in order. Raise Rejected if one does not apply."""
    async with checked_out(workshop, repository, patches) as sandbox:
        return await run_suite(sandbox, test_command)


async def with_test_lists(workshop: Workshop, row: Row) -> Row:
    """Return the row with fail_to_pass and pass_to_pass, from runs of its tests with and without its reference.

    A test that fails with the reference is in neither list. The row also gets a verifier_timeout_sec if it has none.
    """

    async def run_with(*patches: str) -> TestRun:
        async with checked_out(
            workshop,
            row["repository"],
            [row.get("test_patch", ""), *patches],
            row.get("base_commit"),
            start_patch=row.get("start_patch", ""),
            remove_paths=row.get("remove_paths", ()),
        ) as sandbox:
            return await run_suite(sandbox, row["test_command"], row.get("verifier_timeout_sec"))

    after = await run_with(row["reference_patch"])
    if not after.passed:
        raise Rejected("the reference fails", f"No test passes with the reference: {after.output.strip()[-500:]}")
    before = await run_with()
    if not before.has_ended:
        raise Rejected("the tests do not end", f"Without the reference, {before.output}.")
    fail_to_pass = [test for test in after.passed if before.outcomes.get(test) != "passed"]
    pass_to_pass = [test for test in after.passed if before.outcomes.get(test) == "passed"]
    if not fail_to_pass:
        raise Rejected("no test fails before", "Every test that passes with the reference passes without it too.")
    timeout_s = max(_MIN_VERIFIER_TIMEOUT_S, math.ceil(_TIME_MARGIN * max(before.seconds, after.seconds)))
    return {"verifier_timeout_sec": timeout_s} | row | {"fail_to_pass": fail_to_pass, "pass_to_pass": pass_to_pass}
