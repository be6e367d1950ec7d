"""Shards a model with FSDP2 and fills it from the checkpoint."""

from collections.abc import Iterable
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from verl_lite.core.errors import UsageError
from verl_lite.learner.expert_parallel import split_experts
from verl_lite.learner.meshes import Meshes
from verl_lite.learner.policy import Policy
from verl_lite.learner.voting import vote_before_collectives
from verl_lite.models.experts import experts_of
from verl_lite.models.layers import layers_of
from verl_lite.models.loading import CausalLM, compute_dtype

AnyTensor = TypeVar("AnyTensor", bound=torch.Tensor)


def compile_policy(policy: Policy) -> None:
    """Compile each layer and the head separately, so that layers share one compilation and FSDP's hooks stay out."""
    for layer in layers_of(policy.lm):
        layer.forward = torch.compile(layer.forward, dynamic=True)
    policy.score = torch.compile(policy.score, dynamic=True)  # type: ignore[method-assign]


def shard(root: nn.Module, lm: CausalLM, meshes: Meshes, device: torch.device, *, offload: bool) -> None:
    """Make each layer one FSDP unit. The embeddings and the head stay in the root's, which keeps them tied.

    Under expert parallelism, a rank's share of a layer's experts is a unit of its own, among the ranks that have it.
    """
    precision = MixedPrecisionPolicy(compute_dtype(device), reduce_dtype=torch.float32, cast_forward_inputs=False)
    offloading = CPUOffloadPolicy(pin_memory=device.type == "cuda") if offload else OffloadPolicy()

    def make_unit(module: nn.Module, mesh: DeviceMesh) -> None:
        unit = fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=offloading)
        vote_before_collectives(unit, shard_count=mesh.shape[-1])

    if meshes.expert and meshes.expert_fsdp:
        for experts in experts_of(lm).values():
            split_experts(experts, meshes.expert)
            make_unit(experts, meshes.expert_fsdp)
    for module in [*layers_of(lm), root]:
        make_unit(module, meshes.fsdp)


def by_mesh(tensors: Iterable[AnyTensor]) -> list[list[AnyTensor]]:
    """Group sharded tensors by their mesh, since one operation cannot take both the split experts and the rest."""
    groups: dict[DeviceMesh, list[AnyTensor]] = {}
    for tensor in tensors:
        groups.setdefault(cast(DTensor, tensor).device_mesh, []).append(tensor)
    return list(groups.values())


@torch.no_grad()
def load_shards(lm: CausalLM, source: CausalLM | None, device: torch.device, *, offload: bool) -> None:
    """Allocate the shards of `lm`, and fill them from the unsharded model `source`.

    Only rank 0 has the source, in CPU memory. It deals the tensors out one at a time, so no device holds them all.
    """
    # These say how transformers renamed and fused the checkpoint's tensors. Sending them to vLLM has to undo that.
    conversions = [getattr(source, "_weight_conversions", None)]
    dist.broadcast_object_list(conversions, src=0)
    lm._weight_conversions = conversions[0]
    lm.to_empty(device="cpu" if offload else device)
    for name, parameter in lm.named_parameters():
        assert isinstance(parameter, DTensor)
        full = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
        if source is not None:
            full.copy_(source.get_parameter(name))
        local_shard = distribute_tensor(full, parameter.device_mesh, parameter.placements).to_local()
        parameter.to_local().copy_(local_shard)
    if source is not None:
        _check_ties(lm, source)
    for name, buffer in lm.named_buffers():
        buffer.data = buffer.to(device)
        if source is not None:
            buffer.copy_(source.get_buffer(name))
        dist.broadcast(buffer, src=0)


def _check_ties(lm: CausalLM, source: CausalLM) -> None:
    """Raise UsageError if loading has untied tensors that the config ties, since the shards would lose one of them."""
    untied = dict(source.named_parameters()).keys() - dict(lm.named_parameters()).keys()
    if untied:
        raise UsageError(
            f"model.path: config.json ties {', '.join(sorted(untied))} to another tensor, but the checkpoint "
            "holds different values for it. Set tie_word_embeddings to false there"
        )
