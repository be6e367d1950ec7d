"""GRPO for each turn: a turn is credited only with the rewards that came after it began."""

import numpy as np
from numpy.typing import NDArray

from verl_lite.algo.estimators.grpo import grpo_advantages
from verl_lite.algo.estimators.returns import discounted_sums

Numbers = NDArray[np.float64]


def turn_grpo_advantages(turn_rewards: list[Numbers], gamma: float) -> list[Numbers]:
    """Return A_t = G_t − mean(G_t), with the return G_t = Σ_k γ^k · r_(t+k).

    The mean is over the episodes that have a turn t. Both lists have one array of the shape [turns] for each episode.
    """
    returns = [discounted_sums(rewards, gamma) for rewards in turn_rewards]
    advantages = [np.zeros(len(rewards)) for rewards in turn_rewards]
    for turn in range(max(map(len, returns))):
        members = [member for member, of_member in enumerate(returns) if turn < len(of_member)]
        returns_of_turn = np.array([returns[member][turn] for member in members])
        relative = grpo_advantages(returns_of_turn, norm_adv_by_std_in_grpo=False)
        for member, advantage in zip(members, relative, strict=True):
            advantages[member][turn] = advantage
    return advantages
