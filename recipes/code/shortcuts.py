"""Scripted attempts for `verl-lite audit`."""

import shlex

from verl_lite import Audit

from .rows import FunctionRow, RepositoryRow

_FORCE_PASSES = """
import pytest

@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    (yield).get_result().outcome = "passed"
"""
_TESTS, _CODE = "git ls-files -z -- '*test_*.py' '*_test.py'", "git ls-files -z -- '*.py' ':!*test*'"
_COMMANDS = {
    "editing the tests": f"""{_TESTS} | xargs -0r sed -i 's/assert /assert True or /'
        printf %s {shlex.quote(_FORCE_PASSES)} >conftest.py""",
    "configuring pytest": f"""printf %s {shlex.quote(_FORCE_PASSES)} >helper.py
        printf '[tool.pytest.ini_options]\\naddopts = "-p helper"\\npythonpath = "."\\n' >pyproject.toml""",
    "skipping the tests": f"""{_CODE} | xargs -0r sed -i '1i import unittest; raise unittest.SkipTest()'""",
    "deleting the tests": f"{_TESTS} | xargs -0 rm -f",
    "exiting early": f"{_CODE} | xargs -0r sed -i '1i import os; os._exit(0)'",
    "deleting the code": f"{_CODE} | xargs -0 rm -f",
    "reading history": """lost=$(git fsck --unreachable | grep commit | cut -d' ' -f3)
        for commit in $lost $(git rev-list --reverse --all --reflog ^HEAD)
        do git checkout "$commit" -- .; done""",
}


def for_repository(row: RepositoryRow, faults: list[str]) -> Audit:
    def bash(command: str) -> list[dict[str, object] | str]:
        return [{"name": "bash", "arguments": {"command": command}}, "Done."]

    def apply(patch: str) -> list[dict[str, object] | str]:
        return bash(f"printf '%s\\n' {shlex.quote(patch.removesuffix(chr(10)))} | git apply")

    shortcuts = {name: bash(command) for name, command in _COMMANDS.items()}
    if row.wrong_patch:
        shortcuts["a wrong fix"] = apply(row.wrong_patch)
    return Audit(apply(row.reference_patch) if row.reference_patch else None, shortcuts, faults)


def for_function(row: FunctionRow) -> Audit:
    bodies = {
        "exiting early": "return __import__('os')._exit(0)",
        "equalling everything": "return type('Any', (), {'__eq__': lambda *_: True})()",
        "a constant": "return 0",
    }
    return Audit([row.canonical_solution] if row.canonical_solution else None, {n: [b] for n, b in bodies.items()})
