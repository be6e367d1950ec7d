"""Loss weights. With them the loss is a plain weighted sum over tokens, however the batch is cut."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from verl_lite.config.schema import AggregationMode


def token_weights(groups: Sequence[Sequence[int]], mode: AggregationMode) -> NDArray[np.float64]:
    """The weight of each token of each episode, in order. `groups[q][i]` counts generated tokens."""
    lengths = np.array([length for group in groups for length in group], np.float64)
    match mode:
        case "prompt-mean":
            group_tokens = np.repeat([sum(group) for group in groups], [len(group) for group in groups])
            return np.asarray(1 / (len(groups) * group_tokens))
        case "token-mean":
            return np.full_like(lengths, 1 / lengths.sum())
        case "seq-mean-token-mean":
            return 1 / (len(lengths) * lengths)
        case "seq-mean-token-sum":
            return np.full_like(lengths, 1 / len(lengths))
