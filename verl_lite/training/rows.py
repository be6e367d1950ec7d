"""The trainer's input: one row for each context of an episode."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from verl_lite.trajectory import Floats, Ints, Sampled, Sequence


@dataclass(frozen=True)
class Row:
    """`sampled` and each column have one entry for each of `positions`, the places of the generated tokens."""

    token_ids: Ints
    positions: NDArray[np.intp]
    sampled: Sampled
    advantage: float = 0.0
    weight: float = 0.0
    columns: dict[str, Floats] = field(default_factory=dict)

    @property
    def inputs(self) -> Ints:
        """The last generated token and what follows it predict nothing that is trained."""
        return self.token_ids[: self.positions[-1]]


def rows_of(
    sequence: Sequence, advantage: float = 0.0, weight: float = 0.0, columns: dict[str, list[Floats]] | None = None
) -> list[Row]:
    """A column has one array for each of the rows."""
    contexts = [context for context in sequence.contexts if len(context.generated_positions())]
    return [
        Row(
            context.token_ids(),
            context.generated_positions(),
            Sampled.concat(context.turns()),
            advantage,
            weight,
            {name: arrays[index] for name, arrays in (columns or {}).items()},
        )
        for index, context in enumerate(contexts)
    ]
