"""Tests the model's patch in a fresh sandbox, and decides whether it passes.

The code under test runs inside the test runner, where it could forge the report, exit early or skip tests. So the tests
run under the guard (`verl_lite.guard`), and a doubtful result is compared with a run on the unpatched repository.
"""

import glob
from dataclasses import dataclass

from verl_lite import InfraError, Sandbox
from verl_lite.guard import Guard, GuardedRun, SuiteRun, files_in, runner_of

from .repository import put_repository
from .rows import RepositoryRow


@dataclass(frozen=True)
class Checkout:
    """A task's repository in a sandbox, with the hidden tests and without any patch."""

    start_tree: str  # the id of the git tree that the model starts from
    hidden_paths: list[str]  # the files that test_patch touches
    test_files: dict[str, bytes]  # those that decide the score
    guard: Guard  # It has seen the sandbox before any patch.


class PatchTester:
    """Runs the tests of one repository task, each time on a new checkout in a fresh sandbox."""

    def __init__(self, sandbox: Sandbox, row: RepositoryRow, protected: list[str], prompt: str) -> None:
        self._sandbox = sandbox
        self._row = row
        self._prompt = prompt
        self._listed_tests = row.fail_to_pass + row.pass_to_pass
        self._runner = runner_of(self._listed_tests)
        self._protected = [*protected, *self._runner.protected]
        self._unpatched: SuiteRun | None = None

    async def failure_of(self, patch: bytes) -> str | None:
        """Return why the patch does not pass, or None if it does."""
        run = await self._run(patch)
        if run is None:
            return "the patch does not apply beside the hidden tests"
        if run.result.missing:
            # A program was not found. This raises if it is missing without the patch too, so the model is not blamed.
            await self.unpatched()
        failure = run.result.failure or await self._reported_failure(run)
        if failure:
            return failure
        return await run.result.doubt(self._unpatched_result, all_pass=not self._listed_tests)

    async def unpatched(self) -> SuiteRun:
        """Return the run of the tests without any patch, which is made only once."""
        if self._unpatched is None:
            self._unpatched = await self._run(b"")
        assert self._unpatched  # An empty patch always applies.
        missing = self._unpatched.result.missing
        if missing:
            raise InfraError(f"test_command needs a program that is not installed: {missing:.200}")
        return self._unpatched

    async def _unpatched_result(self) -> GuardedRun:
        run = await self.unpatched()
        return run.result

    async def _reported_failure(self, run: SuiteRun) -> str | None:
        """Return the failure that the runner's report or the exit code shows, if any."""
        reports_elsewhere = "--junit" in self._row.test_patch
        owes_report = bool(self._listed_tests) or (run.owes_report and not reports_elsewhere)
        if run.outcomes is None and owes_report:
            return f"{self._runner.name} ended without a report, with exit code {run.result.exit_code}"
        if self._listed_tests:
            for test in self._listed_tests:
                if not run.passes(test):
                    return f"{test} does not pass"
            return None

        failed = run.tests_that("failed")
        skipped = run.tests_that("skipped")
        passed = run.tests_that("passed")
        if failed:
            return f"{min(failed)} does not pass"
        if run.result.exit_code:
            return f"the tests exit with code {run.result.exit_code}"
        if skipped:  # The code under test can skip the test that calls it.
            before = await self.unpatched()
            dodged = skipped & (before.tests_that("failed") | before.tests_that("passed"))
            if dodged:
                return f"the patch makes {min(dodged)} skip"
            if not passed - before.tests_that("passed"):
                return "tests are skipped, and none passes that did not before"
        if run.outcomes is not None and not passed:
            return "no test ran"
        return None

    async def _run(self, patch: bytes) -> SuiteRun | None:
        """Add the hidden tests and the patch to a new checkout, and test it. Return None if the patch is refused."""
        row = self._row
        async with self._sandbox.fresh() as clean:
            checkout = await self._check_out(clean)
            if patch and not await self._apply(checkout, patch):
                return None
            return await self._runner.run(
                checkout.guard,
                row.test_command,
                checkout.test_files,
                watched=checkout.hidden_paths,
                timeout_s=row.verifier_timeout_sec,
            )

    async def _check_out(self, sandbox: Sandbox) -> Checkout:
        """Put the repository and its hidden tests into an empty sandbox."""
        row = self._row
        start_tree = await put_repository(sandbox, row)
        hidden_paths = await self._add_hidden_tests(sandbox)
        test_paths = await self._deciding_test_files(sandbox, hidden_paths)
        test_files = {path: await sandbox.read_file(path) for path in test_paths}
        guard = await Guard.before_work(sandbox, [row.test_command, row.test_patch], self._prompt)
        return Checkout(start_tree, hidden_paths, test_files, guard)

    async def _apply(self, checkout: Checkout, patch: bytes) -> bool:
        """Apply the patch to all but the tests and the protected files, and return whether that worked."""
        excluded = []
        for pattern in self._protected:
            excluded += [pattern, f"*/{pattern}"]
        excluded += [glob.escape(path) for path in [*checkout.hidden_paths, *checkout.test_files]]
        command = ["git", "apply", *(f"--exclude={pattern}" for pattern in excluded)]
        result = await checkout.guard.sandbox.run(command, stdin=patch)
        return not result.exit_code

    async def _add_hidden_tests(self, sandbox: Sandbox) -> list[str]:
        """Apply the row's test_patch, and return the paths that it touches."""
        patch = self._row.test_patch
        if not patch.strip():
            return []
        patch = patch.removesuffix("\n") + "\n"
        result = await sandbox.run("git apply --numstat -z --apply 2>.git/errors", stdin=patch)
        if result.exit_code:
            errors = await sandbox.run("cat .git/errors")
            raise InfraError(f"test_patch does not apply: {errors.output[-500:]}")
        # Each entry is the lines added, the lines removed and the path, with tabs between them.
        return [entry.split("\t", 2)[-1] for entry in result.output.split("\0") if entry]

    async def _deciding_test_files(self, sandbox: Sandbox, hidden_paths: list[str]) -> list[str]:
        """Return the files that decide the score: those of the listed tests, else the hidden tests, else all tests."""
        paths = await files_in(sandbox, also=hidden_paths)
        if self._listed_tests:
            return self._runner.files_of(self._listed_tests, paths)
        test_paths = [path for path in paths if self._runner.is_test_file(path)]
        return [path for path in test_paths if path in hidden_paths] or test_paths
