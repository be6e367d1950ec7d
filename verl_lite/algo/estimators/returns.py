"""Sums what is still to come, for the estimators that credit single tokens or turns."""

import numpy as np
from numpy.typing import NDArray


def discounted_sums(terms: NDArray[np.float64], discount: float) -> NDArray[np.float64]:
    """Return S_t = Σ_k discount^k · terms_(t+k)."""
    sums = terms.astype(np.float64)
    span = 1
    while span < len(sums):  # Each round doubles the number of terms in every sum.
        sums[:-span] += discount**span * sums[span:]
        span *= 2
    return sums
