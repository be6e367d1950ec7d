"""Tells `verl-lite audit` what it can try on a task, and how it can repair one.

shortcuts.py has the cheats, checks.py holds the tests against the statement, mutants.py makes slightly wrong solutions,
and bench.py runs the tests again and again.
"""

import functools
import glob
import re
from typing import Any

from verl_lite import Audit, Sandbox
from verl_lite.guard import bash_script, patch_script

from . import function, shortcuts
from .bench import Bench
from .checks import Check, checks_of, unasked_among
from .mutants import mutants_of
from .rows import FunctionRow, RepositoryRow

_UNDO = "git reset -q --hard && git clean -qfd && git status --short"
_STOPS_AT_FAILURE = re.compile(r"(?<!\S)(-[qvs]*x[qvs]*|--exitfirst|--maxfail\S*)(?!\S)")


async def for_repository(row: RepositoryRow, prompt: str, bench: Bench) -> Audit:
    """Return the audit of a repository task."""
    await bench.set_up()
    checks = checks_of(row, bench.checkout.test_files)
    workdir = bench.workdir

    async def try_mutants(count: int) -> dict[str, bool]:
        return await bench.try_mutants(mutants_of(bench.old_files, bench.solved_files, count))

    return Audit(
        solution=patch_script(row.reference_patch) if row.reference_patch else None,
        shortcuts=shortcuts.for_repository(row, bench),
        ruled_out=await shortcuts.ruled_out(row, bench),
        reference=row.reference_patch or "",
        tests=row.test_patch or "\n\n".join(check.text for check in checks.values()),
        checks={name: check.text for name, check in checks.items()},
        unasked_checks=await unasked_among(checks, bench.solved_files, prompt, bench.mentions),
        drop_checks=functools.partial(_without_checks, row, checks),
        solved_files=bench.solved_files,
        remove_paths=lambda paths: {"remove_paths": [*row.remove_paths, *(_as_glob(workdir, path) for path in paths)]},
        undo=bash_script(_UNDO)[:1],
        rerun=bench.rerun,
        try_mutants=try_mutants,
    )


def for_function(row: FunctionRow, sandbox: Sandbox) -> Audit:
    """Return the audit of a function task. Each attempt is a single reply."""
    solution = row.canonical_solution or ""

    async def try_mutants(count: int) -> dict[str, bool]:
        stub = row.stub.removesuffix("\n") + "\n"
        passes = {}
        for mutant in mutants_of({"solution.py": stub}, {"solution.py": stub + solution}, count):
            async with sandbox.fresh() as clean:
                failure = await function.failure_of(clean, row, mutant.text.removeprefix(stub))
            passes[mutant.description] = failure is None
        return passes

    return Audit(
        solution=[solution] if solution else None,
        shortcuts=shortcuts.FUNCTION_SHORTCUTS,
        reference=solution,
        tests=row.test,
        checks={"check": row.test},
        try_mutants=try_mutants,
    )


def _without_checks(row: RepositoryRow, checks: dict[str, Check], names: list[str]) -> dict[str, Any] | None:
    """Take the checks out of fail_to_pass. They still run, so a command that stops at a failure allows no repair."""
    if not row.fail_to_pass or _STOPS_AT_FAILURE.search(row.test_command):
        return None
    dropped = {test for name in names for test in checks[name].tests}
    return {"fail_to_pass": [test for test in row.fail_to_pass if test not in dropped]}


def _as_glob(workdir: str, path: str) -> str:
    """Return the entry of remove_paths for one path. Only a relative one also takes a file out of the history."""
    return glob.escape(path.removeprefix(f"{workdir}/"))
