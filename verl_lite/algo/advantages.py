"""From the rewards of one group to its advantages."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def group_advantages(rewards: Sequence[float], *, divide_by_std: bool) -> NDArray[np.float64]:
    """A = R − mean(R), optionally over the sample standard deviation plus 1e-6."""
    # Shifting first makes equal rewards give exactly 0, which their rounded mean would not.
    shifted = np.asarray(rewards, np.float64) - min(rewards)
    advantages: NDArray[np.float64] = shifted - shifted.mean()
    return advantages / (shifted.std(ddof=1) + 1e-6) if divide_by_std else advantages
