"""A rough time for an update on a GPU. It only has to put settings in the right order, so the rates are an H100's."""

import math

from verl_lite.preflight.memory.job import PlannedJob
from verl_lite.preflight.memory.profile import BF16, FP32
from verl_lite.preflight.memory.settings import UpdateSettings
from verl_lite.preflight.memory.traffic import Traffic, fsdp_bytes

_FLOPS = 350e12
# Bytes a second.
_GPU_MEMORY = 2e12
_WITHIN_A_NODE = 300e9
_BETWEEN_NODES = 50e9
_TO_THE_HOST = 5e9
_WAITING_A_DOUBLING = 0.05  # Ranks that exchange tokens wait for the busiest, for about this share of their work.
_LAYER_LAUNCH_S = 1e-3  # the part of launching a layer's kernels that the GPU's work does not hide


def seconds_a_token(job: PlannedJob, settings: UpdateSettings, ranks: int, gpus_per_node: int) -> float:
    """Return the time of a micro-batch on one rank, divided by its tokens."""
    model = job.actor
    is_lora = bool(job.config.model.lora_rank)
    tokens = settings.tokens_on_a_rank(job.longest)

    passes = 2.0 if is_lora else 3.0  # in forward passes; a frozen weight needs no gradient
    passes += _extra_passes(settings)
    arithmetic = passes * 2 * model.active_parameters * tokens / _FLOPS
    arithmetic *= 1 + _WAITING_A_DOUBLING * math.log2(settings.context_parallel * settings.expert_parallel)

    def rate_within(group_size: int) -> float:
        return _WITHIN_A_NODE if group_size <= gpus_per_node else _BETWEEN_NODES

    traffic = Traffic(model, settings, ranks, job.longest)
    shards = settings.shards(ranks)
    overhead = traffic.weights / rate_within(shards)
    overhead += traffic.to_experts / rate_within(settings.expert_parallel)
    overhead += traffic.in_attention / rate_within(settings.context_parallel)

    # FSDP copies what it gathers and reduces about three times.
    overhead += 3 * fsdp_bytes(model.whole.on_a_rank(settings.expert_parallel)) / _GPU_MEMORY
    overhead += len(model.layers) * _LAYER_LAUNCH_S * (2 if is_lora else 1)
    if settings.offload_policy:
        overhead += fsdp_bytes(model.whole) / shards / _TO_THE_HOST

    # Each chunk of logits reads the head three times, and adds to its gradient.
    chunks = math.ceil(tokens * model.vocabulary * FP32 / (settings.logits_chunk_mb * 2**20))
    overhead += chunks * (3 * model.head.parameters + 4 * model.head.trained) * BF16 / _GPU_MEMORY
    groups_a_row = max(1, ranks / settings.context_parallel / job.rows_a_step)  # A group without a row idles.
    return groups_a_row * (arithmetic + overhead) / tokens


def _extra_passes(settings: UpdateSettings) -> float:
    """Return what the settings that save memory cost, in forward passes."""
    passes = 0.0
    if settings.recomputes_layers:
        passes += 1
    if settings.tile_tokens:
        passes += 0.7
    if settings.activation_offload:
        passes += 0.4
    return passes
