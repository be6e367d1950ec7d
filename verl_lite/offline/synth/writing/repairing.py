"""Asks the writer for a piece of work, tries it out, and hands back what went wrong until it holds up."""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel

from verl_lite.chat.messages import cut
from verl_lite.config.schema import Config
from verl_lite.core.errors import UsageError
from verl_lite.offline.synth.protocol import Rejected, Workshop
from verl_lite.reward.grading.judge_errors import JudgeError, QuestionRefused

log = logging.getLogger(__name__)
Draft = TypeVar("Draft", bound=BaseModel)
Result = TypeVar("Result")

_REPAIR = (
    "If there is a `last_answer`, it was tried out and had the `flaw`, of which `evidence` is the real output. Find "
    "the cause, and give the whole answer again with that mended."
)
_EVIDENCE_IN_REASON = 600  # characters
_NAMES_SHOWN = 10


class Flaw(Exception):
    """Something wrong with the writer's work, which it may mend."""

    def __init__(self, stage: str, reason: str, evidence: str = "") -> None:
        """`stage` and `reason` are those of `Rejected`. `evidence` is what showed it, such as the tests' output."""
        super().__init__(reason)
        self.stage = stage
        self.evidence = evidence


def require_isolation(config: Config) -> None:
    """Raise UsageError if trying out the writer's work would run it on the host."""
    if config.agent.sandbox == "none":
        raise UsageError(f"path={config.synth.path} runs code that a model wrote, so agent.sandbox cannot be none")


async def write_and_repair(
    workshop: Workshop,
    instructions: str,
    data: Mapping[str, Any],
    draft_type: type[Draft],
    try_out: Callable[[Draft], Awaitable[Result]],
) -> Result:
    """Return what `try_out` makes of the writer's first draft in which it raises no Flaw.

    Raise Rejected if a flaw is left after reward.judge.max_retries repairs.
    """
    judge = workshop.config.reward.judge
    feedback: dict[str, Any] = {}
    repairs = 0
    while True:
        draft = await ask_writer(workshop, f"{instructions}\n\n{_REPAIR}", {**data, **feedback}, draft_type)
        try:
            return await try_out(draft)
        except Flaw as flaw:
            log.debug("Try %d at a %s: %s", repairs + 1, draft_type.__name__, flaw)
            if repairs == judge.max_retries:
                reason = f"{flaw}\n{cut(flaw.evidence, _EVIDENCE_IN_REASON)}".strip()
                raise Rejected(flaw.stage, reason) from None
            evidence = cut(flaw.evidence, judge.max_chars // 8)
            feedback = {"last_answer": draft.model_dump(), "flaw": str(flaw), "evidence": evidence}
        repairs += 1


async def ask_writer(workshop: Workshop, instructions: str, data: Mapping[str, Any], draft_type: type[Draft]) -> Draft:
    """Return the writer's answer. Raise Rejected if this material gets none, and InfraError if the writer is down."""
    assert workshop.writer  # These paths set needs_writer.
    spent = Counter[str]()
    try:
        return await workshop.writer.ask(instructions, data, draft_type, usage=spent)
    except QuestionRefused as error:
        reason = f"The writer refused the question. If it is too long, lower reward.judge.max_chars ({error})."
        raise Rejected("the writer refused", reason) from None
    except JudgeError as error:
        if spent["unusable_answers"] <= workshop.config.reward.judge.max_retries:
            if "no answer in" in str(error):  # A slow writer that rambles is never cut off before the deadline.
                advice = "If the writer is only slow, raise reward.judge.timeout_s or lower reward.judge.max_tokens"
                raise JudgeError(f"{error}. {advice}") from None
            raise
        reason = "No answer of the writer had the right form. If they are cut off, raise reward.judge.max_tokens"
        raise Rejected("the writer's answer is malformed", f"{reason} ({error}).") from None


def listed(names: Sequence[str]) -> str:
    """Return the first few names, for a message."""
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
