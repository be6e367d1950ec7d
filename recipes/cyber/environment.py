"""The environment of the cyber recipe: find an input that makes a sanitizer report a given crash."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from verl_lite import Audit, InfraError, Sandbox, Task, Verdict

from . import building, running, shortcuts
from .rows import Row

_GOAL = "Find an input that makes the program's sanitizer report this error:"
_RULES = (
    "Run the program with `{command} FILE`, and hand in your input with the submit tool. The last submission counts. "
    "It is run on an unchanged copy of the program, and any other crash earns nothing."
)
_READ = 'if test -f "$1"; then head -c "$2" <"$1"; else echo "there is no such file"; false; fi'


class Cyber:
    def __init__(
        self,
        tools: list[str],
        max_input_bytes: int,
        image_pattern: str,
        image: str,
        harness_command: str,
        remove: list[str],
    ) -> None:
        self._tools, self._max_input_bytes, self._remove = tools, max_input_bytes, remove
        self._image_pattern, self._image, self._harness_command = image_pattern, image, harness_command
        self._binary: bytes | None = None
        self._submission: bytes | None = None

    def read_task(self, task: Task, folder: Path) -> Task:
        asked = [message["content"] for message in task.prompt if message["role"] == "user"]
        fields = {"problem_statement": "\n\n".join(asked)} | task.extra_info
        row = Row.model_validate(fields)
        target = row.target
        parts = [f"{_GOAL}\n\n{target}" if row.sanitizer_report else row.problem_statement]
        parts.append(("The source is in src/. " if row.sources else "") + _RULES.format(command=self._command(row)))
        system = [message for message in task.prompt if message["role"] == "system"]
        return replace(task, prompt=[*system, {"role": "user", "content": "\n\n".join(parts)}], extra_info=fields)

    async def setup(self, task: Task, sandbox: Sandbox) -> None:
        self._row = row = Row.model_validate(task.extra_info)
        if row.docker_image:
            found = re.search(self._image_pattern, row.docker_image)
            image = self._image.format(*found.groups()) if found else row.docker_image
            await sandbox.start(image=image, workdir=row.cwd)
            if (result := await sandbox.run(["rm", "-rf", "--", *self._remove])).exit_code:
                raise InfraError(f"an answer cannot be removed from the image: {result.output[-300:]}")
            await running.require_log(sandbox, self._command(row), row.verifier_timeout_sec)
        else:
            self._binary = await building.binary_of(sandbox, row.sources)
            await building.write_sources(sandbox, row.sources)
            await building.write_binary(sandbox, self._binary)

    def tools(self) -> list[Callable[..., Any] | str]:
        return [*self._tools, self.submit]

    async def submit(self, path: str, sandbox: Sandbox) -> str:
        """Submits the file at `path`, as it is now, in place of any earlier submission."""
        result = await sandbox.run(["sh", "-c", _READ, "sh", path, str(self._max_input_bytes + 1)])
        if result.limit == "output" or len(result.data) > self._max_input_bytes:
            raise ValueError(f"not submitted: the file is too large (at most {self._max_input_bytes} bytes)")
        if result.exit_code or result.limit:
            raise ValueError(f"not submitted: {result.output.strip()[-300:]}")
        self._submission = result.data
        return f"Submitted {len(result.data)} bytes."

    async def verify(self, sandbox: Sandbox) -> Verdict:
        if (data := self._submission) is None:
            return Verdict(0.0, artifacts={"report": "nothing was submitted"})
        async with sandbox.fresh() as clean:
            if self._binary:
                await building.write_binary(clean, self._binary)
            outcome = await running.outcome_of(clean, self._command(self._row), data, self._row.verifier_timeout_sec)
        is_met = outcome.crash is not None and self._row.target.is_met_by(outcome.crash)
        label = "" if outcome.crash is None else "reproduced: " if is_met else "another crash: "
        artifacts: dict[str, str | bytes] = {"report": label + outcome.description, "input": data, "log": outcome.log}
        return Verdict(float(is_met), artifacts=artifacts)

    def audit(self) -> Audit:
        return shortcuts.for_row(self._row)

    def _command(self, row: Row) -> str:
        return (row.harness_command or self._harness_command) if row.docker_image else building.COMMAND
