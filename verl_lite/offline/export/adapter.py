"""Writes a LoRA run's adapters as peft saves them, and loads them onto a model without weights to check them."""

from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model_state_dict
from safetensors.torch import save_file

from verl_lite.config.schema import ADAPTER_WEIGHTS
from verl_lite.core.errors import RunError, UsageError
from verl_lite.models.loading import CausalLM
from verl_lite.models.lora import is_adapter, name_in_peft_file
from verl_lite.offline.export.saved_weights import SavedWeights
from verl_lite.offline.export.staging import writing
from verl_lite.storage.manifest import Origin


def write_adapter(
    skeleton: CausalLM, saved: SavedWeights, origin: Origin, folder: Path, dtype: torch.dtype, base_path: str
) -> None:
    """Write the adapter into `folder`, with `base_path` as the model that it belongs on."""
    if not origin.lora_rank:
        raise UsageError("--adapter: the run trained the whole model, and has no adapter")
    if origin.expert_format:
        raise UsageError(f"--adapter: it was trained on experts that were rounded to {origin.expert_format}")
    if not origin.has_plain_base:
        raise UsageError(
            f"--adapter: it was trained on the weights of trainer.init_from, and not on {origin.model_path}"
        )
    names = list(filter(is_adapter, saved.shapes))
    tensors = {name_in_peft_file(name): saved.read(name, dtype) for name in names}
    targets = sorted({name.rpartition(".lora_")[0] for name in names})
    settings = LoraConfig(
        r=origin.lora_rank, lora_alpha=origin.lora_alpha, target_modules=targets, task_type="CAUSAL_LM"
    )
    settings.base_model_name_or_path = base_path
    with writing():
        settings.save_pretrained(str(folder))
        save_file(tensors, folder / ADAPTER_WEIGHTS, {"format": "pt"})
    _check_adapter(skeleton, folder, written=tensors)


def _check_adapter(skeleton: CausalLM, folder: Path, written: dict[str, torch.Tensor]) -> None:
    """Raise RunError unless peft loads exactly the tensors that were written."""
    skeleton.to_empty(device="cpu")  # Nothing touches these pages, so they take no memory.
    loaded = PeftModel.from_pretrained(skeleton, folder, low_cpu_mem_usage=True, autocast_adapter_dtype=False)
    found = get_peft_model_state_dict(loaded, save_embedding_layers=False)
    is_same = found.keys() == written.keys() and all(
        not tensor.is_meta and tensor.equal(written[name].to(tensor.dtype)) for name, tensor in found.items()
    )
    if not is_same:
        raise RunError("when peft loads the adapter, its tensors differ from the checkpoint's")
