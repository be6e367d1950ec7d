"""The bytes that one rank of a trainer receives from the others. The dry run counts them too."""

import math
from dataclasses import dataclass

from verl_lite.preflight.memory.profile import BF16, FP32, ModelProfile, ParameterCount
from verl_lite.preflight.memory.settings import UpdateSettings


def fsdp_bytes(count: ParameterCount) -> float:
    """Return FSDP's bytes for a micro-batch: it gathers the weights twice, and reduces their gradient."""
    return 2 * count.parameters * BF16 + count.trained * FP32


@dataclass(frozen=True)
class Traffic:
    """What one of `ranks` receives for a full micro-batch, if all experts get equally many tokens."""

    model: ModelProfile
    settings: UpdateSettings
    ranks: int
    longest: int  # tokens of the longest row

    @property
    def a_micro_batch(self) -> float:
        return self.weights + self.to_experts + self.in_attention

    def a_step(self, tokens: float) -> float:
        """Return the bytes of an optimizer step, in which all ranks together read `tokens`."""
        micro_batches = math.ceil(tokens / self.ranks / self._tokens)
        copies = self.ranks // self._shards
        all_reduces = micro_batches if self.settings.offload_policy else 1
        between_copies = 2 * self.model.whole.trained * FP32 / self._shards * _from_others(copies)
        return micro_batches * self.a_micro_batch + all_reduces * between_copies

    @property
    def weights(self) -> float:
        """The shards of the weights and of their gradients."""
        expert_ranks = self.settings.expert_parallel
        whole = self.model.whole
        root_again = self.model.root.parameters * BF16  # The root stays gathered for the backward pass.
        experts = fsdp_bytes(whole.experts)
        others = fsdp_bytes(whole) - experts - root_again
        return others * _from_others(self._shards) + experts / expert_ranks * _from_others(self._shards // expert_ranks)

    @property
    def to_experts(self) -> float:
        """The tokens that come to this rank's experts, and the outputs that come back."""
        numbers = 2 * self.model.routes_a_token * self.model.hidden_size
        return self._exchanged(numbers) * _from_others(self.settings.expert_parallel)

    @property
    def in_attention(self) -> float:
        """The queries, keys, values and outputs that context parallelism deals out."""
        context_ranks = self.settings.context_parallel
        return self._exchanged(self.model.mixing.exchanged_numbers(context_ranks)) * _from_others(context_ranks)

    def _exchanged(self, numbers_a_token: float) -> float:
        """Return the bytes of an exchange that the forward pass, its recomputation and the backward pass all make."""
        passes = 3 if self.settings.recomputes_layers else 2
        return passes * self._tokens * numbers_a_token * BF16

    @property
    def _tokens(self) -> int:
        return self.settings.tokens_on_a_rank(self.longest)

    @property
    def _shards(self) -> int:
        return self.settings.shards(self.ranks)


def _from_others(group_size: int) -> float:
    """Return the share of a collective's bytes that a rank does not have itself."""
    return 1 - 1 / group_size
