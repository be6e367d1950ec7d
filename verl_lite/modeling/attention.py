"""An attention backend for stock transformers models that leaves the token layout to the caller.

A model loaded with it takes `layout=`, which transformers hands down to each attention layer.
"""

from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedConfig

BACKEND = "verl_lite"
# Tokens of these architectures meet only in plain causal attention, and each layer passes on its sliding
# window. A test compares each with transformers' own attention. Any other keeps its own attention.
PACKABLE = frozenset(
    {"gemma3_text", "granite", "granitemoe", "llama", "mistral", "mixtral", "olmo2", "qwen2", "qwen3", "qwen3_moe"}
)
_WINDOW_BLOCK = 1024


class Layout(Protocol):
    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor: ...


def is_packable(config: PreTrainedConfig) -> bool:
    is_stock = type(config).__module__.startswith("transformers.")
    return is_stock and config.model_type in PACKABLE and not getattr(config, "use_bidirectional_attention", False)


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
    """Attention within one row of shape [1, heads, tokens, dim], in memory linear in tokens."""
    length = query.shape[2]
    if window is None or length <= window:
        return scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
    # CUDA's fused kernels take a mask or grouped heads, not both.
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    positions = torch.arange(length, device=query.device)
    blocks = []
    for start in range(0, length, _WINDOW_BLOCK):
        queries, keys = slice(start, start + _WINDOW_BLOCK), slice(max(0, start - window + 1), start + _WINDOW_BLOCK)
        distance = positions[queries, None] - positions[None, keys]
        mask = (distance >= 0) & (distance < window)
        blocks.append(
            scaled_dot_product_attention(query[:, :, queries], key[:, :, keys], value[:, :, keys], mask, scale=scale)
        )
    return torch.cat(blocks, dim=2)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    layout: Layout,
    scaling: float,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    layer: Any = module.layer_idx
    return layout.attend(layer, query, key, value, scaling, sliding_window), None


AttentionInterface.register(BACKEND, _attend)
