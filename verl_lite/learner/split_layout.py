"""Attention over a line whose tokens are spread over a group of ranks, in equal slices.

For each operation in which tokens meet, a rank takes one part of the line and one group of the heads. It fetches the
tokens that those need, computes, and sends the results back to the slices that they belong to.

| Operation                     | Head groups                  | Parts of the line                          |
|-------------------------------|------------------------------|--------------------------------------------|
| Full attention                | As many as divide the heads  | The remaining factor, cut to equal work    |
| A window, a convolution       | One                          | The slices, so only their edges travel     |
| The delta rule                | One for each rank            | One, since the state runs through each row |

So any number of ranks works with any number of heads. With one part, full attention is that of Ulysses
(arXiv 2309.14509).

The number of exchanges must not depend on the rows. All ranks of the pool vote before each (see voting.py), and
another group has other rows.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from verl_lite.learner.exchange import exchange
from verl_lite.models.attention import AttentionLayer
from verl_lite.models.delta_rule import DeltaInputs
from verl_lite.models.line import Line, Places, Run, concat_indices


class SplitLayout:
    """The layout of attention and of linear attention for this rank's slice of a line."""

    def __init__(self, runs: Sequence[Run], group: dist.ProcessGroup, device: torch.device) -> None:
        """`runs` are those of the whole line, whose length must be a multiple of the group's size."""
        self._rank_count = group.size()
        self._divide = functools.cache(functools.partial(_Division, runs, group, device))

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Return [1, this rank's tokens, heads, dim]. The inputs are [1, heads, this rank's tokens, dim]."""
        query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
        head_groups = 1 if layer.window else math.gcd(query.shape[1], self._rank_count)
        division = self._divide(head_groups=head_groups, window=layer.window)

        kv_heads = key.shape[1]
        repeats = math.lcm(kv_heads, head_groups) // kv_heads  # The groups must get equal numbers of KV heads.
        if repeats > 1:
            key = key.repeat_interleave(repeats, 1)
            value = value.repeat_interleave(repeats, 1)
        if layer.sinks is not None:
            layer = replace(layer, sinks=layer.sinks.chunk(head_groups)[division.head_group])

        query = division.own.fetch(query)
        key = division.visible.fetch(key)
        value = division.visible.fetch(value)
        return division.own.send_back(division.line.attend(layer, query, key, value))[None]

    def convolve(self, tokens: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        division = self._divide(head_groups=1, window=weight.shape[1])
        return division.own.send_back(division.line.convolve(division.visible.fetch(tokens), weight, bias))

    def scan(self, inputs: DeltaInputs) -> Tensor:
        division = self._divide(head_groups=self._rank_count, window=None)
        heads = inputs.value.shape[1]
        missing = -heads % self._rank_count  # Heads of zeros make the groups equal.
        if missing:
            inputs = DeltaInputs(*(pad(tensor, (0, 0) * (tensor.ndim - 2) + (0, missing)) for tensor in inputs))
        outputs = division.own.send_back(division.line.scan(DeltaInputs(*map(division.own.fetch, inputs))))
        return outputs[:, :heads].contiguous() if missing else outputs


class _Division:
    """One way to divide an operation, in which a token sees the last `window` tokens of its row, or all of them.

    Rank r has the part r ÷ head groups, and the remainder is its head group.
    """

    def __init__(
        self, runs: Sequence[Run], group: dist.ProcessGroup, device: torch.device, head_groups: int, window: int | None
    ) -> None:
        part, self.head_group = divmod(group.rank(), head_groups)
        length = sum(run.length for run in runs)
        width = length // group.size()
        if window:
            bounds = list(range(0, length + 1, width))
        else:
            bounds = _cut_to_equal_work(runs, part_count=group.size() // head_groups)

        spans = list(itertools.pairwise(bounds))
        runs_of_parts = [_runs_within(runs, start, end, window) for start, end in spans]
        visible = [np.unique(np.concatenate([run.visible for run in part_runs])) for part_runs in runs_of_parts]
        own = [np.arange(start, end) for start, end in spans]
        self.own = _InPlace() if window else _Transfer(own, width, group, device)
        self.visible = _Transfer(visible, width, group, device)
        fetched_runs = [Run(visible[part].searchsorted(run.visible), run.length) for run in runs_of_parts[part]]
        self.line = Line(fetched_runs, len(visible[part]), device)


def _cut_to_equal_work(runs: Sequence[Run], part_count: int) -> list[int]:
    """Return where each part starts, and then where the last ends. A token's work is the number of keys it sees."""
    key_counts = np.concatenate([np.arange(run.earlier, len(run.visible)) + 1 for run in runs])
    work_so_far = key_counts.cumsum()
    bounds = [0]
    for part in range(1, part_count):
        bound = int(work_so_far.searchsorted(work_so_far[-1] * part / part_count))
        latest = len(key_counts) - (part_count - part)  # Each part needs at least one token.
        bounds.append(min(max(bound, bounds[-1] + 1), latest))
    return [*bounds, len(key_counts)]


def _runs_within(runs: Sequence[Run], start: int, end: int, window: int | None) -> list[Run]:
    """Return the runs cut down to their own places from `start` up to `end`, with the tokens that those see."""
    cut_runs = []
    for run in runs:
        run_end = int(run.visible[-1]) + 1
        length = min(run_end, end) - max(run_end - run.length, start)
        if length > 0:
            cut_off = max(0, run_end - end)
            cut_run = Run(run.visible[: len(run.visible) - cut_off], length)
            cut_runs.append(cut_run.looking_back(window - 1) if window else cut_run)
    return cut_runs


class _InPlace:
    """Stands for a _Transfer in which each rank wants the slice that it has."""

    def fetch(self, tensor: Tensor) -> Tensor:
        return tensor

    def send_back(self, tensor: Tensor) -> Tensor:
        return tensor


class _Transfer:
    """Brings each rank some tokens of the line, for its group of the heads."""

    def __init__(self, wanted: list[Places], width: int, group: dist.ProcessGroup, device: torch.device) -> None:
        """`wanted` has the sorted places for each part of the line."""
        self._group = group
        self._width = width
        self._head_groups = group.size() // len(wanted)
        slice_starts = np.arange(group.size() + 1) * width
        start, end = slice_starts[group.rank() : group.rank() + 2]

        # A piece is what one token has of one head group. These are the pieces of this slice that each rank wants.
        pieces = []
        for places in wanted:
            local = places[(start <= places) & (places < end)] - start
            pieces += [local * self._head_groups + head_group for head_group in range(self._head_groups)]
        self._pieces = concat_indices(pieces, device)
        self._sent_counts = [len(pieces_of_rank) for pieces_of_rank in pieces]
        own_places = wanted[group.rank() // self._head_groups]
        self._received_counts = np.diff(own_places.searchsorted(slice_starts)).tolist()

    def fetch(self, tensor: Tensor) -> Tensor:
        """Turn [tokens of the slice, heads, …] into [wanted tokens, heads of this rank's group, …]."""
        pieces = tensor.unflatten(1, (self._head_groups, -1)).flatten(0, 1).index_select(0, self._pieces)
        return exchange(pieces, self._sent_counts, self._received_counts, self._group)

    def send_back(self, tensor: Tensor) -> Tensor:
        """Undo `fetch`. Each token of the line must be wanted by exactly one part."""
        pieces = exchange(tensor, self._received_counts, self._sent_counts, self._group)
        pieces = pieces.index_select(0, self._pieces.argsort())
        own_slice: Tensor = pieces.unflatten(0, (self._width, self._head_groups)).flatten(1, 2)
        return own_slice
