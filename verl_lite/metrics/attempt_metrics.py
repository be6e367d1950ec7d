"""pass@k and maj@k: how a task fares if the best of k attempts counts, or the answer that most of them give."""

import math
from collections import Counter
from statistics import fmean

from verl_lite.core.trajectory import Verdict

# A verdict with whether it solved its task.
Attempt = tuple[Verdict, bool]


def reported_sizes(attempts: int) -> list[int]:
    """Return the values of k for tasks with so many attempts: the powers of two from 2 on, and the number itself."""
    powers = [2**exponent for exponent in range(1, attempts.bit_length())]
    return sorted({*powers, attempts} - {1})


def attempt_metrics(tasks: list[list[Attempt]]) -> dict[str, float]:
    """Return the means over the tasks. There is no maj@k unless the reward says which answers it found."""
    has_answers = any(verdict.answer_id is not None for task in tasks for verdict, _ in task)
    metrics = {}
    for size in reported_sizes(min(map(len, tasks))):
        metrics[f"pass@{size}"] = fmean(_pass_at(task, size) for task in tasks)
        if has_answers:
            metrics[f"maj@{size}"] = fmean(_majority_at(task, size) for task in tasks)
    return metrics


def _pass_at(attempts: list[Attempt], size: int) -> float:
    """Return the share of all choices of `size` attempts that have a pass. That estimate is unbiased."""
    failures = sum(not is_solved for _, is_solved in attempts)
    return 1 - math.comb(failures, size) / math.comb(len(attempts), size)


def _majority_at(attempts: list[Attempt], size: int) -> float:
    """Return the mean over consecutive sets of `size` attempts, which are independent."""
    starts = range(0, len(attempts) - size + 1, size)
    return fmean(_vote(attempts[start : start + size]) for start in starts)


def _vote(attempts: list[Attempt]) -> float:
    """Return the chance that the most frequent answer is right, if ties are drawn by lot.

    An attempt without an answer votes for a wrong one of its own, so that a failure never raises the result.
    """
    voters = [(verdict.answer_id, is_solved) for verdict, is_solved in attempts if verdict.answer_id is not None]
    votes = Counter(answer for answer, _ in voters)
    most = max(votes.values(), default=1)
    winners = [is_solved for answer, is_solved in voters if votes[answer] == most]
    tied_failures = len(attempts) - len(voters) if most == 1 else 0
    return sum(winners) / (len(winners) + tied_failures)
