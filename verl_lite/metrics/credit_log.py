"""The `credit` of a logged episode: the stages between its score and its advantage, which the viewer shows."""

from typing import Any

import numpy as np

from verl_lite.algo.estimators.grpo import reward_deviation
from verl_lite.algo.method import Method
from verl_lite.core.players import in_group_order, indices_by_player
from verl_lite.core.trajectory import Sample
from verl_lite.schedule.credit import StepFacts, group_advantages, overlong_cost, with_length_penalty
from verl_lite.schedule.plan import BatchItem

_SUBTRACT_A_BASELINE = ("grpo", "rloo", "reinforce_plus_plus_baseline")  # The other estimators do more than that.


def credit_stages(sample: Sample, items: list[BatchItem], method: Method, step: StepFacts) -> list[dict[str, Any]]:
    """Return the stages of each scored episode. A stage that the run does not have is left out.

    `items` are those of the scored episodes, in their order.
    """
    indices = indices_by_player(sample.scored)
    of_players = [
        _stages_of_one_player(group, [items[index] for index in of_player], method, step)
        for group, of_player in zip(sample.by_player(), indices.values(), strict=True)
    ]
    return in_group_order(indices, of_players)


def _stages_of_one_player(
    sample: Sample, items: list[BatchItem], method: Method, step: StepFacts
) -> list[dict[str, Any]]:
    algorithm = method.config.algorithm
    spec = method.advantages_of(sample.draw.source)
    group = group_advantages(sample, method, step)
    after_length_penalty, _ = with_length_penalty(sample, algorithm.length_penalty)
    stages_of_episodes = []
    for index, (item, graded) in enumerate(zip(items, sample.rewards, strict=True)):
        stages: dict[str, Any] = {"estimator": spec.name, "graded": graded}
        if algorithm.length_penalty.enable:
            stages["length_penalty"] = None if group.is_gated else graded - float(after_length_penalty[index])
        if algorithm.overlong_penalty.buffer_tokens:
            stages["overlong_penalty"] = overlong_cost(item.episode, sample, method)
        if algorithm.kl_reward_coef:
            stages["kl_cost"] = item.kl_cost
        if sample.greedy:
            stages["greedy_reward"] = group.greedy_reward
        if group.estimated:
            if method.estimator.is_built_in and spec.name in _SUBTRACT_A_BASELINE and len(items) > 1:
                deviation = reward_deviation(np.array(group.rewards)) if algorithm.norm_adv_by_std_in_grpo else None
                stages["baseline"] = group.rewards[index] - group.estimated[index] * (deviation or 1)
                if deviation:
                    stages["deviation"] = deviation
            stages["relative"] = group.estimated[index]
        if item.turn_advantages:
            stages["turn_advantages"] = item.turn_advantages
        if group.redistributed:
            stages["redistributed"] = group.redistributed[index]
        if group.estimated and method.estimator.is_whitened:
            stages["whitened"] = item.advantage
        if spec.teacher:
            stages["outcome_coef"] = spec.reward_weight if spec.estimator else 0.0
            stages["teacher_kl"] = item.teacher_kl
        clean_scale, _ = item.scales
        if group.advantages[index] and (clean_scale != 1 or item.episode.penalties.shaped_tokens):
            stages["scales"] = item.scales
        stages_of_episodes.append(stages)
    return stages_of_episodes
