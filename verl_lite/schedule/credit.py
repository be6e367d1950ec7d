"""Turns a graded group into a reward and an advantage for each scored episode, and says whether it is trained on."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from verl_lite.algo.method import Method
from verl_lite.algo.shaping import length_penalties, overlong_penalty, redistribute
from verl_lite.config.schema import LengthPenaltyConfig
from verl_lite.core.players import IndicesByPlayer, in_group_order, indices_by_player
from verl_lite.core.trajectory import Episode, Sample

T = TypeVar("T")
Rejection = Literal["failed", "filtered"]


@dataclass(frozen=True)
class StepFacts:
    """What is known only once a group is in a batch."""

    batch_rewards: NDArray[np.float64]  # of all its scored episodes
    kl_costs: dict[int, float]  # by the id() of an episode, since two may be equal in every field


@dataclass(frozen=True)
class GroupAdvantages:
    """The rewards and the advantages of one group. Each list has one entry for each scored episode.

    `estimated` and `redistributed` are intermediate stages, for the episode log.
    """

    rewards: list[float]  # after all penalties
    advantages: list[float]
    is_gated: bool  # The length penalty is on, and too few episodes passed for it to apply.
    estimated: list[float] | None  # as the estimator gave them; None where it gives none to whole episodes
    redistributed: list[float] | None  # after GAR; None where that is off
    of_turns: list[tuple[float, ...]] | None = None  # the advantages of each episode's turns, if they have their own
    greedy_reward: float = 0.0  # if the estimator takes it


def group_advantages(sample: Sample, method: Method, step: StepFacts | None = None) -> GroupAdvantages:
    """Return the group's rewards and advantages. In a game, an episode is compared only with those of its player."""
    players = [_advantages_of_one_player(group, method, step) for group in sample.by_player()]
    if len(players) == 1:
        return players[0]
    indices = indices_by_player(sample.scored)
    return GroupAdvantages(
        rewards=in_group_order(indices, [player.rewards for player in players]),
        advantages=in_group_order(indices, [player.advantages for player in players]),
        is_gated=all(player.is_gated for player in players),
        estimated=_stage_in_group_order(indices, [player.estimated for player in players]),
        redistributed=_stage_in_group_order(indices, [player.redistributed for player in players]),
        of_turns=_stage_in_group_order(indices, [player.of_turns for player in players]),
    )


def _stage_in_group_order(indices: IndicesByPlayer, of_players: list[list[T] | None]) -> list[T] | None:
    """Return None for a stage that the run does not have, which all players then lack."""
    present = [values for values in of_players if values is not None]
    return in_group_order(indices, present) if present else None


def _advantages_of_one_player(sample: Sample, method: Method, step: StepFacts | None = None) -> GroupAdvantages:
    """Apply the penalties, the estimator, GAR and the weight of the reward, in this order.

    GAR, groupwise advantage redistribution, moves advantage among the passing episodes by a grader's view of each.
    """
    episodes = sample.scored
    spec = method.advantages_of(sample.draw.source)
    passed = np.array([episode.passed for episode in episodes])
    rewards = penalised_rewards(sample, method, step.kl_costs if step else {})
    context: dict[str, Any] = {"greedy_reward": _greedy_reward(sample, method)}
    if step:
        context["batch_rewards"] = step.batch_rewards
    _, is_gated = with_length_penalty(sample, method.config.algorithm.length_penalty)

    advantages = np.zeros(len(episodes))  # The advantages of single tokens are added later.
    estimated = redistributed = of_turns = None
    estimator = spec.group_estimator
    if estimator:
        has_baseline = len(episodes) >= estimator.min_group_size  # A player may have had a turn in only one game.
        if estimator.credits_turns:
            unweighted = [np.zeros(episodes[0].turns)]
            if has_baseline:
                unweighted = estimator.of_turns(rewards, episodes, **context)
            advantages = np.array([of_episode[0] for of_episode in unweighted])
            of_turns = [tuple((spec.reward_weight * of_episode).tolist()) for of_episode in unweighted]
        elif has_baseline:
            advantages = estimator.of_group(rewards, episodes, **context)
        estimated = advantages.tolist()
        gar = method.config.source_spec(sample.draw.source).reward.gar
        if gar.enable:
            quality = np.array([episode.grade.quality for episode in episodes])
            advantages = redistribute(advantages, passed, quality, gar.max_scale)
            redistributed = advantages.tolist()

    has_trained_tokens = [episode.trained_length > 0 for episode in episodes]
    advantages = np.where(has_trained_tokens, spec.reward_weight * advantages, 0.0)
    return GroupAdvantages(
        rewards.tolist(), advantages.tolist(), is_gated, estimated, redistributed, of_turns, context["greedy_reward"]
    )


