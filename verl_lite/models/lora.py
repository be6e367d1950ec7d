"""Low-rank adaptation (LoRA) through peft.

A frozen weight W of the shape [out, in] acts as W + (α/r)·B·A. Only the factors A [r, in] and B [out, r] are trained.
"""

import contextlib
import logging
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from verl_lite.config.keys import enclosing_keys
from verl_lite.config.schema import ADAPTER_WEIGHTS, ModelConfig
from verl_lite.core.errors import UsageError
from verl_lite.models.experts import experts_of, modules_of_routers
from verl_lite.models.layers import layers_of
from verl_lite.models.loading import CausalLM
from verl_lite.models.nf4 import Linear4bit

log = logging.getLogger(__name__)
_ALL_LINEAR = "all-linear"
_A_SUFFIX = ".lora_A.default.weight"
_B_SUFFIX = ".lora_B.default.weight"


def linear_maps_of(lm: CausalLM) -> list[str]:
    """Return the names of the nn.Linear modules in the decoder layers. That leaves out routers and fused experts."""
    in_layers = {module for layer in layers_of(lm) for module in layer.modules()}
    eligible = in_layers - modules_of_routers(lm)
    return [name for name, module in lm.named_modules() if module in eligible and isinstance(module, nn.Linear)]


def targets_of(lm: CausalLM, config: ModelConfig) -> list[str]:
    """Return the names of the linear maps that get adapters, which model.target_modules gives by their endings."""
    linear = linear_maps_of(lm)
    targets: set[str] = set()
    for wanted in config.target_modules:
        matches = [name for name in linear if wanted == _ALL_LINEAR or f".{name}".endswith(f".{wanted}")]
        if not matches:
            choices = ", ".join(sorted({name.rpartition(".")[2] for name in linear})) or "none"
            raise UsageError(
                f"model.target_modules: {wanted} is no linear map of the model's layers. They have {choices}"
            )
        targets.update(matches)
    for unwanted in config.exclude_modules:
        # All modules count, since a name for the vision tower is no mistake, though that never gets adapters.
        excluded = {name for name, _ in lm.named_modules() if _is_named_by(name, unwanted)}
        if not excluded:
            raise UsageError(f"model.exclude_modules: {unwanted} names no module of the model")
        targets = {name for name in targets if excluded.isdisjoint(enclosing_keys(name))}
    if not targets:
        raise UsageError("model.exclude_modules leaves no linear map for an adapter")
    return sorted(targets)


def _is_named_by(name: str, pattern: str) -> bool:
    try:
        return f".{name}".endswith(f".{pattern}") or bool(re.fullmatch(pattern, name))
    except re.error as error:
        raise UsageError(f"model.exclude_modules: {pattern} is not a regular expression: {error}") from error


def quantizable_maps_of(lm: CausalLM) -> list[str]:
    """Return the names of the linear maps that model.load_in_4bit keeps in NF4, in a model that has no adapters yet.

    A subclass of nn.Linear with a forward pass of its own computes something else, so it cannot be replaced.
    """
    names = [name for name in linear_maps_of(lm) if type(lm.get_submodule(name)).forward is nn.Linear.forward]
    if not names:
        raise UsageError(f"model.load_in_4bit: the layers of {lm.config.model_type} have no plain nn.Linear")
    return names


def add_adapters(lm: CausalLM, config: ModelConfig) -> None:
    """Add the adapters and freeze the rest, which model.load_in_4bit also quantises.

    The adapters stay in fp32 whatever the base is in.
    """
    from peft import LoraConfig, inject_adapter_in_model  # Importing it takes a second.

    targets = targets_of(lm, config)
    to_quantize = quantizable_maps_of(lm) if config.load_in_4bit else []
    settings = LoraConfig(r=config.lora_rank, lora_alpha=config.lora_alpha, target_modules=targets)
    inject_adapter_in_model(settings, lm)
    # This comes second because peft wraps only the classes that it knows. Afterwards it just calls what it wrapped.
    for name in to_quantize:
        path = f"{name}.base_layer" if name in targets else name
        lm.set_submodule(path, Linear4bit(lm.get_submodule(path)))
    has_weights = lm.device.type != "meta"  # It is true on one rank only, so the warning appears once.
    if to_quantize and has_weights and experts_of(lm):
        log.warning("model.load_in_4bit does not quantise this model's fused experts, which keep their full size.")
    for name, parameter in lm.named_parameters():
        parameter.requires_grad_(is_adapter(name))
        if is_adapter(name):
            parameter.data = parameter.data.float()
    if config.lora_adapter_path and has_weights:
        _load_adapters(lm, config.lora_adapter_path)
    lm.eval()


def _load_adapters(lm: CausalLM, folder: str) -> None:
    saved = load_file(os.path.join(folder, ADAPTER_WEIGHTS))
    for name, parameter in lm.named_parameters():
        if is_adapter(name):
            tensor = saved.get(name_in_peft_file(name))
            if tensor is None or tensor.shape != parameter.shape:
                raise UsageError(f"model.lora_adapter_path has no {name} of the shape {list(parameter.shape)}")
            parameter.data.copy_(tensor)


def name_in_peft_file(name: str) -> str:
    """peft saves a factor under the prefix of its wrappers, and without the adapter's name."""
    return f"base_model.model.{name.replace('.default.', '.')}"


@contextlib.contextmanager
def adapters_off(lm: CausalLM) -> Iterator[None]:
    """Compute with the base model alone. peft's switch for this also sets requires_grad, which must stay under FSDP."""
    layers: list[Any] = [module for module in lm.modules() if hasattr(module, "lora_A")]
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


def is_adapter(name: str) -> bool:
    """Return whether the parameter of this name is a factor of an adapter."""
    return name.endswith((_A_SUFFIX, _B_SUFFIX))


def factors_of(name: str) -> tuple[str, str]:
    """Return the names that the factors A and B of the weight `name` have, if that weight has an adapter."""
    module_name = name.removesuffix(".weight")
    return module_name + _A_SUFFIX, module_name + _B_SUFFIX


def merged(weight: Tensor, name: str, read: Callable[[str], Tensor], scale: float) -> Tensor:
    """Return W + scale·B·A, summed in fp32 and rounded once. `read` returns a factor by its name."""
    a, b = (read(factor).float() for factor in factors_of(name))
    return torch.addmm(weight.float(), b, a, alpha=scale).to(weight.dtype)
