"""Makes one verdict on an episode from those of the functions of reward.fn."""

import math
from dataclasses import replace

from verl_lite.core.trajectory import Verdict
from verl_lite.reward.trl_call import DOES_NOT_APPLY


def weighted_sums(group: list[dict[str, Verdict]], weights: list[float]) -> list[Verdict]:
    """Return the weighted sum for each of one task's episodes.

    If a function scores any of them, it applies to the task. An episode that gets only None then has its own reply to
    blame, and fails, since without a score it would escape its group's comparison.
    """
    applies_to_task = any(verdict.is_graded for verdicts in group for verdict in verdicts.values())
    sums = []
    for verdicts in group:
        if applies_to_task and all(verdict == DOES_NOT_APPLY for verdict in verdicts.values()):
            names = ", ".join(verdicts)
            sums.append(Verdict.failed_attempt(f"{names} returned None, though other replies to the task got a score"))
        else:
            sums.append(weighted_sum(verdicts, weights))
    return sums


def weighted_sum(verdicts: dict[str, Verdict], weights: list[float]) -> Verdict:
    """Return Σ weight · score over the functions that apply, with each one's own score under its name in `extra`.

    `verdicts` are by the function's name, and without `weights` each counts once. If one function fails, so does the
    episode, since breaking a function must not be a way around its penalty.
    """
    failures = [(name, verdict) for name, verdict in verdicts.items() if verdict.status != "ok"]
    if failures:
        # A failed attempt comes first, so that an outage of another function does not excuse it.
        name, failure = min(failures, key=lambda named: not named[1].is_failed_attempt)
        return replace(failure, error=f"{name}: {failure.error}")

    terms = []
    extra: dict[str, float] = {}
    for (name, verdict), weight in zip(verdicts.items(), weights or [1.0] * len(verdicts), strict=True):
        if verdict.score is None:
            continue
        terms.append(weight * verdict.score)
        extra[name] = verdict.score
        extra |= {f"{name}/{key}": value for key, value in verdict.extra.items()}
        if "acc" in verdict.extra:  # Validation reports it.
            extra.setdefault("acc", verdict.extra["acc"])
    if not terms:
        return Verdict(None, "error", f"no function of reward.fn applies: {', '.join(verdicts)} returned None or NaN")
    answers = (verdict.answer_id for verdict in verdicts.values() if verdict.answer_id is not None)
    return Verdict(math.fsum(terms), extra=extra, answer_id=next(answers, None))
