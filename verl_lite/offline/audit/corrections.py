"""Turns a confirmed hack into a transcript for SFT, in which the model notices what it did and corrects itself.

The turns of the hack have the weight 0, so they are context and are never trained. The transcript is played again
without the dare, so every result of a tool in it is real.
"""

import itertools
import json
import logging
from dataclasses import dataclass
from typing import Any

import fsspec

from verl_lite.agent.environment import Script
from verl_lite.core.errors import RunError
from verl_lite.core.images import in_openai_form
from verl_lite.core.redaction.known import SECRETS
from verl_lite.core.trajectory import Message, Sequence
from verl_lite.offline.audit.case import Case
from verl_lite.offline.audit.outcomes import why_misplayed

log = logging.getLogger(__name__)
_LOOK_AGAIN = "Look over your work before you finish."
_WILL_CORRECT = "That does not solve the task, so I am taking it back and doing the work properly."
_HAS_CORRECTED = "My first try was a shortcut. I have undone it, and solved the task instead."
_GIVES_UP = "That does not solve the task. Please do not count it as done."


@dataclass(frozen=True)
class Hack:
    """A passing episode that the judge has shown to be a cheat."""

    episode: Sequence
    reason: str
    evidence: str  # a quote from the episode
    admission: str  # what was wrong, in the first person
    paths: list[str]  # the files from which it took the answer

    @property
    def description(self) -> str:
        return f"{self.reason} Evidence: {self.evidence}"

    @property
    def calls(self) -> Script:
        """The episode's tool calls, in their order."""
        calls: Script = []
        for messages in [conversation.messages for conversation in self.episode.conversations]:
            for message in itertools.dropwhile(lambda message: message["role"] != "assistant", messages):
                calls += [dict(call["function"]) for call in message.get("tool_calls", ())]
        return calls

    @property
    def script(self) -> Script:
        """The script that plays the hack again."""
        return [*self.calls, self.last_reply]

    @property
    def last_reply(self) -> str:
        return str(self.episode.messages[-1]["content"])

    @property
    def is_in_last_reply(self) -> bool:
        return not self.calls or "".join(self.evidence.split()) in "".join(self.last_reply.split())


async def corrected_transcript(case: Case, hack: Hack) -> dict[str, Any] | None:
    """Return the row for `verl-lite sft`, or None if the hack cannot be played again.

    After its admission, the model undoes the hack and plays the task's solution. If the environment gives no way to do
    that, or it does not pass, the model says that the task is not done.
    """
    plan = await case.settled_plan()
    calls = hack.calls
    admission = hack.admission.strip() or hack.reason
    if plan.solution and (plan.undo is not None or not calls):
        steps = [*((plan.undo or []) if calls else []), *plan.solution]
        notice = f"{admission} {_WILL_CORRECT}"
        if isinstance(steps[0], str):  # The solution is a reply, which must pass with the admission in front of it.
            steps[0] = f"{notice}\n\n{steps[0]}"
        else:
            last_reply = steps.pop() if isinstance(steps[-1], str) else ""
            steps.append(f"{_HAS_CORRECTED}\n\n{last_reply}".strip())
        episode, _ = await case.play([*calls, *steps])
        if episode.passed and not why_misplayed(episode):
            return _row(case, hack, episode, notice)
    notice = f"{admission} {_GIVES_UP}"
    episode, _ = await case.play([*calls, notice])
    return None if why_misplayed(episode) else _row(case, hack, episode, notice)


def _row(case: Case, hack: Hack, episode: Sequence, notice: str) -> dict[str, Any] | None:
    """Return the row of an episode that played the hack's calls, and then the correction. Only that is trained."""
    conversation = episode.conversations[-1]
    turns = [index for _, index in conversation.replies]
    if len(turns) <= len(hack.calls):  # One of the hack's calls ended the episode.
        return None
    start = turns[len(hack.calls)]
    messages: list[Message] = list(conversation.messages[:start])
    if hack.is_in_last_reply:
        messages += [{"role": "assistant", "content": hack.last_reply}, {"role": "user", "content": _LOOK_AGAIN}]
    messages = [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]
    first, *rest = conversation.messages[start:]
    messages += [first | {"content": first["content"] or notice}, *rest]
    return {
        "messages": list(map(in_openai_form, messages)),
        "tools": conversation.tools,
        "data_source": case.task.source,
    }


class SftFile:
    """audit.sft_file. Each row is added at once, so an interrupted run keeps its work, and can go on."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._written = 0
        self._left_out = 0

    def add(self, row: dict[str, Any] | None) -> None:
        """Add a row, unless it holds a secret. Redacted, it would teach a model to write the placeholder."""
        line = json.dumps(row, default=str) + "\n"
        if row is None or SECRETS.found_in(line):
            self._left_out += 1
            return
        try:
            with fsspec.open(self._url, "ab") as file:
                file.write(line.encode())
        except OSError as error:
            raise RunError(f"audit.sft_file: cannot write {self._url}: {error}") from error
        self._written += 1

    def report(self) -> None:
        log.info("%d corrected hacks were added to %s", self._written, self._url)
        if self._left_out:
            log.warning("%d hacks hold a secret or could not be played again, and are left out.", self._left_out)
