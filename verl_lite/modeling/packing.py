"""Rows of tokens in one line without padding, each shared prefix once."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from verl_lite.modeling.attention import causal_attention
from verl_lite.trajectory import Ints


class Packing:
    """The trie of the rows, flattened. `rows[i][t]` is the place of row i's token t in the line.

    Everything but attention works token by token, so it runs on the line. Attention gathers each row back,
    so no row sees another and no mask spans the line.
    """

    def __init__(self, rows: Sequence[Ints], device: torch.device) -> None:
        self.rows: list[NDArray[np.intp]] = [np.empty(0, np.intp)] * len(rows)
        tokens, positions, attended, outputs = [], [], [], []
        size = attended_size = 0
        previous = None
        # In sorted order, a row shares the most with the row before it.
        for index in sorted(range(len(rows)), key=lambda i: rows[i].tobytes()):
            row = rows[index]
            shared = 0 if previous is None else _common_prefix(rows[previous], row)
            own = np.arange(shared, len(row))
            inherited = self.rows[index if previous is None else previous][:shared]
            self.rows[index] = np.concatenate([inherited, size + own - shared])
            if len(own):
                tokens.append(row[shared:])
                positions.append(own)
                attended.append(self.rows[index])
                outputs.append(attended_size + own)
                size, attended_size = size + len(own), attended_size + len(row)
            previous = index

        self.input_ids = concat_indices(tokens, device)[None]
        self.position_ids = concat_indices(positions, device)[None]
        self._gather, self._scatter = concat_indices(attended, device), concat_indices(outputs, device)
        self._lengths = [len(row) for row in attended]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """From [1, heads, line, dim] to [1, line, heads, dim]."""
        rows = (
            x.transpose(1, 2).index_select(1, self._gather).split(self._lengths, dim=1) for x in (query, key, value)
        )
        outputs = [
            causal_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scale, window).transpose(1, 2)
            for q, k, v in zip(*rows, strict=True)
        ]
        return torch.cat(outputs, dim=1).index_select(1, self._scatter)


def concat_indices(parts: Sequence[NDArray[np.integer]], device: torch.device) -> Tensor:
    return torch.from_numpy(np.concatenate(parts, dtype=np.int64)).to(device)


def _common_prefix(a: Ints, b: Ints) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length
