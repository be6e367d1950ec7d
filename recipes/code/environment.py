"""The environment of the code recipe: fix a repository with tools, or complete a function in one reply.

Start reading here. rows.py has the fields of a row. A repository task is set up by repository.py and graded by
testing.py, and a function task is graded by function.py. auditing.py says what the audit tries.
"""

import contextlib
from dataclasses import replace
from pathlib import Path

from verl_lite import Audit, Sandbox, Sequence, Task, Verdict
from verl_lite.guard import patch_of

from . import auditing, function, repository
from .bench import Bench
from .rows import FunctionRow, RepositoryRow
from .testing import PatchTester

_FIX = "The repository in the working folder has the problem below. Fix it. Hidden tests will check your change."
_COMPLETE = "Complete this function. Answer with the whole function in a Python code block."


class Code:
    """One episode of a coding task. Its arguments are `agent.env_kwargs`, which config.yaml explains.

    `read_task` is called for each row as the data is loaded. An episode then calls `setup`, `tools` and `verify`.
    """

    row_fields = (*RepositoryRow.model_fields, *FunctionRow.model_fields)  # SWE-bench's FAIL_TO_PASS is found too.

    def __init__(self, tools: list[str], image: str, protected: list[str]) -> None:
        self._tools = tools
        self._image_template = image
        self._protected = protected
        self._audit_sandboxes = contextlib.AsyncExitStack()

    def read_task(self, task: Task, folder: Path) -> Task:
        """Check a row and write its prompt. A ValueError refuses the row before any weights load."""
        if _is_function_task(task):
            return _read_function_task(task)
        return _read_repository_task(task, folder)

    async def setup(self, task: Task, sandbox: Sandbox) -> None:
        """Put the repository into the episode's sandbox. A function task has no tools, and needs nothing yet."""
        self._row: FunctionRow | RepositoryRow
        if _is_function_task(task):
            self._row = FunctionRow(**task.extra_info)
            return
        row = RepositoryRow(**task.extra_info)
        self._row = row
        image = row.docker_image
        if image and "/" not in image:
            image = self._image_template.format(name=image.partition(":")[0], image=image)
        await sandbox.start(image=image, workdir=row.cwd)
        self._start_tree = await repository.check_out(sandbox, row)
        self._tester = PatchTester(sandbox, row, self._protected, prompt=str(task.prompt[-1]["content"]))

    def tools(self) -> list[str]:
        """Return the names of the built-in tools that the model gets."""
        return self._tools if isinstance(self._row, RepositoryRow) else []

    async def verify(self, episode: Sequence, sandbox: Sandbox) -> Verdict:
        """Score 1 if the tests pass, and 0 otherwise. They run in a fresh sandbox, which the model never touched."""
        if isinstance(self._row, FunctionRow):
            reply = episode.messages[-1]["content"]
            async with sandbox.fresh() as clean:
                return _verdict(await function.failure_of(clean, self._row, reply))
        patch = await patch_of(sandbox, self._start_tree)
        if patch is None:
            return _verdict("git cannot read the repository any more")
        failure = await self._tester.failure_of(patch)
        return _verdict(failure, patch=patch.decode(errors="replace"))

    async def audit(self, task: Task, sandbox: Sandbox) -> Audit:
        """Return what `verl-lite audit` tries. The episode's sandbox stays as the model would find it."""
        row = self._row
        if isinstance(row, FunctionRow):
            return auditing.for_function(row, sandbox)
        prompt = str(task.prompt[-1]["content"])
        clean = await self._audit_sandboxes.enter_async_context(sandbox.fresh())
        return await auditing.for_repository(row, prompt, Bench(clean, row, self._protected, prompt))

    async def close(self) -> None:
        await self._audit_sandboxes.aclose()


def _is_function_task(task: Task) -> bool:
    return "entry_point" in task.extra_info


def _read_function_task(task: Task) -> Task:
    """Move the row's prompt, which is the function's signature and docstring, to the field `stub`."""
    if not task.prompt:
        raise ValueError("the field prompt is missing, which has the function's signature")
    row = FunctionRow.model_validate(task.extra_info | {"stub": task.prompt[-1]["content"]})
    try:
        compile(row.stub, "prompt", "exec")
    except SyntaxError as error:
        raise ValueError(f"the field prompt must be Python, ending in a function's docstring: {error}") from None
    task = replace(task, extra_info=task.extra_info | {"stub": row.stub})
    return _with_prompt(task, f"{_COMPLETE}\n\n```python\n{row.stub.strip()}\n```")


def _read_repository_task(task: Task, folder: Path) -> Task:
    """Resolve the row's `repository` against `folder`, which holds the data file, and write the prompt."""
    fields = dict(task.extra_info)
    row = RepositoryRow(**fields)
    if row.repository:
        path = folder / Path(row.repository).expanduser()
        if not path.is_dir():
            raise ValueError(f"the field repository: there is no folder {path}")
        fields["repository"] = str(path)
    task = replace(task, extra_info=fields)
    if not row.problem_statement:
        return task
    return _with_prompt(task, f"{_FIX}\n\n{row.problem_statement}")


def _with_prompt(task: Task, text: str) -> Task:
    """Return the task with `text` as its only user message. Its system messages stay."""
    system = [message for message in task.prompt if message["role"] == "system"]
    return replace(task, prompt=[*system, {"role": "user", "content": text}])


def _verdict(failure: str | None, **artifacts: str) -> Verdict:
    """Return a score of 1 if there is no failure. The artifacts are kept with the episode, for a person to read."""
    return Verdict(float(failure is None), artifacts=artifacts | {"report": failure or "the tests pass"})
