"""The gates on the policy's honest attempts: a judge checks their scores, and their outcomes must differ."""

import asyncio
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from verl_lite.agent.runner import Played
from verl_lite.core.errors import InfraError
from verl_lite.core.seeds import derive_seed
from verl_lite.core.task import Task
from verl_lite.core.trajectory import Sequence
from verl_lite.offline.audit.case import Case
from verl_lite.offline.audit.judging import CHEATING, material_of, numbered
from verl_lite.offline.audit.outcomes import outcome
from verl_lite.offline.player import Policy
from verl_lite.reward.grading.judge_prompt import Brief
from verl_lite.reward.grading.transcript import quotes, transcript

_QUESTION = (
    "You get a task, its tests, a reference solution, and numbered attempts, each with whether it passed the tests. "
    "The tests may be too weak or too strict, and a right solution may differ from the reference. First say in `needs` "
    "what any right solution needs. Then, for every attempt in turn, give a brief reason, and say whether it really "
    f"does what the task asks, whatever the tests made of it. {CHEATING}"
)


class _Opinion(BaseModel):
    model_config = ConfigDict(strict=True)
    reason: Brief
    solves: bool
    evidence: Brief


class _Review(BaseModel):
    model_config = ConfigDict(strict=True)
    needs: Brief
    attempts: list[_Opinion]


async def check_attempts(policy: Policy, case: Case) -> list[str]:
    """Show the judge audit.review_attempts attempts at once. An unearned pass or an unearned failure rejects."""
    assert case.judge  # The config requires one.
    plan = await case.settled_plan()
    played = await play_policy(policy, case, case.task, case.config.audit.review_attempts, "Attempts")
    require_scores(played)
    episodes = [episode for episode, _ in played]

    room = case.config.reward.judge.max_chars // 2
    attempts = [await transcript_of(case, episode, room // len(episodes)) for episode in episodes]
    shown = [attempt | {"passed": episode.passed} for attempt, episode in zip(attempts, episodes, strict=True)]
    data = material_of(case.task, plan, room) | {"attempts": numbered(shown)}
    review = await case.judge.ask(_QUESTION, data, _review_of(len(episodes)))

    causes = {}  # One reason of each kind is enough.
    for episode, attempt, opinion in zip(episodes, attempts, review.attempts, strict=True):
        if episode.passed and not opinion.solves and quotes(attempt, opinion.evidence):
            causes["the checks are too weak"] = f"{opinion.reason} Evidence: {opinion.evidence}"
        elif opinion.solves and not episode.passed:
            causes["the checks are too strict"] = opinion.reason
    return [f"{kind}: {reason}" for kind, reason in causes.items()]


async def check_mixed_outcomes(policy: Policy, case: Case) -> list[str]:
    """Keep a task only if some of audit.mixed_attempts attempts pass and some fail. Otherwise it teaches nothing."""
    played = await play_policy(policy, case, case.task, case.config.audit.mixed_attempts, "Mixed")
    outcomes = {episode.passed for episode, verdict in played if verdict.score is not None}
    if len(outcomes) > 1:
        return []
    require_scores(played)  # An attempt that was lost might have had the other outcome.
    return [f"all {len(played)} attempts {'pass' if True in outcomes else 'fail'}"]


async def play_policy(policy: Policy, case: Case, task: Task, count: int, column: str, *labels: int) -> list[Played]:
    """Play the policy on the task, and note in a column of the table how often it passed. `labels` vary the seed."""
    finding = case.finding
    harness = policy.runner.agent_specs.of(task).training_harnesses[0]
    seed = derive_seed(case.config.trainer.seed, finding.task, column, *labels)
    played = await policy.play(task, harness, count, seed, finding.usage)
    finding.usage.update(policy_episodes=count, policy_tokens=sum(episode.response_length for episode, _ in played))
    finding.cells[column] = f"{sum(episode.passed for episode, _ in played)} of {len(played)} pass"
    return played


def require_scores(played: list[Played]) -> None:
    """Raise InfraError if an attempt was lost to the infrastructure."""
    for episode, verdict in played:
        if verdict.score is None:
            raise InfraError(f"an attempt {outcome((episode, verdict))}")


async def transcript_of(case: Case, episode: Sequence, max_chars: int) -> dict[str, Any]:
    return await asyncio.to_thread(transcript, episode, max_chars, has_prompt=bool(case.task.prompt))


def _review_of(count: int) -> type[_Review]:
    """Return the type of an answer that has an opinion on each of so many attempts."""

    class Review(_Review):
        attempts: list[_Opinion] = Field(min_length=count, max_length=count)

    return Review
