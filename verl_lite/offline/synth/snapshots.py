"""Copies a repository's files into the output folder, without its history and without what was built from them.

Only git runs here, on the host. None of the repository's code does.
"""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from verl_lite.core.errors import InfraError

_GIT_TIMEOUT_S = 600.0
_MAX_TEXT_BYTES = 2**20
# These hold copies of the source, which may be compiled, minified or packed so that no search would find them.
_BUILD_FOLDERS = {"build", "dist", "site", "_site", "htmlcov", "coverage"}
_BUILD_PRODUCT = re.compile(
    r"""
      (.*/)?(__pycache__|_build|[^/]+\.egg-info)/.*
    | .*\.(py[co]|orig|rej|min\.js|js\.map)
    | [^/]+\.(whl|egg|zip|tgz|tar\.gz)
    """,
    re.VERBOSE,
)


def git(folder: Path, *arguments: str, variables: Mapping[str, str] | None = None) -> bytes:
    """Run git in a folder, and return what it prints. Raise InfraError if it fails."""
    environment = {**os.environ, **(variables or {})}
    command = ["git", "-c", "core.autocrlf=false", "--literal-pathspecs", *arguments]
    try:
        result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, timeout=_GIT_TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InfraError(f"git cannot be run in {folder}: {error}") from None
    if result.returncode:
        raise InfraError(f"git fails in {folder}: {result.stderr.decode(errors='replace').strip()[-300:]}")
    return result.stdout


def copy_working_tree(source: Path, target: Path) -> None:
    """Copy the files that git tracks, as they are now. If it tracks none, copy all that no .gitignore names."""
    # A package may be one folder of a larger repository, and have no .git or .gitignore of its own.
    is_in_git = any((folder / ".git").exists() for folder in (source, *source.resolve().parents))
    listing = git(source, "ls-files", "-z") if is_in_git else b""
    if not listing:
        with tempfile.TemporaryDirectory() as empty:
            git(Path(empty), "init", "-q", "--bare")
            place = {"GIT_DIR": empty, "GIT_WORK_TREE": "."}
            listing = git(source, "ls-files", "-z", "--others", "--exclude-standard", variables=place)
    out = target.parent.resolve()
    is_out_inside = out.is_relative_to(source.resolve())
    with tempfile.TemporaryDirectory(dir=target.parent) as staging:
        copy = Path(staging, "copy")
        copy.mkdir()
        for path in without_build_products(_paths_in(listing)):
            file = source / path
            is_output = is_out_inside and file.resolve().is_relative_to(out)
            # A submodule is a folder, and a tracked file may have been deleted.
            if (file.is_file() or file.is_symlink()) and not is_output:
                (copy / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, copy / path, follow_symlinks=False)
        copy.rename(target)


def copy_commit(history: Path, commit: str, target: Path) -> None:
    """Copy the files of a commit of the bare repository `history`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent.resolve()) as staging:
        copy = Path(staging, "copy")
        copy.mkdir()
        # `git archive` would leave out what .gitattributes marks export-ignore, which is often the tests.
        place = {"GIT_DIR": str(history.resolve()), "GIT_WORK_TREE": ".", "GIT_INDEX_FILE": f"{staging}/index"}
        git(copy, "read-tree", "--reset", "-u", commit, variables=place)
        paths = _paths_in(git(copy, "ls-files", "-z", variables=place))
        for path in set(paths).difference(without_build_products(paths)):
            if not (copy / path).is_dir() or (copy / path).is_symlink():
                (copy / path).unlink()
        copy.rename(target)


def read_texts(folder: Path) -> dict[str, str]:
    """Return the text of each file by its path. Links, and files that are large or not UTF-8, are left out."""
    texts = {}
    for file in sorted(folder.rglob("*")):
        if file.is_symlink() or not file.is_file() or file.stat().st_size > _MAX_TEXT_BYTES:
            continue
        try:
            texts[file.relative_to(folder).as_posix()] = file.read_bytes().decode()
        except UnicodeDecodeError:
            continue
    return texts


def without_build_products(paths: list[str]) -> list[str]:
    """Return the paths of the files that were not built from others. A Python package may be called build."""
    folders = tuple(f"{folder}/" for folder in _BUILD_FOLDERS if f"{folder}/__init__.py" not in paths)
    return [path for path in paths if not (path.startswith(folders) or _BUILD_PRODUCT.fullmatch(path))]


def _paths_in(listing: bytes) -> list[str]:
    return [os.fsdecode(path) for path in listing.split(b"\0") if path]
