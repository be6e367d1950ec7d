"""The sidecar: a second sandbox, which has the task's databases, servers and verifier, and no network.

The model cannot see it. Its tool calls go through the host to guest/bridge.py, which runs there.
"""

import asyncio
import contextlib
import json
import shlex
import uuid
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

from verl_lite import CommandResult, InfraError, Sandbox

from .folder import TaskFolder, server_names
from .manifest import SERVER_COMMAND, SERVER_SCRIPT, WORK
from .sandboxes import Files, archive_of, below, folders_for, put_files

OWN_FOLDER = "/tmp/verl-lite"  # for what the recipe itself puts into the sidecar
NO_TIMEOUT_S = 7 * 24 * 3600.0  # for a command that its caller cancels at a deadline of its own
_GUEST_FILES: Files = {
    f"{OWN_FOLDER}/verl_lite_guest/{file.name}": file.read_bytes() for file in Path(__file__).parent.glob("guest/*.py")
}
_GRACE_S = 10.0  # The bridge reports a port that stays closed before the host gives up on the bridge.
_ASK_BRIDGE = f'kill -0 "$1" && mkfifo "$2" && cat >"$2.json" && echo "$2" >{OWN_FOLDER}/queue && exec cat "$2"'
_REPLACE_WORKSPACE = """mkdir -p "$1" && cd "$1" && chmod -R u+w . && find . -mindepth 1 -delete &&
tar -xomf - && chmod -R a-w ."""
_SERVER_ADVICE = "agent.env_kwargs.builtin_server=true serves the files of tools/ without the task's own scripts"


class BridgeError(Exception):
    """An operation of the bridge has failed, or the bridge has ended."""


def guest_command(module: str, *arguments: str, with_packages: bool = True) -> str:
    """Return the line of shell that runs a module of guest/ in the sidecar."""
    python = ["python3"] if with_packages else ["python3", "-S"]
    command = shlex.join([*python, "-m", f"verl_lite_guest.{module}", *arguments])
    return f'PYTHONPATH="{OWN_FOLDER}${{PYTHONPATH:+:$PYTHONPATH}}" exec {command}'


class Sidecar:
    """One episode's sidecar, which `open_sidecar` starts."""

    def __init__(self, sandbox: Sandbox, task: TaskFolder) -> None:
        self.sandbox = sandbox
        self.task = task
        self._bridge_pid: str | None = None
        self._workspace: Files | None = {}  # None while it is being replaced

    async def start_software(self, builtin_server: bool) -> dict[str, list[dict[str, Any]]]:
        """Run the manifest's set-up, and return the tools of each server by its name. Raise InfraError if it fails."""
        manifest = self.task.manifest
        setup = manifest.setup
        files = self.task.placed(manifest.uploads_to("sidecar"))
        command = setup.command
        if command == SERVER_COMMAND and (builtin_server or SERVER_SCRIPT not in files):
            command = guest_command("tool_server", *server_names(below(files, f"{WORK}/tools")))
        elif any(path.endswith("/state.sql") for path in files):  # The built-in server does this as it starts.
            result = await self.sandbox.run(
                guest_command("databases", with_packages=False), timeout_s=setup.timeout_sec
            )
            if result.exit_code:
                raise InfraError(f"{self.task.path}: a state.sql cannot be run: {last_words(result)}")
        if command:
            result = await self.run(command, variables=setup.env, timeout_s=setup.timeout_sec)
            if result.exit_code:
                advice = f". {_SERVER_ADVICE}" if command == SERVER_COMMAND else ""
                raise InfraError(f"{self.task.path}: the set-up failed: {last_words(result)}{advice}")
        if not (manifest.wait_ports or manifest.mcp_servers):
            return {}
        servers = [server.model_dump() for server in manifest.mcp_servers]
        arguments = {"ports": manifest.wait_ports, "servers": servers, "timeout_s": setup.timeout_sec}
        try:
            return dict(await self.ask_bridge("connect", arguments, timeout_s=setup.timeout_sec + _GRACE_S))
        except BridgeError as error:
            raise InfraError(f"{self.task.path}: {error}") from None

    async def show_workspace(self, files: Files) -> None:
        """Make the sidecar's read-only copy of the workspace hold these files. Raise OSError if it cannot."""
        if files == self._workspace:
            return
        self._workspace = None
        archive = await asyncio.to_thread(archive_of, files)
        result = await self.sandbox.run(["sh", "-c", _REPLACE_WORKSPACE, "sh", self.task.manifest.cwd], stdin=archive)
        if result.exit_code:
            raise OSError(f"the workspace cannot be copied: {last_words(result)}")
        self._workspace = files

    async def run(
        self, command: str, *, variables: Mapping[str, str], timeout_s: float, stdin: str = ""
    ) -> CommandResult:
        """Run a line of the manifest. As in the release, its shell is bash."""
        return await self.sandbox.run(["bash", "-c", command], variables=variables, timeout_s=timeout_s, stdin=stdin)

    async def ask_bridge(self, operation: str, arguments: Mapping[str, object], timeout_s: float = NO_TIMEOUT_S) -> Any:
        """Return the result of a method of guest/bridge.py, or raise BridgeError."""
        self._bridge_pid = self._bridge_pid or await self._start_bridge()
        pipe = f"{OWN_FOLDER}/{uuid.uuid4().hex}"
        request = json.dumps({"operation": operation, "arguments": arguments})
        command = ["sh", "-c", _ASK_BRIDGE, "sh", self._bridge_pid, pipe]
        result = await self.sandbox.run(command, stdin=request, timeout_s=timeout_s)
        if result.limit:
            raise BridgeError(f"the sidecar ran over the {result.limit} limit")
        try:
            outcome = json.loads(result.data)
        except ValueError:
            raise BridgeError("the sidecar's software has stopped") from None
        if "error" in outcome:
            raise BridgeError(outcome["error"])
        return outcome["result"]

    async def _start_bridge(self) -> str:
        result = await self.sandbox.run(guest_command("bridge", OWN_FOLDER, with_packages=False))
        if result.exit_code:
            raise InfraError(f"the sidecar needs python3, 3.9 or newer: {last_words(result)}")
        return result.output.split()[-1]


@contextlib.asynccontextmanager
async def open_sidecar(models_sandbox: Sandbox, task: TaskFolder, image: str | None) -> AsyncIterator[Sidecar]:
    """Start a sidecar with the manifest's uploads. Its software has yet to be started."""
    manifest = task.manifest
    verifier = manifest.verifier
    paths = [*task.placed(manifest.sidecar_uploads()), verifier.reward_file, verifier.reward_detail_file]
    folders = folders_for([*paths, f"{manifest.cwd}/answer.md"], WORK)
    files = task.placed(manifest.uploads_to("sidecar")) | _GUEST_FILES
    if manifest.cwd not in folders:
        files[manifest.cwd] = None
    async with models_sandbox.fresh(started=False) as sandbox:
        await sandbox.start(image=image, workdir=WORK, folders=folders, network=False)
        await put_files(sandbox, files)
        yield Sidecar(sandbox, task)


def last_words(result: CommandResult) -> str:
    """Return why a command failed: the limit that it ran into, or else the last line that it printed."""
    if result.limit:
        return f"it ran over the {result.limit} limit"
    last_line = result.output.strip().rpartition("\n")[2]
    if last_line.startswith("ModuleNotFoundError"):
        return f"{last_line} (pip install it where the sandbox can see it)"
    return last_line[-300:] or f"it exited with {result.exit_code}"
