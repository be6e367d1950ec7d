"""Taking the model's files out of its sandbox, and applying a task's rules to them in another."""

import asyncio
import base64
import hashlib
import json
import uuid
from pathlib import Path

from pydantic import Base64Bytes, BaseModel

from verl_lite import CommandResult, InfraError, Sandbox

from .folder import TaskFolder
from .software import State

_GUEST = Path(__file__).with_name("guest.py").read_text()
_loaded: set[tuple[str | None, str, tuple[str | None, ...]]] = set()


class Workspace(BaseModel):
    files: dict[str, Base64Bytes]
    digests: dict[str, str]  # of the protected files, whatever their size

    def digest_of(self, name: str) -> str | None:
        """From the very bytes that the rules get, if they get any: `digests` were made within the model's reach."""
        return hashlib.sha256(self.files[name]).hexdigest() if name in self.files else self.digests.get(name)


async def require_rules(sandbox: Sandbox, task: TaskFolder, image: str | None) -> None:
    """Finds a missing function or library, which would later look like the model's failure."""
    key = image, task.verifier, tuple(_names(task).values())
    if task.verifier and key not in _loaded:
        async with sandbox.fresh() as clean:
            result = await _run(clean, "check", None, source=task.verifier, names=_names(task), work=None, out="")
        if result.exit_code:
            cause = result.output.strip().rpartition("\n")[2]
            advice = " (pip install it where the sandbox can see it)" * cause.startswith("ModuleNotFoundError")
            raise InfraError(f"{task.path}/verifier.py does not load: {cause}{advice}")
        _loaded.add(key)


async def workspace_of(sandbox: Sandbox, task: TaskFolder, room: int) -> Workspace | None:
    """None if the model has made it unreadable."""
    out = f"/tmp/{uuid.uuid4().hex}"
    request = {"workdir": sandbox.workdir, "protected": task.protected_files, "room": room, "out": out}
    try:
        if (await _run(sandbox, "collect", None, **request)).exit_code:
            return None
        return await asyncio.to_thread(Workspace.model_validate_json, await _take(sandbox, out))
    except (OSError, ValueError):
        return None


async def failures_of(
    sandbox: Sandbox, task: TaskFolder, reply: str, workspace: Workspace, state: State, timeout_s: float
) -> dict[str, str]:
    """The ids of the rule items that fail, each with its error, if any."""
    if not (names := _names(task)):
        return {}
    work, out = {"reply": reply, "files": workspace.files, "databases": state.databases}, f"/tmp/{uuid.uuid4().hex}"
    async with sandbox.fresh() as clean:
        result = await _run(clean, "check", timeout_s, source=task.verifier, names=names, work=work, out=out)
        if result.exit_code or result.limit:
            return dict.fromkeys(names, f"over the {result.limit} limit" if result.limit else "the rules crashed")
        return dict(json.loads(await _take(clean, out)))


def _names(task: TaskFolder) -> dict[str, str | None]:
    return {item.id: item.fn for item in task.manifest.items("rule")}


async def _run(sandbox: Sandbox, job: str, timeout_s: float | None, /, **request: object) -> CommandResult:
    text = await asyncio.to_thread(json.dumps, request, default=lambda data: base64.b64encode(data).decode())
    return await sandbox.run(["python3", "-I", "-c", _GUEST, job], stdin=text, timeout_s=timeout_s)


async def _take(sandbox: Sandbox, path: str) -> bytes:
    data = await sandbox.read_file(path)
    await sandbox.run(["rm", "-f", path])  # with agent.sandbox=none, /tmp is the host's
    return data
