"""The trainer's input. An episode gives one row for each of its contexts that has a turn to train."""

import functools
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from verl_lite.core.seeds import derive_seed
from verl_lite.core.trajectory import Floats, ImageSpan, Ints, Routes, Sampled, Segment, Sequence

TOKEN_BITS = 2**32 - 1  # the bits of an entry of `Row.keys` that hold the token id
_HASH_MODULUS = 2**31 - 1

# The columns that other models may add to a row.
REF_LOGPROBS = "ref_logprobs"
OLD_LOGPROBS = "old_logprobs"
TEACHER_LOGPROBS = "teacher_logprobs"
ADVANTAGES = "advantages"  # from the critic


@dataclass(frozen=True)
class Row:
    """One sequence of tokens as the model read it, with what the loss needs to know about its trained tokens."""

    token_ids: Ints  # all tokens, with the prompt and the results of tools
    positions: NDArray[np.intp]  # the indices of the trained tokens in `token_ids`
    sampled: Sampled  # It has one entry for each trained token.
    advantage: float | Floats = 0.0  # for all trained tokens, or for each
    weight: float = 0.0  # of each trained token in the loss; see algo/aggregation.py
    columns: dict[str, Floats] = field(default_factory=dict)  # Each has one entry for each trained token.
    routes: Routes | None = None
    images: tuple[ImageSpan, ...] = ()  # those that lie within `inputs`
    record_key: tuple[int, int] | None = None  # If the loss's numbers are kept: its episode, and its place in that.

    @property
    def inputs(self) -> Ints:
        """The tokens that the model must read. The last trained token and those after it predict nothing trained."""
        return self.token_ids[: self.positions[-1]]

    @functools.cached_property
    def keys(self) -> NDArray[np.integer]:
        """A number for each input, such that two rows may share a prefix as far as these agree.

        It is the token id. Equal tokens have different hidden states if they were routed differently, or stand for
        different images. So the bits above the id hold a hash of the token's recorded experts and of its image.
        """
        inputs = self.inputs
        if self.routes is None and not self.images:
            return inputs
        hashes = np.zeros(len(inputs), np.int64)
        if self.routes is not None:
            experts = np.sort(self.routes[: len(inputs)]).reshape(len(inputs), -1)  # Their order is irrelevant.
            factors = np.random.default_rng(0).integers(2**31, size=experts.shape[1])
            hashes += np.einsum("ij,j->i", experts, factors)
        for span in self.images:
            hashes[span.start : span.end] += derive_seed(0, str(span.image)) % _HASH_MODULUS
        return np.asarray((hashes % _HASH_MODULUS << 32) | inputs)

    def is_fresh(self, version: int) -> NDArray[np.bool_]:
        """Return, for each trained token, whether the weights of `version` must reproduce its recorded log-prob."""
        is_of_version = np.asarray(self.sampled.versions == version)
        if self.routes is not None and not is_of_version.all():
            # After the update the engine routed the prefix anew, and the row holds the routes from before that.
            return np.zeros_like(is_of_version)
        return is_of_version


def rows_of(
    sequence: Sequence,
    advantage: float | tuple[float, ...] = 0.0,
    weight: float = 0.0,
    columns: dict[str, list[Floats]] | None = None,
    scales: tuple[float, float] = (1.0, 1.0),
) -> list[Row]:
    """Return the rows of an episode.

    `advantage` is for the whole episode, or for each of its turns in their order. `scales` multiply it, in clean and
    in penalised turns. Each of `columns` has one array for each row.
    """
    advantage_of = _advantage_by_request(sequence, advantage)
    rows: list[Row] = []
    for context in sequence.contexts:
        turns = [segment for segment in context.segments if segment.is_trained]
        if not turns:
            continue
        lengths = [len(segment.token_ids) for segment in context.segments]
        is_trained = np.repeat([segment.is_trained for segment in context.segments], lengths)
        positions = np.flatnonzero(is_trained)
        row = Row(
            token_ids=context.token_ids(),
            positions=positions,
            sampled=Sampled.concat([turn.sampled for turn in turns if turn.sampled]),
            advantage=_token_advantages(turns, advantage_of, scales),
            weight=weight,
            columns={name: arrays[len(rows)] for name, arrays in (columns or {}).items()},
            routes=context.routes,
            images=tuple(span for span in context.images() if span.end <= positions[-1]),
        )
        rows.append(row)
    return rows


def _advantage_by_request(sequence: Sequence, advantage: float | tuple[float, ...]) -> dict[int | None, float]:
    requests = [segment.request for context in sequence.contexts for segment in context.segments if segment.sampled]
    if not isinstance(advantage, tuple):
        return dict.fromkeys(requests, advantage)
    return dict(zip(sorted(requests, key=lambda request: request or 0), advantage, strict=True))


def _token_advantages(
    turns: list[Segment], advantage_of: dict[int | None, float], scales: tuple[float, float]
) -> Floats:
    clean_scale, penalised_scale = scales
    advantages = []
    for turn in turns:
        scale = penalised_scale if turn.penalty == "shape" else clean_scale
        advantages.append(advantage_of[turn.request] * scale)
    return np.repeat(np.array(advantages, np.float32), [len(turn.token_ids) for turn in turns])
