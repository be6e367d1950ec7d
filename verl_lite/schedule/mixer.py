"""How many groups of each source may run at once, and whose turn it is.

For a source, B is its share of a batch in groups, r the rate at which its groups are accepted, t the seconds that
one runs, and A the groups that wait for a batch. It needs m = B / r groups a step.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from verl_lite.config.schema import MixerConfig

_MIN_MEMORY = 32  # groups
_PRIOR_GROUPS = 4  # imagined and accepted, so that a few early rejections do not flood the cluster
_MIN_SECONDS = 1e-3


@dataclass
class Pace:
    """What the mixer knows of a source."""

    groups: int = 0  # that have finished
    acceptance: float = 1.0
    seconds: float = 0.0
    credit: float = 0.0  # in the round-robin


class Mixer:
    def __init__(self, config: MixerConfig, max_staleness: int, paces: dict[str, Pace]) -> None:
        self.paces = paces
        self.oversampling: dict[str, float] = {}
        self._config, self._max_staleness = config, max_staleness
        self._shares: dict[str, float] = {}
        self._unseen = 0  # groups since `oversampling` was solved

    def plan(self, shares: dict[str, float]) -> None:
        """`shares` has B of each source."""
        self._shares, self._unseen = shares, 0
        slowest = max(self.paces[name].seconds for name in shares)  # stands in for a source that never finished
        seconds = np.array([self.paces[name].seconds if self.paces[name].groups else slowest for name in shares])
        demands = np.array([self.demand(name) for name in shares])
        p = oversampling(np.maximum(seconds, _MIN_SECONDS), demands, self._config.oversampling, self._max_staleness)
        self.oversampling = dict(zip(shares, p.tolist(), strict=True))

    def observe(self, name: str, accepted: bool, seconds: float) -> bool:
        """Whether the other sources' budgets changed too."""
        pace, memory = self.paces[name], max(_MIN_MEMORY, self._config.memory_steps * self.demand(name))
        pace.groups += 1
        pace.acceptance += (accepted - pace.acceptance) / min(pace.groups + _PRIOR_GROUPS, memory)
        pace.seconds += (seconds - pace.seconds) / min(pace.groups, memory)
        self._unseen += 1
        if is_due := len(self._shares) > 1 and self._unseen >= len(self._shares):
            self.plan(self._shares)
        return is_due

    def acceptance(self, name: str) -> float:
        return max(self.paces[name].acceptance, self._config.min_acceptance)

    def demand(self, name: str) -> float:
        return self._shares[name] / self.acceptance(name)

    def budget(self, name: str) -> int:
        """(1 + p)·m groups may run. A share below one group counts as one, or its retries would come one by one."""
        demand = max(1.0, self._shares[name]) / self.acceptance(name)
        return math.ceil((1 + self.oversampling[name]) * demand - 1e-9)

    def weight(self, name: str, ready: int) -> float:
        """w = (1 − α)·B/r + α·max(B − A, 0)/r."""
        share, alpha = self._shares[name], self._config.deficit_weight
        return ((1 - alpha) * share + alpha * max(share - ready, 0)) / self.acceptance(name)

    def pick(self, weights: dict[str, float]) -> str:
        """Smooth weighted round-robin among the sources in `weights`."""
        for name, weight in weights.items():
            self.paces[name].credit += weight
        chosen = max(weights, key=lambda name: (self.paces[name].credit, name))
        self.paces[chosen].credit -= sum(weights.values())
        return chosen


def oversampling(
    seconds: NDArray[np.float64], demands: NDArray[np.float64], mean: float, most: float
) -> NDArray[np.float64]:
    """p = clip(c·t − 1, 0, `most`), with c such that the m-weighted mean of p is `mean`, as far as it can be."""
    knots = np.sort(np.concatenate([1 / seconds, (1 + most) / seconds]))  # the mean is linear in c between them
    means = np.clip(np.outer(knots, seconds) - 1, 0, most) @ demands / demands.sum()
    return np.clip(np.interp(mean, means, knots) * seconds - 1, 0, most).round(9)
