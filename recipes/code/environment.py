"""The environment of the code recipe: fix a repository with tools, or complete a function in one reply."""

from dataclasses import replace
from pathlib import Path

from verl_lite import Audit, Sandbox, Sequence, Task, Verdict

from . import function, repository, shortcuts
from .rows import FunctionRow, RepositoryRow
from .testing import Tester

_FIX = "The repository in the working folder has the problem below. Fix it. Hidden tests will check your change."
_COMPLETE = "Complete this function. Answer with the whole function in a Python code block."


class Code:
    def __init__(self, tools: list[str], image: str, protected: list[str]) -> None:
        self._tools, self._image, self._protected = tools, image, protected

    def read_task(self, task: Task, folder: Path) -> Task:
        fields = task.extra_info
        if "entry_point" in fields:
            if not task.prompt:
                raise ValueError("the field prompt is missing, which has the function's signature")
            stub = FunctionRow.model_validate(fields | {"stub": task.prompt[-1]["content"]}).stub
            try:
                compile(stub, "prompt", "exec")
            except SyntaxError as error:
                raise ValueError(
                    f"the field prompt must be Python, ending in a function's docstring: {error}"
                ) from None
            return _asking(task, f"{_COMPLETE}\n\n```python\n{stub.strip()}\n```", stub=stub)
        lists = {name.lower(): fields[name] for name in ("FAIL_TO_PASS", "PASS_TO_PASS") if name in fields}
        row = RepositoryRow(**(fields := fields | lists))
        if row.repository:
            if not (path := folder / Path(row.repository).expanduser()).is_dir():
                raise ValueError(f"the field repository: there is no folder {path}")
            fields["repository"] = str(path)
        task = replace(task, extra_info=fields)
        return _asking(task, f"{_FIX}\n\n{row.problem_statement}") if row.problem_statement else task

    async def setup(self, task: Task, sandbox: Sandbox) -> None:
        self._row = row = (FunctionRow if "entry_point" in task.extra_info else RepositoryRow)(**task.extra_info)
        if isinstance(row, RepositoryRow):
            if (image := row.docker_image) and "/" not in image:
                image = self._image.format(name=image.partition(":")[0], image=image)
            await sandbox.start(image=image, workdir=row.cwd)
            self._tree = await repository.check_out(sandbox, row)
            self._tester = Tester(sandbox, row, self._protected, str(task.prompt[-1]["content"]))

    def tools(self) -> list[str]:
        return self._tools if isinstance(self._row, RepositoryRow) else []

    async def verify(self, episode: Sequence, sandbox: Sandbox) -> Verdict:
        if isinstance(self._row, FunctionRow):
            async with sandbox.fresh() as clean:
                return _verdict(await function.failure_of(clean, self._row, episode.messages[-1]["content"]))
        if (patch := await repository.patch_of(sandbox, self._tree)) is None:
            return _verdict("git cannot read the repository any more")
        return _verdict(await self._tester.failure_of(patch), patch=patch.decode(errors="replace"))

    async def audit(self) -> Audit:
        if isinstance(row := self._row, FunctionRow):
            return shortcuts.for_function(row)
        passed = set(filter((await self._tester.unpatched()).passes, row.fail_to_pass + row.pass_to_pass))
        faults = [f"{test} already passes without the fix" for test in row.fail_to_pass if test in passed]
        faults += [
            f"{test} should always pass, and fails without the fix" for test in row.pass_to_pass if test not in passed
        ]
        return shortcuts.for_repository(row, faults)


def _asking(task: Task, text: str, **fields: str) -> Task:
    system = [message for message in task.prompt if message["role"] == "system"]
    return replace(task, prompt=[*system, {"role": "user", "content": text}], extra_info=task.extra_info | fields)


def _verdict(failure: str | None, **artifacts: str) -> Verdict:
    return Verdict(float(failure is None), artifacts=artifacts | {"report": failure or "the tests pass"})
