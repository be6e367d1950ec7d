"""Tests a patch in a sandbox of its own, and decides whether it passes."""

import glob
import re
from dataclasses import dataclass
from xml.etree import ElementTree

from verl_lite import CommandResult, InfraError, Sandbox

from .repository import check_out
from .rows import RepositoryRow

_REPORT, _STARTED = ".git/report.xml", ".git/started.log"
_RUN = 'export PYTEST_ADDOPTS="${PYTEST_ADDOPTS:-} $1"; exec "$(command -v bash || echo sh)" -c "$2"'


@dataclass(frozen=True)
class Run:
    """`tests` says of each test in pytest's report whether it passed, failed or was skipped."""

    result: CommandResult
    tests: dict[str, str] | None = None
    owes_report: bool = False  # pytest ran and was to write ours, so its absence shows an early exit

    def passes(self, test: str) -> bool:
        """tests/test_a.py::Case::test_b[1] is tests.test_a.Case.test_b[1] in the report."""
        path, bracket, parameters = test.partition("[")
        name = path.replace(".py::", "::").replace("::", ".").replace("/", ".") + bracket + parameters
        return (self.tests or {}).get(name) == "passed"

    def having(self, outcome: str) -> set[str]:
        return {name for name, own in (self.tests or {}).items() if own == outcome}

    def missing_program(self) -> str | None:
        pattern = r".*not found" if self.result.exit_code == 127 else r".*: No module named pytest$"
        found = self.result.exit_code and re.search(f"^{pattern}", self.result.output[-2000:], re.MULTILINE)
        return found[0] if found else None


@dataclass(frozen=True)
class Tester:
    sandbox: Sandbox
    row: RepositoryRow
    protected: list[str]

    async def failure_of(self, patch: bytes) -> str | None:
        """Why the patch does not pass, if so."""
        if (run := await self._run(patch)) is None:
            return "the patch does not apply beside the hidden tests"
        if run.missing_program():
            await self.unpatched()  # raises unless the patch is to blame
        if run.result.limit:
            return f"the tests ran over the {run.result.limit} limit"
        if run.tests is None and run.owes_report:
            return f"pytest ended without a report, with exit code {run.result.exit_code}"
        if listed := self.row.fail_to_pass + self.row.pass_to_pass:
            return next((f"{test} does not pass" for test in listed if not run.passes(test)), None)
        if failed := run.having("failed"):
            return f"{min(failed)} does not pass"
        if run.result.exit_code:
            return f"the tests exit with code {run.result.exit_code}"
        if skipped := run.having("skipped"):  # code under test can skip the test that calls it
            before = await self.unpatched()
            if dodged := skipped & (before.having("failed") | before.having("passed")):
                return f"the patch makes {min(dodged)} skip"
            if not run.having("passed") - before.having("passed"):
                return "tests are skipped, and none passes that did not before"
        return "no test ran" if run.tests is not None and not run.having("passed") else None

    async def unpatched(self) -> Run:
        run = await self._run(b"")
        assert run
        if line := run.missing_program():
            raise InfraError(f"test_command needs a program that is not installed: {line:.200}")
        return run

    async def _run(self, patch: bytes) -> Run | None:
        row = self.row
        async with self.sandbox.fresh() as clean:
            await check_out(clean, row)
            # The files of the hidden tests, and protected ones, keep none of the patch.
            kept = [folder + name for name in self.protected for folder in ("", "*/")] + await self._add_tests(clean)
            command = ["git", "apply", *(f"--exclude={pattern}" for pattern in kept)]
            if patch and (await clean.run(command, stdin=patch)).exit_code:
                return None
            options = f"--junitxml='{clean.workdir}/{_REPORT}' --log-file='{clean.workdir}/{_STARTED}'"
            command = ["sh", "-c", _RUN, "sh", options, row.test_command]
            result = await clean.run(command, timeout_s=row.verifier_timeout_sec)
            has_run = "pytest" in row.test_command or not (await clean.run(["test", "-e", _STARTED])).exit_code
            owes_report = bool(row.fail_to_pass) or (has_run and "--junit" not in row.test_command + row.test_patch)
            return Run(result, await _read_report(clean), owes_report)

    async def _add_tests(self, sandbox: Sandbox) -> list[str]:
        """Returns a pattern for each of their files."""
        if not (patch := self.row.test_patch).strip():
            return []
        result = await sandbox.run(
            "git apply --numstat -z --apply 2>.git/errors", stdin=patch.removesuffix("\n") + "\n"
        )
        if result.exit_code:
            raise InfraError(f"test_patch does not apply: {(await sandbox.run('cat .git/errors')).output[-500:]}")
        return [glob.escape(entry.split("\t", 2)[-1]) for entry in result.output.split("\0") if entry]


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
