"""What verl_lite knows about each family of models, by the `model_type` in its config.json.

A family that is not listed still trains. It gets the defaults of `Family`, which are slower but safe. To add a family,
add a row here and a tiny model to tests/support/models.py, where the tests compare it with plain transformers.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal


@dataclass(frozen=True)
class Family:
    """What one architecture can do, beyond what its config says. What is said of vLLM holds for version 0.32."""

    # Tokens meet only in causal attention, and each layer passes its sliding window and its sinks to the attention
    # backend. Then sequences can be packed without padding, share their prefixes, and be split over ranks.
    packable: bool = False

    # The layers that its config calls linear_attention run the gated delta rule, which the trainer can pack too.
    has_delta_rule: bool = False

    # The model takes images. Image tokens attend causally, and meet the vision tower only at the embeddings.
    takes_images: bool = False

    # Its RMS norms multiply by 1 + weight, where those of other families multiply by the weight.
    norms_add_one: bool = False

    # At most how many times larger the KV cache is than the config's count of KV heads implies.
    kv_cache_factor: int = 1

    # Whether vLLM can take new weights. It cannot if its code for the family copies the experts past the weight
    # loaders, on which a reload relies.
    vllm_reloads: bool = True

    # "works": vLLM applies an adapter to every linear map of the layers, and can reload the base beneath it.
    # "fails": vLLM's code for the family looks weights up by their plain names, which its LoRA wrappers change.
    vllm_lora: Literal["works", "fails", "untried"] = "untried"

    # If vLLM loads a layer's experts stacked, as transformers holds them: the ending of each such tensor's name in
    # transformers, and its ending in vLLM. Other experts are sent in the layout of the checkpoint. That is one expert
    # at a time for DeepSeek and MiMo, and stacked anyway for Granite and gpt-oss.
    vllm_experts: Mapping[str, str] = field(default_factory=dict)


_GATE_UP = ".mlp.experts.gate_up_proj"  # [experts, 2 × width, hidden], with the gate's rows first
_DOWN = ".mlp.experts.down_proj"  # [experts, hidden, width]
_SAME_NAMES = {_GATE_UP: _GATE_UP, _DOWN: _DOWN}
_MIXTRAL_NAMES = {_GATE_UP: ".block_sparse_moe.experts.w13", _DOWN: ".block_sparse_moe.experts.w2"}
_DELTA_RULE = Family(packable=True, has_delta_rule=True, norms_add_one=True, vllm_lora="works")

FAMILIES = {
    "deepseek_v2": Family(vllm_lora="fails"),
    "deepseek_v3": Family(vllm_lora="fails"),
    "gemma2": Family(vllm_lora="works"),
    "gemma3_text": Family(packable=True, norms_add_one=True, vllm_lora="works"),
    "glm4_moe": Family(vllm_lora="works", vllm_experts=_SAME_NAMES),
    "gpt_oss": Family(vllm_reloads=False),
    "granite": Family(packable=True, vllm_lora="works"),
    "granitemoe": Family(packable=True, vllm_lora="works"),
    "granitemoehybrid": Family(packable=True),
    "idefics3": Family(takes_images=True),
    "llama": Family(packable=True, vllm_lora="works"),
    "mimo_v2_flash": Family(packable=True, kv_cache_factor=2),  # Its sliding layers have twice as many KV heads.
    "mistral": Family(packable=True, vllm_lora="works"),
    "mixtral": Family(packable=True, vllm_lora="works", vllm_experts=_MIXTRAL_NAMES),
    "olmo2": Family(packable=True),
    "olmoe": Family(vllm_lora="works", vllm_experts=_SAME_NAMES),
    "qwen2": Family(packable=True, vllm_lora="works"),
    "qwen2_moe": Family(vllm_lora="works", vllm_experts=_SAME_NAMES),
    "qwen3": Family(packable=True, vllm_lora="works"),
    "qwen3_5": replace(_DELTA_RULE, takes_images=True),
    "qwen3_5_moe": replace(_DELTA_RULE, takes_images=True, vllm_experts=_SAME_NAMES),
    "qwen3_5_moe_text": replace(_DELTA_RULE, vllm_experts=_SAME_NAMES),
    "qwen3_5_text": _DELTA_RULE,
    "qwen3_moe": Family(packable=True, vllm_lora="works", vllm_experts=_SAME_NAMES),
    "qwen3_next": replace(_DELTA_RULE, vllm_experts=_SAME_NAMES),
}
PACKABLE_FAMILIES = tuple(name for name, family in FAMILIES.items() if family.packable)


def family_of(architecture: Any) -> Family:
    """Return the row for a transformers config, or the defaults if its family is not listed."""
    return FAMILIES.get(architecture.model_type, Family())
