"""The shapes of the models on the hardware ladder. The plan and the dry run need nothing more of a model."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig


def _shape(hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, vocabulary: int) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 262_144,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
    }


_TIED = {"tie_word_embeddings": True}
_WIDE_HEADS = {"head_dim": 128}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_LINEAR_ATTENTION = {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 32}
_QWEN_3_5 = {
    "text_config": _shape(4096, 12_288, 32, 16, 4, 248_320) | _LINEAR_ATTENTION,
    "vision_config": {"out_hidden_size": 4096},
}

MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "SmolLM2-360M": ("llama", _shape(960, 2560, 32, 15, 5, 49_152) | _TIED),
    "Qwen3-0.6B": ("qwen3", _shape(1024, 3072, 28, 16, 8, 151_936) | _WIDE_HEADS | _TIED),
    "Qwen3-1.7B": ("qwen3", _shape(2048, 6144, 28, 16, 8, 151_936) | _WIDE_HEADS | _TIED),
    "Qwen2.5-7B": ("qwen2", _shape(3584, 18_944, 28, 28, 4, 152_064)),
    "Qwen3-8B": ("qwen3", _shape(4096, 12_288, 36, 32, 8, 151_936) | _WIDE_HEADS),
    "Qwen3.5-9B": ("qwen3_5", _QWEN_3_5),
    "Qwen3-30B-A3B": ("qwen3_moe", _shape(2048, 6144, 48, 32, 4, 151_936) | _WIDE_HEADS | _EXPERTS),
    "Qwen2.5-72B": ("qwen2", _shape(8192, 29_568, 80, 64, 8, 152_064)),
    "MiMo-V2-Flash": ("mimo_v2_flash", {"dtype": "bfloat16"}),  # transformers' defaults have its shape.
}


def write_config(name: str, parent: Path) -> str:
    """Write the model's config.json into a new folder under `parent`, and return that folder."""
    model_type, shape = MODELS[name]
    AutoConfig.for_model(model_type, **shape).save_pretrained(parent / name)
    return str(parent / name)
