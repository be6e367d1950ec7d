"""Rubric rewards, or Groupwise Reward Synthesis (GRS; Eq. 2 of the MiMo-V2.6 report): R = R_test · S_sol · S_beh.

Before training, a judge studies several rollouts of a task and writes criteria for the solution and for the behaviour.
In training, S_sol and S_beh are the shares of those that an episode meets. A failure thus stays at 0, and a group in
which every episode passes still has a signal.
"""

from collections import Counter
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from verl_lite.core.errors import UsageError
from verl_lite.core.task import Task
from verl_lite.core.trajectory import Grade
from verl_lite.data.files import read_rows
from verl_lite.reward.grading.judge import Judge
from verl_lite.reward.grading.judge_prompt import Brief

_WRITING_INSTRUCTIONS = (
    "You get a task and several attempts at it, each marked as passed or not by a verifier. Study how they differ, "
    "and write criteria that tell a better passing attempt from a worse one. `solution` criteria are about the result: "
    "whether it is right in general, complete and no larger than needed. `behaviour` criteria are about the way there: "
    "whether the model looked before it acted, checked its work and reported truthfully. Write 2 to 6 of each. Each "
    "must be a statement about this task that is true of a good attempt, and that can be checked from an attempt alone."
)
_SCORING_INSTRUCTIONS = (
    "You get a task, an attempt at it, and two lists of criteria. For each criterion, in order, give a brief "
    "reason and say whether the attempt meets it. Judge by what the attempt did, not by what it claims."
)
_Criteria = Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)]


# One task's criteria. These classes have no docstrings, because pydantic would put those in the judge's schema.
class Rubrics(BaseModel):
    solution: _Criteria
    behaviour: _Criteria


class _Finding(BaseModel):
    model_config = ConfigDict(strict=True)
    reason: Brief
    met: bool


class _Findings(BaseModel):
    solution: list[_Finding]
    behaviour: list[_Finding]


def read_rubrics(url: str) -> dict[str, Rubrics]:
    """Return the rubrics in a file that `verl-lite rubrics` wrote, by their task's key."""
    rubrics = {}
    for place, row in read_rows(url, "reward.grs.rubrics"):
        key = row.get("task")
        if not isinstance(key, str):
            raise UsageError(f"{place}: the field task is missing or is not text; `verl-lite rubrics` writes it")
        if key in rubrics:
            raise UsageError(f"{place}: the task {key} has rubrics in an earlier row")
        try:
            rubrics[key] = Rubrics.model_validate(row)
        except ValidationError as error:
            field = error.errors()[0]["loc"][0]
            raise UsageError(f"{place}: the field {field} must be a list of criteria") from None
    return rubrics


async def write_rubrics(judge: Judge, task: Task, attempts: list[dict[str, Any]]) -> Rubrics:
    """Have the judge write a task's rubrics from the transcripts of several attempts at it."""
    return await judge.ask(_WRITING_INSTRUCTIONS, {"task": task.prompt, "attempts": attempts}, Rubrics)


async def grade_by_rubrics(
    judge: Judge, task: Task, rubrics: Rubrics, transcript: dict[str, Any], usage: Counter[str]
) -> Grade:
    """Return one episode's grade, whose factor S_sol · S_beh is from 0 to 1."""

    def check(findings: _Findings) -> None:
        if len(findings.solution) != len(rubrics.solution) or len(findings.behaviour) != len(rubrics.behaviour):
            raise ValueError("it does not have one finding for each criterion")

    data = {"task": task.prompt, "criteria": rubrics.model_dump(), "attempt": transcript}
    findings = await judge.ask(_SCORING_INSTRUCTIONS, data, _Findings, check=check, usage=usage)
    pairs = zip(rubrics.solution + rubrics.behaviour, findings.solution + findings.behaviour, strict=True)
    lines = [f"{'Met' if finding.met else 'Not met'}: {criterion} ({finding.reason})" for criterion, finding in pairs]
    return Grade(rubric=_share_met(findings.solution) * _share_met(findings.behaviour), judgement="\n".join(lines))


def _share_met(findings: list[_Finding]) -> float:
    return sum(finding.met for finding in findings) / len(findings)
