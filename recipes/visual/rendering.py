"""From the model's dist/ to a screenshot, in a sandbox that the model has never touched."""

import asyncio
import base64
import io
import json
import sys
import tarfile
from dataclasses import dataclass, replace
from pathlib import Path
from weakref import WeakValueDictionary

from verl_lite import InfraError, Sandbox

from .browser import DRAWN, FAILED, SCREENSHOT, STARTED

_BROWSER = Path(__file__).with_name("browser.py").read_text()
_PACK = 'rm -rf .dist.tar; tar -chf - -C dist . 2>/dev/null | head -c "$1" >.dist.tar'
_START_TIMEOUT_S, _MAX_FILES, _MAX_KEPT = 120.0, 2000, 1024
_kept: dict[object, bytes] = {}
_locks: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()


class PageError(Exception):
    """What is wrong with a page, which then scores 0."""


async def delivered(sandbox: Sandbox, max_mb: float) -> dict[str, bytes]:
    """The files of dist/. Raises PageError."""
    most = int(max_mb * 2**20)
    try:
        await sandbox.run(["sh", "-c", _PACK, "pack", str(most + 1)])
        files = await asyncio.to_thread(_unpack, await sandbox.read_file(".dist.tar"), most)
    except (OSError, ValueError, LookupError, RecursionError, tarfile.TarError):
        files = {}
    if "index.html" not in files:
        raise PageError("there is no dist/index.html")
    return files


def _unpack(data: bytes, most: int) -> dict[str, bytes]:
    too_large = PageError(f"dist/ is above {most / 2**20:g} MiB or {_MAX_FILES} files")
    if len(data) > most:
        raise too_large
    files = {}
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
        for number, member in enumerate(archive):
            if file := archive.extractfile(member):
                files[member.name.removeprefix("./")] = content = file.read(most + 1)
                most -= len(content)  # links and sparse files are larger than they look
            if most < 0 or number > _MAX_FILES:
                raise too_large
    return files


@dataclass(frozen=True)
class Camera:
    chromium: str
    timeout_s: float
    width: int = 64
    height: int = 64
    whole_page: bool = False

    async def shoot(self, sandbox: Sandbox, files: dict[str, bytes]) -> bytes:
        """Raises PageError if the page is to blame, and InfraError if the browser is."""
        job = await asyncio.to_thread(self._job, files)
        async with sandbox.fresh(on_host=True) as clean:
            await clean.require(self.chromium, "apt install chromium, or set agent.env_kwargs.chromium")
            command = [sys.executable, "-I", "-c", _BROWSER]
            result = await clean.run(command, stdin=job, timeout_s=_START_TIMEOUT_S + self.timeout_s)
            lines = result.output.splitlines()
            cause = f"it ran over the {result.limit} limit" if result.limit else " ".join(lines)[-1000:]
            if STARTED not in lines:
                raise InfraError(f"{self.chromium} cannot start: {cause or f'exit code {result.exit_code}'}")
            if failure := next((line for line in lines if line.startswith(FAILED)), None):
                raise PageError(failure.removeprefix(FAILED))
            if DRAWN not in lines:
                raise PageError(f"the page stopped the browser: {cause[-200:]}")
            try:
                return await clean.read_file(SCREENSHOT)
            except OSError as error:
                raise PageError(f"the screenshot cannot be read: {error}") from None

    async def shoot_once(self, sandbox: Sandbox, html: str) -> bytes:
        """For a page of ours. The process keeps the screenshot, and any failure is an InfraError."""
        patient = replace(self, timeout_s=_START_TIMEOUT_S)
        key = patient, html
        async with _locks.setdefault((asyncio.get_running_loop(), key), asyncio.Lock()):
            if key not in _kept:
                try:
                    _kept[key] = await patient.shoot(sandbox, {"index.html": html.encode()})
                except PageError as error:
                    raise InfraError(f"the reference page cannot be rendered: {error}") from None
                if len(_kept) > _MAX_KEPT:
                    del _kept[next(iter(_kept))]
            return _kept[key]

    def _job(self, files: dict[str, bytes]) -> str:
        return json.dumps(vars(self) | {"files": {n: base64.b64encode(data).decode() for n, data in files.items()}})
