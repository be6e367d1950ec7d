"""REINFORCE without a baseline, which is what verl's estimators for groups do with a group of one."""

import numpy as np
from numpy.typing import NDArray


def reinforce_advantages(rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return A = R."""
    return rewards
