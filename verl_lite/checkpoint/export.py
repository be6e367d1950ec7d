"""Turns a checkpoint into a Hugging Face folder, a shard at a time, in one process."""

import itertools
import json
import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import logging as transformers_logging

from verl_lite.agent.chat import Chat
from verl_lite.algo.mxfp4 import round_to_mxfp4
from verl_lite.checkpoint.catalog import Origin
from verl_lite.checkpoint.export_check import check_chat, check_weights, checksum
from verl_lite.checkpoint.model_files import write_model_files
from verl_lite.checkpoint.saved_weights import SavedWeights
from verl_lite.checkpoint.staging import writing
from verl_lite.config.defaults import default_config
from verl_lite.config.schema import ModelConfig
from verl_lite.errors import UsageError
from verl_lite.modeling.loading import CausalLM, build_skeleton, read_architecture
from verl_lite.modeling.state import weights_of
from verl_lite.training.lora import factors_of, is_adapter, merged
from verl_lite.training.moe import round_experts
from verl_lite.training.outgoing import layer_of

log = logging.getLogger(__name__)
_SHARD_BYTES = 2**29


def export(url: str, origin: Origin, folder: Path, dtype_name: str | None, model_path: str | None) -> None:
    """Writes the weights at `url` into the empty `folder`, with the other files of `model_path` or of the origin."""
    dtype = getattr(torch, dtype_name or origin.compute_dtype)
    base, chat, model, saved = _open(url, origin, dtype, model_path)
    if hasattr(read_architecture(base), "vision_config") and not hasattr(model.config, "vision_config"):
        log.warning("The run trained only the text part of %s, so the export takes no images.", base.path)
    write_model_files(model, base, chat.stop_ids, origin.template_kwargs, folder)
    checksums = _write_weights(model, saved, origin, folder)
    log.info("Loading the export to check it.")
    exported = replace(base, path=str(folder))
    check_chat(exported, chat, origin.template_kwargs)
    check_weights(exported, checksums, dtype)


def export_adapter(url: str, origin: Origin, folder: Path, dtype_name: str | None, model_path: str | None) -> None:
    from verl_lite.checkpoint.adapter import write_adapter  # peft takes a second

    *_, model, saved = _open(url, origin, dtype := getattr(torch, dtype_name or "float32"), model_path)
    write_adapter(model, saved, origin, folder, dtype)


def _open(
    url: str, origin: Origin, dtype: torch.dtype, model_path: str | None
) -> tuple[ModelConfig, Chat, CausalLM, SavedWeights]:
    transformers_logging.disable_progress_bar()
    path = os.path.expanduser(model_path or origin.model_path)
    base = default_config({"model.path": path, "model.trust_remote_code": origin.trust_remote_code}).model
    try:
        chat, model = Chat(base, origin.template_kwargs), build_skeleton(base, dtype)
    except UsageError as error:
        is_gone = os.path.isabs(base.path) and not os.path.isdir(base.path)  # transformers takes it for a hub name
        cause = f"there is no folder {base.path}" if is_gone else str(error).removeprefix("model.path: ")
        raise UsageError(f"--model must name the run's model, for its config and tokenizer: {cause}") from error
    saved, wanted = SavedWeights(url), {name: tensor.shape for name, tensor in weights_of(model).items()}
    if differing := sorted(name for name, _ in wanted.items() ^ saved.shapes.items() if not is_adapter(name)):
        raise UsageError(
            f"--model: {base.path} is not the model of this checkpoint. They differ in the name or shape of "
            f"{len(differing)} tensors, such as {differing[0]}"
        )
    return base, chat, model, saved


def _write_weights(model: CausalLM, saved: SavedWeights, origin: Origin, folder: Path) -> dict[str, int]:
    """Returns the checksum of each tensor, by its name in the model."""
    weights = weights_of(model)
    rounded = round_experts(model, recompute=False) if origin.expert_format else {}

    def read(name: str) -> Tensor:
        if name in rounded:  # from the dtype that the trainer rounds from, or some elements would go the other way
            return round_to_mxfp4(saved.read(name, getattr(torch, origin.compute_dtype)), rounded[name]).to(model.dtype)
        if factors_of(name)[0] in saved.shapes:
            scale = origin.lora_alpha / origin.lora_rank
            return merged(saved.read(name, model.dtype), name, lambda own: saved.read(own, None), scale)
        # Buffers, such as a router's balancing bias, keep their precision.
        return saved.read(name, model.dtype if isinstance(weights[name], nn.Parameter) else None)

    shards, size = list(_shards(weights)), sum(tensor.nbytes for tensor in weights.values())
    checksums: dict[str, int] = {}
    files: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        log.info("Writing %s (%.2f GB in all, %s).", file, size / 1e9, str(model.dtype).removeprefix("torch."))
        tensors = {name: read(name) for name in names}
        checksums |= {name: checksum(name, tensor, model.dtype) for name, tensor in tensors.items()}
        tensors = {name: tensor.contiguous() for name, tensor in revert_weight_conversion(model, tensors).items()}
        with writing():
            save_file(tensors, folder / file, {"format": "pt"})
        files |= dict.fromkeys(tensors, file)
        del tensors  # before the next are read
    with writing():
        index = {"metadata": {"total_size": size}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    return checksums


def _shards(weights: dict[str, Tensor]) -> Iterator[list[str]]:
    """Of whole layers, since undoing transformers' conversions may take several tensors of one."""
    shard: list[str] = []
    for _, names in itertools.groupby(sorted(weights), layer_of):
        layer = list(names)
        if shard and sum(weights[name].nbytes for name in shard + layer) > _SHARD_BYTES:
            yield shard
            shard = []
        shard += layer
    yield shard
