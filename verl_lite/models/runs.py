"""Causal attention over runs of tokens, in memory that is linear in the number of tokens.

A run is some queries and the keys that they may see. The queries belong to the last of those keys. The keys before
them are a prefix that another run computed. Tensors are [tokens, heads, dim], with one run after another.
"""

import inspect
import itertools

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention

from verl_lite.models.attention import AttentionLayer
from verl_lite.models.transfers import to_device

_BLOCK = 512  # the most queries under one mask
VARLEN_GROUPS_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters  # It does from torch 2.12 on.


def has_varlen_kernel(device: torch.device) -> bool:
    """Return whether the device has flash attention, which takes runs of different lengths in one call."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def masks_take_grouped_heads(device: torch.device) -> bool:
    """Return whether the device's fused kernels take a mask and grouped heads together. CUDA's take only one."""
    return device.type != "cuda"


class Runs:
    """The runs of one forward pass. They attend in one flash kernel where that is possible, and else block by block."""

    def __init__(self, query_counts: list[int], key_counts: list[int], device: torch.device) -> None:
        self._query_counts = query_counts
        self._key_counts = key_counts
        self._groups_heads = masks_take_grouped_heads(device)
        self._has_varlen = has_varlen_kernel(device)
        self._query_starts = starts_of(query_counts, device)
        self._key_starts = starts_of(key_counts, device)
        self._masks: dict[int | None, Tensor] = {}  # by the size of the sliding window

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Return the attention's output for each query, [queries, heads, dim of the values]."""
        value_dim = value.shape[-1]
        if layer.sinks is not None:
            query, key = _with_sink_channel(query, key, layer.sinks / layer.scale)
        if value_dim != query.shape[-1]:  # Fused kernels want one size for all three.
            value = pad(value, (0, query.shape[-1] - value_dim))

        is_plain_row = len(self._query_counts) == 1 and _is_plainly_causal(layer, len(query), len(key))
        if self._has_varlen and layer.sinks is None and not is_plain_row:
            output = self._attend_in_one_kernel(layer, query, key, value)
        else:
            output = self._attend_run_by_run(layer, query, key, value)
        return output if output.shape[-1] == value_dim else output[..., :value_dim]

    def _attend_in_one_kernel(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Call flash attention, which aligns a run's last query with its last key, as this module does."""
        if not VARLEN_GROUPS_HEADS:
            key, value = _repeat_heads(query, key, value)
        output = varlen_attn(
            query,
            key,
            value,
            self._query_starts,
            self._key_starts,
            max(self._query_counts),
            max(self._key_counts),
            scale=layer.scale,
            window_size=(layer.window - 1 if layer.window else -1, 0),
            **({"enable_gqa": True} if VARLEN_GROUPS_HEADS else {}),  # type: ignore[arg-type]
        )
        assert isinstance(output, Tensor)
        return output

    def _attend_run_by_run(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        queries = query.split(self._query_counts)
        keys = key.split(self._key_counts)
        values = value.split(self._key_counts)
        outputs = []
        for run_query, run_key, run_value in zip(queries, keys, values, strict=True):
            outputs += self._attend_in_blocks(layer, run_query, run_key, run_value)
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _attend_in_blocks(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Return the output of one run, in blocks of queries. A mask for the whole run would take quadratic memory."""
        if _is_plainly_causal(layer, len(query), len(key)):
            return [_fused_attention(query, key, value, mask=None, scale=layer.scale)]
        if not self._groups_heads:
            key, value = _repeat_heads(query, key, value)

        window = layer.window or len(key)
        block_starts = range(len(key) - len(query), len(key), _BLOCK)  # as indices of keys
        key_spans = [(max(0, start - window + 1), min(start + _BLOCK, len(key))) for start in block_starts]
        band = self._band_mask(layer.window, like=query)
        blocks = zip(query.split(_BLOCK), _slices(key, key_spans), _slices(value, key_spans), strict=True)
        outputs = []
        for block_query, block_key, block_value in blocks:
            mask = band[-len(block_query) :, -len(block_key) :]
            if layer.sinks is not None:
                block_key, block_value, mask = _with_sink_key(block_key, block_value, mask)
            outputs.append(_fused_attention(block_query, block_key, block_value, mask=mask, scale=layer.scale))
        return outputs

    def _band_mask(self, window: int | None, like: Tensor) -> Tensor:
        """Return a mask of 0 and −∞ whose lower right corner fits any block, so the backward pass holds no other."""
        if window not in self._masks:
            height = min(_BLOCK, max(self._query_counts))
            most_keys = max(self._key_counts)
            width = min(most_keys, height + window - 1) if window else most_keys
            visible = like.new_ones(height, width, dtype=torch.bool).tril_(width - height)
            if window:
                visible.triu_(width - height - window + 1)
            self._masks[window] = like.new_full((height, width), -torch.inf).masked_fill_(visible, 0)
        return self._masks[window]


def starts_of(counts: list[int], device: torch.device) -> Tensor:
    """Return where each run starts, and then where the last one ends."""
    return to_device([0, *itertools.accumulate(counts)], torch.int32, device)


def _is_plainly_causal(layer: AttentionLayer, query_count: int, key_count: int) -> bool:
    """Return whether a run needs no mask: it has no prefix, it fits the sliding window, and there are no sinks."""
    fits_window = not layer.window or key_count <= layer.window
    return query_count == key_count and fits_window and layer.sinks is None


def _fused_attention(query: Tensor, key: Tensor, value: Tensor, *, mask: Tensor | None, scale: float) -> Tensor:
    query, key, value = (tensor[None].transpose(1, 2) for tensor in (query, key, value))
    output = scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
    return output.transpose(1, 2).squeeze(0)


def _slices(tensor: Tensor, spans: list[tuple[int, int]]) -> list[Tensor]:
    """Return `tensor[start:end]` for each span.

    The gradient of a view is as long as the whole tensor. So short spans are instead joined from the pieces of a split.
    """
    if len(spans) == 1 or any(end - start > 2 * _BLOCK for start, end in spans):
        return [tensor[start:end] for start, end in spans]
    cuts = sorted({0, *itertools.chain(*spans)})
    pieces = tensor.split([end - start for start, end in itertools.pairwise(cuts)])
    return [torch.cat(pieces[cuts.index(start) : cuts.index(end)]) for start, end in spans]


def _repeat_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Return the keys and values with one head for each query head, for kernels without grouped-query attention."""
    repeats = query.shape[1] // key.shape[1]
    return key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)


def _with_sink_channel(query: Tensor, key: Tensor, sink_logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return queries that carry their head's sink logit in a new last channel, and keys that have 0 there.

    No fused kernel knows attention sinks. This and `_with_sink_key` turn the sink into an ordinary key.
    """
    added = 8 - query.shape[-1] % 8  # The kernels want a multiple of 8.
    channels = pad(sink_logits.to(query.dtype)[:, None], (added - 1, 0)).expand(len(query), -1, -1)
    return torch.cat([query, channels], dim=-1), pad(key, (0, added))


def _with_sink_key(key: Tensor, value: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Append one key that all queries see. It has 1 in the last channel and 0 elsewhere, and its value is 0."""
    sink = pad(key.new_ones(1, key.shape[1], 1), (key.shape[2] - 1, 0))
    return torch.cat([key, sink]), torch.cat([value, torch.zeros_like(sink)]), pad(mask, (0, 1))
