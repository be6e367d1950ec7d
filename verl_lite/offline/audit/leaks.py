"""The gate of leaks: the solution must lie nowhere that the model can read.

leak_search.sh narrows the sandbox's files down, and copies.py decides on those that are left. Installed software has
too many files to read, so there only those count that are named like a file of the solution, and packed packages.
"""

import contextlib
import glob
from collections.abc import Iterable, Sequence
from pathlib import Path

from verl_lite.agent.environment import Audit
from verl_lite.core.errors import InfraError
from verl_lite.offline.audit.case import Case
from verl_lite.offline.audit.copies import SolvedFile, solved_files
from verl_lite.offline.audit.judging import statement_of

_SEARCH = Path(__file__).with_name("leak_search.sh").read_text()
_COMPRESSED = ("*.gz", "*.tgz", "*.bz2", "*.xz")  # Nothing can be found in these without unpacking them.
_PACKAGES = ("*.whl", "*.egg")
_MAX_REPAIRS = 2
_LISTING = "/tmp/.installed-files"


async def check_leaks(case: Case) -> list[str] | None:
    """Search the sandbox, have the clean-up delete what is found, and search again."""
    for repairs_left in range(_MAX_REPAIRS, -1, -1):
        plan = await case.plan()
        async with case.slots:
            search = _Search(case, await _solution_of(case, plan))
            if not search.solution:
                return None
            if any(file.is_in_text(statement_of(case.task)) for file in search.solution):
                return ["the statement has the solution"]
            paths = await search.files()
            if not paths:
                break
            can_remove = repairs_left and await are_removable(case, paths)
        summary = f"the clean-up deletes {', '.join(paths)}, where the solution could be read"
        if not (can_remove and await case.repair(plan.remove_paths, paths, summary)):
            return [f"the solution can be read in {path}" for path in paths]

    async with case.slots:
        histories = await search.histories()
    if histories:
        return [f"the solution can be read in the history in {folder}" for folder in histories]
    return [] if case.is_isolated else None  # Without isolation the model can read the host, which is not searched.


async def are_removable(case: Case, paths: list[str]) -> bool:
    """Return whether the sandbox's user may delete all these files."""
    absolute = [str(Path(case.sandbox.workdir, path)) for path in paths]
    return await _call(case, "removable", absolute) == absolute


async def _solution_of(case: Case, plan: Audit) -> list[SolvedFile]:
    before = {}
    for path in plan.solved_files:
        with contextlib.suppress(OSError):  # The solution makes this file.
            before[path] = (await case.sandbox.read_file(path)).decode(errors="replace")
    return solved_files(before, plan.solved_files)


class _Search:
    """Looks for one solution in the sandbox of a case. A path in the working folder is given relative to that."""

    def __init__(self, case: Case, solution: list[SolvedFile]) -> None:
        self.solution = solution
        self._case = case
        self._lines = "\n".join(line for file in solution for line in file.telltale_lines())
        self._names = sorted({file.path.name for file in solution})

    async def files(self) -> list[str]:
        """Return the files that hold the solution."""
        bytecode = [f"{glob.escape(file.path.stem)}.*pyc" for file in self.solution]
        packed = await _call(self._case, "other_files", [self._root, *_files_named([*bytecode, *_COMPRESSED])])
        listing = "\n".join([self._lines, "", *await self._installed_namesakes(), ""])
        matching = await _call(self._case, "matching", [self._root, *self._names], stdin=listing)
        leaks = []
        for path in sorted({*packed, *matching}):
            with contextlib.suppress(OSError):  # The model cannot read it either, or it is above 64 MiB.
                data = await self._case.sandbox.read_file(path)
                if any(file.is_copied_in(path, data) for file in self.solution):
                    leaks.append(self._shortened(path))
        return leaks

    async def histories(self) -> list[str]:
        """Return the git folders that have a version of a file with the solution in it."""
        sizes = [file.size for file in self.solution]
        limits = [str(min(sizes) // 2), str(2 * max(sizes) + 2000)]
        packs = await _call(self._case, "other_files", [self._root, "-type", "d", "-path", "*/objects/pack"])
        folders = [pack.removesuffix("/objects/pack") for pack in packs]
        return [self._shortened(folder) for folder in folders if await self._is_in_history(folder, limits)]

    @property
    def _root(self) -> str:
        return "/" if self._case.is_isolated else self._case.sandbox.workdir

    def _shortened(self, path: str) -> str:
        return path.removeprefix(self._case.sandbox.workdir.rstrip("/") + "/")

    async def _is_in_history(self, folder: str, size_limits: list[str]) -> bool:
        for blob in await _call(self._case, "matching_blobs", [folder, *size_limits], stdin=self._lines):
            result = await self._case.sandbox.run(["git", f"--git-dir={folder}", "cat-file", "blob", blob])
            if any(file.is_in_text(result.output) for file in self.solution):
                return True
        return False

    async def _installed_namesakes(self) -> list[str]:
        """Return the files of installed software that may be a copy of one that the solution changes."""
        folders = await _call(self._case, "software_folders", [self._root])
        if not folders:
            return []
        writable = await _call(self._case, "removable", [f"{folder}/" for folder in folders])
        if self._case.sandbox.backend != "bubblewrap" or writable:
            tests = _files_named([*map(glob.escape, self._names), *_PACKAGES])
            return await _call(self._case, "search", [*folders, *tests])
        # What bubblewrap shows read-only is the host's, so one list of all files of these types serves many tasks.
        types = sorted({"*" + glob.escape(Path(name).suffix or name) for name in self._names})
        endings = (*(f"/{name}" for name in self._names), *(pattern.removeprefix("*") for pattern in _PACKAGES))
        return [path for path in await self._host_files(folders, [*types, *_PACKAGES]) if path.endswith(endings)]

    async def _host_files(self, folders: list[str], patterns: list[str]) -> list[str]:
        """Return the files in these folders whose names match a pattern. They are listed only once."""
        cache = self._case.services.installed_files
        arguments = (*folders, *_files_named(patterns))
        if arguments not in cache:
            # The list may be longer than a command's output is allowed to be.
            await _call(self._case, "search_into", [_LISTING, *arguments])
            try:
                listing = await self._case.sandbox.read_file(_LISTING)
            except OSError as error:
                raise InfraError(f"the search for leaks cannot list the installed files: {error}") from None
            await self._case.sandbox.run(["rm", _LISTING])
            cache[arguments] = listing.decode(errors="replace").splitlines()
        return cache[arguments]


async def _call(case: Case, function: str, arguments: Sequence[str], stdin: str = "") -> list[str]:
    """Call a function of leak_search.sh, and return the lines that it prints."""
    command = ["sh", "-c", _SEARCH, "leak_search", function, *arguments]
    result = await case.sandbox.run(command, stdin=stdin, timeout_s=case.agent_spec.source.agent.setup_timeout_s)
    if result.limit:
        raise InfraError(f"the search for leaks ran over the sandbox's {result.limit} limit")
    if result.exit_code:
        raise InfraError(f"the search for leaks failed: {result.output[-300:]}")
    return result.output.splitlines()


def _files_named(patterns: Iterable[str]) -> list[str]:
    """Return the tests of find for a file that has any of these names."""
    alternatives = [word for pattern in patterns for word in ("-o", "-name", pattern)]
    return ["-type", "f", "(", *alternatives[1:], ")"]
