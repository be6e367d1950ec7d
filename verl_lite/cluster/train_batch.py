"""The batch of one training step, which the loop hands from stage to stage."""

from dataclasses import dataclass, field

from verl_lite.metrics.token_log import LoggedTokens
from verl_lite.schedule.plan import BatchItem
from verl_lite.schedule.scheduler import Batch

MiniBatches = list[list[BatchItem]]  # the episodes of each optimizer step


@dataclass
class TrainBatch:
    """The groups of one step, and what each stage has added to them.

    It holds metadata only. The tokens stay in the object store for as long as something refers to the batch.
    """

    groups: Batch
    version: int  # of the trainer's weights before the update, which is the number of updates so far
    plan: MiniBatches = field(default_factory=list)  # every scored episode, with its advantage and its loss weight
    mini_batches: MiniBatches = field(default_factory=list)  # the episodes of the plan that add to the gradient
    logged_tokens: list[LoggedTokens] = field(default_factory=list)  # the episodes of the step's token log
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def step(self) -> int:
        """The number of the step that trains on this batch, counted from 1."""
        return self.version + 1

    @property
    def items(self) -> list[BatchItem]:
        """The episodes of all mini-batches, in order."""
        return flatten(self.mini_batches)


def flatten(mini_batches: MiniBatches) -> list[BatchItem]:
    return [item for mini_batch in mini_batches for item in mini_batch]
