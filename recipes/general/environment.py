"""The environment of the general recipe: knowledge work in mock software, or a task in a terminal.

Start reading here. It shows how one environment serves two kinds of row, whose fields are in rows.py:

- office.py plays a task folder (folder.py) as its manifest says. The task's software and its verifier run in a second
  sandbox (sidecar.py), from which the verifier reaches the judge through the host (judging.py).
- terminal.py plays a `terminal_bench` row, which its test.sh scores.
"""

import math
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from verl_lite import Audit, Judge, Sandbox, Sequence, Task, Verdict

from .folder import read_folder
from .office import OfficeRunner
from .rows import FolderRow, TerminalRow
from .terminal import TerminalRunner
from .verifying import Verification

_FULL_SCORE = 1 - 1e-6  # A sum of weights may miss 1 by a rounding error.


class General:
    """One episode of either kind of task. Its arguments are `agent.env_kwargs`, which config.yaml explains."""

    row_fields = (*FolderRow.model_fields, *TerminalRow.model_fields)

    def __init__(
        self,
        tools: list[str],
        image: str | None,
        binarise: bool,
        max_workspace_mb: float,
        max_judge_chars: int,
        test_in_place: bool,
        builtin_server: bool = False,
    ) -> None:
        self._tools = tools
        self._image_template = image
        self._binarise = binarise
        self._max_workspace_mb = max_workspace_mb
        self._max_judge_chars = max_judge_chars
        self._test_in_place = test_in_place
        self._builtin_server = builtin_server
        self._runner: OfficeRunner | TerminalRunner | None = None

    def read_task(self, task: Task, folder: Path) -> Task:
        """Check a row and write its prompt. The row's paths are relative to `folder`, which holds the data file."""
        row = _row_of(task)
        if isinstance(row, TerminalRow):
            return _with_prompt(task, row.problem_statement) if row.problem_statement else task
        paths = {"env_task_dir": _locate("env_task_dir", row.env_task_dir, folder)}
        if row.apps_dir:
            paths["apps_dir"] = _locate("apps_dir", row.apps_dir, folder)
        instruction = read_folder(row.model_copy(update=paths)).instruction
        if not instruction:
            raise ValueError(f"{paths['env_task_dir']} has no instruction.md, and the row has no problem_statement")
        return _with_prompt(replace(task, extra_info=task.extra_info | paths), instruction)

    async def setup(self, task: Task, sandbox: Sandbox, judge: Judge | None) -> None:
        """Start the sandbox, and fill it as the row's kind requires."""
        row = _row_of(task)
        self._time_limit_s = row.agent_timeout_sec
        self._binarise |= row.reward_binary_fullscore
        if isinstance(row, FolderRow):
            verification = Verification(judge, row.verifier_timeout_sec, self._binarise, self._max_judge_chars)
            self._runner = OfficeRunner(row, verification, self._max_workspace_mb, self._builtin_server)
        else:
            self._runner = TerminalRunner(row, self._test_in_place, prompt=str(task.prompt[-1]["content"]))
        await self._runner.setup(sandbox, self._image_of(row))

    def time_limit(self) -> float | None:
        """Return the seconds that the row gives the model, if it says."""
        return self._time_limit_s

    def tools(self) -> list[Callable[..., Any] | str]:
        """Return the names of the built-in tools, and the tools of the task's servers."""
        task_tools = self._runner.tools if isinstance(self._runner, OfficeRunner) else []
        return [*self._tools, *task_tools]

    async def verify(self, episode: Sequence, sandbox: Sandbox) -> Verdict:
        """Score the episode from 0 to 1. With `binarise`, anything below 1 becomes 0."""
        assert self._runner
        if isinstance(self._runner, OfficeRunner):
            score, report = await self._runner.score(reply=episode.messages[-1]["content"].strip())
        else:
            score, report = await self._runner.score(sandbox)
        if self._binarise:
            score = float(score >= _FULL_SCORE)
        one_line = " ".join(report.split())
        return Verdict(score, artifacts={"report": one_line})

    def audit(self) -> Audit:
        """Return the attempts that `verl-lite audit` plays. With partial credit, a cheat need only stay below 1."""
        assert self._runner
        max_shortcut_score = 0.0 if self._binarise else math.nextafter(1, 0)
        return replace(self._runner.audit(), max_shortcut_score=max_shortcut_score)

    async def close(self) -> None:
        """End the sidecar. This is called however the episode ended."""
        if isinstance(self._runner, OfficeRunner):
            await self._runner.close()

    def _image_of(self, row: FolderRow | TerminalRow) -> str | None:
        """Return the container image to start, or None. A name without a / goes through the config's template."""
        image = row.docker_image
        if not (image and self._image_template):
            return None
        if "/" in image:
            return image
        return self._image_template.format(name=image.partition(":")[0], image=image)


def _row_of(task: Task) -> FolderRow | TerminalRow:
    """Return the task's row. Its kind is its `dataset_type`, or else follows from whether it has `tests_files`."""
    fields = task.extra_info
    kind = fields.get("dataset_type")
    if kind == "terminal_bench" or (kind != "general_agent" and "tests_files" in fields):
        return TerminalRow.model_validate(fields)
    return FolderRow.model_validate(fields)


def _locate(field: str, given: str, data_folder: Path) -> str:
    """Return the absolute path of a row's folder, which is under GA_TASK_ROOT or else beside the data file."""
    task_root = os.environ.get("GA_TASK_ROOT")
    roots = [Path(task_root).expanduser().absolute(), data_folder] if task_root else [data_folder]
    candidates = list(dict.fromkeys(root / Path(given).expanduser() for root in roots))
    for path in candidates:
        if path.is_dir():
            return str(path)
    advice = "" if task_root or os.path.isabs(given) else ". If the path starts somewhere else, set GA_TASK_ROOT"
    raise ValueError(f"the field {field}: there is no folder {' or '.join(map(str, candidates))}{advice}")


def _with_prompt(task: Task, text: str) -> Task:
    """Return the task with `text` as its only user message. Its system messages stay."""
    system = [message for message in task.prompt if message["role"] == "system"]
    return replace(task, prompt=[*system, {"role": "user", "content": text}])
