"""A checkout on which the audit runs a task's tests many times, without a new sandbox for each run.

Only the row's own code runs here, never a model's. So the tests need no supervisor, and those in Python need no
witness and keep their bytecode.
"""

import re
import time
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

from verl_lite import InfraError, Sandbox
from verl_lite.guard import Guard, GuardedRun, SuiteRun, patch_of

from .mutants import Mutant
from .rows import RepositoryRow
from .testing import PatchTester

# It goes back to the tree $1. The other arguments are for git clean. A run leaves its report directly in .git.
_RESET = """set -e
git read-tree --reset -u "$1"
shift
git clean -qffd -e __pycache__ "$@"
find .git -maxdepth 1 -type f ! -name HEAD ! -name config ! -name index ! -name shallow ! -name packed-refs -delete
"""
# Python misses a change that keeps a file's size and second. Each pair of arguments is a folder and a module in it.
_FORGET_BYTECODE = 'while [ $# -gt 0 ]; do rm -f -- "$1/__pycache__/$2".*; shift 2; done'
_NO_BYTECODE = re.compile(r"(?<=python) -B(?= )|(?<=python3) -B(?= )")
# It runs the line $1 in the shell $0, and prints only the end of the output, which may be over the sandbox's limit.
_RUN = '"$0" -c "$1" >.git/output 2>&1; code=$?; tail -c 2000 .git/output; exit $code'
# A mutant may loop for ever. It gets this many times as long as the reference took, and a little more.
_MUTANT_TIME_FACTOR = 3
_MUTANT_SPARE_S = 2.0


class _TrustingGuard(Guard):
    """Runs a command directly, which saves the start of a Python for each run. It gathers no evidence."""

    async def run_command(
        self,
        command: str,
        tests: Mapping[str, bytes],
        *,
        watched: Sequence[str] = (),
        scratch: str = "/tmp",
        timeout_s: float | None = None,
    ) -> GuardedRun:
        result = await self.sandbox.run(["sh", "-c", _RUN, self.shell, command], timeout_s=timeout_s)
        if result.limit:
            return GuardedRun(failure=f"the tests ran over the {result.limit} limit")
        missing = self._missing_program(result.exit_code, result.output)
        return GuardedRun(exit_code=result.exit_code, output=result.output, missing=missing)


