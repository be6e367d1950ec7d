"""The environment of the general recipe: knowledge work in mock software, or a task in a terminal."""

import math
from dataclasses import replace
from pathlib import Path

from verl_lite import Audit, Judge, Sandbox, Sequence, Task, Verdict

from .folder import read_folder
from .office import Office
from .rows import FolderRow, TerminalRow
from .terminal import Terminal


class General:
    def __init__(
        self,
        tools: list[str],
        image: str | None,
        binarise: bool,
        max_workspace_mb: float,
        max_judge_chars: int,
        test_in_place: bool,
    ) -> None:
        self._tools, self._image, self._binarise, self._in_place = tools, image, binarise, test_in_place
        self._limits = max_workspace_mb, max_judge_chars
        self._work: Office | Terminal | None = None

    def read_task(self, task: Task, folder: Path) -> Task:
        if isinstance(row := _row_of(task), TerminalRow):
            return _asking(task, row.problem_statement) if row.problem_statement else task
        paths = {}
        for name in ("env_task_dir", "apps_dir"):
            if given := getattr(row, name):
                if not (path := folder / Path(given).expanduser()).is_dir():
                    raise ValueError(f"the field {name}: there is no folder {path}")
                paths[name] = str(path)
        instruction = read_folder(row.model_copy(update=paths)).instruction
        return _asking(replace(task, extra_info=task.extra_info | paths), instruction)

    async def setup(self, task: Task, sandbox: Sandbox, judge: Judge | None) -> None:
        row, image = _row_of(task), None
        if (given := row.docker_image) and self._image:
            image = given if "/" in given else self._image.format(name=given.partition(":")[0], image=given)
        if isinstance(row, FolderRow):
            self._work = Office(row, judge, *self._limits)
        else:
            self._work = Terminal(row, self._in_place, str(task.prompt[-1]["content"]))
        await self._work.setup(sandbox, image)

    def tools(self) -> list[str]:
        return [*self._tools, *(self._work.servers() if isinstance(self._work, Office) else [])]

    async def verify(self, episode: Sequence, sandbox: Sandbox) -> Verdict:
        assert self._work
        if isinstance(self._work, Office):
            reply = episode.messages[-1]["content"].strip()
            score, report = await self._work.score(sandbox, reply, self._binarise)
        else:
            score, report = await self._work.score(sandbox)
        return Verdict(float(score == 1) if self._binarise else score, artifacts={"report": " ".join(report.split())})

    def audit(self) -> Audit:
        assert self._work
        return replace(self._work.audit(), max_shortcut_score=0.0 if self._binarise else math.nextafter(1, 0))

    def close(self) -> None:
        if isinstance(self._work, Office):
            self._work.close()


def _row_of(task: Task) -> FolderRow | TerminalRow:
    fields = task.extra_info
    kind = fields.get("dataset_type")
    is_terminal = kind == "terminal_bench" or (kind != "general_agent" and "tests_files" in fields)
    return (TerminalRow if is_terminal else FolderRow).model_validate(fields)


def _asking(task: Task, text: str) -> Task:
    system = [message for message in task.prompt if message["role"] == "system"]
    return replace(task, prompt=[*system, {"role": "user", "content": text}])
