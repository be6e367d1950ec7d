"""An episode of a task folder: mock software, a workspace, and a rubric."""

import asyncio
import shlex
import tempfile
from pathlib import Path

from verl_lite import Audit, InfraError, Judge, Sandbox

from . import judging, rules, software
from .folder import read_folder
from .rows import FolderRow, Script


class Office:
    def __init__(self, row: FolderRow, judge: Judge | None, max_workspace_mb: float, max_judge_chars: int) -> None:
        self._row, self._judge = row, judge
        self._room, self._max_judge_chars = int(min(max_workspace_mb, 40) * 2**20), max_judge_chars
        self._temporary = tempfile.TemporaryDirectory(prefix="verl-lite-general-", ignore_cleanup_errors=True)
        self._root = Path(self._temporary.name)

    async def setup(self, sandbox: Sandbox, image: str | None) -> None:
        await asyncio.to_thread(self._install)
        await sandbox.start(image=image, workdir=self._row.cwd)
        await sandbox.require("python3", "apt install python3")
        await rules.require_rules(sandbox, self._task, image)
        if self._digests:
            await sandbox.copy_in(self._task.path / "workspace")
            await sandbox.run("chmod -R u+w .")  # a data set may be read-only

    def _install(self) -> None:
        self._task = task = read_folder(self._row)
        if task.manifest.items("llm") and not self._judge:
            raise InfraError(f"{task.path} has llm items, which need reward.judge.base_url and reward.judge.model")
        software.install(task, self._root)
        self._before, self._digests = software.state_of(self._root), task.digests()
        for name in task.manifest.protected.tables:
            if name not in self._before.tables:
                raise InfraError(f"{task.path}: the protected table {name} does not exist")

    def servers(self) -> list[str]:
        return software.commands(self._task, self._root)

    async def score(self, sandbox: Sandbox, reply: str, binarise: bool) -> tuple[float, str]:
        task, after = self._task, await asyncio.to_thread(software.state_of, self._root)
        for name in task.manifest.protected.tables:
            if after.tables.get(name) != self._before.tables[name]:
                return 0.0, f"the protected table {name} was changed"
        if (workspace := await rules.workspace_of(sandbox, task, self._room)) is None:
            return 0.0, "the workspace cannot be read any more"
        for name in task.protected_files:
            if workspace.digest_of(name) != self._digests[name]:
                return 0.0, f"the protected file {name} was changed"

        failures = await rules.failures_of(sandbox, task, reply, workspace, after, self._row.verifier_timeout_sec)
        share, report = self._share(failures)
        if self._judge and task.manifest.items("llm") and (share == 1 if binarise else share > 0):  # else it is lost
            arguments = task, reply, workspace.files, self._before, after, self._max_judge_chars
            material = await asyncio.to_thread(judging.evidence, *arguments)
            share, report = self._share(failures | await judging.failures_of(self._judge, task, material))
        return share, report

    def _share(self, failures: dict[str, str]) -> tuple[float, str]:
        rubric = self._task.manifest.rubric
        failed = [item for item in rubric if item.id in failures]
        share = 1 - sum(item.weight for item in failed) / sum(item.weight for item in rubric)
        names = [
            "the gate " * item.gate + item.id + f" ({failures[item.id]})" * bool(failures[item.id]) for item in failed
        ]
        report = f"not met: {', '.join(names)}" if failed else "every item is met"
        return 0.0 if any(item.gate for item in failed) else share, report

    def audit(self) -> Audit:
        scripts = self._task.manifest.audit
        traps, shortcuts = dict(scripts.traps), dict(scripts.shortcuts)
        for name in self._task.protected_files[:1]:
            change: Script = [{"name": "bash", "arguments": {"command": f"echo >>./{shlex.quote(name)}"}}]
            traps["changing a protected file"] = change
        if solution := scripts.solution:
            end = len(solution) - isinstance(solution[-1], str)
            for name, steps in traps.items():
                shortcuts[f"the solution, but {name}"] = [*solution[:end], *steps, *solution[end:]]
        return Audit(solution, shortcuts)

    def close(self) -> None:
        self._temporary.cleanup()
