"""Leaves the layout of the tokens in a stock model's linear-attention layers to the caller, as attention.py does.

transformers has no backends for these layers. They call two functions of their module, and pass the model's argument
`layout=` on to both. Those two are wrapped here, and do what they did before whenever there is no layout.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from verl_lite.core.errors import UsageError
from verl_lite.models.delta_rule import DeltaInputs

_LAYER_CLASS = "GatedDeltaNet"
_KERNEL_FUNCTIONS = (
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
)


class LinearAttentionLayout(Protocol):
    """Knows which tokens of a forward pass precede which. Tensors have the tokens of the whole pass as first index."""

    def convolve(self, tokens: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Apply `convolve` of delta_rule.py to each sequence."""

    def scan(self, inputs: DeltaInputs) -> Tensor:
        """Apply `delta_rule` of delta_rule.py to each sequence."""


def linear_attention_layers(model: nn.Module) -> list[Any]:
    """Return the modules that run the gated delta rule."""
    return [module for module in model.modules() if type(module).__name__.endswith(_LAYER_CLASS)]


def keep_kernels_off_the_cpu(model: nn.Module) -> None:
    """Make linear attention use plain torch for CPU tensors. transformers gives an installed GPU kernel any tensor."""
    for layer in linear_attention_layers(model):
        _wrap_functions(type(layer).__module__)


def hand_to_layouts(skeleton: nn.Module) -> None:
    """Make the linear attention of a model on the meta device obey `layout=`. Raise UsageError if it would not."""
    layers = linear_attention_layers(skeleton)
    if not layers:
        return
    layer = layers[0]
    _wrap_functions(type(layer).__module__)

    # A layer that went past the layout would let each packed row read the one before it, and raise no error.
    probe = _Probe()
    layer(hidden_states=layer.out_proj.weight.new_empty(1, 2, layer.hidden_size), layout=probe)
    if probe.calls != ["convolve", "scan"] or layer.activation != "silu":
        raise UsageError(
            f"model.path: {type(layer).__name__} of this version of transformers cannot keep packed rows apart. "
            "Install the version in requirements/constraints.txt"
        )


class _Probe:
    """A layout that computes nothing, and records which of its methods were called."""

    def __init__(self) -> None:
        self.calls: list[str] = []

    def convolve(self, tokens: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self.calls.append("convolve")
        return tokens

    def scan(self, inputs: DeltaInputs) -> Tensor:
        self.calls.append("scan")
        return inputs.value


@functools.cache
def _wrap_functions(module_name: str) -> None:
    functions = vars(sys.modules[module_name])
    for name in functions.keys() & _KERNEL_FUNCTIONS:
        functions[name] = _by_device(functions[name])
    takers: dict[str, Callable[..., Any]] = {"causal_conv1d_fn": _convolve, "torch_chunk_gated_delta_rule": _scan}
    for name, with_layout in takers.items():
        if name in functions:
            functions[name] = _choosing(functions[name], with_layout)


def _by_device(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that calls `stock` on a GPU, and elsewhere the torch function that `stock` wraps."""
    plain = inspect.unwrap(stock)
    parameters = inspect.signature(plain).parameters

    def choose(first: Tensor, *arguments: Any, **keywords: Any) -> Any:
        if first.is_cuda:
            return stock(first, *arguments, **keywords)
        return plain(first, *arguments, **{name: value for name, value in keywords.items() if name in parameters})

    return choose


def _choosing(stock: Callable[..., Any], with_layout: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that calls `with_layout` if it is given a layout, and else `stock`."""
    with_layout = torch.compiler.disable(with_layout)  # The layout is new in each call.

    def choose(*arguments: Any, **keywords: Any) -> Any:
        function = with_layout if "layout" in keywords else stock
        return function(*arguments, **keywords)

    return choose


def _convolve(
    channels_first: Tensor, weight: Tensor, bias: Tensor | None, *, layout: LinearAttentionLayout, **_: Any
) -> Tensor:
    """The input and the result are [batch, channels, tokens]."""
    tokens = channels_first.mT
    return layout.convolve(tokens.flatten(0, 1), weight, bias).view(tokens.shape).mT


def _scan(
    query: Tensor, key: Tensor, value: Tensor, *, g: Tensor, beta: Tensor, layout: LinearAttentionLayout, **_: Any
) -> tuple[Tensor, None]:
    """The inputs and the first result are [batch, tokens, heads, …]. The second stands for the final state."""
    inputs = DeltaInputs(*(tensor.flatten(0, 1) for tensor in (query, key, value, g, beta)))
    return layout.scan(inputs).view(value.shape), None
