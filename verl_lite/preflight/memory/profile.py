"""The sizes of a model that decide how much memory it takes. They come from its config, with no weights loaded."""

import functools
import logging
from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from verl_lite.config.schema import Config
from verl_lite.learner.activations import dense_mlps, tile_mlps
from verl_lite.learner.expert_parallel import dispatch, find_expert_obstacle
from verl_lite.learner.moe import freeze_routers
from verl_lite.models.attention import is_packable
from verl_lite.models.cache_sizes import (
    head_counts,
    kv_numbers_a_token,
    layer_configs,
    layer_kinds,
    recurrent_state_numbers,
)
from verl_lite.models.experts import active_parameters, count_experts, experts_a_token, experts_of
from verl_lite.models.layers import layers_of
from verl_lite.models.loading import CausalLM, build_skeleton
from verl_lite.models.lora import add_adapters
from verl_lite.models.vision import freeze_vision
from verl_lite.preflight.memory.fake_model import fake_tensors, give_fake_weights
from verl_lite.preflight.memory.mixing import MixingSizes
from verl_lite.preflight.memory.stand_ins import uneven_delivery
from verl_lite.preflight.memory.trace import trace_layers

log = logging.getLogger(__name__)

# The bytes of one number.
BF16 = 2
FP32 = 4
# A trace has so many rows that the weights' gradients vanish beside the activations. Fake tensors cost nothing.
_ROWS = 2**14
_WIDTH = 128
_TILES = 8
# For a layer that cannot be traced: bytes a token for each row and column of its matrices. Llama's layers need 3.
_UNTRACED_BYTES = 6


@dataclass(frozen=True)
class ActivationBytes:
    """Bytes as a function of a micro-batch: fixed + tokens × (per_token + the row's length × per_pair)."""

    fixed: float
    per_token: float
    per_pair: float = 0.0

    def at(self, tokens: float, row_length: int) -> float:
        """Return the bytes for a micro-batch of `tokens` in all, in rows of `row_length` tokens."""
        return self.fixed + tokens * (self.per_token + row_length * self.per_pair)


@dataclass(frozen=True)
class LayerActivations:
    """What a decoder layer saves for its backward pass, and its peak during both passes, in bf16."""

    saved: ActivationBytes
    peak: ActivationBytes


@dataclass(frozen=True)
class ParameterCount:
    """The size of a group of parameters, such as a layer that FSDP gathers together, and how much of it is trained."""

    parameters: int
    trained: int
    in_experts: int = 0  # the part of `parameters` that expert parallelism can split
    trained_in_experts: int = 0

    @classmethod
    def of(cls, parameters: Iterable[nn.Parameter], experts: Container[nn.Parameter] = frozenset()) -> "ParameterCount":
        tensors = list(parameters)
        return cls(*_count(tensors), *_count([tensor for tensor in tensors if tensor in experts]))

    @property
    def experts(self) -> "ParameterCount":
        return ParameterCount(self.in_experts, self.trained_in_experts)

    def on_a_rank(self, expert_ranks: int) -> "ParameterCount":
        """Return the part that a rank computes with, if the experts are split over `expert_ranks`."""
        return ParameterCount(
            parameters=self.parameters - self.in_experts + self.in_experts // expert_ranks,
            trained=self.trained - self.trained_in_experts + self.trained_in_experts // expert_ranks,
        )


def _count(tensors: list[nn.Parameter]) -> tuple[int, int]:
    """Return the number of all parameters in these tensors, and that of the trained ones."""
    return sum(tensor.numel() for tensor in tensors), sum(tensor.numel() for tensor in tensors if tensor.requires_grad)


