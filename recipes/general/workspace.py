"""Takes the model's workspace out of its sandbox, so that the sidecar can have a copy.

The two sandboxes share no folder, since on most backends they may be on different machines.
"""

import asyncio
import hashlib
import json
import uuid
from pathlib import Path

from pydantic import Base64Bytes, BaseModel

from verl_lite import Sandbox

from .rows import RelativePath
from .sandboxes import Files, bytes_of

_COLLECT = (Path(__file__).parent / "guest" / "collect.py").read_text()
# This prints a checksum of each file's size, time of change and name. It is far cheaper than starting Python.
_FINGERPRINT = """cd "$1" && command -v find >/dev/null && stat -c %z . >/dev/null &&
find . -type f -exec stat -c '%s %z %n' {} + | cksum"""
_FINGERPRINT_OF_NOTHING = b"4294967295 0\n"


class _Collected(BaseModel):
    """What guest/collect.py wrote. It was within the model's reach, so none of it is trusted."""

    unchanged: list[str]
    changed: dict[RelativePath, Base64Bytes]


class Workspace:
    """Follows the regular files in the working folder of the model's sandbox."""

    def __init__(self, sandbox: Sandbox, first_files: Files, max_changed_bytes: int) -> None:
        self.files: Files = {}  # as of the last `refresh`
        self._sandbox = sandbox
        self._first_files = {path: file for path, file in first_files.items() if file is not None}
        self._first_digests: dict[str, tuple[int, str]] = {}
        self._max_changed_bytes = max_changed_bytes
        self._fingerprint = _FINGERPRINT_OF_NOTHING

    async def refresh(self) -> None:
        """Bring `files` up to date. Raise OSError if the model has made its workspace unreadable."""
        listing = await self._sandbox.run(["sh", "-c", _FINGERPRINT, "sh", self._sandbox.workdir])
        if listing.exit_code == 0 and listing.data == self._fingerprint:
            return
        try:
            collected = await self._collect()
            unchanged: Files = {path: self._first_files[path] for path in collected.unchanged}
        except (OSError, ValueError, KeyError):
            raise OSError("the workspace cannot be read any more") from None
        self.files = unchanged | collected.changed
        self._fingerprint = listing.data

    def with_answer(self, files: Files, reply: str) -> Files:
        """Return the files with the model's last reply as answer.md, unless the model has written that file itself."""
        own = files.get("answer.md")
        is_written = bool(own) and own != self._first_files.get("answer.md")
        if is_written or not reply:
            return files
        others = {path: file for path, file in files.items() if not path.startswith("answer.md/")}
        return others | {"answer.md": reply.encode(errors="replace")}

    async def _collect(self) -> _Collected:
        self._first_digests = self._first_digests or await asyncio.to_thread(self._digest_first_files)
        out = f"/tmp/{uuid.uuid4().hex}"
        request = {
            "workspace": self._sandbox.workdir,
            "first_files": self._first_digests,
            "max_bytes": self._max_changed_bytes,
            "out": out,
        }
        result = await self._sandbox.run([*self._sandbox.python, "-c", _COLLECT], stdin=json.dumps(request))
        if result.exit_code:
            raise OSError(result.output)
        data = await self._sandbox.read_file(out)
        await self._sandbox.run(["rm", "-f", out])
        return await asyncio.to_thread(_Collected.model_validate_json, data)

    def _digest_first_files(self) -> dict[str, tuple[int, str]]:
        """Return the size and the SHA-256 of each file that the workspace started with."""
        digests = {}
        for path, file in self._first_files.items():
            data = bytes_of(file)
            digests[path] = (len(data), hashlib.sha256(data).hexdigest())
        return digests
