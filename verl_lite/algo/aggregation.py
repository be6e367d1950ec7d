"""Loss weights, which are computed once for the whole batch.

With them the loss is a plain weighted sum over tokens, so no cut into ranks or micro-batches changes the gradient.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from verl_lite.config.schema import AggregationMode


def token_weights(
    groups: Sequence[Sequence[int]], mode: AggregationMode, counts: Sequence[float], horizon: float = 1.0
) -> NDArray[np.float64]:
    """Return the weight that each token of an episode has in the loss, as [episodes] in the order of `groups`.

    `groups[q][i]` is the number of generated tokens in episode i of group q. The weight is:

        prompt-mean               1 / (groups × tokens of the episode's group)
        token-mean                c / tokens of the batch
        token-sum                 c
        seq-mean-token-mean       c / (episodes × tokens of the episode)
        seq-mean-token-sum        c / episodes
        seq-mean-token-sum-norm   c / (episodes × horizon), as in Dr. GRPO

    Each episode of group q counts as c = `counts[q]` episodes, also in the totals. That is below 1 in a group that got
    extra attempts, so that its prompt weighs no more than any other.
    """
    sizes = [len(group) for group in groups]
    lengths = np.array([length for group in groups for length in group], np.float64)
    count = np.repeat(np.array(counts, np.float64), sizes)
    match mode:
        case "prompt-mean":
            group_tokens = np.repeat([sum(group) for group in groups], sizes)
            return np.asarray(1 / (len(groups) * group_tokens))
        case "token-mean":
            return np.asarray(count / (count @ lengths))
        case "seq-mean-token-mean":
            return np.asarray(count / (count.sum() * lengths))
        case "seq-mean-token-sum":
            return np.asarray(count / count.sum())
        case "seq-mean-token-sum-norm":
            return np.asarray(count / (count.sum() * horizon))
        case "token-sum":
            return count
