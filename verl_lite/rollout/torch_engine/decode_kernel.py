"""A Triton kernel for the attention of one decode step on a GPU. Importing this file needs Triton.

It reads each sequence's length on the device and stops there. So it needs no mask, and one CUDA graph serves every
length.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from verl_lite.models.attention import AttentionLayer
from verl_lite.rollout.torch_engine.kv_cache import SlotCache

_KEYS_A_BLOCK = 64
_LEAST_SIDE = 16  # of a matrix in Triton's product


class KernelDecodeLayout:
    """The attention layout of one decode step, in which row i is the new token of slot i."""

    def __init__(self, cache: SlotCache, positions: Tensor) -> None:
        """`positions` is [rows], and has −1 for a row that is only padding."""
        self._cache = cache
        self._positions = positions

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Store the new keys and values, and return [rows, 1, heads, dim]. The inputs are [rows, heads, 1, dim]."""
        rows, heads, _, key_dim = query.shape
        _, kv_heads, _, value_dim = value.shape
        cached_keys, cached_values = self._cache.layer(layer.index, key, value)
        output = query.new_empty(rows, 1, heads, value_dim)
        _attend[(rows, kv_heads)](
            query.contiguous(),
            key.contiguous(),
            value.contiguous(),
            cached_keys,
            cached_values,
            self._positions,
            layer.sinks,
            output,
            layer.scale,
            cache_length=cached_keys.shape[2],
            window=layer.window or torch.iinfo(torch.int32).max,
            group=heads // kv_heads,
            key_dim=key_dim,
            value_dim=value_dim,
            padded_group=_padded(heads // kv_heads),
            padded_key_dim=_padded(key_dim),
            padded_value_dim=_padded(value_dim),
            block=_KEYS_A_BLOCK,
            num_stages=2,
        )
        return output


def _padded(size: int) -> int:
    return max(_LEAST_SIDE, int(triton.next_power_of_2(size)))


@triton.jit
def _attend(
    queries: tl.tensor,
    new_keys: tl.tensor,
    new_values: tl.tensor,
    cached_keys: tl.tensor,
    cached_values: tl.tensor,
    positions: tl.tensor,
    sinks: tl.tensor,
    outputs: tl.tensor,
    scale: float,
    cache_length: int,
    window: int,
    group: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    padded_group: tl.constexpr,
    padded_key_dim: tl.constexpr,
    padded_value_dim: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Attend for the `group` query heads that share one KV head of one row, with a running softmax."""
    row = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    stream = row * tl.num_programs(1) + kv_head  # the index of this row's KV head among those of all rows
    position = tl.load(positions + row).to(tl.int32)
    members = tl.arange(0, padded_group)
    key_channels = tl.arange(0, padded_key_dim)
    value_channels = tl.arange(0, padded_value_dim)
    is_member = members < group
    in_key = key_channels < key_dim
    in_value = value_channels < value_dim
    heads = stream * group + members

    query = tl.load(queries + heads[:, None] * key_dim + key_channels, is_member[:, None] & in_key, 0.0)
    new_key = tl.load(new_keys + stream * key_dim + key_channels, in_key, 0.0)
    new_value = tl.load(new_values + stream * value_dim + value_channels, in_value, 0.0)
    cached_keys += stream * cache_length * key_dim
    cached_values += stream * cache_length * value_dim
    if position >= 0:
        tl.store(cached_keys + position * key_dim + key_channels, new_key, in_key)
        tl.store(cached_values + position * value_dim + value_channels, new_value, in_value)

    # The softmax begins with the new token, so the loop need not read what was just stored.
    largest = scale * tl.sum(query.to(tl.float32) * new_key.to(tl.float32), 1)
    total = tl.full((padded_group,), 1.0, tl.float32)
    output = total[:, None] * new_value.to(tl.float32)
    for start in range(tl.maximum(position - window + 1, 0), position, block):
        tokens = start + tl.arange(0, block)
        is_earlier = tokens < position
        keys = tl.load(cached_keys + tokens[:, None] * key_dim + key_channels, is_earlier[:, None] & in_key, 0.0)
        scores = tl.where(is_earlier, scale * tl.dot(query, tl.trans(keys)), -float("inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights = tl.exp(scores - new_largest[:, None])
        shrinking = tl.exp(largest - new_largest)
        places = tokens[:, None] * value_dim + value_channels
        values = tl.load(cached_values + places, is_earlier[:, None] & in_value, 0.0)
        output = output * shrinking[:, None] + tl.dot(weights.to(values.dtype), values)
        total = total * shrinking + tl.sum(weights, 1)
        largest = new_largest

    if sinks is not None:
        sink = tl.load(sinks + kv_head * group + members, is_member, 0.0).to(tl.float32)
        total += tl.exp(sink - largest)
    output /= total[:, None]
    tl.store(outputs + heads[:, None] * value_dim + value_channels, output, is_member[:, None] & in_value)
