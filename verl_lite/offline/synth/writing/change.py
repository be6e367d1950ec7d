"""A code task while it is being written. Each change of the writer adds hidden tests and a part of the reference."""

import contextlib
import fnmatch
import re
import shlex
from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import dataclass, replace

from verl_lite.core.errors import UsageError
from verl_lite.guard import scrub_repository
from verl_lite.offline.synth import checkout
from verl_lite.offline.synth.checkout import TestRun
from verl_lite.offline.synth.languages import language_of_command, language_of_files
from verl_lite.offline.synth.languages.protocol import Language, is_in_test_folder
from verl_lite.offline.synth.protocol import Rejected, Row, Workshop
from verl_lite.offline.synth.writing.edits import HOW_TO_EDIT, Edit, with_edits
from verl_lite.offline.synth.writing.files import NewFile, texts_by_path
from verl_lite.offline.synth.writing.repairing import Flaw, listed
from verl_lite.offline.synth.writing.tree import Tree

HOW_TO_CHANGE = (
    f"`solution` is a complete and idiomatic change to the source, as edits. {HOW_TO_EDIT} It leaves tests and the "
    "test runner's settings alone, and the existing tests must still pass.\n\n"
    "`tests` are new files, beside the existing tests and in their style, which `test_command` finds. They fail before "
    "the solution and pass after it. They check behaviour through public names, with edge cases, so that every right "
    "solution passes and a partial one fails. They use no network, clock or randomness, and no new package."
)
_QUIET_OPTIONS = re.compile(r" --(assert=plain|tb=no)\b")  # These hide from the writer why a test fails.
_CHECK = re.compile(r"assert|raises|warns|expect|fail")
# On pytest's command line, @ starts a file of further arguments, and [ the parameters of a test.
_RUNNABLE_PATH = re.compile(r"\w[\w./-]*")
_BAD_TESTS = "the tests are misplaced"
_BAD_SOLUTION = "the reference changes the wrong files"


