"""The figures of an evaluation. The manual defines each."""

from collections import Counter
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from verl_lite.core.errors import RunError
from verl_lite.core.trajectory import PASS_SCORE, Ending, Verdict, accuracies
from verl_lite.metrics.uncertainty import standard_error


@dataclass(frozen=True)
class Attempt:
    """What the summary needs of one episode."""

    verdict: Verdict
    ending: Ending
    turns: int
    tokens: int
    pass_score: float = PASS_SCORE

    @property
    def passed(self) -> bool:
        return self.verdict.is_solved(self.pass_score)


def summarise(tasks: list[list[Attempt]]) -> dict[str, Any]:
    """Return the figures for k attempts at each task. A figure that nothing defines is None.

    avg@k is the mean accuracy, and pass@k the share of tasks that any attempt solved. Every task counts, and a failure
    counts as a wrong answer.
    """
    attempts = [attempt for task in tasks for attempt in task]
    verdicts_by_task = [[attempt.verdict for attempt in task] for task in tasks]
    means = [fmean(task) for task in accuracies(verdicts_by_task)]
    solved = [attempt for attempt in attempts if attempt.passed]
    graded = [attempt.verdict for attempt in attempts if attempt.verdict.is_graded]
    errors = Counter(attempt.verdict.error for attempt in attempts if not attempt.verdict.is_graded)
    return {
        "tasks": len(tasks),
        "k": max(map(len, tasks)),  # A player may not have had a turn in every game.
        "avg@k": fmean(means),
        "stderr": standard_error(means) if len(means) > 1 else None,
        "pass@k": fmean(any(attempt.passed for attempt in task) for task in tasks),
        "turns_per_solved": fmean(attempt.turns for attempt in solved) if solved else None,
        "tokens_per_solved": fmean(attempt.tokens for attempt in solved) if solved else None,
        "episodes": len(attempts),
        "failed": errors.total(),
        "avg@k_failures_as_0": sum(verdict.accuracy for verdict in graded) / len(attempts),
        "endings": dict(Counter(attempt.ending for attempt in attempts)),
        "errors": dict(errors.most_common(3)),
    }


def require_a_score(summaries: list[dict[str, Any]]) -> None:
    """Raise RunError if every episode failed, since figures of 0 would then say nothing about the model."""
    if all(summary["failed"] == summary["episodes"] for summary in summaries):
        raise RunError("no episode got a score")


def describe(summary: dict[str, Any]) -> str:
    """Return a summary as one line of text."""

    def figure(name: str, digits: int) -> str:
        return "n/a" if summary[name] is None else f"{summary[name]:.{digits}f}"

    k = summary["k"]
    line = (
        f"{summary['source']}, harness {summary['harness']}, {summary['tasks']} tasks: "
        f"avg@{k} {figure('avg@k', 3)} ± {figure('stderr', 3)}, pass@{k} {figure('pass@k', 3)}; a solved task took "
        f"{figure('turns_per_solved', 1)} turns and {figure('tokens_per_solved', 0)} tokens"
    )
    gap = summary.get("harness_gap")
    return f"{line}; the trained harnesses score {gap['mean']:+.3f} against it" if gap else line
