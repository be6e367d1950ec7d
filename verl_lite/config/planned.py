"""The keys that the memory plan chooses when the user leaves them at null, and access to keys by dotted name."""

import copy
import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

Section = TypeVar("Section")

CHECKPOINTING = "model.enable_gradient_checkpointing"
ACTIVATION_OFFLOAD = "model.enable_activation_offload"
TILE_TOKENS = "model.mlp_tile_tokens"
MICRO_BATCH_TOKENS = "actor.ppo_max_token_len_per_gpu"
CONTEXT_PARALLEL = "actor.context_parallel_size"
EXPERT_PARALLEL = "actor.expert_parallel_size"
LOGITS_CHUNK = "actor.logits_chunk_mb"
FSDP_SIZE = "actor.fsdp_config.fsdp_size"
OFFLOAD_POLICY = "actor.fsdp_config.offload_policy"
PARAM_OFFLOAD = "actor.fsdp_config.param_offload"
OPTIMIZER_OFFLOAD = "actor.fsdp_config.optimizer_offload"
ENGINE_SHARE = "rollout.gpu_memory_utilization"
TENSOR_PARALLEL = "rollout.tensor_model_parallel_size"
PLACEMENT = "trainer.placement"

# The value that each key has until a plan replaces it. Code that runs without a plan, such as `eval`, keeps these.
BEFORE_PLANNING: dict[str, Any] = {
    PLACEMENT: "colocated",
    CHECKPOINTING: False,
    MICRO_BATCH_TOKENS: None,
    LOGITS_CHUNK: 256.0,
    TILE_TOKENS: 0,
    ACTIVATION_OFFLOAD: False,
    CONTEXT_PARALLEL: 1,
    EXPERT_PARALLEL: 1,
    FSDP_SIZE: -1,
    OFFLOAD_POLICY: False,
    OPTIMIZER_OFFLOAD: False,
    PARAM_OFFLOAD: False,
    TENSOR_PARALLEL: 1,
    ENGINE_SHARE: 0.8,
}


def fill_unset(values: dict[str, Any]) -> tuple[dict[str, Any], frozenset[str]]:
    """Return a copy of `values` with no planned key at null, and the keys that were null."""
    values = copy.deepcopy(values)
    unset = set()
    for key, value in BEFORE_PLANNING.items():
        *sections, name = key.split(".")
        section: Any = values
        for section_name in sections:
            section = section.get(section_name) if isinstance(section, dict) else None
        # Parsing reports a section that is not a mapping.
        if isinstance(section, dict) and section.get(name) is None:
            section[name] = value
            unset.add(key)
    return values, frozenset(unset)


def value_of(config: object, key: str) -> Any:
    """Return the value of a dotted key."""
    return functools.reduce(getattr, key.split("."), config)


def with_values(config: Section, values: Mapping[str, Any]) -> Section:
    """Return a copy of `config` in which each dotted key has the given value."""
    changed: Any = config
    for key, value in values.items():
        name, _, rest = key.partition(".")
        if rest:
            value = with_values(getattr(changed, name), {rest: value})
        changed = replace(changed, **{name: value})
    result: Section = changed
    return result
