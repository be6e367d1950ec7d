"""Takes the model's page out of its dist/ or its reply, and renders it in a sandbox that it never touched."""

import asyncio
import base64
import contextlib
import hashlib
import io
import json
import re
import sys
import tarfile
from dataclasses import dataclass, replace
from pathlib import Path
from weakref import WeakValueDictionary

from verl_lite import InfraError, Sandbox

from .browser import DRAWN, FAILED, SCREENSHOT, STARTED

_BROWSER = Path(__file__).with_name("browser.py").read_text()
_PACK = 'rm -rf .dist.tar; tar -chf - -C dist . 2>/dev/null | head -c "$1" >.dist.tar'
_START_TIMEOUT_S = 120.0
_MAX_FILES = 2000
_MAX_CACHED = 1024
_CODE_BLOCK = re.compile(r"^ *```[\w-]*[ \r]*\n(.*?)(?:^ *```|\Z)", re.MULTILINE | re.DOTALL)
_TAG = re.compile(r"<[!a-zA-Z]")

_cached_screenshots: dict[object, bytes] = {}
_locks: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()


class PageError(Exception):
    """Something is wrong with the model's page, which then scores 0. A broken browser is an InfraError instead."""


async def delivered_files(sandbox: Sandbox, max_mb: float) -> dict[str, bytes]:
    """Return the files of the model's dist/, by their paths. Raise PageError if it is too large or has no page."""
    max_bytes = int(max_mb * 2**20)
    try:
        await sandbox.run(["sh", "-c", _PACK, "pack", str(max_bytes + 1)])
        archive = await sandbox.read_file(".dist.tar")
        files = await asyncio.to_thread(_unpack, archive, max_bytes)
    except (OSError, ValueError, LookupError, RecursionError, tarfile.TarError):
        files = {}
    if "index.html" not in files:
        raise PageError("there is no dist/index.html")
    return files


def files_in_reply(reply: str) -> dict[str, bytes]:
    """Return as index.html the last code block with a tag after any reasoning, or else the whole answer."""
    answer = reply.rpartition("</think>")[2]
    pages = [text for text in (answer, *_CODE_BLOCK.findall(answer)) if _TAG.search(text)]
    if not pages or "<think>" in answer:  # A reply that was cut off in its reasoning has no answer.
        raise PageError("the reply has no HTML")
    return {"index.html": pages[-1].strip().encode(errors="replace")}


def _unpack(data: bytes, max_bytes: int) -> dict[str, bytes]:
    """Read the files of a tar archive into memory. Nothing is written to disk, since the model made the archive."""
    too_large = PageError(f"dist/ is above {max_bytes / 2**20:g} MiB or {_MAX_FILES} files")
    if len(data) > max_bytes:
        raise too_large
    files = {}
    bytes_left = max_bytes  # Links and sparse files unpack to more than they take in the archive.
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
        for number, member in enumerate(archive):
            file = archive.extractfile(member)
            if file:
                content = file.read(bytes_left + 1)
                files[member.name.removeprefix("./")] = content
                bytes_left -= len(content)
            if bytes_left < 0 or number > _MAX_FILES:
                raise too_large
    return files


@dataclass(frozen=True)
class Camera:
    """Takes screenshots with these settings, by running browser.py in a fresh sandbox on the host."""

    chromium: str
    timeout_s: float
    width: int = 64
    height: int = 64
    whole_page: bool = False

    async def shoot(self, sandbox: Sandbox, files: dict[str, bytes]) -> bytes:
        """Return a screenshot of index.html. Raise PageError if the page is to blame, or InfraError if Chromium is."""
        job = await asyncio.to_thread(self._job, files)
        async with sandbox.fresh(on_host=True) as clean:
            await clean.require(self.chromium, "apt install chromium, or set agent.env_kwargs.chromium")
            command = [sys.executable, "-I", "-c", _BROWSER]
            result = await clean.run(command, stdin=job, timeout_s=_START_TIMEOUT_S + self.timeout_s)
            lines = result.output.splitlines()
            cause = f"it ran over the {result.limit} limit" if result.limit else " ".join(lines)[-1000:]
            if STARTED not in lines:
                raise InfraError(f"{self.chromium} cannot start: {cause or f'exit code {result.exit_code}'}")
            for line in lines:
                if line.startswith(FAILED):
                    raise PageError(line.removeprefix(FAILED))
            if DRAWN not in lines:
                raise PageError(f"the page stopped the browser: {cause[-200:]}")
            try:
                return await clean.read_file(SCREENSHOT)
            except OSError as error:
                raise PageError(f"the screenshot cannot be read: {error}") from None

    async def shoot_once(self, sandbox: Sandbox, files: dict[str, bytes]) -> bytes:
        """Return what `shoot` does, from the process's cache if it has drawn the same files. No failure is cached.

        A group's episodes run together, and a lock lets one of them render for all.
        """
        job = await asyncio.to_thread(self._job, files)
        key = hashlib.sha256(job.encode()).digest()
        lock = _locks.setdefault((asyncio.get_running_loop(), key), asyncio.Lock())  # A lock belongs to one loop.
        async with contextlib.AsyncExitStack() as stack:
            with sandbox.waiting():  # Another episode's rendering must not use up this one's time.
                await stack.enter_async_context(lock)
            if key not in _cached_screenshots:
                _cached_screenshots[key] = await self.shoot(sandbox, files)
                if len(_cached_screenshots) > _MAX_CACHED:
                    oldest = next(iter(_cached_screenshots))
                    del _cached_screenshots[oldest]
            return _cached_screenshots[key]

    async def shoot_trusted(self, sandbox: Sandbox, html: str) -> bytes:
        """Return the cached screenshot of a page that the model did not write, so any failure is an InfraError."""
        patient = replace(self, timeout_s=_START_TIMEOUT_S)
        try:
            return await patient.shoot_once(sandbox, {"index.html": html.encode()})
        except PageError as error:
            raise InfraError(f"the reference page cannot be rendered: {error}") from None

    def _job(self, files: dict[str, bytes]) -> str:
        """Return the JSON that browser.py reads."""
        encoded = {name: base64.b64encode(data).decode() for name, data in files.items()}
        return json.dumps(vars(self) | {"files": encoded})
