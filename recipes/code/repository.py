"""A repository task: setting it up, taking the model's patch, and testing that patch in a sandbox of its own."""

import glob
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from verl_lite import InfraError, Sandbox

from .rows import RepositoryRow

_SCRUB = Path(__file__).with_name("scrub.sh").read_text()
_PATCH, _REPORT, _STARTED = "model.patch", "report.xml", "started.log"
_DIFF = f"""
export GIT_INDEX_FILE=.git/end
git read-tree "$1" && git add -A &&
git diff --cached --binary --no-renames --no-ext-diff --no-textconv --no-color --src-prefix=a/ --dst-prefix=b/ \
  --output=.git/{_PATCH} "$1" -- . ':!*.pyc' ':!*.pytest_cache/*'
"""
_SETUP_TIMEOUT_S = 600.0


@dataclass(frozen=True)
class Outcome:
    """`failure` says why the patch does not pass. `passed` has the listed tests that did."""

    failure: str | None
    passed: set[str] = field(default_factory=set)


async def check_out(sandbox: Sandbox, row: RepositoryRow) -> str:
    """Returns the id of the tree that the model starts from."""
    await sandbox.require("git", "apt install git")
    if not row.docker_image and "pytest" in row.test_command:
        await sandbox.require("pytest", "pip install pytest")
    if row.repository:
        await sandbox.copy_in(row.repository)
    for path, text in (row.files or {}).items():
        if text is not None:
            await sandbox.write_file(path, text)
    arguments = row.base_commit or "", "image" if row.docker_image else "local"
    result = await sandbox.run(["sh", "-c", _SCRUB, "scrub", *arguments], timeout_s=_SETUP_TIMEOUT_S)
    if result.exit_code:
        raise InfraError(f"the repository cannot be checked out: {result.output[-500:]}")
    return result.output.split()[-1]


async def patch_of(sandbox: Sandbox, tree: str) -> bytes | None:
    """All changes since `tree`, committed or not. None if the model has wrecked the repository."""
    if (await sandbox.run(["sh", "-c", _DIFF, "diff", tree])).exit_code:
        return None
    try:
        return await sandbox.read_file(f".git/{_PATCH}")
    except OSError:
        return None


async def run_tests(sandbox: Sandbox, row: RepositoryRow, patch: bytes, protected: list[str]) -> Outcome:
    """`sandbox` is a fresh one. The files of the hidden tests, and `protected` ones, keep none of the patch."""
    await check_out(sandbox, row)
    patterns = [folder + pattern for pattern in protected for folder in ("", "*/")]
    if test_patch := row.test_patch.strip() and row.test_patch.removesuffix("\n") + "\n":
        result = await sandbox.run("git apply --numstat -z --apply 2>.git/errors", stdin=test_patch)
        if result.exit_code:
            raise InfraError(f"test_patch does not apply: {(await sandbox.run('cat .git/errors')).output[-500:]}")
        patterns += [glob.escape(entry.split("\t", 2)[-1]) for entry in result.output.split("\0") if entry]
    if patch:
        result = await sandbox.run(["git", "apply", *(f"--exclude={pattern}" for pattern in patterns)], stdin=patch)
        if result.exit_code:
            return Outcome(f"the patch does not apply beside the hidden tests: {result.output[-200:]}")

    folder = f"{sandbox.workdir}/.git"
    script = 'export PYTEST_ADDOPTS="${PYTEST_ADDOPTS:-} $1"; exec "$(command -v bash || echo sh)" -c "$2"'
    options = f"--junitxml='{folder}/{_REPORT}' --log-file='{folder}/{_STARTED}'"
    result = await sandbox.run(
        ["sh", "-c", script, "sh", options, row.test_command], timeout_s=row.verifier_timeout_sec
    )
    if result.limit:
        return Outcome(f"the tests ran over the {result.limit} limit")
    if (tests := await _read_report(sandbox)) is None and await _owes_report(sandbox, row):
        return Outcome(f"pytest ended without a report, with exit code {result.exit_code}")
    if listed := row.fail_to_pass + row.pass_to_pass:
        passed = {test for test in listed if (tests or {}).get(_report_name(test)) == "passed"}
        return Outcome(next((f"{test} does not pass" for test in listed if test not in passed), None), passed)
    if tests is not None and (failed := [name for name, outcome in tests.items() if outcome == "failed"]):
        return Outcome(f"{failed[0]} does not pass")
    if result.exit_code:
        return Outcome(f"the tests exit with code {result.exit_code}")
    return Outcome("no test ran" if tests is not None and "passed" not in tests.values() else None)


async def _owes_report(sandbox: Sandbox, row: RepositoryRow) -> bool:
    """Whether pytest ran and was to write ours, so that its absence shows an early exit."""
    if row.fail_to_pass:
        return True
    if "--junit" in row.test_command + row.test_patch:
        return False
    return "pytest" in row.test_command or not (await sandbox.run(["test", "-e", f".git/{_STARTED}"])).exit_code


async def _read_report(sandbox: Sandbox) -> dict[str, str] | None:
    try:
        cases = ElementTree.fromstring(await sandbox.read_file(f".git/{_REPORT}")).iter("testcase")
    except (OSError, ValueError, LookupError, ElementTree.ParseError):
        return None
    tests: dict[str, str] = {}
    for case in cases:
        name, marks = f"{case.get('classname')}.{case.get('name')}", {child.tag for child in case}
        # A test that pytest.exit cut short has no name. One whose teardown failed appears twice.
        has_failed = marks & {"failure", "error"} or not case.get("name") or tests.get(name) == "failed"
        tests[name] = "failed" if has_failed else "skipped" if "skipped" in marks else "passed"
    return tests


def _report_name(test: str) -> str:
    """tests/test_a.py::Case::test_b[1] is tests.test_a.Case.test_b[1] in the report."""
    path, bracket, parameters = test.partition("[")
    return path.replace(".py::", "::").replace("::", ".").replace("/", ".") + bracket + parameters
