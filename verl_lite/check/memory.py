"""The bytes that a trainer rank and an engine need, from the model's shapes. docs/check.md has the formulas."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from verl_lite.config.schema import Config
from verl_lite.modeling.experts import count_experts
from verl_lite.modeling.layers import layers_of
from verl_lite.modeling.loading import CausalLM, build_skeleton, compute_dtype
from verl_lite.modeling.vision import freeze_vision
from verl_lite.training.lora import add_adapters
from verl_lite.training.moe import freeze_routers

_MASTER, _GRADIENT, _MOMENTS = 4, 4, 8
_LOGIT_COPIES = 4  # the logits, their log-softmax, and the gradient of each


@dataclass(frozen=True)
class Need:
    fixed: float
    per_token: float

    def at(self, tokens: int) -> float:
        return self.fixed + tokens * self.per_token

    def longest_in(self, room: float) -> int:
        return max(0, int((room - self.fixed) // max(1, self.per_token)))


class Estimate:
    def __init__(self, config: Config, device: torch.device) -> None:
        self._config, self._width = config, compute_dtype(device).itemsize
        self._lm = lm = _skeleton(config)
        self._text: Any = lm.config.get_text_config()
        self._layers = layers_of(lm) or [lm]
        self.positions: int | None = getattr(self._text, "max_position_embeddings", None)
        self.parameters = _count(lm.parameters())
        self.trained = _count(parameter for parameter in lm.parameters() if parameter.requires_grad)

    def state(self, ranks: int) -> float:
        """Masters, gradients and moments of one rank, wherever they are kept."""
        size = self._config.actor.fsdp_config.fsdp_size
        frozen = (self.parameters - self.trained) * (self._width if self._config.model.lora_rank else _MASTER)
        return (frozen + self.trained * (_MASTER + _GRADIENT + _MOMENTS)) / (size if 0 < size < ranks else ranks)

    def trainer(self, ranks: int, *, holds_state: bool) -> Need:
        """For a micro-batch, which is at least one whole context."""
        actor, model = self._config.actor, self._config.model
        in_layers = [_count(layer.parameters()) for layer in self._layers]
        # The embeddings and the head stay gathered, beside the layer that runs and the next. Each has a gradient.
        gathered = self.parameters - sum(in_layers) + 2 * max(in_layers)
        fixed = holds_state * self.state(ranks) + gathered * (self._width + _GRADIENT * (not model.lora_rank))
        recomputes = model.enable_gradient_checkpointing or model.enable_activation_offload
        inputs = len(self._layers) * self._text.hidden_size * self._width * (not model.enable_activation_offload)
        per_token = inputs + 1.5 * self._layer_bytes() if recomputes else len(self._layers) * self._layer_bytes()
        tile = (model.mlp_tile_tokens or 0) * self._mlp_bytes()
        logits = _LOGIT_COPIES * actor.logits_chunk_mb * 2**20
        return Need(fixed + tile + logits, per_token / actor.ulysses_sequence_parallel_size)

    def engine(self) -> Need:
        """Layers with a window or a recurrent state count as if they kept every token, or none."""
        kinds = getattr(self._text, "layer_types", None) or [""] * len(self._layers)
        cache = 2 * self._attention_widths()[1] * sum(kind != "linear_attention" for kind in kinds)
        share = self._width / self._config.rollout.tensor_model_parallel_size
        return Need(self.parameters * share, cache * share)

    def _layer_bytes(self) -> float:
        """What a layer saves of a token for its backward pass: two norms, attention, and the MLP."""
        queries, keys = self._attention_widths()
        norms = 2 * (4 + 2 * self._width) * self._text.hidden_size
        if any(name.endswith("q_norm") for name, _ in self._layers[-1].named_modules()):
            norms += (4 + self._width) * (queries + keys)
        mlp = 0 if self._config.model.mlp_tile_tokens and not count_experts(self._lm.config) else self._mlp_bytes()
        return float(norms + 2 * (queries + keys) * self._width + mlp)

    def _mlp_bytes(self) -> int:
        text = self._text
        inner = getattr(text, "intermediate_size", None) or 4 * text.hidden_size
        if count_experts(self._lm.config):  # each chosen expert also gets a copy of the token, and returns one
            inner = getattr(text, "moe_intermediate_size", None) or inner
            return int(getattr(text, "num_experts_per_tok", 2) * (4 * inner + 2 * text.hidden_size) * self._width)
        return int(4 * (max(inner) if isinstance(inner, list) else inner) * self._width)

    def _attention_widths(self) -> tuple[int, int]:
        """Of a token's queries, and of its keys."""
        if not (heads := getattr(self._text, "num_attention_heads", 0)):
            return self._text.hidden_size, 0
        size = getattr(self._text, "head_dim", None) or self._text.hidden_size // heads
        return heads * size, (getattr(self._text, "num_key_value_heads", None) or heads) * size


def _skeleton(config: Config) -> CausalLM:
    lm = build_skeleton(config.model, torch.float32)
    if config.actor.freeze_router:
        freeze_routers(lm)
    freeze_vision(lm)
    if config.model.lora_rank:
        with torch.device("meta"):
            add_adapters(lm, config.model)
    return lm


def _count(parameters: Iterable[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters)
