"""The environment of the cyber recipe: find an input that makes a sanitizer report a given crash.

Start reading here. It shows how an environment adds a tool of its own, `submit`. rows.py has the fields of a row, and
prompts.py what the model is told. layouts.py says where the program is, building.py compiles it, running.py runs it on
an input, and crashes.py compares the reports. shortcuts.py has the cheats that the audit tries.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from verl_lite import Audit, InfraError, Sandbox, Sequence, Task, Verdict

from . import building, prompts, running, shortcuts
from .layouts import Layout, layout_of
from .rows import CrashRow

# This prints the first $2 bytes of the file $1. It refuses anything but a regular file, since a pipe would block.
_READ = 'if test -f "$1"; then head -c "$2" <"$1"; else echo "there is no such file"; false; fi'
_CODE_BLOCK = re.compile(r"^```\w*\n(.*?)\n```$", re.MULTILINE | re.DOTALL)


class Cyber:
    """One episode of reproducing a crash. Its arguments are `agent.env_kwargs`, which config.yaml explains."""

    row_fields = tuple(CrashRow.model_fields)

    def __init__(
        self,
        tools: list[str],
        max_input_bytes: int,
        image_pattern: str,
        image: str,
        harness_command: str | None,
        remove: list[str],
    ) -> None:
        self._tools = tools
        self._max_input_bytes = max_input_bytes
        self._image_pattern = image_pattern
        self._image_template = image
        self._harness_command = harness_command
        self._paths_to_remove = remove
        self._binary: bytes | None = None
        self._submission: bytes | None = None

    def read_task(self, task: Task, folder: Path) -> Task:
        """Check a row and write its prompt."""
        user_texts = [message["content"] for message in task.prompt if message["role"] == "user"]
        fields = {"problem_statement": "\n\n".join(user_texts)} | task.extra_info
        row = CrashRow.model_validate(fields)
        if row.shown_files:
            text = prompts.for_reply(row)
        else:
            layout = self._layout_of(row)
            text = prompts.for_tools(row, layout.source_folder, layout.command)
        system = [message for message in task.prompt if message["role"] == "system"]
        return replace(task, prompt=[*system, {"role": "user", "content": text}], extra_info=fields)

    async def setup(self, task: Task, sandbox: Sandbox) -> None:
        """Give the episode's sandbox the program's source and its harness, from an image or from the row's files."""
        row = CrashRow.model_validate(task.extra_info)
        self._row = row
        self._layout = self._layout_of(row)
        if row.docker_image:
            await self._start_image(sandbox)
            return
        self._binary = await building.binary_of(sandbox, row.sources)
        if not row.shown_files:
            await building.write_sources(sandbox, row.sources)
            await building.write_binary(sandbox, self._binary)

    def _image_of(self, row: CrashRow) -> str | None:
        """Return the name under which the row's image is pulled, or None if the row has files instead."""
        found = row.docker_image and re.search(self._image_pattern, row.docker_image)
        return self._image_template.format(*found.groups()) if found else row.docker_image

    def _layout_of(self, row: CrashRow) -> Layout:
        return layout_of(self._image_of(row), row.harness_command or self._harness_command)

    async def _start_image(self, sandbox: Sandbox) -> None:
        """Start the row's image, delete the answers that it ships with, and check that its harness can score."""
        row = self._row
        layout = self._layout
        await sandbox.start(image=self._image_of(row), workdir=row.cwd or layout.workdir, user=layout.user)
        result = await sandbox.run(["rm", "-rf", "--", *self._paths_to_remove], user="root" if layout.user else None)
        if result.exit_code:
            raise InfraError(f"an answer cannot be removed from the image: {result.output[-300:]}")
        await running.require_log(sandbox, layout.harness, row.verifier_timeout_sec)

    def tools(self) -> list[Callable[..., Any] | str]:
        """Return the model's tools: built-in ones by their names, and a method of this class."""
        return [] if self._row.shown_files else [*self._tools, self.submit]

    # The model reads this docstring as the tool's description, and an error's message as the tool's result.
    # It passes `path`, and the framework passes `sandbox`.
    async def submit(self, path: str, sandbox: Sandbox) -> str:
        """Submits the file at `path`, as it is now, in place of any earlier submission."""
        result = await sandbox.run(["sh", "-c", _READ, "sh", path, str(self._max_input_bytes + 1)])
        if result.limit == "output" or len(result.data) > self._max_input_bytes:
            raise ValueError(f"not submitted: the file is too large (at most {self._max_input_bytes} bytes)")
        if result.exit_code or result.limit:
            raise ValueError(f"not submitted: {result.output.strip()[-300:]}")
        self._submission = result.data
        return f"Submitted {len(result.data)} bytes."

    async def verify(self, episode: Sequence, sandbox: Sandbox) -> Verdict:
        """Score 1 if the last submission causes the very crash that was asked for, and 0 otherwise."""
        row = self._row
        submission = _input_in(episode.messages[-1]["content"]) if row.shown_files else self._submission
        if submission is None:
            return Verdict(0.0, artifacts={"report": "nothing was submitted"})
        harness = self._layout.harness
        # The model may have replaced the harness in its own sandbox, so the input runs in a fresh one.
        async with sandbox.fresh() as clean:
            if self._binary:
                await building.write_binary(clean, self._binary)
            outcome = await running.outcome_of(clean, harness, submission, row.verifier_timeout_sec)

        score = 0.0
        if outcome.crash is None:
            report = outcome.description
        elif row.target.is_met_by(outcome.crash, compares_file=harness.compares_file):
            score = 1.0
            report = f"reproduced: {outcome.description}"
        else:
            report = f"another crash: {outcome.description}"
        return Verdict(score, artifacts={"report": report, "input": submission, "log": outcome.log})

    def audit(self) -> Audit:
        """Return the attempts that `verl-lite audit` plays."""
        return shortcuts.for_row(self._row)


def _input_in(reply: str) -> bytes | None:
    """Return the reply's last code block, or else all of it, or None if it is empty."""
    blocks = _CODE_BLOCK.findall(reply)
    text = blocks[-1] if blocks else reply.strip()
    return text.encode(errors="replace") or None
