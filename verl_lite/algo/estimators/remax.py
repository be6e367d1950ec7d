"""ReMax: the baseline is the reward of a greedy reply. Taking `greedy_reward` is what makes each group play one."""

import numpy as np
from numpy.typing import NDArray

from verl_lite.algo.estimators.returns import discounted_sums


def remax_advantages(token_rewards: NDArray[np.float64], greedy_reward: float) -> NDArray[np.float64]:
    """Return A_t = Σ_k r_(t+k) − the greedy reward. Both arrays have the shape [tokens], for one episode."""
    return discounted_sums(token_rewards, 1.0) - greedy_reward