def penalised_rewards(sample: Sample, method: Method, kl_costs: dict[int, float]) -> NDArray[np.float64]:
    """Return the rewards of one player's group after all penalties. `kl_costs` is as in StepFacts."""
    episodes = sample.scored
    rewards, _ = with_length_penalty(sample, method.config.algorithm.length_penalty)
    rewards = rewards - [
        overlong_cost(episode, sample, method) + kl_costs.get(id(episode), 0.0) for episode in episodes
    ]
    # A hack or a broken grader must not come out ahead of an honest attempt by being short.
    return np.where([episode.forfeits for episode in episodes], rewards.min(initial=np.inf), rewards)


def overlong_cost(episode: Episode, sample: Sample, method: Method) -> float:
    """Return what algorithm.overlong_penalty takes from the reward of one of the group's episodes."""
    limit = method.config.source_spec(sample.draw.source).data.max_response_length
    return overlong_penalty(episode.response_length, limit, method.config.algorithm.overlong_penalty)


def _greedy_reward(sample: Sample, method: Method) -> float:
    """Return the reward that the greedy episode would have as one more of its group, or 0 if there is none."""
    if sample.greedy is None:
        return 0.0
    return float(penalised_rewards(replace(sample, episodes=(*sample.episodes, sample.greedy)), method, {})[-1])


def with_lowest_scores(batch: list[Sample]) -> list[Sample]:
    """Tell each group its source's lowest score, since a wrong answer may score below 0 and occur in no sibling."""
    lowest: defaultdict[str, float] = defaultdict(float)
    for sample in batch:
        lowest[sample.draw.source] = min([lowest[sample.draw.source], *sample.scores])
    return [replace(sample, lowest_score=lowest[sample.draw.source]) for sample in batch]


def rejection(sample: Sample, method: Method) -> Rejection | None:
    """Return why a group is not trained on, or None if it is.

    A group has *failed* if it lacks the scores that training needs. It is *filtered* if it has nothing to teach.
    A game is trained on if the episodes of any one player would be.
    """
    rejections = [_rejection_of_one_player(group, method) for group in sample.by_player()]
    if None in rejections:
        return None
    return "filtered" if "filtered" in rejections else "failed"


def _rejection_of_one_player(sample: Sample, method: Method) -> Rejection | None:
    episodes = sample.scored
    spec = method.advantages_of(sample.draw.source)
    if len(episodes) < spec.min_group_size:
        return "failed"
    has_greedy_score = sample.greedy is not None and sample.greedy.verdict.score is not None
    if method.plays_greedy_episode(sample.draw.source) and not has_greedy_score:
        return "failed"
    if sample.grading.error:  # Without its graders' verdict, a hack would train as a pass.
        return "failed"
    if spec.min_group_size > 1 and not any(episode.verdict.is_graded for episode in episodes):
        return "failed"
    if not any(episode.trained_length for episode in episodes):
        return "filtered"
    if method.group_filter is None or spec.estimator is None:
        return None
    advantages = _advantages_for_filter(sample, method) if spec.group_estimator else None
    return None if method.group_filter.keeps(sample.rewards, episodes, advantages) else "filtered"


def _advantages_for_filter(sample: Sample, method: Method) -> list[float]:
    """Return each episode's advantage. Where turns have their own, it is the one that is furthest from 0."""
    group = _advantages_of_one_player(sample, method)
    if group.of_turns is None:
        return group.advantages
    return [
        max(of_turns, key=abs) if episode.trained_length else 0.0
        for episode, of_turns in zip(sample.scored, group.of_turns, strict=True)
    ]


def with_length_penalty(sample: Sample, config: LengthPenaltyConfig) -> tuple[NDArray[np.float64], bool]:
    """Return the rewards, and whether the penalty is on but too few episodes passed."""
    rewards = np.array(sample.rewards)
    if not config.enable:
        return rewards, False
    lengths = np.array([[_length(episode, measure) for episode in sample.scored] for measure in config.measures], float)
    penalties = length_penalties(lengths, np.array([episode.passed for episode in sample.scored]), config)
    if penalties is None:
        return rewards, True
    # The penalty stops at 0, or a pass with a poor rubric would sink below a failure.
    return np.maximum(rewards - penalties, np.minimum(rewards, 0)), False


def _length(episode: Episode, measure: str) -> int:
    lengths = {
        "output_tokens": episode.response_length,
        "input_tokens": episode.total_length - episode.response_length,
        "turns": episode.turns,
    }
    return lengths[measure]
