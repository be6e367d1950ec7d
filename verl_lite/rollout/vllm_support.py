"""Tells, without importing vLLM, whether it can run a model and take its weights and adapters from the trainer."""

import importlib.util

import torch

from verl_lite.config.schema import ModelConfig
from verl_lite.models.experts import experts_of
from verl_lite.models.families import family_of
from verl_lite.models.loading import build_skeleton, read_architecture


def find_serving_obstacle(model: ModelConfig, *, on_gpu: bool, is_vllm_required: bool) -> str | None:
    """Return why vLLM should not run this model, if there is a reason."""
    architecture = read_architecture(model)
    # vLLM's code for Qwen3.5 imports its vision tower, even for a checkpoint that has none.
    needs_torchvision = hasattr(architecture, "vision_config") or architecture.model_type.startswith("qwen3_5")
    if needs_torchvision and not importlib.util.find_spec("torchvision"):
        return f"vLLM needs torchvision for {architecture.model_type}"
    if family_of(architecture).has_delta_rule and not (on_gpu or is_vllm_required):
        return f"on a CPU, vLLM runs {architecture.model_type} only in bf16, which is slow (rollout.name=vllm does so)"
    return None


def find_sync_obstacle(model: ModelConfig, *, on_gpu: bool, is_vllm_required: bool) -> str | None:
    """Return why vLLM should not serve this model while it is trained, if there is a reason.

    A user who asks for vLLM may try LoRA on a family where it is untried. The engine then makes its own checks.
    """
    architecture = read_architecture(model)
    family = family_of(architecture)
    if not family.vllm_reloads:
        return f"vLLM cannot take new weights for the experts of {architecture.model_type}"
    if not model.lora_rank:
        return None
    if family.vllm_lora == "fails":
        return f"vLLM cannot take the trainer's base weights for {architecture.model_type} while LoRA is on"
    if not on_gpu and experts_of(build_skeleton(model, torch.float32)):
        return "with LoRA on, vLLM runs experts on Triton kernels, which need a GPU"
    has_latent_attention = bool(getattr(architecture.get_text_config(), "kv_lora_rank", None))
    adapts_kv_b_proj = any(name == "all-linear" or name.endswith("kv_b_proj") for name in model.target_modules)
    if has_latent_attention and adapts_kv_b_proj:
        return "vLLM decodes with a copy of kv_b_proj that has no adapter, and model.target_modules includes that map"
    if family.vllm_lora == "untried" and not is_vllm_required:
        return f"vLLM is not known to apply LoRA adapters to {architecture.model_type} (rollout.name=vllm tries it)"
    return None
