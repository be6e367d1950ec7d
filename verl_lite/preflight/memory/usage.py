"""What one choice of settings takes of the fullest GPU in each phase of a step, and of the fullest node."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from verl_lite.config import planned
from verl_lite.config.schema import Config
from verl_lite.preflight.memory.engine import EngineMemory
from verl_lite.preflight.memory.hardware import GIB, Hardware, in_gib
from verl_lite.preflight.memory.job import PlannedJob
from verl_lite.preflight.memory.profile import BF16, FP32, ModelProfile
from verl_lite.preflight.memory.rank import RankMemory
from verl_lite.preflight.memory.settings import SharingSettings, UpdateSettings, as_values
from verl_lite.preflight.memory.traffic import Traffic
from verl_lite.schedule.layout import DeviceLayout, DeviceSlot

UPDATE = "the update"
_USABLE_HOST_SHARE = 0.95  # Above it, Ray kills workers.
_USABLE_SHARE = 0.94  # The rest goes to fragmentation.
_LARGEST_ENGINE_SHARE = 0.9
_CONTEXT_BYTES = 0.75 * GIB  # of CUDA in each process, and again of NCCL in a pool of several ranks
_HEAP_SLACK = 1.12  # On a CPU, the allocator keeps freed memory. Measured on a 350M model.
# The CPU memory of Python and its libraries in one process.
_PROCESS_BYTES_WITH_CUDA = 3 * GIB
_PROCESS_BYTES_WITHOUT_CUDA = 0.4 * GIB


@dataclass(frozen=True)
class Shortage:
    """A reason why some settings do not fit."""

    what: str
    needed: float
    available: float
    where: str

    def __str__(self) -> str:
        return f"{self.what} needs {in_gib(self.needed)} {self.where}, where there is room for {in_gib(self.available)}"


@dataclass(frozen=True)
class MemoryUsage:
    """The memory of a job under one choice of settings. All sizes are in bytes."""

    job: PlannedJob
    hardware: Hardware
    layout: DeviceLayout
    update: UpdateSettings
    sharing: SharingSettings

    @property
    def planned_values(self) -> dict[str, Any]:
        """The value of every planned key under these settings."""
        return as_values(self.update) | as_values(self.sharing) | {planned.ENGINE_SHARE: self.engine_share}

    @cached_property
    def shortages(self) -> list[Shortage]:
        """Each need that is larger than its room. The job fits if there are none."""
        needs = []
        if self.hardware.on_gpu:
            needs += [Shortage(what, size, self.gpu_room, "on a GPU") for what, size in self.phases.items()]
        if self.hardware.on_gpu and self.layout.rollout:
            needs.append(Shortage("an engine", self._engine.least, self._engine_bytes, "on a GPU"))
            if self._engine.users_share:
                what = f"{planned.ENGINE_SHARE}={self.engine_share:g}"
                asked = self.engine_share * self.hardware.whole_gpu_bytes
                # vLLM's own allocator does not fragment, so a user may give it all that is free.
                free = self._engine_room + 0.04 * self.hardware.gpu_bytes
                needs.append(Shortage(what, asked, free, "on a GPU"))
        if self.hardware.host_bytes:
            room = _USABLE_HOST_SHARE * self.hardware.host_bytes
            needs.append(Shortage("the run", self.host, room, "of a node's CPU memory"))
        return [need for need in needs if need.needed > need.available]

    @cached_property
    def gpu_room(self) -> float:
        """What a trainer's GPU has for tensors, after fragmentation and each process's CUDA context."""
        return _USABLE_SHARE * self.hardware.gpu_bytes - self._contexts - self._reward_models_on_gpu

    @cached_property
    def update_peak(self) -> float:
        """The tensors on a trainer's device during the actor's update, with those of the models that wait there."""
        return self.actor.update_peak + self._waiting(but=self.actor)

    @cached_property
    def phases(self) -> dict[str, float]:
        """The tensors on the fullest GPU in each phase but sampling, which takes what is left."""
        phases = {UPDATE: self.update_peak}
        if self._critic:
            phases["the critic's update"] = self._critic.update_peak + self._waiting(but=self._critic)
        for reference in self._references:
            if self._references_share:
                others = self._waiting(but=reference)
            else:
                others = sum(other.resident for other in self._references if other is not reference)
            phases[f"the frozen {reference.config.model.path}"] = reference.forward_peak + others
        if self.layout.rollout:
            engine = self._engine.weights + 2 * self._engine.sync_buffer if self._colocated else 0
            phases["the weight sync"] = self._waiting() + self._sender_bytes + engine
        return phases

    @cached_property
    def engine_share(self) -> float:
        """The value of rollout.gpu_memory_utilization: all that the trainer leaves, unless the user has set it."""
        if self._engine.users_share:
            return self._engine.users_share
        room = min(self._engine_room, _LARGEST_ENGINE_SHARE * self.hardware.gpu_bytes)
        if not self.job.uses_vllm:  # The torch engine's share has the weights and the cache alone.
            room -= self._engine.working
        percent = math.floor(100 * room / self.hardware.whole_gpu_bytes)
        return max(0.01, min(_LARGEST_ENGINE_SHARE, percent / 100))

    @cached_property
    def cache_tokens(self) -> float:
        """The tokens that a replica's KV cache holds."""
        free = self._engine.users_cache_bytes or self._engine_bytes - self._engine.weights - self._engine.working
        return max(0.0, free / self._engine.cache_bytes_a_token) if self._engine.cache_bytes_a_token else math.inf

    @property
    def cache_tokens_a_gpu(self) -> float:
        return self.cache_tokens / self.sharing.tensor_parallel

    @cached_property
    def host(self) -> float:
        """The CPU memory of the fullest node."""
        return sum(self.host_parts.values())

    @cached_property
    def host_parts(self) -> dict[str, float]:
        """The CPU memory of the node that has the most trainer ranks, by what it holds."""
        ranks = _most_on_a_node(self.layout.actor)
        replicas = _most_on_a_node(self.layout.rollout)
        pools = len(self._learners) + (1 if self._references else 0)
        processes = ranks * pools + replicas * self.sharing.tensor_parallel
        process_bytes = _PROCESS_BYTES_WITH_CUDA if self.hardware.on_gpu else _PROCESS_BYTES_WITHOUT_CUDA
        parts = {"processes": processes * process_bytes + GIB}
        parts["reward models"] = sum(self.job.reward_models["cpu"]) * FP32
        if self.hardware.on_gpu:
            parts |= self._offloaded_parts(ranks, replicas)
        else:
            parts["updates"] = _HEAP_SLACK * ranks * sum(rank.update_peak for rank in self._learners)
            parts["frozen models"] = ranks * sum(rank.forward_peak for rank in self._references)
            parts["engines"] = replicas * self._engine.on_a_cpu(self.wanted_cache_tokens)
        if replicas and not (self.hardware.on_gpu and self.job.uses_vllm):
            parts["weights in Ray's object store"] = min(3 * self._engine.sync_buffer, 2 * self._engine.weights)

        # A save copies the state, so that training can go on while it is written.
        state = ranks * sum(rank.weights + rank.optimizer for rank in self._learners)
        saving = state if self.job.config.trainer.saves else 0
        parts["a checkpoint"] = saving
        # Rank 0's copy of the model is gone before there is a checkpoint or a sleeping engine.
        number_bytes = BF16 if self.hardware.on_gpu else FP32
        loading = max(model.plain_parameters for model in self.job.models) * number_bytes
        parts["loading"] = max(0, loading - saving - parts.get("sleeping engines", 0))
        return {what: size for what, size in parts.items() if size}

    def _offloaded_parts(self, ranks: int, replicas: int) -> dict[str, float]:
        """Return what a node with this many trainer ranks and engines moves from its GPUs to CPU memory."""
        parts: dict[str, float] = {
            "offloaded models": ranks * sum(map(self._on_host, self._ranks)),
            "offloaded activations": ranks * sum(rank.offloaded_activations for rank in self._learners),
        }
        parts["offloaded KV cache"] = replicas * self.job.config.rollout.kv_offload_gib * GIB
        # The torch engine always sleeps in CPU memory. vLLM does under LoRA, where the base is not sent again.
        keeps_weights = not self.job.uses_vllm or self.job.config.model.lora_rank
        if self._colocated and keeps_weights:
            rounding = 2 if self.job.uses_vllm else 1  # vLLM pins each tensor, rounded up to a power of two.
            parts["sleeping engines"] = replicas * self.job.actor.plain_parameters * BF16 * rounding
        if self._colocated:
            parts["sleeping drafts"] = replicas * self._engine.draft_weights
        return parts

    @cached_property
    def wanted_cache_tokens(self) -> float:
        """What the episodes on one GPU would fill, if on average they are half as long as the longest."""
        config = self.job.config
        steps_in_flight = 1 + min(config.mixer.oversampling, config.rollout.max_staleness)
        episodes = config.data.train_batch_size * config.rollout.n * steps_in_flight
        devices = max(1, len(self.layout.rollout) * self.sharing.tensor_parallel)
        return min(config.rollout.max_num_seqs, episodes / devices) * self.job.longest / 2

    @cached_property
    def actor(self) -> RankMemory:
        return self._rank(self.job.actor, self.job.config, self.layout.actor)

    @cached_property
    def traffic(self) -> Traffic:
        """What one of the actor's ranks receives from the others."""
        return Traffic(self.job.actor, self.update, len(self.layout.actor), self.job.longest)

    @cached_property
    def _engine(self) -> EngineMemory:
        return EngineMemory(self.job, self.sharing.tensor_parallel, self.hardware.on_gpu)

    @cached_property
    def _critic(self) -> RankMemory | None:
        if not self.job.critic:
            return None
        model, config = self.job.critic
        return self._rank(model, config, self.layout.critic)

    @cached_property
    def _references(self) -> list[RankMemory]:
        return [self._rank(model, config, self.layout.reference) for model, config in self.job.references]

    @cached_property
    def _learners(self) -> list[RankMemory]:
        """The models that are trained."""
        return [self.actor, self._critic] if self._critic else [self.actor]

    @cached_property
    def _ranks(self) -> list[RankMemory]:
        """The models on a trainer's GPU."""
        return self._learners + self._references if self._references_share else self._learners

    def _rank(self, model: ModelProfile, config: Config, slots: list[DeviceSlot]) -> RankMemory:
        return self.job.rank(model, config, self.update, len(slots), on_gpu=self.hardware.on_gpu)

    def _waiting(self, but: RankMemory | None = None) -> float:
        """Return what the models leave on a trainer's GPU while they wait. `but` is the one that is at work."""
        if not self.hardware.on_gpu:
            return 0
        return sum(rank.resident - self._moved(rank) for rank in self._ranks if rank is not but)

    def _moved(self, rank: RankMemory) -> float:
        """Return what a model moves to CPU memory when it hands its GPU over. The actor does so only for an engine."""
        stays = rank is self.actor and not (self._colocated and self.layout.rollout)
        if stays:
            return 0
        if self.update.offload_policy:  # Only the buffers are on the GPU, such as QLoRA's base.
            return rank.resident if self.sharing.param_offload else 0
        weights = rank.weights if self.sharing.param_offload else 0
        optimizer = rank.optimizer if self.sharing.optimizer_offload else 0
        return weights + optimizer

    def _on_host(self, rank: RankMemory) -> float:
        """Return the most CPU memory that one rank's model takes."""
        if not self.update.offload_policy:
            return self._moved(rank)
        # FSDP pins weights and gradients, and torch rounds each up to a power of two.
        return 2 * (rank.weights + rank.gradients + rank.rounded_experts) + rank.optimizer

    @property
    def _colocated(self) -> bool:
        return self.sharing.placement == "colocated"

    @property
    def _references_share(self) -> bool:
        """Whether the frozen models are on the trainer's GPUs."""
        return self._colocated or self.layout.reference == self.layout.actor

    @property
    def _contexts(self) -> float:
        """The bytes of the CUDA and NCCL contexts of all processes on a trainer's GPU."""
        pools = len(self._learners)
        if self._references and self._references_share:
            pools += 1
        # Context parallelism adds a group of ranks with buffers of its own, and expert parallelism adds two.
        groups = (self.update.context_parallel > 1) + 2 * (self.update.expert_parallel > 1)
        contexts = pools * (2 + groups / 2 if len(self.layout.actor) > 1 else 1)
        if self._colocated and self.layout.rollout:
            contexts += 2 if self.sharing.tensor_parallel > 1 else 1
        return contexts * _CONTEXT_BYTES

    @property
    def _reward_models_on_gpu(self) -> float:
        return sum(parameters * BF16 + _CONTEXT_BYTES for parameters in self.job.reward_models["cuda"])

    @property
    def _sender_bytes(self) -> float:
        """The bytes that a trainer needs in a weight sync: a gathered tensor, and the buffer that it is copied to."""
        buffers = 2.0
        has_offloaded_masters = not self.job.config.model.lora_rank and self.actor.resident > self._waiting()
        if has_offloaded_masters:  # The rank's shard of the tensor comes back in fp32 first.
            buffers += 2 / self.update.shards(len(self.layout.actor))
        return self._engine.sync_buffer * buffers

    @property
    def _engine_room(self) -> float:
        """The bytes that are free for an engine on one of its GPUs."""
        if self._colocated:
            return self.gpu_room - self._waiting()
        contexts = 2 * _CONTEXT_BYTES  # CUDA's, and NCCL's for the weight sync
        # The KV cache stays during a sync, in which vLLM receives into two buffers and loads through a third.
        receiving = 3 * self._engine.sync_buffer if self.job.uses_vllm else 0
        return _USABLE_SHARE * self.hardware.gpu_bytes - contexts - receiving - self._reward_models_on_gpu

    @property
    def _engine_bytes(self) -> float:
        """The bytes that an engine gets on one of its GPUs."""
        beside_its_share = 0 if self.job.uses_vllm else self._engine.working
        return self.engine_share * self.hardware.whole_gpu_bytes + beside_its_share


def _most_on_a_node(slots: list[DeviceSlot]) -> int:
    return max(Counter(slot.node for slot in slots).values(), default=0)