class Bench(PatchTester):
    """Tests the reference, its absence and its mutants by the verifier's rules. Call `set_up` first."""

    def __init__(self, sandbox: Sandbox, row: RepositoryRow, protected: list[str], prompt: str) -> None:
        """`sandbox` is one of its own, in which no episode is played."""
        super().__init__(sandbox, row, protected, prompt)
        self.workdir = sandbox.workdir
        self.old_files: dict[str, str] = {}  # the text files that the reference changes, before it and after it
        self.solved_files: dict[str, str] = {}
        self._reference = (row.reference_patch.removesuffix("\n") + "\n").encode() if row.reference_patch else b""
        self._last_tested = ""  # the tree of the last run, or no text after a mutant
        self._reference_seconds: float | None = None  # of its last run that passed

    async def set_up(self) -> None:
        """Check the repository out with its hidden tests, and read what the reference makes of it."""
        self.checkout = await self._check_out(self._sandbox)
        self._guard = _TrustingGuard(**vars(self.checkout.guard))
        self._tested_tree = await self._save_tree()

        changed = await self._paths_changed_by(self._reference)
        self._solved_tree = None if changed is None else await self._save_tree()
        paths = changed or []
        solved = await self._read_texts(paths)
        await self._reset(self._tested_tree)
        self.old_files = await self._read_texts(paths)
        self.solved_files = dict.fromkeys(self.old_files, "") | solved  # A deleted file has no text.

    async def mentions(self, text: str) -> bool:
        """Return whether these words are in a file or a path of the repository that the model starts from."""
        search = 'git grep -qwF -e "$1" "$2" || git ls-tree -r --name-only "$2" | grep -qwF -e "$1"'
        result = await self._sandbox.run(["sh", "-c", search, "sh", text, self.checkout.start_tree])
        return not result.exit_code

    async def has_effect(self, command: str) -> bool:
        """Return whether a model that runs this bash command changes any file that the verifier would take from it."""
        await self._reset(self.checkout.start_tree)
        await self._sandbox.run(["bash", "-c", command])
        patch = await patch_of(self._sandbox, self.checkout.start_tree)
        return patch is None or await self._paths_changed_by(patch) != []

    async def rerun(self, with_reference: bool) -> str | None:
        """Run the tests once, and return what did not go as the row says that it should."""
        if with_reference:
            return await self._failure_of_reference()
        run = await self._run_tests(self._tested_tree, self._row.verifier_timeout_sec)
        if not self._listed_tests:
            return None if await self._failure_in(run) else "the tests pass without the fix"
        for test in self._row.fail_to_pass:
            if run.passes(test):
                return f"{test} already passes without the fix"
        for test in self._row.pass_to_pass:
            if not run.passes(test):
                return f"{test} should always pass, and fails without the fix"
        return None

    async def try_mutants(self, mutants: list[Mutant]) -> dict[str, bool]:
        """Return whether each mutant passes, by its description. None is tried unless the reference passes."""
        if mutants and self._reference_seconds is None:
            await self._failure_of_reference()
        if self._reference_seconds is None or not self._solved_tree:
            return {}
        timeout_s = _MUTANT_TIME_FACTOR * self._reference_seconds + _MUTANT_SPARE_S
        passes = {}
        for mutant in mutants:
            run = await self._run_tests(self._solved_tree, timeout_s, mutant)
            passes[mutant.description] = await self._failure_in(run) is None
        return passes

    async def _failure_of_reference(self) -> str | None:
        if not self._solved_tree:
            return "reference_patch does not apply beside the hidden tests"
        started_at = time.monotonic()
        failure = await self._failure_in(await self._run_tests(self._solved_tree, self._row.verifier_timeout_sec))
        if not failure:
            self._reference_seconds = time.monotonic() - started_at
        return failure

    async def _failure_in(self, run: SuiteRun) -> str | None:
        return run.result.failure or await self._reported_failure(run)

    async def _run_tests(self, tree: str, timeout_s: float | None, mutant: Mutant | None = None) -> SuiteRun:
        """Remove all that the last run left but its bytecode, and run the tests on the files of a git tree."""
        await self._reset(tree)
        if mutant:
            await self._sandbox.write_file(mutant.path, mutant.text)
        if mutant or tree != self._last_tested:
            modules = [PurePosixPath(path) for path in self.solved_files if path.endswith(".py")]
            places = [part for module in modules for part in (str(module.parent), module.stem)]
            await self._run_script(_FORGET_BYTECODE, *places)
        self._last_tested = "" if mutant else tree
        command = _NO_BYTECODE.sub("", self._row.test_command)
        run = await self._runner.run(self._guard, command, self.checkout.test_files, timeout_s=timeout_s)
        if run.result.missing:
            await self.unpatched()  # It raises InfraError if the sandbox lacks the program.
        return run

    async def _paths_changed_by(self, patch: bytes) -> list[str] | None:
        """Apply a patch as the verifier does. Return the paths that it changes, or None if it does not apply."""
        if not patch:
            return []
        await self._reset(self._tested_tree)
        if not await self._apply(self.checkout, patch):
            return None
        command = 'git diff-tree -r -z --name-only --no-renames "$1" "$2"'
        listing = await self._run_script(command, self._tested_tree, await self._save_tree())
        return [path for path in listing.split("\0") if path]

    async def _read_texts(self, paths: list[str]) -> dict[str, str]:
        texts = {}
        for path in paths:
            try:
                texts[path] = (await self._sandbox.read_file(path)).decode()
            except (OSError, UnicodeDecodeError):
                continue  # It is not there on this side of the patch, or is no text.
        return texts

    async def _save_tree(self) -> str:
        """Return the id of a git tree with the files as they are. An image's ignored build products are left out."""
        force = "" if self._row.docker_image else "--force"
        return (await self._run_script(f"git add -A {force} && git write-tree")).split()[-1]

    async def _reset(self, tree: str) -> None:
        await self._run_script(_RESET, tree, *([] if self._row.docker_image else ["-x"]))

    async def _run_script(self, script: str, *arguments: str) -> str:
        result = await self._sandbox.run(["sh", "-c", script, "bench", *arguments])
        if result.exit_code:
            raise InfraError(f"the audit's checkout cannot be changed: {result.output[-300:]}")
        return result.output
