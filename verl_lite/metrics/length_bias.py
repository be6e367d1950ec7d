"""Whether the reward pays for length itself."""

import numpy as np

from verl_lite.metrics.alarms import LENGTH_CORRELATION
from verl_lite.schedule.plan import BatchItem

_MIN_PAIRS = 15
_ROUNDING = 1e-9


def length_bias_metrics(items: list[BatchItem]) -> dict[str, float]:
    """Return the rank correlation of reward and length among episodes of one group that have the same outcome.

    A right answer is often longer than a wrong one, which is no bias. So only episodes with the same `acc`, or else
    on the same side of the pass mark, are compared. The figure is Goodman and Kruskal's gamma, which leaves out tied
    pairs, such as two replies that both end at the limit. If few pairs are left, there is no metric.
    """
    alike: dict[object, list[tuple[float, int]]] = {}
    for item in items:
        episode = item.episode
        key = item.draw.id, episode.player, episode.verdict.extra.get("acc", episode.passed)
        if not episode.forfeits:
            alike.setdefault(key, []).append((item.reward + item.kl_cost, episode.response_length))
    agreeing = disagreeing = 0
    for episodes in alike.values():
        rewards, lengths = np.array(episodes).T
        is_longer = lengths[:, None] > lengths  # Each pair that differs in length is true in one of its two places.
        gains = (rewards[:, None] - rewards)[is_longer]
        agreeing += int((gains > _ROUNDING).sum())
        disagreeing += int((gains < -_ROUNDING).sum())
    pairs = agreeing + disagreeing
    return {LENGTH_CORRELATION: (agreeing - disagreeing) / pairs} if pairs >= _MIN_PAIRS else {}
