"""The forward pass that adds one token to each live slot of the KV cache."""

import torch
from torch import Tensor

from verl_lite.models.attention import AttentionLayer, AttentionLayout
from verl_lite.models.loading import CausalLM
from verl_lite.rollout.torch_engine.kv_cache import SlotCache


def decode_step(model: CausalLM, cache: SlotCache, inputs: Tensor) -> Tensor:
    """Return the logits as [slots, vocabulary]. `inputs` is [2, slots]: each slot's new token, and its position."""
    token_ids, positions = inputs
    layout: AttentionLayout
    if inputs.is_cuda:
        from verl_lite.rollout.torch_engine.decode_kernel import KernelDecodeLayout  # Only a CUDA torch has Triton.

        layout = KernelDecodeLayout(cache, positions)
    else:
        layout = MaskedDecodeLayout(cache, positions)
    output = model(token_ids[:, None], position_ids=positions[:, None], layout=layout, use_cache=False)
    logits: Tensor = output.logits[:, 0]
    return logits


class MaskedDecodeLayout:
    """The attention layout of one decode step on a CPU. All slots are read up to the longest, under a mask."""

    def __init__(self, cache: SlotCache, positions: Tensor) -> None:
        self._cache = cache
        self._positions = positions  # [slots], those of the new tokens
        self._longest = int(positions.max()) + 1
        self._slots = torch.arange(len(positions))
        self._masks: dict[int | None, Tensor] = {}  # by the size of the sliding window

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Store the new keys and values, and return [slots, 1, heads, dim]. The inputs are [slots, heads, 1, dim]."""
        slot_count, heads, _, dim = query.shape
        kv_heads = key.shape[1]
        cached_keys, cached_values = self._cache.layer(layer.index, key, value)
        keys = cached_keys[:slot_count, :, : self._longest]
        values = cached_values[:slot_count, :, : self._longest]
        keys[self._slots, :, self._positions] = key[:, :, 0]
        values[self._slots, :, self._positions] = value[:, :, 0]

        # The query heads that share a KV head pose as that head's query positions, so the cache is never repeated.
        # For so few queries, torch's fused attention takes about twice as long as these products.
        grouped = query.reshape(slot_count, kv_heads, -1, dim)
        scores = ((grouped * layer.scale) @ keys.mT).add_(self._mask(layer.window, like=query))
        if layer.sinks is None:
            weights = scores.softmax(-1)
        else:
            sinks = layer.sinks.view(kv_heads, -1, 1).expand(slot_count, -1, -1, -1)
            weights = torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]
        return (weights @ values).reshape(slot_count, 1, heads, -1)

    def _mask(self, window: int | None, like: Tensor) -> Tensor:
        """Return [slots, 1, 1, longest], with −∞ for the keys after a slot's new token and before its window."""
        if window not in self._masks:
            distance = self._positions[:, None] - torch.arange(self._longest)
            is_hidden = (distance < 0) | (distance >= (window or self._longest))
            self._masks[window] = like.new_zeros(is_hidden.shape).masked_fill_(is_hidden, -torch.inf)[:, None, None]
        return self._masks[window]
