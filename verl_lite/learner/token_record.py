"""Keeps the numbers that the loss computed for the tokens of a few rows, so that the viewer can show them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from verl_lite.core.trajectory import Floats
from verl_lite.learner.rows import Row

TokenColumns = dict[str, Floats]  # Each column has one entry for each trained token.


class TokenRecord:
    """The columns of each row that has a `record_key`. They stay on the device until the update has ended.

    A row that passes through the loss again, in a later epoch or after a retry, replaces its earlier numbers.
    """

    def __init__(self) -> None:
        self._rows: dict[tuple[int, int], dict[str, Tensor]] = {}

    def add(self, rows: list[Row], columns: Mapping[str, Tensor]) -> None:
        """Keep the part of each column that belongs to a recorded row. A column has the shape [trained tokens]."""
        start = 0
        for row in rows:
            end = start + len(row.positions)
            if row.record_key is not None:
                self._rows[row.record_key] = {name: values.detach()[start:end] for name, values in columns.items()}
            start = end

    def by_episode(self, *, was_trained: bool) -> dict[int, TokenColumns]:
        """Return the columns of each episode, with its rows joined in their order.

        Without an optimizer step, as while a critic warms up, no token had a weight or was clipped.
        """
        left_out = () if was_trained else ("weight", "clipped")
        rows_of_episodes: dict[int, list[dict[str, Tensor]]] = {}
        for (episode, _), columns in sorted(self._rows.items()):
            kept = {name: values for name, values in columns.items() if name not in left_out}
            rows_of_episodes.setdefault(episode, []).append(kept)
        return {episode: _joined(rows) for episode, rows in rows_of_episodes.items()}


def _joined(rows: list[dict[str, Tensor]]) -> TokenColumns:
    names = [name for name in rows[0] if all(name in row for row in rows)]  # A user's loss may vary its statistics.
    return {name: torch.cat([row[name] for row in rows]).float().cpu().numpy() for name in names}
