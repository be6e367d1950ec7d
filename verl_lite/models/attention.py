"""An attention backend for stock transformers models that leaves the layout of the tokens to the caller.

A model that is loaded with it takes the argument `layout=`, which transformers hands down to each attention layer.
The layout then computes the attention. That is how packing, the torch engine's KV cache and context parallelism
work without a copy of any model's code.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from verl_lite.models.families import family_of

BACKEND = "verl_lite"


@dataclass(frozen=True)
class AttentionLayer:
    """What a layout must know about the attention layer that calls it."""

    index: int
    scale: float  # multiplies each product of a query and a key
    window: int | None = None  # A query sees only its last `window` keys.
    sinks: Tensor | None = None  # [heads]: a logit that takes a share of the softmax and adds nothing to the output


class AttentionLayout(Protocol):
    """Knows which tokens of a forward pass belong to which sequence, and so which keys each query may see."""

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Return the attention's output as [batch, tokens, heads, dim]. The inputs are [batch, heads, tokens, dim]."""


def is_packable(config: PreTrainedConfig) -> bool:
    """Return whether a model can use this backend. Any other model keeps the attention that transformers gives it."""
    is_stock = type(config).__module__.startswith("transformers.")
    family = family_of(config)
    # Some models of Granite 4 have Mamba layers, and others only attention.
    has_other_recurrence = _is_recurrent(config) and not family.has_delta_rule
    is_causal = not getattr(config, "use_bidirectional_attention", False)
    return is_stock and family.packable and is_causal and not has_other_recurrence


def decodes_with_layouts(config: PreTrainedConfig) -> bool:
    """Return whether the torch engine uses this backend too. Its cache has keys and values, found by token ids."""
    return is_packable(config) and not _is_recurrent(config) and not family_of(config).takes_images


def _is_recurrent(config: PreTrainedConfig) -> bool:
    return "linear_attention" in (getattr(config.get_text_config(), "layer_types", None) or ())


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    layout: AttentionLayout,
    scaling: float,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Hand a call of transformers' attention interface to the layout. `s_aux` is transformers' name for the sinks."""
    index: Any = module.layer_idx
    layer = AttentionLayer(index=index, scale=scaling, window=sliding_window, sinks=s_aux)
    return layout.attend(layer, query, key, value), None


# The layout is new in each call, so a compiled layer must not depend on it.
AttentionInterface.register(BACKEND, torch.compiler.disable(_attend))
