"""From the rewards of one group to its advantages."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

PASS_SCORE = 0.5
Rejection = Literal["failed", "filtered"]


def rejection(rewards: Sequence[float], *, filter_equal: bool) -> Rejection | None:
    """Why a group cannot be trained on, if so. `rewards` leaves out the episodes that failed."""
    if len(rewards) < 2:
        return "failed"
    return "filtered" if filter_equal and min(rewards) == max(rewards) else None


def group_advantages(rewards: Sequence[float], *, divide_by_std: bool) -> NDArray[np.float64]:
    """A = R − mean(R), optionally over the sample standard deviation plus 1e-6."""
    # Shifting first makes equal rewards give exactly 0, which their rounded mean would not.
    shifted = np.asarray(rewards, np.float64) - min(rewards)
    advantages: NDArray[np.float64] = shifted - shifted.mean()
    return advantages / (shifted.std(ddof=1) + 1e-6) if divide_by_std else advantages
