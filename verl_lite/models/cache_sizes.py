"""Computes from a transformers config how much a model's layers keep of the tokens that they have read."""

from typing import Any


def layer_configs(text_config: Any) -> list[Any]:
    """Return a config for each layer. In some models, such as Gemma 4, the layers differ in their heads."""
    if getattr(text_config, "is_heterogeneous", False):
        return list(text_config.per_layer_config)
    return [text_config] * text_config.num_hidden_layers


def layer_kinds(text_config: Any) -> list[str]:
    """Return each layer's kind of attention. A config that names none has full attention in every layer."""
    return list(getattr(text_config, "layer_types", None) or ["full_attention"] * text_config.num_hidden_layers)


def head_counts(layer: Any) -> tuple[int, int]:
    """Return a layer's query heads and KV heads. A model without attention counts as having one of each."""
    heads = getattr(layer, "num_attention_heads", None) or 1
    kv_heads = getattr(layer, "num_key_value_heads", None) or heads
    return heads, kv_heads


def kv_numbers_a_token(layer: Any) -> int:
    """Return how many numbers one token adds to one layer's KV cache: 2 × KV heads × the size of a head."""
    heads, kv_heads = head_counts(layer)
    head_size = getattr(layer, "head_dim", None) or layer.hidden_size // heads
    return int(2 * kv_heads * head_size)


def recurrent_state_numbers(text_config: Any) -> int:
    """Return how many numbers one sequence's state has in one linear-attention layer, or 0 if there is none."""
    if not hasattr(text_config, "linear_num_value_heads"):
        return 0
    numbers_a_head = text_config.linear_key_head_dim * text_config.linear_value_head_dim
    return int(text_config.linear_num_value_heads * numbers_a_head)
