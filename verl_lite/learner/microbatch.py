"""Cuts a rank's rows into micro-batches, and lays each out as tensors.

A packable model gets its rows packed into one line (see models/packing.py). Any other model gets them padded.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from verl_lite.core.trajectory import Candidates, Sampled
from verl_lite.learner.rows import TOKEN_BITS, Row
from verl_lite.models.attention import is_packable
from verl_lite.models.families import family_of
from verl_lite.models.line import Places, concat_indices
from verl_lite.models.packing import Packing, common_prefix
from verl_lite.models.vision import RowWithImages

# What a rank runs when it has no rows left, since every rank must join each of FSDP's collectives.
FILLER = Row(
    token_ids=np.zeros(2, np.int32),
    positions=np.array([1]),
    sampled=Sampled(logprobs=np.zeros(1, np.float32), versions=np.zeros(1, np.int32)),
)
# A token that an earlier row has computed counts as this share of a token, since only its keys and values are copied.
_SHARED_COST = 1 / 8
_SHARED_COST_IN_LINEAR_ATTENTION = 1 / 3  # The delta rule also runs over it again.


@dataclass(frozen=True)
class Cutter:
    """Divides rows into micro-batches, in the way that suits one model."""

    packed: bool
    shared_cost: float = _SHARED_COST

    @classmethod
    def of(cls, architecture: Any) -> "Cutter":
        """Return the cutter for a model with this transformers config."""
        shared_cost = _SHARED_COST_IN_LINEAR_ATTENTION if family_of(architecture).has_delta_rule else _SHARED_COST
        return cls(is_packable(architecture), shared_cost)

    def cut(self, rows: list[Row], max_tokens: int) -> list[list[int]]:
        """Return the indices of the rows of each micro-batch. A row longer than `max_tokens` gets one to itself."""
        keys = [row.keys for row in rows]
        return _cut_packed(keys, max_tokens, self.shared_cost) if self.packed else _cut_padded(keys, max_tokens)

    def size_of(self, rows: list[Row]) -> int:
        """Return the tokens that `cut` counts for a micro-batch that it made."""
        lengths = [len(row.keys) for row in rows]
        if not self.packed:
            return max(lengths) * len(rows)
        shared = sum(common_prefix(first.keys, second.keys) for first, second in itertools.pairwise(rows))
        return math.ceil(sum(lengths) - (1 - self.shared_cost) * shared)


def _cut_packed(rows: list[NDArray[np.integer]], max_tokens: int, shared_cost: float) -> list[list[int]]:
    """Sort the rows so that those with a shared prefix are neighbours, and cut where neighbours share little.

    A cut between two rows means that their shared prefix is computed twice.
    """
    order = sorted(range(len(rows)), key=lambda index: rows[index].tobytes())
    sorted_rows = [rows[index] for index in order]
    # shared[i] is the length of the prefix that a cut before sorted row i would split.
    shared = [0, *(common_prefix(first, second) for first, second in itertools.pairwise(sorted_rows)), 0]
    batches = []
    start = 0
    while start < len(order):
        possible_ends = []
        end = start + 1
        tokens = float(len(sorted_rows[start]))
        while tokens <= max_tokens:
            possible_ends.append(end)
            if end == len(order):
                break
            tokens += len(sorted_rows[end]) - (1 - shared_cost) * shared[end]
            end += 1
        # Of the cuts that leave the micro-batch at least half full, take the last that splits the shortest prefix.
        late_ends = possible_ends[len(possible_ends) // 2 :]
        end = min(reversed(late_ends), key=lambda candidate: shared[candidate], default=start + 1)
        batches.append(order[start:end])
        start = end
    return batches


def _cut_padded(rows: list[NDArray[np.integer]], max_tokens: int) -> list[list[int]]:
    """Fill the micro-batches in the order of rising length, so that each needs little padding."""
    batches: list[list[int]] = []
    for index in sorted(range(len(rows)), key=lambda index: len(rows[index])):
        width = len(rows[index])
        if batches and width * (len(batches[-1]) + 1) <= max_tokens:
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches


class MicroBatch:
    """The rows of one forward pass, laid out for the model.

    Its targets are the trained tokens of all its rows, in order. The log-probs, the advantages and every other tensor
    that a loss sees have one entry for each target.
    """

    inputs: dict[str, Any]  # the model's arguments
    targets: NDArray[np.integer]  # the token id of each target
    sources: Places  # for each target, the index of the hidden state that predicts it, in the model's flattened output
    has_weight: NDArray[np.bool_]  # for each target, whether it counts in the loss
    candidates: Candidates | None  # for each target, the tokens that it was sampled from
    images: list[RowWithImages]

    def __init__(self, rows: list[Row], device: torch.device, *, packed: bool) -> None:
        self.rows = rows
        self.device = device
        self._places: list[Places]  # for each row, the indices of its inputs among the model's flattened inputs
        if packed:
            layout = Packing([row.keys for row in rows], device)
            input_ids = layout.input_ids & TOKEN_BITS
            self.inputs = {"input_ids": input_ids, "position_ids": layout.position_ids, "layout": layout}
            self._places = layout.rows
        else:
            # No causal model looks ahead, so padding on the right is safe without a mask.
            width = max(len(row.inputs) for row in rows)
            padded = [np.pad(row.inputs, (0, width - len(row.inputs))) for row in rows]
            self.inputs = {"input_ids": concat_indices(padded, device).view(len(rows), width)}
            self._places = [index * width + np.arange(len(row.inputs)) for index, row in enumerate(rows)]

        self.images = [
            RowWithImages(row.inputs, row.images, places)
            for row, places in zip(rows, self._places, strict=True)
            if row.images
        ]

        # The hidden state before a token predicts that token.
        sources = [places[row.positions - 1] for row, places in zip(rows, self._places, strict=True)]
        self.sources = np.concatenate(sources)
        self.targets = np.concatenate([row.token_ids[row.positions] for row in rows])
        self.has_weight = np.repeat([row.weight != 0 for row in rows], [len(row.positions) for row in rows])
        self.candidates = Candidates.concat([row.sampled.candidates for row in rows])

    def computed_positions(self) -> NDArray[np.intp]:
        """Return the position in its row of each input that is no padding. A shared token has one entry."""
        _, first_uses = np.unique(np.concatenate(self._places), return_index=True)
        positions = np.concatenate([np.arange(len(places)) for places in self._places])
        return np.asarray(positions[first_uses], np.intp)

    def routes(self) -> Tensor | None:
        """Return the recorded experts of each input, as [inputs, layers, experts a token], if the rows have any."""
        first_routes = self.rows[0].routes
        if first_routes is None:
            return None
        routes = np.zeros((self.inputs["input_ids"].numel(), *first_routes.shape[1:]), np.int16)
        for row, places in zip(self.rows, self._places, strict=True):
            assert row.routes is not None
            routes[places] = row.routes[: len(places)]
        return torch.from_numpy(routes).to(self.device)

    def per_token(self, values: Callable[[Row], NDArray[Any] | float]) -> Tensor:
        """Return an fp32 tensor of the shape [targets]. `values` gives a row's entries, or one number for them all."""
        arrays = [np.broadcast_to(values(row), len(row.positions)) for row in self.rows]
        return torch.from_numpy(np.concatenate(arrays, dtype=np.float32)).to(self.device)

    def per_row(self, values: Tensor) -> list[NDArray[np.float32]]:
        """Split a tensor of the shape [targets] into an array for each row."""
        lengths = [len(row.positions) for row in self.rows]
        return [row_values.numpy() for row_values in values.cpu().split(lengths)]
