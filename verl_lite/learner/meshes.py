"""torch's device meshes for the parallel dimensions of config/parallel.py."""

import logging

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from verl_lite.config.parallel import ParallelSizes

SHARD = "shard"  # the dimension of a mesh along which FSDP splits a tensor
_REPLICATE = "replicate"
_EXPERT = "expert"


class Meshes:
    """This rank's groups along each parallel dimension. Those of a dimension that is not used are None."""

    def __init__(self, sizes: ParallelSizes, device: torch.device) -> None:
        self.sizes = sizes
        copies = {_REPLICATE: sizes.replicate} if sizes.replicate > 1 else {}
        self.fsdp = _build_mesh(device, copies | {SHARD: sizes.shard})

        self.expert: DeviceMesh | None = None  # the ranks that split the experts
        self.expert_fsdp: DeviceMesh | None = None  # the ranks that compute with the same experts as this one
        if sizes.expert > 1:
            mesh = _build_mesh(device, copies | {SHARD: sizes.expert_shard, _EXPERT: sizes.expert})
            # torch would advise on each rank that gathering a split expert takes two collectives, as is intended.
            logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
            self.expert = mesh[_EXPERT]
            self.expert_fsdp = mesh[(*copies, SHARD)]

        self.context: dist.ProcessGroup | None = None
        if sizes.context > 1:
            self.context, _ = dist.new_subgroups(sizes.context)


def _build_mesh(device: torch.device, sizes: dict[str, int]) -> DeviceMesh:
    return init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
