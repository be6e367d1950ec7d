"""Measures the activations of a model's layers by running one layer of each kind on fake tensors.

A formula would have to know each architecture. A trace needs only config.json, and takes about a second.
"""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from verl_lite.models.attention import is_packable
from verl_lite.models.layers import layers_of
from verl_lite.models.loading import CausalLM
from verl_lite.preflight.memory.live_bytes import LiveBytes
from verl_lite.preflight.memory.stand_ins import StandInLayout


@dataclass(frozen=True)
class LayerTrace:
    """The bytes that one layer takes for one input."""

    saved: float  # between its forward and its backward pass, with its output
    peak: float  # at the fullest moment of both passes, with the gradients of its weights


def trace_layers(lm: CausalLM, rows: int, width: int) -> list[LayerTrace]:
    """Return a trace for each layer, on `rows` rows of `width` tokens. The model must have fake weights."""
    layers = layers_of(lm) or [lm.base_model]
    traces: list[LayerTrace] = []
    seen: dict[Hashable, tuple[LayerTrace, Any]] = {}

    def traced(kind: Hashable, layer: nn.Module, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Stand in for a layer's forward pass. Layers whose weights have the same shapes are traced only once."""
        if kind not in seen:
            seen[kind] = _trace(layer, forward, arguments, keywords)
        trace, output = seen[kind]
        traces.append(trace)
        return output

    inputs: dict[str, Any] = {"input_ids": torch.zeros(rows, width, dtype=torch.long)}
    if is_packable(lm.config):
        inputs["layout"] = StandInLayout()
    forwards = [layer.forward for layer in layers]
    try:
        for layer in layers:
            kind = tuple((name, tensor.shape) for name, tensor in layer.state_dict().items())
            layer.forward = functools.partial(traced, kind, layer, layer.forward)
        with torch.no_grad():
            lm(**inputs, use_cache=False)
    finally:
        for layer, forward in zip(layers, forwards, strict=True):
            layer.forward = forward
    return traces


def _trace(layer: nn.Module, forward: Callable[..., Any], arguments: Any, keywords: Any) -> tuple[LayerTrace, Any]:
    """Run one layer forward and backward, and return its trace and its output."""
    if arguments and arguments[0].is_floating_point():
        arguments = (arguments[0].detach().requires_grad_(), *arguments[1:])
    with torch.enable_grad(), LiveBytes() as live:
        output = forward(*arguments, **keywords)
        saved = live.now
        hidden = tree_leaves(output)[0]
        hidden.backward(torch.empty_like(hidden))
    layer.zero_grad()
    return LayerTrace(saved, live.peak), output
