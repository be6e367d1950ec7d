"""The sizes of what context parallelism deals out among its ranks. learner/split_layout.py says how it does that."""

import math
from dataclasses import dataclass, replace
from typing import Any

from verl_lite.models.cache_sizes import head_counts, kv_numbers_a_token, layer_configs, layer_kinds


@dataclass(frozen=True)
class MixingSizes:
    """The sizes of the operations in which a model's tokens meet. All results count numbers for a token of a slice."""

    heads: int
    kv_heads: int
    head_size: int
    full_layers: int  # those with full attention. Of a sliding window, only the edges of the slices travel.
    linear_layers: int = 0
    linear_heads: int = 0
    numbers_a_linear_head: int = 0  # the inputs and the output of the delta rule

    @classmethod
    def of(cls, text: Any) -> "MixingSizes":
        """Return the sizes for the transformers config of a text decoder."""
        layers = layer_configs(text)
        heads, kv_heads = min(map(head_counts, layers))
        head_size = kv_numbers_a_token(layers[0]) // (2 * head_counts(layers[0])[1])
        kinds = layer_kinds(text)
        sizes = cls(heads, kv_heads, head_size, kinds.count("full_attention"))
        if not hasattr(text, "linear_num_value_heads"):
            return sizes
        return replace(
            sizes,
            linear_layers=kinds.count("linear_attention"),
            linear_heads=text.linear_num_value_heads,
            numbers_a_linear_head=2 * (text.linear_key_head_dim + text.linear_value_head_dim),
        )

    def exchanged_numbers(self, ranks: int) -> float:
        """Return what the busiest rank fetches and gets back in one pass through all layers."""
        in_full_layer = 2 * self.heads * self.head_size + self._fetched_kv(ranks)
        in_linear_layer = (self.linear_heads + self._padding_heads(ranks)) * self.numbers_a_linear_head
        return self.full_layers * in_full_layer + self.linear_layers * in_linear_layer

    def added_numbers(self, ranks: int) -> float:
        """Return how much more a layer saves on the fullest rank than if the slice were a row of its own."""
        if ranks == 1:
            return 0
        # The first of n parts with equal work has √n times its share of the tokens. The kernel saves their queries
        # and outputs, and the layer saves the outputs that come back too.
        parts = ranks // math.gcd(self.heads, ranks)
        queries_and_outputs = (2 * math.sqrt(parts) - 1) * self.heads * self.head_size
        in_full_layer = queries_and_outputs + self._fetched_kv(ranks) - 2 * self.kv_heads * self.head_size
        # The kernel's backward pass holds about four times its inputs and output.
        in_linear_layer = 4 * self._padding_heads(ranks) * self.numbers_a_linear_head
        return max(in_full_layer, in_linear_layer)

    def _padding_heads(self, ranks: int) -> int:
        """Return the heads of zeros that give each rank equally many in the delta rule."""
        return -self.linear_heads % ranks

    def _fetched_kv(self, ranks: int) -> float:
        """Return the keys and values that the last part fetches: those of the whole line, for its group of heads."""
        head_groups = math.gcd(self.heads, ranks)
        kv_heads_a_group = math.lcm(self.kv_heads, head_groups) // head_groups
        return 2 * ranks * kv_heads_a_group * self.head_size
