"""Decoding for packable architectures: sequences of any length share each forward pass."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from verl_lite.modeling.loading import CausalLM
from verl_lite.modeling.packing import Packing, concat_indices
from verl_lite.trajectory import Ints

# The cache grows in these steps.
_SLOT_STEP, _LENGTH_STEP = 16, 64


class SlotCache:
    """Keys and values as [slots, heads, length, dim] for each layer."""

    def __init__(self) -> None:
        self._layers: dict[int, list[Tensor]] = {}
        self._slots = self._length = 0

    def reserve(self, slots: int, length: int) -> None:
        if slots <= self._slots and length <= self._length:
            return
        self._slots, self._length = -(-slots // _SLOT_STEP) * _SLOT_STEP, -(-length // _LENGTH_STEP) * _LENGTH_STEP
        for tensors in self._layers.values():
            for i, old in enumerate(tensors):
                kept = old[: self._slots, :, : self._length]
                tensors[i] = self._allocate(old)
                tensors[i][: kept.shape[0], :, : kept.shape[2]] = kept

    def layer(self, layer: int, key: Tensor, value: Tensor) -> list[Tensor]:
        if layer not in self._layers:
            self._layers[layer] = [self._allocate(key), self._allocate(value)]
        return self._layers[layer]

    def move(self, source: int, target: int, length: int) -> None:
        for tensors in self._layers.values():
            for tensor in tensors:
                tensor[target, :, :length] = tensor[source, :, :length]

    def _allocate(self, like: Tensor) -> Tensor:
        # Zeros, because a masked NaN would still spread through attention.
        return like.new_zeros(self._slots, like.shape[1], self._length, like.shape[3])


class SlotDecoder:
    """Live sequences fill the first slots, so that a step attends to a view of the cache and copies nothing."""

    def __init__(self, model: CausalLM) -> None:
        self._model = model
        self._cache = SlotCache()
        self._lengths: dict[int, int] = {}
        self._slots: list[int] = []  # the sequence in each slot

    def prefill(self, prompts: dict[int, Ints]) -> Tensor:
        first_slot = len(self._slots)
        self._slots += prompts
        self._lengths |= {sequence: len(tokens) for sequence, tokens in prompts.items()}
        self._cache.reserve(len(self._slots), max(self._lengths.values()))
        layout = _Prefill(list(prompts.values()), self._model.device, self._cache, first_slot)
        last, rows = concat_indices([row[-1:] for row in layout.rows], self._model.device).unique(return_inverse=True)
        output = self._model(
            layout.input_ids, position_ids=layout.position_ids, layout=layout, use_cache=False, logits_to_keep=last
        )
        logits: Tensor = output.logits[0, rows]
        return logits

    def decode(self, tokens: dict[int, int]) -> Tensor:
        device = self._model.device
        positions = torch.tensor([self._lengths[sequence] for sequence in self._slots], device=device)
        self._lengths = {sequence: length + 1 for sequence, length in self._lengths.items()}
        longest = max(self._lengths.values())
        self._cache.reserve(len(self._slots), longest)
        input_ids = torch.tensor([[tokens[sequence]] for sequence in self._slots], device=device)
        layout = _Step(self._cache, positions, longest)
        output = self._model(input_ids, position_ids=positions[:, None], layout=layout, use_cache=False)
        slot_of = {sequence: slot for slot, sequence in enumerate(self._slots)}
        logits: Tensor = output.logits[[slot_of[sequence] for sequence in tokens], 0]
        return logits

    def release(self, sequences: set[int]) -> None:
        for slot in reversed(range(len(self._slots))):
            if self._slots[slot] in sequences:
                del self._lengths[self._slots[slot]]
                last = self._slots.pop()
                if slot < len(self._slots):
                    self._cache.move(len(self._slots), slot, self._lengths[last])
                    self._slots[slot] = last


class _Prefill(Packing):
    """Also copies each row's keys and values into its slot."""

    def __init__(self, rows: list[Ints], device: torch.device, cache: SlotCache, first_slot: int) -> None:
        super().__init__(rows, device)
        self._cache = cache
        self._slots = concat_indices([np.full(len(row), first_slot + i) for i, row in enumerate(rows)], device)
        self._positions = concat_indices([np.arange(len(row)) for row in rows], device)
        self._sources = concat_indices(self.rows, device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        for cached, new in zip(self._cache.layer(layer, key, value), (key, value), strict=True):
            cached[self._slots, :, self._positions] = new[0].transpose(0, 1)[self._sources]
        return super().attend(layer, query, key, value, scale, window)


class _Step:
    """One new token for each slot."""

    def __init__(self, cache: SlotCache, positions: Tensor, longest: int) -> None:
        self._cache, self._positions, self._longest = cache, positions, longest
        self._slots = torch.arange(len(positions), device=positions.device)
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        count, heads = query.shape[:2]
        keys, values = (cached[:count, :, : self._longest] for cached in self._cache.layer(layer, key, value))
        keys[self._slots, :, self._positions] = key[:, :, 0]
        values[self._slots, :, self._positions] = value[:, :, 0]
        # The heads that share a key head pose as its query positions, so the cache is never repeated.
        grouped = query.reshape(count, key.shape[1], -1, query.shape[3])
        output = scaled_dot_product_attention(grouped, keys, values, self._mask(window), scale=scale)
        return output.reshape(count, 1, heads, -1)

    def _mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            distance = self._positions[:, None] - torch.arange(self._longest, device=self._positions.device)
            self._masks[window] = ((distance >= 0) & (distance < (window or self._longest)))[:, None, None]
        return self._masks[window]
