"""Mixes the tokens of a packed line, so that each sees only those before it in its own row.

The index of a token in the line is called its place. See packing.py for how rows become a line.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from verl_lite.models.attention import AttentionLayer
from verl_lite.models.delta_rule import DeltaInputs, convolve, delta_rule
from verl_lite.models.runs import Runs, starts_of

Places = NDArray[np.intp]


@dataclass(frozen=True)
class Run:
    """Tokens that follow each other in one row and in the line, with the earlier tokens of that row."""

    visible: Places  # the earlier tokens and then the run's own, in the order of the row
    length: int  # how many are its own

    @property
    def earlier(self) -> int:
        """The number of visible tokens before the run's own."""
        return len(self.visible) - self.length

    def looking_back(self, reach: int) -> "Run":
        """Return the run with at most `reach` earlier tokens."""
        return Run(self.visible[-(self.length + reach) :], self.length)


class Line:
    """The three operations in which tokens meet, for some runs. Each returns an entry for each of their own tokens."""

    def __init__(self, runs: Sequence[Run], token_count: int, device: torch.device) -> None:
        """The places in `runs` index tensors of `token_count` tokens."""
        self._runs = runs
        self._device = device
        self._attention = Runs([run.length for run in runs], [len(run.visible) for run in runs], device)
        self._convolution_indices = functools.cache(functools.partial(_convolution_indices, runs, device))
        # Where nothing is shared, the tokens are already in the order of the runs and need not be gathered.
        visible = np.concatenate([run.visible for run in runs])
        is_in_order = np.array_equal(visible, np.arange(token_count))
        self._visible = None if is_in_order else concat_indices([visible], device)

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Return the attention's output. The tensors are [tokens, heads, dim], and `query` has the runs' own tokens."""
        return self._attention.attend(layer, query, self._run_by_run(key), self._run_by_run(value))

    def convolve(self, tokens: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Return the convolution of linear attention, for `tokens` of the shape [tokens, channels].

        Each run is preceded by as many of its earlier tokens as the filter reaches, or by zeros at the start of a row.
        So no kernel needs to know where rows start.
        """
        places, zeros, own = self._convolution_indices(weight.shape[1] - 1)
        spaced = tokens.index_select(0, places).index_fill_(0, zeros, 0)
        return convolve(spaced, weight, bias).index_select(0, own)

    def scan(self, inputs: DeltaInputs) -> Tensor:
        """Return the output of the delta rule. It runs over each whole row, so over a shared prefix more than once."""
        outputs = delta_rule(DeltaInputs(*map(self._run_by_run, inputs)), self._row_starts)
        return outputs if self._own_tokens is None else outputs.index_select(0, self._own_tokens)

    def _run_by_run(self, tensor: Tensor) -> Tensor:
        """Return the entries of each run's visible tokens, one run after another."""
        return tensor if self._visible is None else tensor.index_select(0, self._visible)

    @functools.cached_property
    def _row_starts(self) -> Tensor:
        return starts_of([len(run.visible) for run in self._runs], self._device)

    @functools.cached_property
    def _own_tokens(self) -> Tensor | None:
        """The indices of the runs' own tokens in a result of `_run_by_run`, or None if it has no others."""
        if not any(run.earlier for run in self._runs):
            return None
        is_own = np.concatenate([np.arange(len(run.visible)) >= run.earlier for run in self._runs])
        return concat_indices([np.flatnonzero(is_own)], self._device)


def _convolution_indices(runs: Sequence[Run], device: torch.device, reach: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the places to gather so that `reach` entries precede each run.

    The second result has the indices among those that must be zero, and the third those of the runs' own tokens.
    """
    spaced = []
    for run in runs:
        near = run.looking_back(reach)
        spaced.append(np.pad(near.visible, (reach - near.earlier, 0), constant_values=-1))
    places = np.concatenate(spaced)
    is_own = np.concatenate([np.arange(len(run_places)) >= reach for run_places in spaced])
    return (
        concat_indices([places.clip(min=0)], device),
        concat_indices([np.flatnonzero(places < 0)], device),
        concat_indices([np.flatnonzero(is_own)], device),
    )


def concat_indices(arrays: Sequence[NDArray[np.integer]], device: torch.device) -> Tensor:
    """Return the arrays as one int64 tensor on the device, which takes a single transfer and waits for no kernel."""
    return torch.from_numpy(np.concatenate(arrays, dtype=np.int64)).to(device, non_blocking=True)
