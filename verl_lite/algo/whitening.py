"""Whitening gives the advantages of a batch's trained tokens a mean of 0 and a variance of 1."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

Function = TypeVar("Function", bound=Callable[..., Any])


def whitened(estimator: Function) -> Function:
    """Declare that an estimator's advantages are to be whitened over all trained tokens of the batch."""
    estimator.whitened = True  # type: ignore[attr-defined]
    return estimator


@dataclass(frozen=True)
class Moments:
    """The mean and the sample variance of a quantity that each token has."""

    mean: float
    variance: float

    @classmethod
    def of_sums(cls, count: float, total: float, total_of_squares: float) -> Self:
        mean = total / count
        return cls(mean, max(0.0, total_of_squares - count * mean**2) / max(count - 1, 1))

    def whiten(self, advantages: NDArray[np.floating]) -> NDArray[np.floating]:
        """Return (A − mean) / √(variance + 1e-8)."""
        return np.asarray((advantages - self.mean) / (self.variance + 1e-8) ** 0.5)
