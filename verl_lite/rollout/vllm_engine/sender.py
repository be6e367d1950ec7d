"""The trainer's side of vLLM's NCCL and CUDA IPC weight transfers."""

import math
from collections.abc import Callable, Iterator

from torch import Tensor
from vllm.distributed.weight_transfer import WeightTransferTrainerFactory
from vllm.distributed.weight_transfer.base import ParamMeta, TrainerInitInfo, VLLMWeightSyncClient, WeightSource
from vllm.distributed.weight_transfer.ipc_engine import IPCTrainerInitInfo
from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo
from vllm.utils.network_utils import get_open_port

from verl_lite.modeling.state import NamedTensors
from verl_lite.rollout.protocol import Transport


class Source(WeightSource):
    """`shapes` has meta tensors that match what `stream` yields, in order."""

    def __init__(self, stream: Callable[[], NamedTensors], shapes: NamedTensors) -> None:
        self._stream = stream
        self._metadata = [ParamMeta(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in shapes]
        self.largest_bytes = max(math.prod(meta.shape) * meta.dtype.itemsize for meta in self._metadata)

    def metadata(self) -> list[ParamMeta]:
        return self._metadata

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return iter(self._stream())


def init_info(
    transport: Transport, source: Source, *, rank: int, address: str, engine_devices: int, bucket_bytes: int
) -> TrainerInitInfo:
    size = max(bucket_bytes, source.largest_bytes)  # IPC refuses a tensor that is larger than its buffer
    if transport == "ipc":
        return IPCTrainerInitInfo(rank=rank, packed=True, packed_buffer_size_bytes=size)
    return NCCLTrainerInitInfo(
        rank=rank,
        master_address=address,
        master_port=get_open_port(),
        world_size=1 + engine_devices,
        packed=True,
        packed_buffer_size_bytes=size,
    )


def connect(info: TrainerInitInfo, client: VLLMWeightSyncClient, source: Source) -> Callable[[], None]:
    """Returns the function that sends the weights. Every rank calls both; rank 0 talks to the engines."""
    return WeightTransferTrainerFactory.trainer_init(info, client=client, source=source).send_weights
