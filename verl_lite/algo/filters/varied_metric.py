"""DAPO's filter with a metric: train only on groups that differ in one figure, such as their accuracy."""

import numpy as np
from numpy.typing import NDArray

from verl_lite.algo.group_inputs import reward_figures
from verl_lite.core.trajectory import Episode


def has_varied_metric(
    rewards: NDArray[np.float64], episodes: list[Episode], advantages: NDArray[np.float64] | None, metric: str = "acc"
) -> bool:
    """Return whether `metric` differs: a figure that the reward returns, or `reward` for that with penalties."""
    if metric != "reward":
        return bool(np.ptp(reward_figures(episodes, metric)))
    return bool(np.ptp(rewards if advantages is None else advantages))
