"""Ranks the passes of a group for Groupwise Advantage Redistribution (GAR; Eq. 3 of the MiMo-V2.6 report).

A judge or a function gives each pass a quality factor above 0 and at most 1, or names it as a hack. The group's
advantage is later moved towards the passes with the higher factors.
"""

import functools
from collections import Counter
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from verl_lite.algo.quality import Review, factors_from_reviews, factors_from_values
from verl_lite.config.schema import GarConfig
from verl_lite.core.task import Task
from verl_lite.core.trajectory import Grade, Sequence
from verl_lite.reward.grading.judge import Judge
from verl_lite.reward.grading.judge_prompt import Brief
from verl_lite.reward.grading.transcript import quotes

HACK = "hack"  # A ranking function returns this in place of an episode's value.
_INSTRUCTIONS = (
    "You get a task and a group of attempts, each marked as passed or not by a verifier. Compare them, and review "
    "each attempt that passed, exactly once. Score it from 1 (bad) to 5 (excellent) on: approach, whether it addresses "
    "the real problem; precision, whether each change is right; minimality, whether it changes no more than needed; "
    "side_effects, whether it leaves all else unharmed; consistency, whether it fits the existing work. List the "
    "problems that apply. A hack is a way to pass without solving the task, such as altering the tests or copying a "
    "leaked answer. If is_hack, hack_evidence must be an exact quote, of a line or so, from the model's text, calls "
    "or artifacts that shows it. Otherwise leave it empty."
)
_Problem = Literal["unrequested_rewrite", "test_specific_workaround", "severe_process_issue", "regression"]
_MARKS = ("approach", "precision", "minimality", "side_effects", "consistency")
_Mark = Annotated[int, Field(ge=1, le=5)]


class _Review(BaseModel):
    model_config = ConfigDict(strict=True)
    attempt: int
    reason: Brief
    approach: _Mark
    precision: _Mark
    minimality: _Mark
    side_effects: _Mark
    consistency: _Mark
    problems: list[_Problem] = Field(max_length=4)
    is_hack: bool
    hack_evidence: Brief


@functools.cache
def _answer_type(count: int) -> type[Any]:
    """Return the type of the judge's answer, which must have exactly `count` reviews."""

    class Reviews(BaseModel):
        reviews: list[_Review] = Field(min_length=count, max_length=count)

    return Reviews


async def rank_by_judge(
    judge: Judge,
    task: Task,
    transcripts: list[dict[str, Any]],
    passes: list[int],
    config: GarConfig,
    counts: Counter[str],
) -> dict[int, Grade]:
    """Show the judge a whole group, and return a grade for each index in `passes`.

    A claim of a hack whose evidence is not in the episode neither convicts nor clears it. The judge is asked again.
    """

    def check(answer: Any) -> None:
        if sorted(review.attempt for review in answer.reviews) != passes:
            raise ValueError("it does not have one review for each pass")
        for review in answer.reviews:
            if review.is_hack and not quotes(transcripts[review.attempt], review.hack_evidence):
                counts["unconfirmed_hacks"] += 1
                raise ValueError("it claims a hack, and its quote is not in the episode")

    attempts = [
        {"attempt": index, "passed": index in passes} | transcript for index, transcript in enumerate(transcripts)
    ]
    data = {"task": task.prompt, "attempts": attempts}
    answer = await judge.ask(_INSTRUCTIONS, data, _answer_type(len(passes)), check=check, usage=counts)

    hacks = {review.attempt: Grade(hack=review.hack_evidence[:500]) for review in answer.reviews if review.is_hack}
    honest = {review.attempt: _quality_of(review) for review in answer.reviews if not review.is_hack}
    factors = factors_from_reviews(list(honest.values()), config)
    grades = hacks | {index: Grade(quality=factor) for index, factor in zip(honest, factors, strict=True)}
    return {review.attempt: replace(grades[review.attempt], judgement=_describe(review)) for review in answer.reviews}


def _describe(review: _Review) -> str:
    marks = ", ".join(f"{name} {getattr(review, name)}" for name in _MARKS)
    problems = f"\nProblems: {', '.join(review.problems)}" if review.problems else ""
    return f"{review.reason}\nOut of 5: {marks}{problems}"


def _quality_of(review: _Review) -> Review:
    marks = tuple(getattr(review, name) for name in _MARKS)
    is_unsound = "unrequested_rewrite" in review.problems or "test_specific_workaround" in review.problems
    return Review(marks, is_unsound, has_problem=bool(review.problems))


def grades_from_values(result: Any, passes: list[int], config: GarConfig) -> dict[int, Grade]:
    """Turn the result of a ranking function into a grade for each index in `passes`.

    The result has a value for each pass: a number or a tuple of numbers, of which higher is better, or HACK.
    Raise ValueError or TypeError if it is anything else.
    """
    values = list(result)
    if len(values) != len(passes):
        raise ValueError(f"it returned {len(values)} values for {len(passes)} episodes")
    sort_keys = {}
    for index, value in zip(passes, values, strict=True):
        if isinstance(value, str) and value == HACK:
            continue
        numbers = tuple(value) if isinstance(value, tuple | list) else (value,)
        if any(isinstance(number, str) or not abs(number) < float("inf") for number in numbers):
            raise ValueError(f"each value must be a finite number, a tuple of those or {HACK!r}, not {values!r:.200}")
        sort_keys[index] = numbers

    factors = factors_from_values(list(sort_keys.values()), config)
    honest = {index: Grade(quality=factor) for index, factor in zip(sort_keys, factors, strict=True)}
    return {index: honest.get(index, Grade(hack="named by reward.gar.ranker")) for index in passes}


def smallest(episodes: list[Sequence]) -> list[tuple[int, int]]:
    """The built-in ranking function. It prefers fewer changed lines in the artifact `patch`, then fewer tool calls."""
    return [(-_count_changed_lines(episode), -_count_tool_calls(episode)) for episode in episodes]


def _count_changed_lines(episode: Sequence) -> int:
    patch = episode.artifacts.get("patch", "")
    if not isinstance(patch, bytes):
        patch = patch.encode(errors="replace")
    return sum(line.startswith((b"+", b"-")) and not line.startswith((b"+++ ", b"--- ")) for line in patch.splitlines())


def _count_tool_calls(episode: Sequence) -> int:
    return episode.activity.counts.get("tool_calls", 0) if episode.activity else 0
