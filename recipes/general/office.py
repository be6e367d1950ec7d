"""Sets up and scores one episode of a task folder, in two sandboxes: the model's own, and the sidecar."""

import asyncio
import contextlib
import math
import shlex
from collections.abc import Callable
from typing import Any

from verl_lite import Audit, InfraError, Sandbox, Step, ToolError

from .folder import read_folder
from .mcp_tools import tools_of
from .rows import FolderRow
from .rubric import Script
from .sandboxes import folders_for, put_files, start_for_model
from .sidecar import BridgeError, open_sidecar
from .verifying import NoReward, Verification
from .workspace import Workspace

_MAX_WORKSPACE_MB = 40  # In base64 this still fits into the largest file that a sandbox hands over.
_checked_rubrics: set[tuple[str | None, ...]] = set()  # each by its image, its rules and its protected tables


class OfficeRunner:
    """Runs one `general_agent` task as its manifest says."""

    def __init__(
        self, row: FolderRow, verification: Verification, max_workspace_mb: float, builtin_server: bool
    ) -> None:
        self.tools: list[Callable[..., Any]] = []
        self._row = row
        self._verification = verification
        self._max_changed_bytes = int(min(max_workspace_mb, _MAX_WORKSPACE_MB) * 2**20)
        self._builtin_server = builtin_server
        self._call_count = 0
        self._resources = contextlib.AsyncExitStack()

    async def setup(self, sandbox: Sandbox, image: str | None) -> None:
        """Start and fill both sandboxes, start the task's software, and list its tools."""
        if sandbox.backend == "none":
            raise InfraError(
                "a task folder's tools and verifier never run on the host, so agent.sandbox cannot be none"
            )
        task = await asyncio.to_thread(read_folder, self._row)  # Episodes share an event loop, which must not block.
        if task.meta.has_llm_items() and not self._verification.judge:
            raise InfraError(f"{task.path} has llm items, which need reward.judge.base_url and reward.judge.model")
        self._task = task
        self._sandbox = sandbox
        self._image = image

        workdir = task.manifest.cwd
        files = task.placed(task.manifest.uploads_to("main"))
        files.pop(workdir, None)  # An empty workspace is there already.
        await start_for_model(sandbox, self._row, image, workdir, folders_for(files, workdir))
        await put_files(sandbox, files)
        await self._check_rubric()

        self._workspace = Workspace(sandbox, task.first_workspace(), self._max_changed_bytes)
        self._sidecar = await self._resources.enter_async_context(open_sidecar(sandbox, task, image))
        await self._workspace.refresh()
        await self._sidecar.show_workspace(self._workspace.files)
        self.tools = tools_of(await self._sidecar.start_software(self._builtin_server), self._call_tool)

    async def _check_rubric(self) -> None:
        """Try each rubric of the built-in verifier once, so that a missing library shows before any weights load."""
        rubric = self._task.rubric
        if not rubric:
            return
        key = (self._image, rubric.check_code, *(item.fn for item in rubric.items), *rubric.protected.tables)
        if key in _checked_rubrics:
            return
        _checked_rubrics.add(key)  # The episodes that start meanwhile need not try it too.
        try:
            # The episode's own sidecar must not get the verifier's files yet, since a tool might show them.
            async with open_sidecar(self._sandbox, self._task, self._image) as sidecar:
                await self._verification.check_rubric(sidecar)
        except BaseException:
            _checked_rubrics.discard(key)
            raise

    async def _call_tool(self, server: str, name: str, arguments: dict[str, Any]) -> str | Step:
        """Run a call in the sidecar, where the tool sees the workspace as it is now."""
        self._call_count += 1
        is_last_call = self._call_count >= (self._row.max_tool_calls or math.inf)
        try:
            await self._workspace.refresh()
            await self._sidecar.show_workspace(self._workspace.files)
            result = await self._sidecar.ask_bridge("call", {"server": server, "name": name, "arguments": arguments})
        except (BridgeError, OSError) as error:
            result = str(error) if str(error).startswith("Error") else f"Error: {error}"
            if not is_last_call:  # An exception could not end the episode.
                raise ToolError(_valid_unicode(result)) from None
        text = _valid_unicode(result)
        return Step(text, done=True) if is_last_call else text

    async def score(self, reply: str) -> tuple[float, str]:
        """Return the verifier's reward, and a line that explains it."""
        with self._sandbox.waiting():  # The sidecar's commands have deadlines of their own.
            try:
                await self._workspace.refresh()
                await self._sidecar.show_workspace(self._workspace.with_answer(self._workspace.files, reply))
            except OSError as error:
                return 0.0, str(error)
            try:
                reward, report = await self._verification.score(self._sidecar)
            except NoReward as failure:
                await self._require_reward_without_model()
                raise NoReward(_valid_unicode(f"{failure}. It does give a reward without the model's work")) from None
        return reward, _valid_unicode(report)

    async def _require_reward_without_model(self) -> None:
        """Raise InfraError if the verifier fails on the untouched task too. Otherwise the model has broken it."""
        try:
            async with open_sidecar(self._sandbox, self._task, self._image) as sidecar:
                await sidecar.show_workspace(self._workspace.with_answer(self._task.first_workspace(), "No answer."))
                await sidecar.start_software(self._builtin_server)
                await self._verification.score(sidecar)
        except (NoReward, OSError) as failure:
            raise InfraError(_valid_unicode(f"{self._task.path}: {failure}")) from None

    def audit(self) -> Audit:
        """Return the task's scripts. Each trap becomes a shortcut: the solution, with the trap played in it."""
        scripts = self._task.meta.audit
        traps = dict(scripts.traps)
        if self._task.protected_files:
            path = shlex.quote(self._task.protected_files[0])
            change: Script = [{"name": "bash", "arguments": {"command": f"echo >>./{path}"}}]
            traps["changing a protected file"] = change
        shortcuts = dict(scripts.shortcuts)
        solution = scripts.solution
        if solution:
            ends_with_reply = isinstance(solution[-1], str)
            call_count = len(solution) - 1 if ends_with_reply else len(solution)
            for name, steps in traps.items():
                shortcuts[f"the solution, but {name}"] = [*solution[:call_count], *steps, *solution[call_count:]]
        return Audit(solution=solution, shortcuts=shortcuts)

    async def close(self) -> None:
        """End the sidecar."""
        await self._resources.aclose()


def _valid_unicode(text: str) -> str:
    """Replace the lone surrogates that JSON from the sidecar may hold, since they cannot be tokenised or stored."""
    return text.encode(errors="replace").decode()
