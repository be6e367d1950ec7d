"""Finds settings with which a job that was refused would fit. Each is tried by making a plan for it."""

import bisect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from verl_lite.config import planned
from verl_lite.core.errors import UsageError
from verl_lite.preflight.memory.hardware import Hardware
from verl_lite.preflight.memory.job import PlannedJob
from verl_lite.preflight.memory.search import SettingsSearch
from verl_lite.preflight.memory.usage import MemoryUsage
from verl_lite.rollout.vllm_support import find_sync_obstacle

Overrides = dict[str, Any]
_LORA_RANK = 32
_GPUS_A_NODE = 8
_MOST_NODES = 64
_SHORTEST_RESPONSE = 256
_LENGTH_STEPS = 16


@dataclass(frozen=True)
class _Variant:
    """The job on its hardware, after some overrides."""

    job: PlannedJob
    hardware: Hardware
    overrides: Overrides

    def with_keys(self, overrides: Overrides) -> "_Variant":
        job = replace(self.job, config=planned.with_values(self.job.config, overrides))
        return _Variant(job, self.hardware, self.overrides | overrides)

    def with_unset(self, keys: frozenset[str]) -> "_Variant":
        """Return the variant in which the plan chooses exactly these keys."""
        config = replace(self.job.config, unset=keys)
        return replace(self, job=replace(self.job, config=config))

    def fitting(self) -> MemoryUsage | None:
        """Return the memory under the fastest settings that fit, or None if none do."""
        try:
            usage = SettingsSearch(self.job, self.hardware).best()
        except UsageError:  # These overrides contradict one of the user's.
            return None
        return None if usage.shortages else usage


def remedies_for(refused: MemoryUsage) -> list[Overrides]:
    """Return sets of overrides, any one of which makes the job fit, the least intrusive first."""
    start = _Variant(refused.job, refused.hardware, overrides={})
    # Each remedy may also change the user's own memory settings, which could stand in the way of all of them.
    free = start.with_unset(frozenset(planned.BEFORE_PLANNING))
    if free.fitting():
        return [_as_overrides(free, start.job)]

    remedies: list[Callable[[_Variant], _Variant | None]] = [_without_checkpoints, _shorter]
    if _adapters_may_help(refused):
        remedies.append(_adapters)
    remedies.append(_more_gpus)
    variants = [remedy(free) for remedy in remedies]
    found = [variant for variant in variants if variant]
    if not found:
        combined = [remedy(variant) for variant in _with_adapters(free) for remedy in (_shorter, _more_gpus)]
        found = [variant for variant in combined if variant][:2]
    return [_as_overrides(variant, start.job) for variant in found]


def _adapters_may_help(refused: MemoryUsage) -> bool:
    """Return whether adapters are worth trying, which takes seconds. They shrink the state and not the activations."""
    if not refused.hardware.on_gpu:
        return True
    rank = refused.actor
    activations = rank.update_peak - rank.resident - rank.gradients
    return activations < 1.5 * refused.gpu_room


def _as_overrides(variant: _Variant, asked: PlannedJob) -> Overrides:
    """Return a variant's overrides, with new values for the user's memory settings if it does not fit with them."""
    if variant.with_unset(asked.config.unset).fitting():
        return variant.overrides
    usage = variant.fitting()
    assert usage is not None
    changed = {
        key: value
        for key, value in usage.planned_values.items()
        if key not in asked.config.unset and value != planned.value_of(asked.config, key)
    }
    return variant.overrides | changed


def _without_checkpoints(start: _Variant) -> _Variant | None:
    """Turn saving off, since a save copies the state in CPU memory. Return None if that does not make it fit."""
    if not start.job.config.trainer.saves:
        return None
    overrides: Overrides = {"trainer.save_freq": -1}
    if start.job.config.trainer.save_interval_s:
        overrides["trainer.save_interval_s"] = None
    variant = start.with_keys(overrides)
    return variant if variant.fitting() else None


