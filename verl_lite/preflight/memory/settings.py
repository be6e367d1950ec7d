"""One candidate of the memory plan: a value for each planned key."""

import math
from dataclasses import dataclass, fields
from typing import Any

from verl_lite.config import planned
from verl_lite.config.parallel import count_shards
from verl_lite.config.schema import Config


@dataclass(frozen=True)
class UpdateSettings:
    """The settings that decide the memory and the speed of an update."""

    checkpointing: bool
    micro_batch_tokens: int
    logits_chunk_mb: float
    tile_tokens: int
    activation_offload: bool
    context_parallel: int
    expert_parallel: int
    fsdp_size: int
    offload_policy: bool

    @property
    def recomputes_layers(self) -> bool:
        return self.checkpointing or self.activation_offload

    def tokens_on_a_rank(self, longest: int) -> int:
        """Return the tokens of a rank's largest micro-batch. A longer row is never cut, so it gets one to itself."""
        return max(self.micro_batch_tokens, math.ceil(longest / self.context_parallel))

    def shards(self, ranks: int) -> int:
        """Return how many of the ranks share one copy of the model."""
        return count_shards(self.fsdp_size, ranks)


@dataclass(frozen=True)
class SharingSettings:
    """The settings that decide how the trainer and the engines share the GPUs."""

    placement: str
    optimizer_offload: bool
    param_offload: bool
    tensor_parallel: int


# The config key of each field of the two classes above.
KEYS = {
    "placement": planned.PLACEMENT,
    "checkpointing": planned.CHECKPOINTING,
    "micro_batch_tokens": planned.MICRO_BATCH_TOKENS,
    "logits_chunk_mb": planned.LOGITS_CHUNK,
    "tile_tokens": planned.TILE_TOKENS,
    "activation_offload": planned.ACTIVATION_OFFLOAD,
    "context_parallel": planned.CONTEXT_PARALLEL,
    "expert_parallel": planned.EXPERT_PARALLEL,
    "fsdp_size": planned.FSDP_SIZE,
    "offload_policy": planned.OFFLOAD_POLICY,
    "optimizer_offload": planned.OPTIMIZER_OFFLOAD,
    "param_offload": planned.PARAM_OFFLOAD,
    "tensor_parallel": planned.TENSOR_PARALLEL,
}


def as_values(settings: UpdateSettings | SharingSettings) -> dict[str, Any]:
    """Return the settings by their dotted keys."""
    return {KEYS[field.name]: getattr(settings, field.name) for field in fields(settings)}


def options(config: Config, key: str, candidates: list[Any]) -> list[Any]:
    """Return the values that the plan may try for a key. A user's own value is the only one."""
    return candidates if key in config.unset else [planned.value_of(config, key)]
