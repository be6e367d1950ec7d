"""How many groups of each source the coming batches take."""

import math


class Quotas:
    """A source's share of a batch is rounded down or up, and the fractions carry over.

    So a share below one group is met over several steps. Groups that a batch took beyond its quota count against
    the next ones, which shrink by half at most: tiny batches are noisy.
    """

    def __init__(
        self, batch_size: int, weights: dict[str, float], horizon: int, carry: dict[str, float], surplus: dict[str, int]
    ) -> None:
        self.carry = {name: carry.get(name, 0.0) for name in weights}
        self.surplus = {name: surplus.get(name, 0) for name in weights}
        self._weights = {name: weight / max(weights.values()) for name, weight in weights.items()}
        self._batch_size, self._horizon = batch_size, horizon
        self._plan()

    def settle(self, taken: dict[str, int]) -> None:
        """The next batch took this many groups of each source."""
        self._next(self.carry, self.surplus)
        for name, coming in self.coming.items():
            self.surplus[name] += taken[name] - coming[0]
        self._plan()

    def remove(self, name: str) -> None:
        """The others fill its place, in proportion to their weights."""
        del self._weights[name], self.carry[name], self.surplus[name]
        self._plan()

    def _plan(self) -> None:
        total = sum(self._weights.values())
        # Rounded, or a share of exactly 3 might come out just below it.
        self.shares = {name: round(self._batch_size * weight / total, 9) for name, weight in self._weights.items()}
        carry, surplus = dict(self.carry), dict(self.surplus)
        batches = [self._next(carry, surplus) for _ in range(self._horizon)]
        self.coming = {name: [batch[name] for batch in batches] for name in self.shares}  # the next batch's first

    def _next(self, carry: dict[str, float], surplus: dict[str, int]) -> dict[str, int]:
        """One batch's quotas. Both arguments move on to the batch after it."""
        quotas = {name: math.floor(share) for name, share in self.shares.items()}
        uneven = [name for name, share in self.shares.items() if share > quotas[name]]
        for name in uneven:
            carry[name] += self.shares[name] - quotas[name]
        for name in sorted(uneven, key=lambda name: -carry[name])[: self._batch_size - sum(quotas.values())]:
            quotas[name] += 1
            carry[name] -= 1
        spare = self._batch_size // 2
        for name, quota in quotas.items():
            repaid = min(surplus[name], -(-quota // 2), spare)
            quotas[name], surplus[name], spare = quota - repaid, surplus[name] - repaid, spare - repaid
        return quotas
