"""The torch engine's KV caches: slots for the live sequences, and a store of ended turns that others may continue."""

import bisect
import math

import numpy as np
from torch import Tensor

from verl_lite.core.trajectory import Ints
from verl_lite.models.packing import common_prefix

# By layer, the keys and the values of one sequence, each as [heads, length, dim].
SequenceCache = dict[int, list[Tensor]]
# The cache grows in these steps, since each growth copies it.
_SLOT_STEP = 16
_LENGTH_STEP = 64


def slots_for(sequences: int) -> int:
    """Return the slots to allocate: the next power of two, or the next multiple of the step if that is less."""
    power_of_two = 1 << (sequences - 1).bit_length()
    return min(power_of_two, _round_up(sequences, _SLOT_STEP))


class SlotCache:
    """The keys and values of the live sequences, one in each slot. Each layer's are [slots, heads, length, dim]."""

    def __init__(self) -> None:
        self._layers: dict[int, list[Tensor]] = {}
        self._slots = 0
        self._length = 0
        self.allocations = 0  # how often the tensors have been replaced

    def reserve(self, slots: int, length: int) -> None:
        """Make room for `slots` sequences of `length` tokens. If one dimension must grow, the other may shrink."""
        if slots <= self._slots and length <= self._length:
            return
        self.allocations += 1
        self._slots = slots_for(slots)
        self._length = _round_up(length, _LENGTH_STEP)
        for tensors in self._layers.values():
            for index, old in enumerate(tensors):
                kept = old[: self._slots, :, : self._length]
                tensors[index] = self._allocate(like=old)
                tensors[index][: kept.shape[0], :, : kept.shape[2]] = kept

    def layer(self, layer: int, *like: Tensor) -> list[Tensor]:
        """Return a layer's tensors. At the first call they are made, with the heads, dim and dtype of `like`."""
        if layer not in self._layers:
            self._layers[layer] = [self._allocate(tensor) for tensor in like]
        return self._layers[layer]

    def view(self, slot: int, length: int) -> SequenceCache:
        """Return views of the first `length` tokens in a slot."""
        return {layer: [tensor[slot, :, :length] for tensor in tensors] for layer, tensors in self._layers.items()}

    def move(self, source: int, target: int, length: int) -> None:
        """Copy the first `length` tokens from one slot to another."""
        for tensors in self._layers.values():
            for tensor in tensors:
                tensor[target, :, :length] = tensor[source, :, :length]

    def _allocate(self, like: Tensor) -> Tensor:
        # It is filled with zeros, because a masked NaN would still spread through attention.
        return like.new_zeros(self._slots, like.shape[1], self._length, like.shape[3])


class EndedTurns:
    """Keeps the keys and values of ended turns, so that an episode's next turn need not read its history again.

    It holds at most `capacity` tokens, and drops the oldest turns first.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.entries: dict[bytes, SequenceCache] = {}  # by the bytes of the int32 token ids, the oldest first

    def add(self, tokens: bytes, layers: SequenceCache) -> None:
        """Keep a copy of a sequence's cache. It replaces the entries that are prefixes of the sequence."""
        if _count_tokens(tokens) > self._capacity:
            return
        self.entries = {earlier: kept for earlier, kept in self.entries.items() if not tokens.startswith(earlier)}
        excess = _count_tokens(tokens) + sum(map(_count_tokens, self.entries)) - self._capacity
        while excess > 0:
            oldest = next(iter(self.entries))
            del self.entries[oldest]
            excess -= _count_tokens(oldest)
        self.entries[tokens] = {layer: [tensor.clone() for tensor in tensors] for layer, tensors in layers.items()}


def longest_match(tokens: Ints, sequences: list[bytes]) -> tuple[int, bytes]:
    """Return the length of the longest prefix that `tokens` share with one of the sorted `sequences`, and that one."""
    # In sorted order, the best match is right before or right after the place where the tokens would go.
    index = bisect.bisect(sequences, tokens.tobytes())
    neighbours = sequences[max(0, index - 1) : index + 1]
    matches = [(common_prefix(tokens, np.frombuffer(sequence, np.int32)), sequence) for sequence in neighbours]
    return max(matches, default=(0, b""))


def _count_tokens(tokens: bytes) -> int:
    return len(tokens) // np.dtype(np.int32).itemsize


def _round_up(number: int, step: int) -> int:
    return math.ceil(number / step) * step