class ModelProfile:
    """The parameter counts, activations and KV cache of the model that `config.model` names."""

    def __init__(self, config: Config, *, trainable: bool) -> None:
        self._config = config
        self._trainable = trainable
        plain = build_skeleton(config.model, torch.bfloat16)
        text: Any = plain.config.get_text_config()
        self.hidden_size: int = text.hidden_size
        self.attention_heads, self.kv_heads = min(map(head_counts, layer_configs(text)))
        self.caps_logits = bool(getattr(text, "final_logit_softcapping", None))
        self.is_packable = is_packable(plain.config)
        self.has_dense_mlps = bool(dense_mlps(plain))
        self.mixing = MixingSizes.of(text)
        self.expert_count = count_experts(plain.config)
        self.can_split_experts = find_expert_obstacle(plain, self.expert_count or 1) is None
        self.routes_a_token = len(experts_of(plain)) * experts_a_token(plain.config)  # in all layers together
        # The checkpoint and the engines have the plain model, without adapters or quantisation.
        self.plain_parameters = ParameterCount.of(plain.parameters()).parameters
        self.active_parameters = active_parameters(plain, plain.config)
        self.largest_tensor = max(parameter.numel() for parameter in plain.parameters())
        self.kv_numbers_per_token = sum(map(kv_numbers_a_token, _attention_layers(text)))
        # In a hybrid model, a block of vLLM's cache has a page for each attention layer, as large as a recurrent state.
        self.hybrid_block_bytes = len(_attention_layers(text)) * recurrent_state_numbers(text) * FP32

        lm = self._as_trained(plain)
        self._lm = lm
        self._activations: dict[tuple[bool, bool], list[LayerActivations]] = {}
        head = lm.get_output_embeddings().weight
        self.vocabulary: int = head.shape[0]
        self.head = ParameterCount.of([head])
        experts = {parameter for module in experts_of(lm).values() for parameter in module.parameters()}
        self.whole = ParameterCount.of(lm.parameters(), experts)
        self.layers = [ParameterCount.of(layer.parameters(), experts) for layer in layers_of(lm)]
        self.largest_layer = max(self.layers, key=lambda layer: layer.parameters, default=ParameterCount(0, 0))
        # FSDP's root is all that is outside the layers, such as the embeddings and the head.
        inside = {parameter for layer in layers_of(lm) for parameter in layer.parameters()}
        self.root = ParameterCount.of(parameter for parameter in lm.parameters() if parameter not in inside)
        self.buffer_bytes = sum(buffer.nbytes for buffer in lm.buffers())

    def activations(self, *, tiled: bool = False, split_experts: bool = False) -> list[LayerActivations]:
        """Return the activations of each layer. With `tiled`, those of the tile that is being computed are left out."""
        variant = (tiled and self.has_dense_mlps, split_experts and self.expert_count > 0)
        if variant not in self._activations:
            self._activations[variant] = self._measure(*variant)
        return self._activations[variant]

    @functools.cached_property
    def widest_layer_bytes(self) -> float:
        """The most that a layer saves of one token."""
        return max(layer.saved.per_token for layer in self.activations())

    def _as_trained(self, lm: CausalLM) -> CausalLM:
        """Freeze parameters and add adapters, as the trainer will."""
        config = self._config
        lm.requires_grad_(self._trainable)
        if self._trainable and config.actor.freeze_router:
            freeze_routers(lm)
        freeze_vision(lm)
        if self._trainable and config.model.lora_rank:
            with torch.device("meta"):
                add_adapters(lm, config.model)
        return lm

    def _measure(self, tiled: bool, split_experts: bool) -> list[LayerActivations]:
        lm = self._lm
        for parameter in lm.parameters():  # FSDP computes with adapters in bf16 too.
            parameter.data = parameter.data.to(torch.bfloat16)
        forwards = {module: module.forward for module in (*dense_mlps(lm), *experts_of(lm).values())}
        if tiled:
            tile_mlps(lm, _ROWS * _WIDTH // _TILES)
        if split_experts:
            for experts in experts_of(lm).values():
                experts.forward = functools.partial(dispatch, experts.forward, uneven_delivery)
        try:
            with fake_tensors():
                give_fake_weights(lm)
                return _from_traces(lm)
        except Exception as error:  # Code that reads its tensors, such as a Triton kernel, fails in its own way.
            cause = str(error).partition("\n")[0]
            log.info("The memory plan guesses the activations, since the layers cannot be traced: %.200s", cause)
            return [_guess(layer) for layer in layers_of(lm) or [lm]]
        finally:
            for module, forward in forwards.items():
                module.forward = forward


def _from_traces(lm: CausalLM) -> list[LayerActivations]:
    """Fit the three terms of ActivationBytes for each layer to traces of up to three inputs."""
    tokens = _ROWS * _WIDTH
    few_tokens = trace_layers(lm, rows=1, width=2)
    narrow = trace_layers(lm, _ROWS, _WIDTH)
    # Only eager attention keeps a score for each pair of tokens. Rows of twice the width show how many.
    text = lm.config.get_text_config()
    is_eager = lm.config._attn_implementation == "eager" and _attention_layers(text)
    wide = trace_layers(lm, _ROWS // 2, 2 * _WIDTH) if is_eager else narrow
    # transformers gives a sliding window a square mask, which the attention kernel saves in bf16.
    has_window = any(getattr(layer, "sliding_window", None) for layer in layer_configs(text))
    has_mask = has_window and not is_packable(lm.config)
    mask_per_pair = 1 + BF16 if has_mask else 0

    def fit(fixed: float, at_width: float, at_twice_the_width: float) -> ActivationBytes:
        per_pair = max(0.0, at_twice_the_width - at_width) / tokens / _WIDTH
        return ActivationBytes(fixed, at_width / tokens - per_pair * _WIDTH, per_pair + mask_per_pair)

    return [
        LayerActivations(
            saved=fit(tiny.saved, at_width.saved, at_twice_the_width.saved),
            peak=fit(tiny.peak, at_width.peak, at_twice_the_width.peak),
        )
        for tiny, at_width, at_twice_the_width in zip(few_tokens, narrow, wide, strict=True)
    ]


def _guess(layer: nn.Module) -> LayerActivations:
    """Estimate the activations of a layer that cannot be traced from the shapes of its matrices, on the high side."""
    widths = sum(sum(parameter.shape[-2:]) for parameter in layer.parameters() if parameter.ndim > 1)
    saved = ActivationBytes(fixed=0, per_token=_UNTRACED_BYTES * widths)
    gradients = BF16 * ParameterCount.of(layer.parameters()).trained
    return LayerActivations(saved, replace(saved, fixed=gradients, per_token=1.5 * saved.per_token))


def _attention_layers(text: Any) -> list[Any]:
    """Return the configs of the layers with a KV cache. One with a sliding window counts as keeping every token."""
    layers = layer_configs(text)
    kinds = layer_kinds(text)
    has_attention = hasattr(layers[0], "num_attention_heads")
    return [layer for layer, kind in zip(layers, kinds, strict=False) if has_attention and kind != "linear_attention"]
