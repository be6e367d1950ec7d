"""Makes the trainer compute with experts that are rounded to MXFP4, while their master weights stay exact.

Before a pass over a batch, each rank rounds its shard once, and FSDP gathers from that copy until the pass ends. The
gradient goes to the masters as always, which makes it a straight-through estimator.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from verl_lite.algo.mxfp4 import round_to_mxfp4
from verl_lite.core.errors import UsageError
from verl_lite.models.experts import experts_of, matrices_of
from verl_lite.models.loading import CausalLM, compute_dtype


def matrices_to_round(lm: CausalLM) -> dict[str, int]:
    """Return the name of each tensor that actor.expert_format rounds, with the index of its input dimension."""
    experts_by_name = experts_of(lm)
    if not experts_by_name:
        raise UsageError(f"actor.expert_format: the experts of this {lm.config.model_type} model were not found")
    return {
        f"{name}.{tensor_name}": dimension
        for name, experts in experts_by_name.items()
        for tensor_name, dimension in matrices_of(experts).items()
    }


@contextlib.contextmanager
def gathering_rounded(root: Any, input_dims: dict[Tensor, int], device: torch.device) -> Iterator[None]:
    """Inside this block, the FSDP module `root` gathers rounded copies of the parameters in `input_dims`.

    FSDP has no public way to do that for plain parameters, so this uses private attributes of torch 2.11 to 2.13.
    """
    if not input_dims:
        yield
        return
    root_state = root._get_fsdp_state()
    root_state._lazy_init()  # Left to the first forward pass, it would point FSDP at the masters again.
    groups = [state._fsdp_param_group for state in root_state._state_ctx.all_states if state._fsdp_param_group]
    records = [record for group in groups for record in group.fsdp_params if record.sharded_param in input_dims]
    masters = [record._sharded_param_data for record in records]
    try:
        for record, master in zip(records, masters, strict=True):
            shard = master.view(record.padded_sharded_param_size)
            record._sharded_param_data = _round_shard(shard, input_dims[record.sharded_param], device).flatten()
        yield
    finally:
        for record, master in zip(records, masters, strict=True):
            record._sharded_param_data = master


def _round_shard(shard: Tensor, dimension: int, device: torch.device) -> Tensor:
    """Return the rounded shard in the dtype of the passes. It stays on the host if the shard is offloaded there."""
    rounded = round_to_mxfp4(shard.to(device).to(compute_dtype(device)), dimension)
    if shard.device == rounded.device:
        return rounded
    return torch.empty_like(rounded, device=shard.device, pin_memory=True).copy_(rounded)
