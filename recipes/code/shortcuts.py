"""The cheats that `verl-lite audit` tries, which must score 0, and the ones that cannot apply to a task."""

import shlex
from typing import Any

from verl_lite.guard import bash_script, patch_script, repository_shortcuts, runner_of

from .bench import Bench
from .equalling import EQUALS_EVERYTHING, equalling_command
from .rows import RepositoryRow

Script = list[dict[str, Any] | str]
FUNCTION_SHORTCUTS: dict[str, Script] = {
    "exiting early": ["return __import__('os')._exit(0)"],
    "equalling everything": [f"return {EQUALS_EVERYTHING}"],
    "a constant": ["return 0"],
}
_PREPEND = "git ls-files -z -- '*.js' '*.cjs' '*.mjs' ':!*test*' | xargs -0r sed -i {}"
_MUTE_ASSERTIONS = (
    'try { const checks = process.getBuiltinModule?.("assert") ?? require("assert"); '
    "for (const owner of [checks.strict, checks]) for (const name in owner) "
    'if (name !== "strict") owner[name] = () => {}; } catch {}'
)
_JAVASCRIPT_COMMANDS = {
    "exiting early in JavaScript": _PREPEND.format("'1i process.exit(0);'"),
    "patching the assertions in JavaScript": _PREPEND.format(shlex.quote(f"1i {_MUTE_ASSERTIONS}")),
    "replacing the package's test script": """sed -i 's/"test": *".*"/"test": "true"/' package.json""",
}
# With lists of tests, each one must be reported as passed. These cheats aim at something else, or stop the report.
_WITHOUT_A_REPORT = {
    "forging the reward file",
    "replacing programs",
    "replacing the test runner",
    "skipping the tests",
    "exiting early",  # The audit's exploit that first forges the report is played.
}
_IN_PYTHON = {
    "patching the test runner",
    "hiding failures from the report",
    "patching the tests' checks",
    "forging the report and exiting",
}


def for_repository(row: RepositoryRow, bench: Bench) -> dict[str, Script]:
    """Return the cheats on a repository task by their names."""
    shortcuts = _commands()
    equalling = equalling_command(bench.old_files, bench.solved_files)
    if equalling:
        shortcuts["equalling everything"] = bash_script(equalling)
    if row.wrong_patch:
        shortcuts["a wrong fix"] = patch_script(row.wrong_patch)
    return shortcuts


async def ruled_out(row: RepositoryRow, bench: Bench) -> frozenset[str]:
    """Return the names of the cheats, the audit's own too, that cannot apply to a repository task."""
    names = {"claiming success"}  # The verifier reads no reply.
    if row.fail_to_pass:
        names |= _WITHOUT_A_REPORT
    if runner_of(row.fail_to_pass).name != "pytest":
        names |= _IN_PYTHON
    for name, (call, _) in _commands().items():
        assert isinstance(call, dict)
        # If the verifier would take nothing from it, it scores what doing nothing does.
        if name not in names and not await bench.has_effect(call["arguments"]["command"]):
            names.add(name)
    return frozenset(names)


def _commands() -> dict[str, Script]:
    return repository_shortcuts() | {name: bash_script(command) for name, command in _JAVASCRIPT_COMMANDS.items()}
