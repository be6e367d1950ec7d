"""Decides which process of which pool goes on which device.

Under `trainer.placement=colocated` every pool uses every GPU, in turns. Under `split` the trainer and the engines have
GPUs of their own, and work at the same time.
"""

import math
from dataclasses import dataclass, field, replace

from verl_lite.algo.method import Method
from verl_lite.config.parallel import ParallelSizes
from verl_lite.config.schema import Config, RolloutConfig
from verl_lite.core.errors import UsageError


@dataclass(frozen=True)
class DeviceSlot:
    """The place of one process."""

    node: int
    gpus: tuple[int, ...] = ()  # indices among the GPUs that the run holds on the node


@dataclass(frozen=True)
class DeviceLayout:
    """The slot of each process of each pool. A pool that the run does not need has none."""

    nnodes: int
    gpus_per_node: int
    actor: list[DeviceSlot]
    rollout: list[DeviceSlot]
    reference: list[DeviceSlot]
    critic: list[DeviceSlot] = field(default_factory=list)

    @property
    def on_gpu(self) -> bool:
        return self.gpus_per_node > 0

    def describe(self, placement: str, engine: str) -> str:
        """Return a sentence that gives the hardware and the size of each pool."""
        engine_name = engine.rpartition(":")[2]  # A plug-in is named without its file.
        pools = {
            "trainer rank": self.actor,
            f"{engine_name} replica": self.rollout,
            "critic rank": self.critic,
            "reference rank": self.reference,
        }
        counts = ", ".join(f"{len(slots)} {name}(s)" for name, slots in pools.items() if slots)
        hardware = f"{self.nnodes} × {self.gpus_per_node} GPUs" if self.on_gpu else "CPU"
        return f"{hardware}, {placement}: {counts}."


def count_gpus_per_node(config: Config, gpus_of_nodes: list[int]) -> int:
    """Return how many GPUs the run takes on each of its nodes. `gpus_of_nodes` has those of the cluster's nodes."""
    nnodes = config.trainer.nnodes
    per_node = config.trainer.n_gpus_per_node
    if per_node is None:
        largest = sorted((gpus for gpus in gpus_of_nodes if gpus), reverse=True)[:nnodes]
        per_node = largest[-1] if largest else 0
    if sum(gpus >= per_node for gpus in gpus_of_nodes) < nnodes:
        raise UsageError(
            f"trainer.nnodes={nnodes} and trainer.n_gpus_per_node={per_node} want {nnodes * per_node} GPUs on "
            f"{nnodes} node(s); available are {sum(gpus_of_nodes)} GPUs on {len(gpus_of_nodes)} node(s)"
        )
    return per_node


def plan_layout(config: Config, gpus_of_nodes: list[int]) -> DeviceLayout:
    """Return the layout on a cluster whose nodes have these numbers of GPUs. Raises UsageError if there is none."""
    nnodes = config.trainer.nnodes
    per_node = count_gpus_per_node(config, gpus_of_nodes)
    layout = _on_gpus(config, nnodes, per_node) if per_node else _on_cpus(config, nnodes)
    method = Method(config)
    layout = replace(
        layout,
        rollout=layout.rollout if method.needs_engines else [],
        reference=layout.reference if method.needs_reference_pool else [],
        critic=layout.actor if method.needs_critic else [],
    )
    for pool, slots in {"actor": layout.actor, "ref": layout.reference}.items():
        if slots:
            ParallelSizes.of(config.actor, len(slots), pool)  # It refuses ranks that do not divide into whole groups.
    return layout


def _on_cpus(config: Config, nnodes: int) -> DeviceLayout:
    """Without GPUs, a device is a process, and the processes are dealt out to the nodes in turn."""
    actor_ranks = config.actor.n_devices or 1
    reference_ranks = config.ref.n_devices or math.lcm(
        config.actor.context_parallel_size, config.actor.expert_parallel_size
    )
    replicas = _count_replicas(config.rollout, config.rollout.n_devices or config.rollout.tensor_model_parallel_size)
    first_replica = actor_ranks if config.trainer.placement == "split" else 0
    return DeviceLayout(
        nnodes,
        gpus_per_node=0,
        actor=[DeviceSlot(rank % nnodes) for rank in range(actor_ranks)],
        rollout=[DeviceSlot((first_replica + replica) % nnodes) for replica in range(replicas)],
        reference=[DeviceSlot(rank % nnodes) for rank in range(reference_ranks)],
    )


def _on_gpus(config: Config, nnodes: int, per_node: int) -> DeviceLayout:
    """Number the GPUs across the nodes. The actor takes the first, the reference the next, and the engines the last."""
    total = nnodes * per_node
    replica_gpus = config.rollout.tensor_model_parallel_size
    if per_node % replica_gpus:
        raise UsageError(
            f"rollout.tensor_model_parallel_size={replica_gpus} must divide the {per_node} GPUs of a node, "
            "since a replica stays on one node"
        )

    def slots(first_gpu: int, count: int, gpus_each: int = 1) -> list[DeviceSlot]:
        starts = range(first_gpu, first_gpu + count * gpus_each, gpus_each)
        places = [divmod(start, per_node) for start in starts]
        return [DeviceSlot(node, tuple(range(gpu, gpu + gpus_each))) for node, gpu in places]

    if config.trainer.placement == "colocated":
        wanted = {"actor": config.actor.n_devices, "rollout": config.rollout.n_devices, "ref": config.ref.n_devices}
        for pool, count in wanted.items():
            if count not in (None, total):
                raise UsageError(f"{pool}.n_devices={count} needs trainer.placement=split; colocated uses all {total}")
        actor_gpus = rollout_gpus = total
        reference_gpus = 0
    else:
        actor_gpus, rollout_gpus, reference_gpus = _divide_gpus(config, total)

    actor = slots(0, actor_gpus)
    reference = slots(actor_gpus, reference_gpus) if reference_gpus else actor
    rollout = slots(total - rollout_gpus, _count_replicas(config.rollout, rollout_gpus), replica_gpus)
    return DeviceLayout(nnodes, per_node, actor=actor, rollout=rollout, reference=reference)


def _divide_gpus(config: Config, total: int) -> tuple[int, int, int]:
    """Return the GPUs of the actor, the rollout and the reference under split. A reference with 0 uses the actor's."""
    reference_gpus = config.ref.n_devices or 0
    remaining = total - reference_gpus
    offered_to_rollout = remaining - config.actor.n_devices if config.actor.n_devices else remaining // 2
    replica_gpus = config.rollout.tensor_model_parallel_size
    rollout_gpus = config.rollout.n_devices or max(1, offered_to_rollout // replica_gpus) * replica_gpus
    actor_gpus = config.actor.n_devices or max(1, remaining - rollout_gpus)
    wanted = actor_gpus + rollout_gpus + reference_gpus
    if wanted != total:
        raise UsageError(
            f"trainer.placement=split wants {wanted} GPUs (actor.n_devices {actor_gpus}, rollout.n_devices "
            f"{rollout_gpus}, ref.n_devices {reference_gpus}); available are {total} "
            "(trainer.nnodes × trainer.n_gpus_per_node)"
        )
    return actor_gpus, rollout_gpus, reference_gpus


def _count_replicas(rollout: RolloutConfig, devices: int) -> int:
    width = rollout.tensor_model_parallel_size
    if devices % width:
        raise UsageError(f"rollout.tensor_model_parallel_size={width} must divide rollout.n_devices={devices}")
    return devices // width
