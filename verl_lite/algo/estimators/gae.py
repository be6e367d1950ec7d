"""Generalised Advantage Estimation (GAE), for PPO. Taking `values` is what gives the run a critic."""

import numpy as np
from numpy.typing import NDArray

from verl_lite.algo.estimators.returns import discounted_sums


def gae_advantages(
    values: NDArray[np.float32], token_rewards: NDArray[np.float64], gamma: float, lam: float
) -> NDArray[np.float64]:
    """Return A_t = Σ_k (γλ)^k · δ_(t+k), with δ_t = r_t + γ·V_(t+1) − V_t. After the last token, V is 0.

    All arrays have the shape [tokens], for the trained tokens of one episode.
    """
    next_values = np.append(values[1:].astype(np.float64), 0.0)
    return discounted_sums(token_rewards + gamma * next_values - values, gamma * lam)
