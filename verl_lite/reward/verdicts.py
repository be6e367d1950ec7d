"""Decides who is to blame when scoring fails. Breaking a grader must never pay better than a wrong answer."""

import traceback

from verl_lite.core.errors import InfraError, ResourceLost
from verl_lite.core.plugins import describe_error
from verl_lite.core.redaction.known import SECRETS
from verl_lite.core.trajectory import Verdict
from verl_lite.reward.function import answer_id_of, read_result

_MAX_TRACEBACK_CHARS = 3000


def verdict_of_result(result: object) -> Verdict:
    """Read what a reward returned. Anything but a finite score is a failed attempt."""
    try:
        score, extra = read_result(result)
    except ValueError as error:
        return Verdict.failed_attempt(str(error))
    return Verdict(score, extra=extra, answer_id=answer_id_of(result))


def verdict_of_exception(error: BaseException, prefix: str = "") -> Verdict:
    """Blame the reply for whatever its grader raised, unless the grader says that the infrastructure failed."""
    if isinstance(error, InfraError):  # Of these, the model can cause only ResourceLost.
        return verdict_of_failure(error, blames_model=isinstance(error, ResourceLost))
    if isinstance(error, ExceptionGroup):  # A TaskGroup wraps the errors of its tasks in one.
        _, other_errors = error.split(InfraError)
        if other_errors is None:
            return verdict_of_exception(error.exceptions[0], prefix)
    frames = SECRETS.redact_message("".join(traceback.format_tb(error.__traceback__)))
    return Verdict.failed_attempt(prefix + describe_error(error), traceback=frames[-_MAX_TRACEBACK_CHARS:])


def verdict_of_failure(error: BaseException, *, blames_model: bool) -> Verdict:
    """Return a failed attempt if the model is to blame, and otherwise a verdict that leaves the episode unscored."""
    cause = SECRETS.redact_message(str(error)) or type(error).__name__
    return Verdict.failed_attempt(cause) if blames_model else Verdict(None, "error", cause)
