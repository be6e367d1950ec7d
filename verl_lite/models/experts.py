"""Finds the routers and the experts of a mixture of experts."""

import re
from typing import Any

from torch import nn

_ROUTER_CLASS = re.compile(r"(Router|TopKGating)$")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def count_experts(config: Any) -> int:
    """Return the number of experts in one layer, or 0 for a dense model. `config` is a transformers config."""
    text_config = config.get_text_config()
    for attribute in _EXPERT_COUNTS:
        count: int | list[int] = getattr(text_config, attribute, None) or 0
        if isinstance(count, list):  # It has a count for each layer.
            return max(count)
        if count > 1:
            return count
    return 0


def routers_of(model: nn.Module) -> dict[str, nn.Module]:
    """Return the routers by name. A router is known by its class, or is the `gate` or `router` beside `experts`."""
    modules = dict(model.named_modules())

    def is_router(name: str) -> bool:
        block, _, attribute = name.rpartition(".")
        is_beside_experts = attribute in ("gate", "router") and f"{block}.experts" in modules
        has_router_class = bool(_ROUTER_CLASS.search(type(modules[name]).__name__))
        return is_beside_experts or has_router_class

    return {name: module for name, module in modules.items() if is_router(name)}


def modules_of_routers(model: nn.Module) -> set[nn.Module]:
    """Return the routers and all modules inside them."""
    return {module for router in routers_of(model).values() for module in router.modules()}


def experts_of(model: nn.Module) -> dict[str, nn.Module]:
    """Return, by name, the modules that hold a layer's experts in fused tensors, as transformers' own models do."""
    return {name: module for name, module in model.named_modules() if name.endswith(".experts") and matrices_of(module)}


def experts_a_token(config: Any) -> int:
    """Return how many of a layer's experts each token goes to."""
    return getattr(config.get_text_config(), "num_experts_per_tok", None) or 2


def active_parameters(module: nn.Module, config: Any) -> float:
    """Return how many parameters of a model or of a layer a token is multiplied with."""
    total = sum(parameter.numel() for parameter in module.parameters())
    in_experts = sum(tensor.numel() for experts in experts_of(module).values() for tensor in experts.parameters())
    if not in_experts:
        return total
    return total - in_experts * (1 - experts_a_token(config) / count_experts(config))


def matrices_of(experts: nn.Module) -> dict[str, int]:
    """Return the name of each tensor that has a matrix for every expert, and the index of its input dimension."""
    dimension = -2 if getattr(experts, "is_transposed", False) else -1
    return {name: dimension for name, parameter in experts.named_parameters(recurse=False) if parameter.ndim == 3}


def layer_index(name: str) -> int:
    """Return the number of the layer that a module is in, such as 3 for model.layers.3.mlp."""
    return next(int(component) for component in name.split(".") if component.isdigit())
