"""Loads a Hugging Face causal LM the same way for the trainer and the torch engine."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoConfig, AutoImageProcessor, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.utils import logging as transformers_logging

from verl_lite.config.schema import ModelConfig
from verl_lite.core.errors import UsageError
from verl_lite.models.attention import BACKEND, decodes_with_layouts, is_packable
from verl_lite.models.families import FAMILIES, family_of
from verl_lite.models.linear_attention import hand_to_layouts, keep_kernels_off_the_cpu

# A transformers model. Its attributes depend on the architecture, so they cannot be typed.
CausalLM = Any
IMAGE_FAMILIES = tuple(name for name, family in FAMILIES.items() if family.takes_images)


def compute_dtype(device: torch.device) -> torch.dtype:
    """Return bf16 for a GPU and fp32 for a CPU. Most CPUs have no bf16 arithmetic, and are 100 times slower in it."""
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def load_model(config: ModelConfig, dtype: torch.dtype | str) -> CausalLM:
    """Return the model with its weights on the CPU, in evaluation mode, as the torch engine runs it."""
    transformers_logging.disable_progress_bar()
    with _blaming_the_path(config):
        architecture = read_architecture(config)
        options = _loading_options(config, architecture, takes_layout=decodes_with_layouts(architecture))
        loaded: Any = auto_class(architecture).from_pretrained(
            config.path, dtype=dtype, output_loading_info=True, **options
        )
    model, report = loaded
    missing = sorted(report["missing_keys"])
    if missing:  # transformers would fill them with random numbers.
        raise UsageError(f"model.path: {config.path} has no weights for {len(missing)} tensors, such as {missing[0]}")
    keep_kernels_off_the_cpu(model)
    return model.eval()


def build_skeleton(config: ModelConfig, dtype: torch.dtype) -> CausalLM:
    """Return the model on the meta device, where it takes no memory, in evaluation mode, as the trainer runs it."""
    with _blaming_the_path(config), torch.device("meta"):
        architecture = read_architecture(config)
        takes_layout = is_packable(architecture)
        options = _loading_options(config, architecture, takes_layout=takes_layout)
        skeleton = auto_class(architecture).from_config(architecture, dtype=dtype, **options).eval()
    if takes_layout:
        hand_to_layouts(skeleton)
    return skeleton


def auto_class(architecture: Any) -> Any:
    """Return the class of transformers that loads a model with this config."""
    return AutoModelForImageTextToText if family_of(architecture).takes_images else AutoModelForCausalLM


@functools.cache
def load_image_processor(path: str) -> Any:
    """Return the model's image processor. It uses Pillow, so that nodes with and without torchvision agree."""
    return AutoImageProcessor.from_pretrained(path, backend="pil")


@contextlib.contextmanager
def _blaming_the_path(config: ModelConfig) -> Iterator[None]:
    """Turn transformers' errors about a missing or malformed model into a UsageError that names model.path."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise UsageError(f"model.path: cannot load {config.path}: {str(error).splitlines()[0]}") from error


def read_architecture(config: ModelConfig) -> Any:
    """Return the model's transformers config. This package calls it the architecture, to tell it from the run's."""
    return AutoConfig.from_pretrained(config.path, trust_remote_code=config.trust_remote_code)


def _loading_options(config: ModelConfig, architecture: Any, *, takes_layout: bool) -> dict[str, Any]:
    options: dict[str, Any] = {"trust_remote_code": config.trust_remote_code}
    if takes_layout and family_of(architecture).takes_images:  # The vision tower keeps its own attention.
        options["attn_implementation"] = {"text_config": BACKEND}
    elif takes_layout:
        options["attn_implementation"] = BACKEND
    elif getattr(architecture.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # transformers' SDPA leaves the cap out.
    return options
