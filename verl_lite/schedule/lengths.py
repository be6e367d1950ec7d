"""How long episodes get, estimated from finished and unfinished ones alike.

Short episodes finish first, so the mean of the finished is too low just when many are running. The Kaplan-Meier
estimate takes each unfinished episode as a lower bound instead.
"""

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Indices = NDArray[np.int64]
_BINS_AN_OCTAVE = 16
_MEMORY, _MEMORY_A_RUNNING = 512, 8  # finished episodes that count, of each kind


class Lengths:
    def __init__(self, limits: list[int]) -> None:
        """`limits` has the most tokens that an episode of each kind can hold."""
        self._limits = np.array(limits, float)[:, None]
        count = int(self._bins(self._limits.max())) + 1
        self._tops = np.minimum(2 ** (np.arange(count) / _BINS_AN_OCTAVE), self._limits)  # [kinds, bins]
        self._ended = np.zeros_like(self._tops)
        self._expected = np.broadcast_to(self._limits, self._tops.shape)

    def add(self, kinds: Indices, tokens: Indices) -> None:
        """Episodes that have ended."""
        np.add.at(self._ended, (kinds, self._clipped_bins(tokens)), 1)

    def refresh(self, kinds: Indices, tokens: Indices) -> None:
        """Estimates anew, given all running episodes and their tokens so far."""
        places = kinds * self._tops.shape[1] + self._clipped_bins(tokens)
        running = np.bincount(places, minlength=self._tops.size).reshape(self._tops.shape)
        memory = np.maximum(_MEMORY, _MEMORY_A_RUNNING * running.sum(1, keepdims=True))
        self._ended *= np.minimum(1, memory / np.maximum(self._ended.sum(1, keepdims=True), 1))
        # One imagined episode outlasts all, so what has not been seen to end is taken to reach the limit.
        hazard = self._ended / (_from_the_right(self._ended + running) - running + 1)
        beyond = np.cumprod(1 - hazard, axis=1)
        reaching = beyond / (1 - hazard)
        self._expected = (_from_the_right(reaching * hazard * self._tops) + beyond[:, -1:] * self._limits) / reaching

    def expected(self, kinds: Indices, tokens: Indices) -> Array:
        """The final length of episodes that have `tokens` so far."""
        lengths: Array = np.maximum(self._expected[kinds, self._clipped_bins(tokens)], tokens)
        return lengths

    def _clipped_bins(self, tokens: Indices) -> Indices:
        return self._bins(tokens).clip(max=self._tops.shape[1] - 1)

    @staticmethod
    def _bins(tokens: Indices) -> Indices:
        bins: Indices = np.ceil(_BINS_AN_OCTAVE * np.log2(np.maximum(tokens, 1))).astype(np.int64)
        return bins


def _from_the_right(values: Array) -> Array:
    """Each bin's sum with the bins after it."""
    return np.cumsum(values[:, ::-1], axis=1)[:, ::-1]
