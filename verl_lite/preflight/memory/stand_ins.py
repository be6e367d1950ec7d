"""Stand-ins that allocate what a GPU's kernels and exchanges allocate, for a run on fake tensors."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from verl_lite.learner.expert_parallel import Delivery
from verl_lite.models.attention import AttentionLayer
from verl_lite.models.delta_rule import CHUNK, DeltaInputs, convolve
from verl_lite.models.runs import VARLEN_GROUPS_HEADS

# The plan has room for a rank whose experts get this many times their share of the tokens. If one gets more and runs
# out of memory, the trainer halves its micro-batches.
EXPERT_IMBALANCE = 1.5


class StandInLayout:
    """Saves what the trainer's layout saves of rows that share nothing."""

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # Attention with sinks, and all attention before torch 2.12, has a key head for each query head.
        repeats = query.shape[1] // key.shape[1]
        value_size = value.shape[-1]
        value = pad(value, (0, query.shape[-1] - value_size))
        if not VARLEN_GROUPS_HEADS or layer.sinks is not None:
            key = key.repeat_interleave(repeats, 1)
            value = value.repeat_interleave(repeats, 1)
        output = scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return output.transpose(1, 2)[..., :value_size]

    def convolve(self, tokens: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        places = torch.arange(len(tokens))
        return convolve(tokens.index_select(0, places), weight, bias).index_select(0, places)

    def scan(self, inputs: DeltaInputs) -> Tensor:
        return stand_in_for_delta_rule(inputs)


def stand_in_for_delta_rule(inputs: DeltaInputs, row_starts: Tensor | None = None) -> Tensor:
    """Allocate what `chunk_gated_delta_rule` does, by the source of flash-linear-attention 0.6."""
    output: Tensor = _DeltaRuleKernel.apply(*inputs)  # type: ignore[no-untyped-call]
    return output


class _DeltaRuleKernel(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, strength: Tensor) -> Tensor:
        # It saves q and k at unit length, a copy of v, the summed decays, and the solved system of each chunk.
        solved = key.new_empty(*key.shape[:2], CHUNK)
        context.save_for_backward(*map(_like, (query, key, value, log_decay)), strength, solved)
        return _like(value)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        *inputs, _ = context.saved_tensors
        _, key, value, *_ = inputs
        tokens, heads, key_size = key.shape
        # Beside the results, it holds each chunk's state and its gradient, and w, u, the corrections and their like.
        working = [key.new_empty(2, math.ceil(tokens / CHUNK), heads, key_size, value.shape[-1])]
        working += [*map(_like, [key] * 3), *map(_like, [value] * 3)]
        return tuple(map(_like, inputs))


def uneven_delivery(chosen: Tensor) -> Delivery:
    """Return the delivery of a rank that gets more tokens than it sends."""
    own_experts = chosen.new_zeros(math.ceil(EXPERT_IMBALANCE * len(chosen)))
    return Delivery(
        send=lambda tokens: tokens.index_select(0, own_experts),
        send_back=lambda tokens: tokens.index_select(0, chosen),
        own_experts=own_experts,
    )


def _like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)
