"""Packs rows of tokens into one line without padding, in which a prefix that rows share appears once.

The rows [a b c] and [a b d] become the line [a b c d]. The index of a token in the line is called its place, so the
first row has the places [0 1 2] and the second [0 1 3].
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from verl_lite.models.attention import AttentionLayer
from verl_lite.models.delta_rule import DeltaInputs
from verl_lite.models.line import Line, Places, Run, concat_indices

Tokens = NDArray[np.integer]


class Packing:
    """The layout of attention and of linear attention for rows in one line, which is their trie, flattened.

    Everything but attention works token by token, so it runs on the line. For attention, the tokens that a row adds
    to the line are one run of queries, whose keys are those of the whole row. So no row sees another, and no mask
    spans the line.
    """

    rows: list[Places]  # rows[i][t] is the place of token t of row i
    runs: list[Run]  # in the order of the line
    input_ids: Tensor  # [1, tokens of the line]
    position_ids: Tensor  # [1, tokens of the line]

    def __init__(
        self, rows: Sequence[Tokens], device: torch.device, known: Sequence[Places] = (), past: int = 0
    ) -> None:
        """`known` and `past` are for an engine, which has cached the keys of some prefixes.

        The cached keys take the first `past` places, and the line follows them. `known[i]` has the places of the
        cached tokens of row i, which must leave out at least the row's last token.
        """
        no_places = np.empty(0, np.intp)
        self.rows = [no_places for _ in rows]
        run_tokens = []
        run_positions = []
        self.runs = []
        next_place = past
        previous = None
        # In sorted order, a row shares the most with the row before it.
        for index in sorted(range(len(rows)), key=lambda index: rows[index].tobytes()):
            row = rows[index]
            inherited = known[index] if known else no_places
            if previous is not None:
                shared = common_prefix(rows[previous], row)
                if shared >= len(inherited):
                    inherited = self.rows[previous][:shared]
            added = len(row) - len(inherited)
            self.rows[index] = np.concatenate([inherited, np.arange(next_place, next_place + added)])
            if added:
                run_tokens.append(row[-added:])
                run_positions.append(np.arange(len(inherited), len(row)))
                self.runs.append(Run(self.rows[index], added))
            next_place += added
            previous = index

        self.input_ids = concat_indices(run_tokens, device)[None]
        self.position_ids = concat_indices(run_positions, device)[None]
        self._line = Line(self.runs, next_place, device)

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Return the attention's output as [1, tokens, heads, dim]. The inputs are [1, heads, tokens, dim]."""
        query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
        return self._line.attend(layer, query, key, value)[None]

    def convolve(self, tokens: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._line.convolve(tokens, weight, bias)

    def scan(self, inputs: DeltaInputs) -> Tensor:
        return self._line.scan(inputs)


def common_prefix(first: Tokens, second: Tokens) -> int:
    """Return the number of tokens with which both arrays begin."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
