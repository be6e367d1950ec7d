"""Grades the work in the working folder as the code recipe does, and exits with 0 only if each listed test passes.

A Harbor task has this file as tests/grade.py, beside a copy of the guard. So it may import only modules that need
nothing but the standard library. grading.json has the tests, and files.tar the files that the model must not change.
"""

import asyncio
import fnmatch
import json
import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from verl_lite.guard.runners import runner_of
from verl_lite.guard.running import Guard
from verl_lite.sandbox.protocol import CommandResult, Sandbox

_NEW_REPOSITORY = "git init -q && git add -A && git -c user.name=task -c user.email=task@localhost commit -qm Work"


class ThisContainer:
    """As much of a Sandbox as the guard uses, for a program that is inside the sandbox already."""

    def __init__(self) -> None:
        self.python = [sys.executable, "-I", "-S", "-X", "utf8"]
        self.workdir = os.getcwd()
        self.backend = "none"

    async def run(
        self, command: str | Sequence[str], *, stdin: str | bytes = b"", timeout_s: float | None = None
    ) -> CommandResult:
        arguments = ["sh", "-c", command] if isinstance(command, str) else list(command)
        data = stdin.encode() if isinstance(stdin, str) else stdin
        pipe = subprocess.PIPE
        process = await asyncio.create_subprocess_exec(*arguments, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT)
        try:
            output, _ = await asyncio.wait_for(process.communicate(data), timeout_s)
        except TimeoutError:
            process.kill()
            return CommandResult(1, b"", "time")
        return CommandResult(await process.wait(), output, None)

    async def require(self, program: str, install: str) -> None:
        if not shutil.which(program):
            sys.exit(f"{program} is not installed ({install})")

    async def read_file(self, path: str) -> bytes:
        return await asyncio.to_thread(Path(path).read_bytes)

    async def write_file(self, path: str, content: str | bytes) -> None:
        await asyncio.to_thread(Path(path).write_bytes, content.encode() if isinstance(content, str) else content)


def is_protected(path: str, grading: dict[str, Any]) -> bool:
    """Return whether the model's change to a file is left out of what is tested."""
    patterns = [form for pattern in grading["protected"] for form in (pattern, f"*/{pattern}")]
    is_named = path in grading["hidden_files"] or path in grading["test_files"]
    return is_named or any(fnmatch.fnmatchcase(path, pattern) for pattern in patterns)


def _restore_protected_files(grading: dict[str, Any], archive_path: Path) -> dict[str, bytes]:
    """Replace all protected files by those of the archive, which has the hidden tests too, and return those."""
    for path in list(Path().rglob("*")):
        if (path.is_symlink() or not path.is_dir()) and is_protected(str(path), grading):
            path.unlink()
    contents = {}
    with tarfile.open(archive_path) as archive:
        for member in archive:
            file = archive.extractfile(member)
            assert file  # The archive has only plain files.
            contents[member.name] = file.read()
            path = Path(member.name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents[member.name])
            path.chmod(member.mode)
    return contents


async def _failure_of_tests(grading: dict[str, Any], contents: dict[str, bytes]) -> str | None:
    """Run the tests under the guard, and return why they do not pass, or None if they do."""
    sandbox = cast(Sandbox, ThisContainer())
    await sandbox.run(_NEW_REPOSITORY)
    command = grading["test_command"]
    tests = grading["fail_to_pass"] + grading["pass_to_pass"]
    guard = await Guard.before_work(sandbox, [command], prompt="")
    test_files = {path: contents[path] for path in grading["test_files"]}
    run = await runner_of(tests).run(guard, command, test_files, timeout_s=grading["timeout_s"])
    print(run.result.output)
    if run.result.failure:
        return run.result.failure
    for test in tests:
        if not run.passes(test):
            return f"{test} does not pass"
    changed = run.result.changed
    return f"{min(changed)} was changed" if changed else run.result.receipts.tampering()


def main() -> None:
    folder = Path(__file__).parent
    grading = json.loads((folder / "grading.json").read_text())
    shutil.rmtree(".git", ignore_errors=True)
    contents = _restore_protected_files(grading, folder / "files.tar")
    sys.exit(asyncio.run(_failure_of_tests(grading, contents)))


if __name__ == "__main__":
    main()
