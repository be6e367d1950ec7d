"""Sends weights from the trainer's ranks to the replicas in buckets, bypassing the controller and any disk.

This code runs in the ranks. pools/weight_sync.py decides when.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ray
import torch.distributed as dist
from ray.exceptions import RayActorError

from verl_lite.cluster.handle import RemoteResult, WorkerHandle, shared_argument
from verl_lite.cluster.workers.replica import Replica
from verl_lite.learner.model import ShardedModel
from verl_lite.learner.outgoing import OutgoingWeights
from verl_lite.models.state import Bucket, into_buckets, into_one_bucket
from verl_lite.rollout.protocol import EngineName, Transport


@dataclass(frozen=True)
class Receivers:
    """The replicas as the trainer sees them.

    The first four methods are the interface by which vLLM's trainer-side backends drive an update.
    """

    replicas: list[WorkerHandle[Replica]]
    engine: EngineName
    transport: Transport
    devices_per_replica: int
    bucket_bytes: int
    takes_images: bool = False
    dead_replicas: set[int] = field(default_factory=set)  # those that have missed some of the weights

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        calls = []
        for index, replica in enumerate(self.replicas):
            replica_info = dict(init_info)
            if "rank_offset" in init_info:  # Each replica numbers its devices from 0, so each needs another offset.
                replica_info["rank_offset"] += index * self.devices_per_replica
            calls.append(replica.submit(Replica.init_weight_transfer, replica_info))
        self.wait(calls)

    def start_weight_update(self) -> None:
        self.wait([replica.submit(Replica.start_weight_update) for replica in self.replicas])

    def update_weights(self, update_info: object) -> None:
        self.wait(self.start_loading(update_info))

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self.wait([replica.submit(Replica.finish_weight_update) for replica in self.replicas])

    def update_adapters(self, factors: Bucket) -> None:
        self.wait([replica.submit(Replica.update_adapters, factors) for replica in self.replicas])

    def start_loading(self, update: object) -> list[RemoteResult[None]]:
        """Give every replica some of the weights, without waiting for it to load them."""
        return [replica.submit(Replica.update_weights, update) for replica in self.replicas]

    def wait(self, calls: list[RemoteResult[None]]) -> None:
        """Wait for one call on each replica.

        Through the object store, the others get their weights though a replica dies. vLLM's backends cannot go on.
        """
        for index, call in enumerate(calls):
            try:
                call.get()
            except RayActorError:
                if self.transport != "object_store":
                    raise
                self.dead_replicas.add(index)


def choose_transport(engine: EngineName, *, on_gpu: bool, colocated: bool) -> Transport:
    """Return how weights reach the engines. Every engine but vLLM on a GPU, a user's too, uses the object store."""
    if engine == "vllm" and on_gpu:
        # NCCL cannot connect two processes on one GPU, and IPC cannot connect two GPUs.
        return "ipc" if colocated else "nccl"
    return "object_store"


def connect_sender(model: ShardedModel, receivers: Receivers) -> Callable[[], None]:
    """Return the function that sends the weights. Every rank must call both this and that function."""
    is_vllm = receivers.engine == "vllm"
    # Unless it gets images, vLLM loads the text decoder alone.
    weights = OutgoingWeights(model, checkpoint_names=is_vllm, with_tower=receivers.takes_images or not is_vllm)
    send_weights = _connect_transport(weights, receivers)
    if model.lora_scale:
        return _AdapterSender(weights, receivers, send_weights).send
    return send_weights


class _AdapterSender:
    """Sends the frozen base once, and the LoRA adapters at every sync.

    An engine starts from model.path, which is not the base under QLoRA, MXFP4 experts or trainer.init_from.
    A replaced replica makes the trainer connect again, so a new sender gives it the base.
    """

    def __init__(self, weights: OutgoingWeights, receivers: Receivers, send_base: Callable[[], None]) -> None:
        self._weights = weights
        self._receivers = receivers
        self._send_base = send_base
        self._has_sent_base = False

    def send(self) -> None:
        if not self._has_sent_base:
            self._send_base()
            self._has_sent_base = True
        factors = self._weights.adapters()
        if dist.get_rank() == 0:  # Adapters are small, so the object store serves under every transport.
            self._receivers.update_adapters(shared_argument(into_one_bucket(factors.items())))


def _connect_transport(weights: OutgoingWeights, receivers: Receivers) -> Callable[[], None]:
    if receivers.transport == "object_store":
        if dist.get_rank() == 0:
            receivers.init_weight_transfer_engine({})
        return lambda: _send_through_store(weights, receivers)

    from verl_lite.rollout.vllm_engine import sender  # It imports vLLM, which may not be installed.

    source = sender.TrainerWeightSource(weights.stream, weights.shapes())
    info = sender.init_info(
        receivers.transport,
        source,
        rank=dist.get_rank(),
        address=ray.util.get_node_ip_address(),
        engine_devices=len(receivers.replicas) * receivers.devices_per_replica,
        bucket_bytes=receivers.bucket_bytes,
    )
    return sender.connect(info, receivers, source)


def _send_through_store(weights: OutgoingWeights, receivers: Receivers) -> None:
    if dist.get_rank() != 0:
        for _ in weights.stream():  # The other ranks only take part in the gathers.
            pass
        return
    receivers.start_weight_update()
    loading: list[RemoteResult[None]] = []
    for bucket in into_buckets(weights.stream(), receivers.bucket_bytes):
        stored_bucket = shared_argument(bucket)  # Meanwhile the replicas load the previous bucket.
        receivers.wait(loading)
        loading = receivers.start_loading(stored_bucket)
    receivers.wait(loading)
    receivers.finish_weight_update()
