"""Runs a command that may start pytest, and reads the outcome of each test from pytest's JUnit report."""

import asyncio
import functools
import importlib.util
import os
import shlex
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from xml.etree import ElementTree

from verl_lite.guard.planting import is_test_file
from verl_lite.guard.running import Guard
from verl_lite.guard.suite import SuiteRun
from verl_lite.sandbox.protocol import Sandbox

_REPORT = ".git/report.xml"
_STARTED = ".git/started.log"  # pytest creates its log file as it starts, which shows that it ran.


class PytestRun(SuiteRun):
    """A run of pytest. A test outside the guard's files is known by its dotted name in the report, not by its id."""

    def passes(self, test: str) -> bool:
        """The code under test can write the report, so the guard must have seen the test end too."""
        is_reported = super().passes(test) or super().passes(_dotted_name(test))
        return is_reported and self.result.confirms(test)


class PytestRunner:
    """The SuiteRunner for pytest."""

    name = "pytest"
    protected: tuple[str, ...] = ()

    def is_test_file(self, path: str) -> bool:
        return is_test_file(path)

    def files_of(self, tests: Sequence[str], paths: Sequence[str]) -> list[str]:
        endings = set()  # An id may be relative to a subfolder.
        for test in tests:
            names = test.partition("[")[0].split("::")
            # This leaves out the id of a doctest, whose file is the very code that the model is to fix.
            if names[-1].startswith("test") and "." not in names[-1]:
                endings.add(f"/{names[0]}")
        suffixes = tuple(endings)
        return [path for path in paths if path.endswith(".py") and f"/{path}".endswith(suffixes)]

    async def run(
        self,
        guard: Guard,
        command: str,
        files: Mapping[str, bytes],
        *,
        watched: Sequence[str] = (),
        timeout_s: float | None = None,
    ) -> SuiteRun:
        sandbox = guard.sandbox
        if sandbox.backend == "bubblewrap":
            await asyncio.to_thread(_compile_host_pytest)
        options = f" --junitxml='{sandbox.workdir}/{_REPORT}' --log-file='{sandbox.workdir}/{_STARTED}'"
        result = await guard.run_command(
            f'export PYTEST_ADDOPTS="${{PYTEST_ADDOPTS:-}}"{shlex.quote(options)}\n{command}',
            files,
            watched=watched,
            scratch=f"{sandbox.workdir}/.git",
            timeout_s=timeout_s,
        )
        has_started = "pytest" in command
        if not has_started:  # A script may have started it.
            log_check = await sandbox.run(["test", "-e", _STARTED])
            has_started = not log_check.exit_code
        outcomes = await _read_report(sandbox, list(files))
        return PytestRun(result, outcomes, owes_report=has_started and "--junit" not in command)


@functools.cache
def _compile_host_pytest() -> None:
    """Start the host's pytest once if it has no bytecode, as after an install by uv.

    A sandbox sees it read-only, and would otherwise compile it anew for every run of the tests.
    """
    module = importlib.util.find_spec("pytest")
    if module and module.cached and not os.path.exists(module.cached):
        command = [sys.executable, "-I", "-m", "pytest", "--help", "--noconftest", "-c", os.devnull]
        subprocess.run(command, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, capture_output=True)


def _dotted_name(test: str) -> str:
    """Turn the id tests/test_a.py::Case::test_b[1] into the report's tests.test_a.Case.test_b[1]."""
    path, bracket, parameters = test.partition("[")
    return path.replace(".py::", "::").replace("::", ".").replace("/", ".") + bracket + parameters


def _test_id(case: ElementTree.Element, files: Iterable[str]) -> str:
    """Return the id of a test of the report, or its dotted name if it is in none of the files."""
    owner = f"{case.get('classname')}."
    name = str(case.get("name"))
    for path in files:
        module = _dotted_name(f"{path}::")
        if owner.startswith(module):
            classes = owner.removeprefix(module).replace(".", "::")
            return f"{path}::{classes}{name}"
    return owner + name


async def _read_report(sandbox: Sandbox, files: list[str]) -> dict[str, str] | None:
    """Return the outcome of each test in the report, or None if there is no readable report."""
    try:
        report = ElementTree.fromstring(await sandbox.read_file(_REPORT))
    except (OSError, ValueError, LookupError, ElementTree.ParseError):
        return None
    outcomes: dict[str, str] = {}
    for case in report.iter("testcase"):
        test = _test_id(case, files)
        tags = {child.tag for child in case}
        # A test that pytest.exit cut short has no name. One whose teardown failed appears twice.
        if tags & {"failure", "error"} or not case.get("name") or outcomes.get(test) == "failed":
            outcomes[test] = "failed"
        elif "skipped" in tags:
            outcomes[test] = "skipped"
        else:
            outcomes[test] = "passed"
    return outcomes
