"""Says why the plan chose a value, mostly by what the faster value would have needed."""

import math
from dataclasses import replace
from typing import Any

from verl_lite.config import planned
from verl_lite.preflight.memory.hardware import in_gib
from verl_lite.preflight.memory.usage import MemoryUsage

_NOT_NEEDED = "the update fits without it"


def reason_for(key: str, usage: MemoryUsage) -> str:
    """Return why a planned key has its value, as a clause that follows `KEY=VALUE: `."""
    update = usage.update
    sharing = usage.sharing
    ranks = len(usage.layout.actor)
    longest_on_a_rank = math.ceil(usage.job.longest / update.context_parallel)
    match key:
        case planned.PLACEMENT if sharing.placement == "colocated":
            return "every GPU then works in both phases"
        case planned.PLACEMENT:
            return "the pools do not fit on the same GPUs, or n_devices gives them their own"
        case planned.CHECKPOINTING if update.checkpointing:
            return _without_it(usage, checkpointing=False, activation_offload=False)
        case planned.MICRO_BATCH_TOKENS if not usage.hardware.on_gpu:
            return "a CPU gains nothing from more"
        case planned.MICRO_BATCH_TOKENS if update.micro_batch_tokens == longest_on_a_rank:
            return "the longest row needs that many, and more would not fit or not be faster"
        case planned.MICRO_BATCH_TOKENS:
            return "it is the fastest size that fits and that a step can fill"
        case planned.LOGITS_CHUNK:
            return "larger chunks read the head less often, and this is the largest that is worth its room"
        case planned.TILE_TOKENS if update.tile_tokens:
            return _without_it(usage, tile_tokens=0)
        case planned.ACTIVATION_OFFLOAD if update.activation_offload:
            return _without_it(usage, activation_offload=False)
        case planned.CONTEXT_PARALLEL if 1 < update.context_parallel <= ranks / usage.job.rows_a_step:
            return "a step has fewer rows than there are ranks"
        case planned.CONTEXT_PARALLEL if update.context_parallel > 1:
            return _without_it(usage, context_parallel=1)
        case planned.CONTEXT_PARALLEL if not all(model.is_packable for model in usage.job.models):
            return "an architecture of this run cannot be split"
        case planned.CONTEXT_PARALLEL | planned.EXPERT_PARALLEL if ranks % 2:
            return f"the plan tries powers of two, and none divides {ranks} rank(s)"
        case planned.CONTEXT_PARALLEL:
            return "splitting the rows would not be faster"
        case planned.EXPERT_PARALLEL if update.expert_parallel > 1:
            return _if_experts_were_gathered(usage)
        case planned.EXPERT_PARALLEL if not usage.job.actor.can_split_experts:
            return "the experts of this architecture cannot be split"
        case planned.EXPERT_PARALLEL if usage.job.actor.expert_count % update.shards(ranks):
            return f"{update.shards(ranks)} shards do not divide the experts, and fewer would not fit or not be faster"
        case planned.EXPERT_PARALLEL:
            return "sending the tokens to their experts would not be faster than gathering the experts"
        case planned.FSDP_SIZE if update.fsdp_size > 0 and update.fsdp_size != usage.hardware.gpus_per_node:
            return "that many shards divide both the ranks and the experts"
        case planned.FSDP_SIZE if update.fsdp_size > 0:
            return "a copy of the model fits on each node, so weights are not gathered over the network"
        case planned.FSDP_SIZE:
            return "all ranks share one copy of the model, which takes the least memory"
        case planned.OFFLOAD_POLICY if update.offload_policy:
            return _without_it(usage, offload_policy=False)
        case planned.OPTIMIZER_OFFLOAD if sharing.optimizer_offload:
            return _if_it_stayed(usage, optimizer_offload=False)
        case planned.PARAM_OFFLOAD if sharing.param_offload:
            return _if_it_stayed(usage, param_offload=False)
        case planned.OPTIMIZER_OFFLOAD | planned.PARAM_OFFLOAD if update.offload_policy:
            return "the state is in CPU memory already"
        case planned.OPTIMIZER_OFFLOAD | planned.PARAM_OFFLOAD:
            return "the other pools have enough room without it"
        case planned.TENSOR_PARALLEL if sharing.tensor_parallel > 1:
            return "on fewer GPUs, the weights leave an engine too little KV cache"
        case planned.TENSOR_PARALLEL if not usage.job.uses_vllm:
            return f"the {usage.job.engine.rpartition(':')[2]} engine runs on one GPU"
        case planned.TENSOR_PARALLEL:
            return "an engine fits on one GPU"
        case planned.ENGINE_SHARE if "gpu_memory_utilization" in usage.job.config.rollout.engine_kwargs:
            return "rollout.engine_kwargs says so"
        case planned.ENGINE_SHARE if math.isfinite(usage.cache_tokens):
            return f"an engine gets what is free, and its KV cache then holds about {_tokens(usage)}"
        case planned.ENGINE_SHARE:
            return "an engine gets what is free"
    return _NOT_NEEDED


def _without_it(usage: MemoryUsage, **changes: Any) -> str:
    """Say what the update would need with these changes to its settings."""
    other = replace(usage, update=replace(usage.update, **changes))
    return f"without it, these micro-batches would need {in_gib(other.update_peak)}"


def _if_experts_were_gathered(usage: MemoryUsage) -> str:
    """Say how much more a rank would hold and move without expert parallelism."""
    other = replace(usage, update=replace(usage.update, expert_parallel=1))
    return (
        f"a rank receives {in_gib(usage.traffic.a_micro_batch)} for a micro-batch. Without it, that would be "
        f"{in_gib(other.traffic.a_micro_batch)}, and the update would need {in_gib(other.update_peak)}"
    )


def _if_it_stayed(usage: MemoryUsage, **changes: Any) -> str:
    """Say what would go wrong if, with these changes, the trainer's state stayed on the GPU."""
    other = replace(usage, sharing=replace(usage.sharing, **changes))
    if other.shortages:
        return f"without it, {other.shortages[0]}"
    return f"without it, an engine's KV cache would hold only {_tokens(other)}"


def _tokens(usage: MemoryUsage) -> str:
    return f"{round(usage.cache_tokens, -3):,.0f} tokens"
