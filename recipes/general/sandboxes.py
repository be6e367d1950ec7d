"""Starts the model's sandbox, and puts files into a sandbox."""

import asyncio
import io
import posixpath
import tarfile
from collections.abc import Iterable
from pathlib import Path

from verl_lite import Sandbox

from .rows import Row

# By its path, each is a file of the host, a file's content, or None for an empty folder.
Files = dict[str, Path | bytes | None]


async def start_for_model(sandbox: Sandbox, row: Row, image: str | None, workdir: str, folders: list[str]) -> None:
    """Start the model's sandbox with the row's limits."""
    await sandbox.start(
        image=image,
        workdir=workdir,
        folders=folders,
        network=row.allow_internet,
        memory_mb=row.memory_mb,
        disk_mb=row.storage_mb,
        cpus=row.cpus,
    )


def folders_for(paths: Iterable[str], workdir: str) -> list[str]:
    """Return the folders that must be writable for these files to be put there, beside `workdir` and /tmp."""
    folders = [workdir, "/tmp"]
    for folder in sorted({posixpath.dirname(path) for path in paths if path != workdir}):
        if not any(f"{folder}/".startswith(f"{other}/") for other in folders):
            folders.append(folder)
    return folders[2:]


async def put_files(sandbox: Sandbox, files: Files) -> None:
    """Write files into the sandbox by their absolute paths, with one command. Raise OSError if that fails."""
    if not files:
        return
    archive = await asyncio.to_thread(archive_of, files)
    result = await sandbox.run(["tar", "-xomf", "-", "-C", "/"], stdin=archive)
    if result.exit_code:
        raise OSError(f"the task's files cannot be put into the sandbox: {result.output.strip():.300}")


def archive_of(files: Files) -> bytes:
    """Return the files as a tar archive. They become writable, since those of a dataset may be read-only."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for path, file in files.items():
            entry = tarfile.TarInfo(path.lstrip("/"))
            if file is None:
                entry.type = tarfile.DIRTYPE
            data = b"" if file is None else bytes_of(file)
            is_program = isinstance(file, Path) and bool(file.stat().st_mode & 0o100)
            entry.mode = 0o755 if file is None or is_program else 0o644
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


def bytes_of(file: Path | bytes) -> bytes:
    return file.read_bytes() if isinstance(file, Path) else file


def below(files: Files, folder: str) -> Files:
    """Return the files below a folder, by their paths in it."""
    prefix = "" if folder == "." else f"{folder}/"
    return {path.removeprefix(prefix): file for path, file in files.items() if path.startswith(prefix)}
