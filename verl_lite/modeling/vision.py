"""The part of a model that sees."""

from verl_lite.modeling.loading import CausalLM


def freeze_vision(lm: CausalLM) -> None:
    """No model is loaded with such a part yet."""
