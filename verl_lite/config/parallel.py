"""The table of parallel dimensions, which says how the ranks of one pool divide a model and a batch among them.

| Dimension | Its ranks                                 | They send each other                    |
|-----------|-------------------------------------------|-----------------------------------------|
| replicate | hold the same shard of the weights        | gradients, once an optimizer step       |
| shard     | hold one copy of the weights between them | weights and gradients, each micro-batch |
| context   | split the tokens of the same micro-batch  | queries, keys and values, in each layer |
| expert    | split each layer's experts                | tokens, to their experts and back       |

A pool has replicate × shard ranks. The other two dimensions group those same ranks, and do not multiply them. Their
groups are consecutive ranks, so that a small group stays within a node.
"""

from dataclasses import dataclass

from verl_lite.config import planned
from verl_lite.config.schema import ActorConfig
from verl_lite.core.errors import UsageError


@dataclass(frozen=True)
class ParallelSizes:
    """The number of ranks along each dimension."""

    replicate: int
    shard: int
    context: int
    expert: int

    @classmethod
    def of(cls, actor: ActorConfig, ranks: int, pool: str = "actor") -> "ParallelSizes":
        """Return the sizes for a pool of `ranks`. Raise UsageError if its ranks do not divide into whole groups."""
        shard = count_shards(actor.fsdp_config.fsdp_size, ranks)
        context = actor.context_parallel_size
        expert = actor.expert_parallel_size
        sizes = {planned.FSDP_SIZE: shard, planned.CONTEXT_PARALLEL: context, planned.EXPERT_PARALLEL: expert}
        for key, size in sizes.items():
            if ranks % size:
                raise UsageError(f"{key}={size} must divide the {ranks} rank(s) of {pool}.n_devices")
        if shard % expert:
            raise UsageError(
                f"{planned.EXPERT_PARALLEL}={expert} must divide {planned.FSDP_SIZE}={shard}, "
                "since the ranks that split the experts hold one copy of them"
            )
        return cls(replicate=ranks // shard, shard=shard, context=context, expert=expert)

    def require_equal_shares(self, expert_count: int) -> None:
        """Raise UsageError if split experts would leave ranks unequal shards, which DTensor cannot deal out."""
        if self.expert > 1 and expert_count % self.shard:
            raise UsageError(
                f"{planned.EXPERT_PARALLEL}={self.expert}: the {self.shard} ranks that share a copy of the model must "
                f"divide its {expert_count} experts. Set {planned.FSDP_SIZE} to a number that does"
            )

    @property
    def expert_shard(self) -> int:
        """The number of ranks that compute with the same experts, and hold one copy of those between them."""
        return self.shard // self.expert


def count_shards(fsdp_size: int, ranks: int) -> int:
    """Return how many of a pool's ranks share one copy of the model."""
    return fsdp_size if 0 < fsdp_size < ranks else ranks
