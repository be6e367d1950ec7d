"""From rewards to advantages: those of a group's episodes, and those of an episode's tokens."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def group_advantages(rewards: Sequence[float], *, divide_by_std: bool) -> NDArray[np.float64]:
    """A = R − mean(R), optionally over their deviation."""
    # Shifting first makes equal rewards give exactly 0, which their rounded mean would not.
    shifted = np.asarray(rewards, np.float64) - min(rewards)
    advantages: NDArray[np.float64] = shifted - shifted.mean()
    return advantages / reward_deviation(shifted) if divide_by_std else advantages


def reward_deviation(rewards: NDArray[np.float64]) -> float:
    """The sample standard deviation plus 1e-6."""
    return float(rewards.std(ddof=1) + 1e-6)


def leave_one_out_advantages(rewards: Sequence[float]) -> NDArray[np.float64]:
    """RLOO: A = R − the mean of the other rewards."""
    return group_advantages(rewards, divide_by_std=False) * len(rewards) / (len(rewards) - 1)


def generalised_advantages(values: NDArray[np.float32], reward: float, gamma: float, lam: float) -> NDArray[np.float32]:
    """GAE: A_t = Σ_k (γλ)^k · δ_(t+k), with δ_t = γ·V_(t+1) − V_t, and for the last step δ = reward − V."""
    advantages = np.append(gamma * values[1:].astype(np.float64), reward) - values
    span = 1
    while span < len(advantages):  # each round doubles the number of terms in every sum
        advantages[:-span] += (gamma * lam) ** span * advantages[span:]
        span *= 2
    return np.asarray(advantages, np.float32)
