"""LoRA through peft. Engines and exports get W + (α/r)·B·A, so neither needs to know of adapters."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from verl_lite.config.schema import ModelConfig
from verl_lite.errors import UsageError
from verl_lite.modeling.experts import routers_of
from verl_lite.modeling.layers import layers_of
from verl_lite.modeling.loading import CausalLM

_ALL = "all-linear"
_FACTORS = ".lora_A.default.weight", ".lora_B.default.weight"


def targets_of(lm: CausalLM, config: ModelConfig) -> list[str]:
    """Linear maps of the decoder layers. A router is never one, and fused experts are no nn.Linear."""
    routers = {module for router in routers_of(lm).values() for module in router.modules()}
    inside = {module for layer in layers_of(lm) for module in layer.modules()} - routers
    linear = [name for name, module in lm.named_modules() if module in inside and isinstance(module, nn.Linear)]
    found = {own: [n for n in linear if own == _ALL or f".{n}".endswith(f".{own}")] for own in config.target_modules}
    for own, names in found.items():
        if not names:
            choices = ", ".join(sorted({name.rpartition(".")[2] for name in linear})) or "none"
            raise UsageError(f"model.target_modules: {own} is no linear map of the model's layers. They have {choices}")
    return sorted({name for names in found.values() for name in names})


def add_adapters(lm: CausalLM, config: ModelConfig) -> None:
    """They are all that is trained, and stay in fp32 whatever the base is in."""
    from peft import LoraConfig, inject_adapter_in_model  # it takes a second

    settings = LoraConfig(r=config.lora_rank, lora_alpha=config.lora_alpha, target_modules=targets_of(lm, config))
    inject_adapter_in_model(settings, lm)
    for name, parameter in lm.named_parameters():
        parameter.requires_grad_(is_adapter(name))
        parameter.data = parameter.data.float() if is_adapter(name) else parameter.data
    lm.eval()


@contextlib.contextmanager
def adapters_off(lm: CausalLM) -> Iterator[None]:
    """peft's own switch also sets requires_grad, which FSDP must not see change."""
    layers: list[Any] = [module for module in lm.modules() if hasattr(module, "lora_A")]
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


def is_adapter(name: str) -> bool:
    return name.endswith(_FACTORS)


def factors_of(name: str) -> tuple[str, str]:
    """The names that A and B of the weight `name` have, if it has any."""
    a, b = (name.removesuffix(".weight") + suffix for suffix in _FACTORS)
    return a, b


def merged(weight: Tensor, name: str, read: Callable[[str], Tensor], scale: float) -> Tensor:
    """The sum is taken in fp32, and rounded once."""
    a, b = (read(factor).float() for factor in factors_of(name))
    return torch.addmm(weight.float(), b, a, alpha=scale).to(weight.dtype)
