"""Cuts a rank's rows into micro-batches and lays each out as tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from verl_lite.modeling.packing import Packing, concat_indices
from verl_lite.training.rows import Row
from verl_lite.trajectory import Candidates, Sampled

# What a rank runs when it has no rows left, since every rank must join each of FSDP's collectives.
FILLER = Row(np.zeros(2, np.int32), np.array([1]), Sampled(np.zeros(1, np.float32), np.zeros(1, np.int32)))


def cut(rows: list[Row], max_tokens: int, *, packed: bool) -> list[list[int]]:
    """Indices of the rows of each micro-batch. A row longer than `max_tokens` gets one to itself."""
    # Packed rows go beside those that share their prefix; padded rows beside those of their length.
    order = sorted(range(len(rows)), key=lambda i: (0 if packed else len(rows[i].inputs), rows[i].inputs.tobytes()))
    batches: list[list[int]] = []
    tokens = 0
    for index in order:
        length = len(rows[index].inputs)
        if batches and (tokens := tokens + length if packed else length * (len(batches[-1]) + 1)) <= max_tokens:
            batches[-1].append(index)
        else:
            batches.append([index])
            tokens = length
    return batches


class MicroBatch:
    """`inputs` are the model's arguments. Hidden state `sources[i]` of its flattened output predicts `targets[i]`."""

    def __init__(self, rows: list[Row], device: torch.device, *, packed: bool) -> None:
        self.rows, self._device = rows, device
        self.inputs: dict[str, Any]
        if packed:
            layout = Packing([row.inputs for row in rows], device)
            self.inputs = {"input_ids": layout.input_ids, "position_ids": layout.position_ids, "layout": layout}
            sources = [places[row.positions - 1] for row, places in zip(rows, layout.rows, strict=True)]
        else:
            # No causal model looks ahead, so padding on the right is safe without a mask.
            width = max(len(row.inputs) for row in rows)
            padded = [np.pad(row.inputs, (0, width - len(row.inputs))) for row in rows]
            self.inputs = {"input_ids": concat_indices(padded, device).view(len(rows), width)}
            sources = [index * width + row.positions - 1 for index, row in enumerate(rows)]
        self.sources = concat_indices(sources, device)
        self.targets = concat_indices([row.token_ids[row.positions] for row in rows], device)
        self.candidates = Candidates.concat([row.sampled.candidates for row in rows])

    def per_token(self, values: Callable[[Row], NDArray[Any] | float]) -> Tensor:
        """Each row's array, or its number repeated, as one fp32 tensor in the order of `targets`."""
        arrays = [np.broadcast_to(values(row), len(row.positions)) for row in self.rows]
        return torch.from_numpy(np.concatenate(arrays, dtype=np.float32)).to(self._device)

    def per_row(self, values: Tensor) -> list[NDArray[np.float32]]:
        return [part.numpy() for part in values.cpu().split([len(row.positions) for row in self.rows])]
