"""Tests a patch in a sandbox of its own, and decides whether it passes."""

import glob
import shlex
from dataclasses import dataclass
from xml.etree import ElementTree

from verl_lite import InfraError, Sandbox
from verl_lite.guard import Guard, GuardedRun, is_test_file

from .repository import check_out
from .rows import RepositoryRow

_REPORT, _STARTED = ".git/report.xml", ".git/started.log"


@dataclass(frozen=True)
class Run:
    """`tests` says of each test in pytest's report whether it passed, failed or was skipped."""

    result: GuardedRun
    tests: dict[str, str] | None = None
    owes_report: bool = False  # pytest ran and was to write ours, so its absence shows an early exit

    def passes(self, test: str) -> bool:
        """The code under test can write the report, so the guard must have seen the test end too.

        tests/test_a.py::Case::test_b[1] is tests.test_a.Case.test_b[1] in the report.
        """
        path, bracket, parameters = test.partition("[")
        name = path.replace(".py::", "::").replace("::", ".").replace("/", ".") + bracket + parameters
        return (self.tests or {}).get(name) == "passed" and self.result.confirms(test)

    def having(self, outcome: str) -> set[str]:
        return {name for name, own in (self.tests or {}).items() if own == outcome}


class Tester:
    def __init__(self, sandbox: Sandbox, row: RepositoryRow, protected: list[str], prompt: str) -> None:
        self._sandbox, self._row, self._protected, self._prompt = sandbox, row, protected, prompt
        self._listed = row.fail_to_pass + row.pass_to_pass
        self._unpatched: Run | None = None

    async def failure_of(self, patch: bytes) -> str | None:
        """Why the patch does not pass, if so."""
        run = await self._run(patch)
        if run is None:
            return "the patch does not apply beside the hidden tests"
        if run.result.missing:
            await self.unpatched()  # raises unless the patch is to blame
        failure = run.result.failure or await self._reported_failure(run)
        return failure or await run.result.doubt(self._untouched, all_pass=not self._listed)

    async def unpatched(self) -> Run:
        self._unpatched = self._unpatched or await self._run(b"")
        assert self._unpatched
        line = self._unpatched.result.missing
        if line:
            raise InfraError(f"test_command needs a program that is not installed: {line:.200}")
        return self._unpatched

    async def _untouched(self) -> GuardedRun:
        return (await self.unpatched()).result

    async def _reported_failure(self, run: Run) -> str | None:
        if run.tests is None and run.owes_report:
            return f"pytest ended without a report, with exit code {run.result.exit_code}"
        if self._listed:
            return next((f"{test} does not pass" for test in self._listed if not run.passes(test)), None)
        if run.having("failed"):
            return f"{min(run.having('failed'))} does not pass"
        if run.result.exit_code:
            return f"the tests exit with code {run.result.exit_code}"
        if run.having("skipped"):  # code under test can skip the test that calls it
            before = await self.unpatched()
            dodged = run.having("skipped") & (before.having("failed") | before.having("passed"))
            if dodged:
                return f"the patch makes {min(dodged)} skip"
            if not run.having("passed") - before.having("passed"):
                return "tests are skipped, and none passes that did not before"
        return "no test ran" if run.tests is not None and not run.having("passed") else None

    async def _run(self, patch: bytes) -> Run | None:
        """None if the patch does not apply."""
        row = self._row
        async with self._sandbox.fresh() as clean:
            await check_out(clean, row)
            hidden = await self._add_tests(clean)
            tests = {path: await clean.read_file(path) for path in await self._python_tests(clean, hidden)}
            guard = await Guard.before_work(clean, [row.test_command, row.test_patch], self._prompt)

            # The files of the tests, and protected ones, keep none of the patch.
            kept = [folder + name for name in self._protected for folder in ("", "*/")]
            kept += map(glob.escape, [*hidden, *tests])
            apply = ["git", "apply", *(f"--exclude={pattern}" for pattern in kept)]
            if patch and (await clean.run(apply, stdin=patch)).exit_code:
                return None

            options = f" --junitxml='{clean.workdir}/{_REPORT}' --log-file='{clean.workdir}/{_STARTED}'"
            command = f'export PYTEST_ADDOPTS="${{PYTEST_ADDOPTS:-}}"{shlex.quote(options)}\n{row.test_command}'
            result = await guard.run_command(
                command, tests, watched=hidden, scratch=f"{clean.workdir}/.git", timeout_s=row.verifier_timeout_sec
            )
            has_run = "pytest" in row.test_command or not (await clean.run(["test", "-e", _STARTED])).exit_code
            owes_report = bool(row.fail_to_pass) or (has_run and "--junit" not in row.test_command + row.test_patch)
            return Run(result, await _read_report(clean), owes_report)

    async def _add_tests(self, sandbox: Sandbox) -> list[str]:
        """Returns the paths that test_patch touches."""
        patch = self._row.test_patch
        if not patch.strip():
            return []
        result = await sandbox.run(
            "git apply --numstat -z --apply 2>.git/errors", stdin=patch.removesuffix("\n") + "\n"
        )
        if result.exit_code:
            raise InfraError(f"test_patch does not apply: {(await sandbox.run('cat .git/errors')).output[-500:]}")
        return [entry.split("\t", 2)[-1] for entry in result.output.split("\0") if entry]

    async def _python_tests(self, sandbox: Sandbox, hidden: list[str]) -> list[str]:
        """The files that decide: those of the listed tests, or else the hidden ones, or else all."""
        listing = await sandbox.run("git ls-files -z --deleted -- '*.py'")
        deleted = set(listing.output.split("\0"))
        listing = await sandbox.run("git ls-files -z --cached --others --exclude-standard -- '*.py'")
        files = sorted({*listing.output.split("\0"), *hidden} - deleted)
        if self._listed:
            # Not the id of a doctest, whose file is the code itself. An id may start in a subfolder.
            ids = [test.partition("[")[0].split("::") for test in self._listed]
            endings = tuple({f"/{parts[0]}" for parts in ids if parts[-1].startswith("test") and "." not in parts[-1]})
            return [path for path in files if f"/{path}".endswith(endings)]
        every = list(filter(is_test_file, files))
        return [path for path in every if path in hidden] or every


async def _read_report(sandbox: Sandbox) -> dict[str, str] | None:
    try:
        cases = ElementTree.fromstring(await sandbox.read_file(_REPORT)).iter("testcase")
    except (OSError, ValueError, LookupError, ElementTree.ParseError):
        return None
    tests: dict[str, str] = {}
    for case in cases:
        name, marks = f"{case.get('classname')}.{case.get('name')}", {child.tag for child in case}
        # A test that pytest.exit cut short has no name. One whose teardown failed appears twice.
        has_failed = marks & {"failure", "error"} or not case.get("name") or tests.get(name) == "failed"
        tests[name] = "failed" if has_failed else "skipped" if "skipped" in marks else "passed"
    return tests
