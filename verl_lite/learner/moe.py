"""What the trainer does to a mixture of experts (MoE): it freezes the routers, and measures the experts' load."""

import torch
import torch.distributed as dist
from torch import Tensor

from verl_lite.core.errors import UsageError
from verl_lite.learner.tally import Tally
from verl_lite.models.experts import count_experts, routers_of
from verl_lite.models.loading import CausalLM
from verl_lite.models.routing import Routing

_COLD_SHARE = 0.1  # of the mean load


def freeze_routers(model: CausalLM) -> None:
    """Keep the routers from being trained, since under RL they drift until a few experts get most of the tokens."""
    routers = routers_of(model)
    if count_experts(model.config) and not routers:
        raise UsageError(
            f"actor.freeze_router: the routers of this {model.config.model_type} model were not found. "
            "Set actor.freeze_router=false to train them with the rest"
        )
    for router in routers.values():
        router.requires_grad_(False)


class ExpertLoad:
    """Counts how many tokens each expert of each layer receives."""

    def __init__(self, routing: Routing) -> None:
        self._routing = routing
        self.counts = Tally[int]({})

    def add(self, places: Tensor) -> None:
        """Count the experts that the latest forward pass chose for the inputs at these indices."""
        for layer, used in self._routing.used.items():
            counts = used.new_zeros(self._routing.n_experts)
            chosen = used[places].flatten()
            counts.index_add_(0, chosen, torch.ones_like(chosen))
            self.counts.add(layer, counts)

    def take_metrics(self) -> dict[str, float]:
        """Return how evenly the experts were used on all ranks since the last call. Every rank must call this.

        An expert's load is its count of tokens over the mean count in its layer. Each layer gets the loads' standard
        deviation (load_cv), their maximum (peak_load), and the share of experts with a load below 0.1 (cold_share).
        """
        counts_by_layer = self.counts.totals
        self.counts = Tally({})
        if not counts_by_layer:
            return {}
        counts = torch.stack(list(counts_by_layer.values()))  # [layers, experts]
        dist.all_reduce(counts)
        load = counts.double() / counts.double().mean(1, keepdim=True)
        statistics = {
            "load_cv": load.std(1, correction=0),
            "peak_load": load.amax(1),
            "cold_share": (load < _COLD_SHARE).double().mean(1),
        }
        metrics: dict[str, float] = {}
        for name, values in statistics.items():
            metrics[f"moe/{name}/mean"] = values.mean().item()
            metrics[f"moe/{name}/max"] = values.max().item()
            for layer, value in zip(counts_by_layer, values.tolist(), strict=True):
                metrics[f"moe/{name}/layer_{layer}"] = value
        return metrics
