"""Shards a model with FSDP2 and fills it from the checkpoint."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.checkpoint import checkpoint

from verl_lite.config.schema import ModelConfig
from verl_lite.errors import UsageError
from verl_lite.modeling.loading import CausalLM, compute_dtype, load_model
from verl_lite.training.policy import Policy


def layers_of(lm: CausalLM) -> list[nn.Module]:
    """The outermost modules that transformers declares indivisible: the decoder layers."""
    layers: dict[str, nn.Module] = {}
    for name, module in lm.named_modules():
        # The class's own name, which sharding hides behind a subclass.
        is_layer = any(base.__name__ in (lm._no_split_modules or ()) for base in type(module).__mro__)
        if is_layer and name.rpartition(".")[2].isdigit() and not any(name.startswith(f"{n}.") for n in layers):
            layers[name] = module
    return list(layers.values())


def compile_policy(policy: Policy) -> None:
    """Each layer and the head by itself, so that all layers share one compilation and FSDP's hooks stay outside."""
    for layer in layers_of(policy.lm):
        layer.forward = torch.compile(layer.forward, dynamic=True)
    policy.score = torch.compile(policy.score, dynamic=True)  # type: ignore[method-assign]


def recompute_layers(lm: CausalLM) -> None:
    """transformers' own switch works only in training mode, which would also turn dropout on."""
    for layer in layers_of(lm):
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)


def shard(policy: Policy, device: torch.device, *, offload: bool) -> None:
    """The embeddings and the head stay in the root's unit, which keeps a tie between them."""
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    precision = MixedPrecisionPolicy(compute_dtype(device), reduce_dtype=torch.float32, cast_forward_inputs=False)
    offloading = CPUOffloadPolicy(pin_memory=device.type == "cuda") if offload else OffloadPolicy()
    for module in [*layers_of(policy.lm), policy]:
        fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=offloading)


@torch.no_grad()
def load_shards(lm: CausalLM, config: ModelConfig, device: torch.device, *, offload: bool) -> None:
    """Only rank 0 reads the checkpoint, into CPU memory; it deals the tensors out one at a time."""
    # Some buffers are computed in the model's dtype, and in fp32 they must not be rounded to the checkpoint's.
    dtype = torch.float32 if compute_dtype(device) == torch.float32 else "auto"
    source = load_model(config, dtype) if dist.get_rank() == 0 else None
    # How transformers renamed and fused this checkpoint's tensors, which sending them to vLLM has to undo.
    conversions = [getattr(source, "_weight_conversions", None)]
    dist.broadcast_object_list(conversions, src=0)
    lm._weight_conversions = conversions[0]
    lm.to_empty(device="cpu" if offload else device)
    for name, parameter in lm.named_parameters():
        assert isinstance(parameter, DTensor)
        full = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
        if source is not None:
            full.copy_(source.get_parameter(name))
        parameter.to_local().copy_(distribute_tensor(full, parameter.device_mesh, parameter.placements).to_local())
    if source is not None:
        _check_ties(lm, source)
    for name, buffer in lm.named_buffers():
        buffer.data = buffer.to(device)
        if source is not None:
            buffer.copy_(source.get_buffer(name))
        dist.broadcast(buffer, src=0)


def _check_ties(lm: CausalLM, source: CausalLM) -> None:
    if untied := dict(source.named_parameters()).keys() - dict(lm.named_parameters()).keys():
        raise UsageError(
            f"model.path: config.json ties {', '.join(sorted(untied))} to another tensor, but the checkpoint "
            "holds different values for it. Set tie_word_embeddings to false there"
        )
