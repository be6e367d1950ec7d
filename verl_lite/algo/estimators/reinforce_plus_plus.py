"""REINFORCE++, whose baseline and scale come from the whole batch."""

import numpy as np
from numpy.typing import NDArray

from verl_lite.algo.estimators.grpo import grpo_advantages
from verl_lite.algo.estimators.returns import discounted_sums
from verl_lite.algo.whitening import whitened


@whitened
def reinforce_plus_plus_advantages(token_rewards: NDArray[np.float64], gamma: float) -> NDArray[np.float64]:
    """Return each token's return G_t = Σ_k γ^k·r_(t+k). Both arrays have the shape [tokens], for one episode."""
    return discounted_sums(token_rewards, gamma)


@whitened
def baseline_advantages(rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return R − mean(R) for a group, which is the form of REINFORCE++ with a baseline."""
    return grpo_advantages(rewards, norm_adv_by_std_in_grpo=False)
