"""Expert parallelism: each rank of a group keeps some of a layer's experts, and the tokens travel to them.

Without it, FSDP gathers all experts on every rank for each micro-batch. The router and the experts' own code stay as
transformers has them. Its dispatch of tokens is not used, since a rank that ran out of memory in it would leave the
others waiting, and since its plans for some families need all ranks to have the same tokens.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from verl_lite.config import planned
from verl_lite.core.errors import UsageError
from verl_lite.learner.exchange import exchange
from verl_lite.models.experts import count_experts, experts_of
from verl_lite.models.loading import CausalLM

ExpertsForward = Callable[[Tensor, Tensor, Tensor], Tensor]


class Delivery(NamedTuple):
    """How the tokens of one call of a layer travel."""

    send: Callable[[Tensor], Tensor]  # It takes tokens that are sorted by expert, and returns those that arrive here.
    send_back: Callable[[Tensor], Tensor]
    own_experts: Tensor  # for each token that arrives, its expert, counted from this rank's first


def find_expert_obstacle(lm: CausalLM, size: int) -> str | None:
    """Return why the experts of this model cannot be split over `size` ranks. A dense model has nothing to split."""
    count = count_experts(lm.config)
    if size == 1 or not count:
        return None
    layers = experts_of(lm).values()
    # transformers gives this attribute to the experts that are called with tokens, expert ids and weights.
    if not layers or not all(hasattr(experts, "is_transposed") for experts in layers):
        return f"the experts of {lm.config.model_type} do not have transformers' usual interface"
    if count % size:
        return f"it must divide the model's {count} experts"
    return None


def require_splittable_experts(lm: CausalLM, size: int) -> None:
    """Raise UsageError if `find_expert_obstacle` finds one."""
    obstacle = find_expert_obstacle(lm, size)
    if obstacle:
        raise UsageError(f"{planned.EXPERT_PARALLEL}={size}: {obstacle}")


def split_experts(experts: Any, mesh: DeviceMesh) -> None:
    """Leave this rank its share of one layer's experts, and make the layer send each token to its experts' ranks."""
    for name, parameter in list(experts.named_parameters(recurse=False)):
        share = distribute_tensor(parameter.detach(), mesh, [Shard(0)], src_data_rank=None)
        setattr(experts, name, nn.Parameter(share, parameter.requires_grad))
    experts.num_experts //= mesh.size()
    forward = functools.partial(_run_with_local_weights, experts, experts.forward)
    announce = functools.partial(_announce, experts.num_experts, mesh.get_group())
    experts.forward = torch.compiler.disable(functools.partial(dispatch, forward, announce))


def dispatch(
    forward: ExpertsForward, announce: Callable[[Tensor], Delivery], hidden: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """Return the weighted sum of each token's experts' outputs, as [tokens, hidden].

    `chosen` and `weights` are [tokens, experts a token]. A token is sent once for each of its experts.
    """
    order = chosen.flatten().argsort(stable=True)  # Rank 0 has the first experts, so this also sorts by rank.
    delivery = announce(chosen.flatten())
    tokens = delivery.send(hidden[order // chosen.shape[1]])
    tokens = forward(tokens, delivery.own_experts[:, None], tokens.new_ones(len(tokens), 1))
    tokens = delivery.send_back(tokens)
    tokens = tokens.index_select(0, order.argsort()).unflatten(0, chosen.shape)
    output: Tensor = (tokens * weights[..., None]).sum(1).to(hidden.dtype)
    return output


def _announce(experts_a_rank: int, group: dist.ProcessGroup, chosen: Tensor) -> Delivery:
    """Tell each rank how many tokens each of its experts will get from this one."""
    ranks = group.size()
    sent = chosen.new_zeros(ranks * experts_a_rank).index_add_(0, chosen, torch.ones_like(chosen))
    sent = sent.view(ranks, experts_a_rank)
    received = exchange(sent, [1] * ranks, [1] * ranks, group)
    sent_counts, received_counts = torch.stack([sent, received]).sum(-1).tolist()
    own_experts = torch.arange(experts_a_rank, device=chosen.device).repeat(ranks)
    return Delivery(
        send=lambda tokens: exchange(tokens, sent_counts, received_counts, group),
        send_back=lambda tokens: exchange(tokens, received_counts, sent_counts, group),
        own_experts=own_experts.repeat_interleave(received.flatten(), output_size=sum(received_counts)),
    )


def _run_with_local_weights(
    experts: nn.Module, forward: ExpertsForward, tokens: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """Run the experts' own code on this rank's share of the experts."""
    if not len(tokens):
        # The weights must get a gradient all the same, or this rank would miss a collective of the backward pass.
        zeros = tokens.sum(0, keepdim=True)
        return _run_with_local_weights(experts, forward, zeros, chosen.new_zeros(1, 1), weights.new_ones(1, 1))[:0]

    parameters: dict[str, Any] = dict(experts.named_parameters(recurse=False))
    # An attribute hides the parameter of its name, so the experts' code sees plain tensors.
    vars(experts).update({name: parameter.to_local() for name, parameter in parameters.items()})
    try:
        return forward(tokens, chosen, weights)
    finally:
        for name in parameters:
            del vars(experts)[name]
