"""The figures of an evaluation. docs/evaluation.md defines each."""

import math
from collections import Counter
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from verl_lite.trajectory import PASS_SCORE, Ending, Verdict


@dataclass(frozen=True)
class Attempt:
    verdict: Verdict
    ending: Ending
    turns: int
    tokens: int

    @property
    def passed(self) -> bool:
        return self.verdict.score is not None and self.verdict.accuracy >= PASS_SCORE


def summarise(tasks: list[list[Attempt]]) -> dict[str, Any]:
    """A figure that nothing defines is None."""
    k, attempts = len(tasks[0]), [attempt for task in tasks for attempt in task]
    scored = [own for task in tasks if (own := [attempt for attempt in task if attempt.verdict.score is not None])]
    means = [fmean(attempt.verdict.accuracy for attempt in task) for task in scored]
    solved = [attempt for attempt in attempts if attempt.passed]
    errors = Counter(attempt.verdict.error for attempt in attempts if attempt.verdict.score is None)
    return {
        "tasks": len(tasks),
        "k": k,
        "avg@k": fmean(means) if means else None,
        "stderr": stdev(means) / math.sqrt(len(means)) if len(means) > 1 else None,
        "pass@k": fmean(any(attempt.passed for attempt in task) for task in scored) if scored else None,
        "turns_per_solved": fmean(attempt.turns for attempt in solved) if solved else None,
        "tokens_per_solved": fmean(attempt.tokens for attempt in solved) if solved else None,
        "episodes": len(attempts),
        "failed": errors.total(),
        "avg@k_failures_as_0": sum(attempt.verdict.accuracy for task in scored for attempt in task) / len(attempts),
        "endings": dict(Counter(attempt.ending for attempt in attempts)),
        "errors": dict(errors.most_common(3)),
    }


def describe(summary: dict[str, Any]) -> str:
    def shown(name: str, digits: int) -> str:
        return "n/a" if summary[name] is None else f"{summary[name]:.{digits}f}"

    k = summary["k"]
    return (
        f"{summary['source']}, harness {summary['harness']}, {summary['tasks']} tasks: "
        f"avg@{k} {shown('avg@k', 3)} ± {shown('stderr', 3)}, pass@{k} {shown('pass@k', 3)}; a solved task took "
        f"{shown('turns_per_solved', 1)} turns and {shown('tokens_per_solved', 0)} tokens"
    )
