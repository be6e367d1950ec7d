"""How many tokens a micro-batch may have, and how that number falls when a rank runs out of memory."""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from verl_lite.config import planned
from verl_lite.config.schema import Config
from verl_lite.core.errors import RunError
from verl_lite.learner.microbatch import Cutter
from verl_lite.learner.rows import Row

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Shortage:
    """What a rank tells the others after a pass has failed."""

    rank: int
    tokens: int  # of the micro-batch that was too large
    is_one_row: bool
    error: str | None  # None if this rank did not run out itself


class MicroBatchLimit:
    """The token limit of one model's micro-batches. It is the same on all ranks, and never rises again."""

    def __init__(self, config: Config, tokens: int, cutter: Cutter, expert_ranks: int = 1) -> None:
        self._expert_ranks = expert_ranks
        self.tokens = tokens
        self._config = config
        self._cutter = cutter
        self._retries = 0
        self._begun: list[list[Row]] = []  # the micro-batches of the present pass

    @property
    def tokens_per_gpu(self) -> int:
        """The limit in the unit of actor.ppo_max_token_len_per_gpu."""
        return math.ceil(self.tokens / self._config.actor.context_parallel_size)

    def forget_micro_batches(self) -> None:
        """Drop the record of the micro-batches, at the start or the end of a pass."""
        self._begun = []

    def note_micro_batch(self, rows: list[Row]) -> None:
        """Record a micro-batch of the present pass, before anything is allocated for it."""
        self._begun.append(rows)

    def halve(self, error: str | None, role: str) -> None:
        """Lower the limit after a failed pass. All ranks must call this, and those that ran out pass their `error`."""
        of_ranks: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(of_ranks, self._shortage(error))
        shortages = [self._blame(shortage, of_ranks) for shortage in of_ranks if shortage.error is not None]
        for shortage in shortages:
            if shortage.is_one_row:
                raise RunError(
                    f"rank {shortage.rank} of the {role} ran out of memory on a single row of {shortage.tokens} "
                    f"tokens, so no smaller micro-batch exists. These would help: {', '.join(self._remedies())}. "
                    f"torch reported: {shortage.error}"
                )
        worst = min(shortages, key=lambda shortage: shortage.tokens)
        self.tokens = worst.tokens // 2
        self._retries += 1
        if dist.get_rank() == 0:
            log.warning(
                "Rank %d of the %s ran out of memory with micro-batches of up to %d tokens. The pass starts again "
                "with at most %d, which gives the same result, and the run keeps that size. Set %s=%d to start there.",
                worst.rank,
                role,
                worst.tokens,
                self.tokens,
                planned.MICRO_BATCH_TOKENS,
                self.tokens_per_gpu,
            )

    def take_metrics(self, prefix: str) -> dict[str, float]:
        """Return the limit, and the number of retries since the last call."""
        retries = self._retries
        self._retries = 0
        return {f"{prefix}/micro_batch_tokens": self.tokens_per_gpu, f"{prefix}/oom_retries": retries}

    def _blame(self, failed: _Shortage, of_ranks: list[_Shortage]) -> _Shortage:
        """Under expert parallelism a rank holds tokens of its whole group, so halving any of theirs may help."""
        first = failed.rank - failed.rank % self._expert_ranks
        group = of_ranks[first : first + self._expert_ranks]
        largest = max(group, key=lambda shortage: (not shortage.is_one_row, shortage.tokens))
        return replace(largest, rank=failed.rank, error=failed.error)

    def _shortage(self, error: str | None) -> _Shortage:
        """Blame the largest micro-batch of several rows, unless the pass failed on a lone row that is no smaller.

        The limit itself may be far above any micro-batch, and then half of it would change nothing. A short last
        micro-batch can fail because larger ones have fragmented the memory.
        """
        divisible = [self._cutter.size_of(rows) for rows in self._begun if len(rows) > 1]
        largest = max(divisible, default=0)
        failed = self._begun[-1]
        failed_size = self._cutter.size_of(failed)
        is_one_row = len(failed) == 1 and failed_size >= largest
        tokens = failed_size if is_one_row else largest
        return _Shortage(rank=dist.get_rank(), tokens=tokens, is_one_row=is_one_row, error=error)

    def _remedies(self) -> list[str]:
        """Return the changes to the config that would let a longer row fit, as phrases for a message."""
        switches = [planned.CHECKPOINTING, planned.ACTIVATION_OFFLOAD] if torch.is_grad_enabled() else []
        switches += [planned.OFFLOAD_POLICY]
        remedies = [f"{key}=true" for key in switches if not planned.value_of(self._config, key)]
        if not self._config.model.mlp_tile_tokens:
            remedies.append(f"{planned.TILE_TOKENS}=4096")
        remedies.append(f"a smaller {planned.LOGITS_CHUNK}")
        if self._cutter.packed:
            remedies.append(f"a larger {planned.CONTEXT_PARALLEL}")
        return [*remedies, "more GPUs", "or a smaller data.max_prompt_length and data.max_response_length"]
