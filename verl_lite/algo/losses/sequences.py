"""Gives each token a figure of its whole sequence. `lengths` has the tokens of each sequence, one after another."""

from collections.abc import Callable

import torch
from torch import Tensor


def over_sequences(reduce: Callable[[Tensor], Tensor], values: Tensor, lengths: list[int]) -> Tensor:
    """Return, for each token, the one number that `reduce` makes of its sequence's values."""
    return torch.cat([reduce(sequence).expand_as(sequence) for sequence in values.split(lengths)])


def sequence_means(values: Tensor, lengths: list[int]) -> Tensor:
    return over_sequences(torch.mean, values, lengths)