@dataclass(frozen=True)
class GrowingTask:
    """A task so far. Its `row` has no lists of tests until `finished`."""

    workshop: Workshop
    row: Row
    start: Tree  # as the policy will find the repository
    solved: Tree  # with the reference so far
    tested: Tree  # with the hidden tests too
    passing: list[str]  # the tests that pass with the reference, and must go on passing
    new_files: tuple[str, ...] = ()  # the test files of the last change
    new_tests: tuple[str, ...] = ()  # the tests in those
    new_failures: tuple[str, ...] = ()  # those of them that fail without the last change

    async def with_change(
        self, tests: Sequence[NewFile], solution: Sequence[Edit], outdated: Collection[str] = ()
    ) -> "GrowingTask":
        """Return the task with further tests and their solution. Raise Flaw unless running them bears that out.

        `outdated` are earlier tests that the change may break.
        """
        files = await self._test_files(tests)
        solved = await self.edited(solution, also_hidden=files)
        added_tests = await self.solved.patch_to(await self.solved.with_files(files))
        row = self.row | {
            "test_patch": self.row["test_patch"] + added_tests,
            "test_command": self._command_with(list(files)),
            "reference_patch": await self.start.patch_to(solved),
        }
        tested = await solved.with_patch(row["test_patch"])
        if not tested:
            raise Flaw(_BAD_SOLUTION, "A file of the solution has the path of a folder of tests, or the reverse.")
        grown = replace(self, row=row, solved=solved, tested=tested, new_files=tuple(files))

        after = await grown.run(solved)
        new_tests = _new_passes(after, list(files), self.language)
        broken = [test for test in self.passing if test not in after.passed and test not in outdated]
        if broken:
            raise Flaw("the reference breaks earlier tests", f"These no longer pass: {listed(broken)}.", after.output)
        before = await grown.run_new_tests(self.solved)
        if not before.has_ended:
            raise Flaw("the tests do not end", "Without the solution, the new tests come to no end.", before.output)
        new_failures = tuple(test for test in new_tests if test not in before.passed)
        if not new_failures:
            raise Flaw("no test fails before", "Every new test passes without the solution too.", before.output)
        passing = [test for test in self.passing if test in after.passed] + new_tests
        return replace(grown, passing=passing, new_tests=tuple(new_tests), new_failures=new_failures)

    async def edited(self, edits: Sequence[Edit], also_hidden: Collection[str] = ()) -> Tree:
        """Return the solved tree with these edits. Raise Flaw if the verifier would leave one of them out."""
        tree = await with_edits(self.solved, edits)
        changed = await self.solved.paths_changed_in(tree)
        if not changed:
            raise Flaw("an edit does not apply", "The edits change nothing.")
        hidden = {*also_hidden, *await self.solved.paths_changed_in(self.tested)}
        left_out = [path for path in changed if path in hidden or self._is_protected(path)]
        if left_out:
            raise Flaw(_BAD_SOLUTION, f"Edits may not change tests or their settings, such as {listed(left_out)}.")
        await self._require_not_ignored([path for path in changed if path not in self.start.entries], _BAD_SOLUTION)
        return tree

    async def run(self, tree: Tree, command: str | None = None) -> TestRun:
        """Run the task's tests in a new sandbox, on a version of the source."""
        row = self.row
        async with checkout.checked_out(
            self.workshop,
            row["repository"],
            [row["test_patch"], await self.start.patch_to(tree)],
            row.get("base_commit"),
            start_patch=row.get("start_patch", ""),
            remove_paths=row.get("remove_paths", ()),
        ) as sandbox:
            return await checkout.run_suite(sandbox, _QUIET_OPTIONS.sub("", command or row["test_command"]))

    async def run_new_tests(self, tree: Tree) -> TestRun:
        """Run the tests of the last change, and as few others as the test command allows."""
        command = self.row["test_command"]
        if language_of_command(command) and not self._names_test_files(command):
            command = f"{command.rstrip()} {shlex.join(self._runnable(self.new_files))}"
        return await self.run(tree, command)

    async def finished(self, instance_id: str, statement: str, **more_fields: object) -> Row:
        """Return the task's row, with its lists of tests."""
        fields = {"instance_id": instance_id, "problem_statement": statement, **self.row, **more_fields}
        row = await checkout.with_test_lists(self.workshop, fields)
        unsteady = set(self.passing).difference(row["fail_to_pass"], row["pass_to_pass"])
        if unsteady:
            raise Rejected("a test is flaky", f"These passed once and then failed: {listed(sorted(unsteady))}.")
        # A test that an extended task had left out of its lists, perhaps as too strict, stays out.
        kept = set(self.passing)
        return row | {name: [test for test in row[name] if test in kept] for name in ("fail_to_pass", "pass_to_pass")}

    @property
    def language(self) -> Language:
        return language_of_command(self.row["test_command"]) or language_of_files(self.tested.entries)

    def _is_protected(self, path: str) -> bool:
        runner = self.language.runner
        patterns = [*self.workshop.config.agent.env_kwargs["protected"], *runner.protected]
        return runner.is_test_file(path) or any(fnmatch.fnmatchcase(f"/{path}", f"*/{glob}") for glob in patterns)

    def _runnable(self, paths: Collection[str]) -> list[str]:
        return list(filter(self.language.runner.is_test_file, paths))

    def _names_test_files(self, command: str) -> bool:
        return bool(checkout.named_in(command, self._runnable(self.tested.entries)))

    def _command_with(self, new_files: list[str]) -> str:
        """Return the test command. One that runs only the files which it names gets the new ones too."""
        command: str = self.row["test_command"]
        if language_of_command(command) and self._names_test_files(command):
            return f"{command.rstrip()} {shlex.join(self._runnable(new_files))}"
        return command

    async def _test_files(self, tests: Sequence[NewFile]) -> dict[str, str]:
        """Return the new files' texts. None may be source code, which the policy would have to do without."""
        files = texts_by_path(tests, taken={*self.start.entries, *self.tested.entries})
        runnable = self._runnable(files)
        example = self.language.test_path("tests", "NAME")
        if not runnable:
            raise Flaw(_BAD_TESTS, f"None of `tests` is named like a file of tests, such as {example}.")
        strays = [path for path in files if path not in runnable and not is_in_test_folder(path)]
        if strays:
            raise Flaw(_BAD_TESTS, f"A file of `tests` must be named like {example}, unlike {listed(strays)}.")
        for path in runnable:
            if not _RUNNABLE_PATH.fullmatch(path):
                raise Flaw(_BAD_TESTS, f"The path {path} may have only letters, digits, `_`, `-`, `.` and `/`.")
            # Such a file would still fail before the solution, merely because a name is missing.
            if not _CHECK.search(files[path]):
                raise Flaw("the tests assert nothing", f"{path} has no assertion, so any solution would pass.")
        await self._require_not_ignored(list(files), _BAD_TESTS)
        return files

    async def _require_not_ignored(self, paths: list[str], stage: str) -> None:
        ignored = await self.start.ignored_among(paths)
        if ignored:
            raise Flaw(stage, f"The repository's .gitignore names {listed(ignored)}. Choose another path.")


