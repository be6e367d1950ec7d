"""Finds the routers of a mixture of experts."""

import re
from typing import Any

from torch import nn

from verl_lite.errors import UsageError

_ROUTER_CLASS = re.compile(r"(Router|TopKGating)$")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def freeze_routers(model: Any) -> None:
    """A router is named so by its class, or is the `gate` or `router` beside a block's `experts`."""
    routers: list[nn.Module] = []
    for module in model.modules():
        children = dict(module.named_children())
        if _ROUTER_CLASS.search(type(module).__name__):
            routers.append(module)
        elif "experts" in children:
            routers += [children[name] for name in ("gate", "router") if name in children]
    config = model.config.get_text_config()
    has_experts = any(getattr(config, name, None) not in (None, 0, 1) for name in _EXPERT_COUNTS)
    if has_experts and not routers:
        raise UsageError(
            f"actor.freeze_router: the routers of this {config.model_type} model were not found. "
            "Set actor.freeze_router=false to train them with the rest"
        )
    for router in routers:
        router.requires_grad_(False)