def _shorter(start: _Variant) -> _Variant | None:
    """Find about the longest context that fits, by bisection."""
    longest = start.job.longest
    step = math.ceil(longest / _LENGTH_STEPS)
    variants = [_cut_to(start, length) for length in range(longest - step, 0, -step)]
    possible = [variant for variant in variants if variant]
    if not (possible and possible[-1].fitting()):
        return None
    return possible[bisect.bisect_left(possible, True, key=lambda variant: bool(variant.fitting()))]


def _cut_to(start: _Variant, length: int) -> _Variant | None:
    """Shorten the responses of each source whose contexts are longer. Return None if that leaves too little."""
    config = start.job.config
    overrides = {}
    for name, limit in start.job.limits.items():
        if limit <= length:
            continue
        data = config.source_specs[name].data
        # A lone reply follows the longest prompt that there is, and any other may follow the longest allowed.
        is_measured = config.source_specs[name].agent.is_plain and start.job.method.needs_engines
        prompt = limit - data.max_response_length if is_measured else data.max_prompt_length
        response = (length - prompt) // _SHORTEST_RESPONSE * _SHORTEST_RESPONSE
        if response < _SHORTEST_RESPONSE:
            return None
        key = f"++data.sources.{name}.max_response_length" if name else "data.max_response_length"
        overrides[key] = response
    limits = {name: min(limit, length) for name, limit in start.job.limits.items()}
    # Validation's prompts stay as long as they are, so its longest context is only sure to lose what all sources do.
    longest_validation = start.job.longest_validation
    if longest_validation <= max(start.job.limits.values()):
        longest_validation = 0
    elif start.job.method.needs_engines:
        longest_validation -= min(limit - limits[name] for name, limit in start.job.limits.items())
    job = replace(start.job, limits=limits, longest_validation=longest_validation)
    return _Variant(job, start.hardware, start.overrides | overrides)


def _adapters(start: _Variant) -> _Variant | None:
    """Return the first of LoRA and QLoRA that fits."""
    return next((variant for variant in _with_adapters(start) if variant.fitting()), None)


def _with_adapters(start: _Variant) -> Iterator[_Variant]:
    """Yield the job with LoRA and then with QLoRA, unless it uses that already."""
    model = start.job.config.model
    actor = start.job.config.actor
    if not model.lora_rank:
        overrides: Overrides = {"model.lora_rank": _LORA_RANK}
        if actor.optim.name != "adamw":
            overrides["actor.optim.name"] = "adamw"
        if not actor.freeze_router:
            overrides["actor.freeze_router"] = True
        adapted = _on_an_engine_with_lora(start.with_keys(overrides))
        if not adapted:
            return
        start = adapted
        yield start
    if not model.load_in_4bit:
        yield start.with_keys({"model.load_in_4bit": True})


def _on_an_engine_with_lora(variant: _Variant) -> _Variant | None:
    """For some models, LoRA moves the run to the torch engine. Return None if the user's settings need vLLM."""
    config = variant.job.config
    rollout = config.rollout
    is_required = rollout.name == "vllm"
    obstacle = find_sync_obstacle(config.model, on_gpu=variant.hardware.on_gpu, is_vllm_required=is_required)
    if not variant.job.uses_vllm or not obstacle:
        return variant
    if is_required or rollout.engine_kwargs or rollout.vllm_only_keys:
        return None
    return replace(variant, job=replace(variant.job, engine="torch"))


def _more_gpus(start: _Variant) -> _Variant | None:
    """Double the GPUs of a node up to eight, and then the nodes."""
    hardware = start.hardware
    while hardware.on_gpu and hardware.nnodes < _MOST_NODES:
        if hardware.gpus_per_node < _GPUS_A_NODE:
            hardware = replace(hardware, gpus_per_node=min(2 * hardware.gpus_per_node, _GPUS_A_NODE))
        else:
            hardware = replace(hardware, nnodes=2 * hardware.nnodes)
        overrides = {"trainer.nnodes": hardware.nnodes, "trainer.n_gpus_per_node": hardware.gpus_per_node}
        variant = _Variant(start.job, hardware, start.overrides | overrides)
        if variant.fitting():
            return variant
    return None