@contextlib.asynccontextmanager
async def growing_task(workshop: Workshop, row: Row, required: Sequence[str] = ()) -> AsyncIterator[GrowingTask]:
    """Yield a task that starts from a row's repository, and from its tests and reference if it has any.

    `required` are the tests to keep. Without any, all are kept that pass.
    """
    test_patch = row.get("test_patch", "")
    row = row | {"test_patch": test_patch.removesuffix("\n") + "\n" if test_patch.strip() else ""}
    async with workshop.new_sandbox() as sandbox:
        await sandbox.copy_in(workshop.out / row["repository"])
        tree_id = await scrub_repository(
            sandbox,
            row.get("base_commit"),
            keeps_untracked=False,
            start_patch=row.get("start_patch", ""),
            remove_paths=row.get("remove_paths", ()),
        )
        start = await Tree.of(sandbox, tree_id)
        solved = await start.with_patch(row.get("reference_patch", ""))
        tested = await solved.with_patch(row["test_patch"]) if solved else None
        if not (solved and tested):
            raise Rejected("a patch does not apply", "The task's reference_patch or test_patch does not apply.")
        task = GrowingTask(workshop, row, start, solved, tested, passing=[])
        baseline = await task.run(solved)
        failing = [test for test in required if test not in baseline.passed]
        if failing or not baseline.has_ended:
            cause = f"{listed(failing) or 'the tests'} fail: {baseline.output.strip()[-500:]}"
            raise Rejected("the tests fail to begin with", f"Before the writer has changed anything, {cause}")
        yield replace(task, passing=list(required) or baseline.passed)


async def starting_row(workshop: Workshop) -> Row:
    """Put synth.repo into the output folder, and return the fields that its tasks share.

    Raise UsageError if its tests do not run, before any of the writer's tokens are paid for.
    """
    repository = await checkout.add_repository(workshop)
    command = await checkout.test_command_of(workshop)
    run = await checkout.run_tests(workshop, repository, command)
    if not run.has_ended:
        raise UsageError(f"repo: {run.output}. Give a test_command that runs fewer, or raise agent.tool_timeout_s")
    if run.outcomes and not run.passed:
        raise UsageError(f"repo: none of its tests passes in the sandbox with `{command}`: {run.output[-500:]}")
    return {"repository": repository, "test_command": command}


def tests_named(names: Collection[str], tests: Collection[str]) -> list[str]:
    """Return the tests that have one of these names or ids, with all their cases."""
    endings = tuple(f"::{name}" for name in names)
    return [test for test in tests if any(f"::{form}".endswith(endings) for form in (test, test.partition("[")[0]))]


def _new_passes(run: TestRun, files: list[str], language: Language) -> list[str]:
    """Return the tests in the new files. Raise Flaw unless each file of tests has some, and all of them pass."""
    stage = "the reference fails"
    tests = [test for test in run.outcomes if test.partition("::")[0] in files]
    failing = [test for test in tests if run.outcomes[test] != "passed"]
    if failing:
        raise Flaw(stage, f"With the solution, these fail or are skipped: {listed(failing)}.", run.output)
    files_with_tests = {test.partition("::")[0] for test in tests}
    silent = [path for path in files if language.runner.is_test_file(path) and path not in files_with_tests]
    if silent:
        raise Flaw(stage, f"With the solution, no test of {listed(silent)} ran.", run.output)
    return tests
