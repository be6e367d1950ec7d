"""Turns a checkpoint into a Hugging Face folder, a shard at a time, in one process."""

import itertools
import json
import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import logging as transformers_logging

from verl_lite.algo.mxfp4 import round_to_mxfp4
from verl_lite.chat.template import ChatTemplate
from verl_lite.config.defaults import default_config
from verl_lite.config.schema import ModelConfig
from verl_lite.core.errors import UsageError
from verl_lite.learner.outgoing import layer_of
from verl_lite.learner.rounded_experts import matrices_to_round
from verl_lite.models.loading import CausalLM, build_skeleton, read_architecture
from verl_lite.models.lora import factors_of, merged
from verl_lite.models.state import weights_of
from verl_lite.offline.export.check import check_chat, check_weights, checksum, probing_kwargs
from verl_lite.offline.export.merge_loss import MergeLoss
from verl_lite.offline.export.model_files import write_model_files
from verl_lite.offline.export.saved_weights import SavedWeights
from verl_lite.offline.export.staging import writing
from verl_lite.storage.manifest import Origin

log = logging.getLogger(__name__)
_SHARD_BYTES = 2**29
_BASE_FOLDER = "base"


class _ExportInputs(NamedTuple):
    """What an export is made from."""

    base: ModelConfig  # the model that the run started from, which gives the config and the tokenizer
    chat: ChatTemplate
    skeleton: CausalLM  # that model's modules, without weights
    saved: SavedWeights


def export(url: str, origin: Origin, folder: Path, dtype_name: str | None, model_path: str | None) -> None:
    """Write the weights at `url` into the empty `folder`, with the other files of `model_path` or of the origin."""
    # A LoRA update is often smaller than the spacing of bf16 numbers, so merging in bf16 would round it away.
    default_dtype = "float32" if origin.lora_rank else origin.compute_dtype
    dtype = getattr(torch, dtype_name or default_dtype)
    _export_model(url, origin, folder, dtype, model_path, merge_adapters=True)
    if origin.lora_rank and dtype == torch.float32:
        log.info(
            "Load this export in float32: bfloat16, which vLLM would choose, rounds a small LoRA update away. "
            "To serve in bfloat16, export with --adapter."
        )


def export_adapter(
    url: str, origin: Origin, folder: Path, dtype_name: str | None, model_path: str | None, destination: Path
) -> None:
    """Write peft's adapter into the empty `folder`, whose files will then move to `destination`.

    A QLoRA adapter was trained on rounded weights that exist nowhere else, so they are written beside it.
    """
    from verl_lite.offline.export.adapter import write_adapter  # peft takes a second

    dtype = getattr(torch, dtype_name or "float32")
    inputs = _open_inputs(url, origin, dtype, model_path)
    base_path = str(destination.absolute() / _BASE_FOLDER) if origin.load_in_4bit else origin.model_path
    write_adapter(inputs.skeleton, inputs.saved, origin, folder, dtype, base_path)
    if origin.load_in_4bit:
        log.warning(
            "The adapter was trained on %s rounded to 4 bits. Load it onto those weights, which go into %s.",
            origin.model_path,
            base_path,
        )
        with writing():
            (folder / _BASE_FOLDER).mkdir()
        base_dtype = getattr(torch, origin.compute_dtype)
        _export_model(url, origin, folder / _BASE_FOLDER, base_dtype, model_path, merge_adapters=False)


def _export_model(
    url: str, origin: Origin, folder: Path, dtype: torch.dtype, model_path: str | None, *, merge_adapters: bool
) -> None:
    """Write a whole model, and then load it to check it."""
    base, chat, model, saved = _open_inputs(url, origin, dtype, model_path)
    if hasattr(read_architecture(base), "vision_config") and not hasattr(model.config, "vision_config"):
        log.warning("The run trained only the text part of %s, so the export takes no images.", base.path)
    write_model_files(model, base, chat.stop_ids, origin.template_kwargs, folder)
    if origin.hidden_template_kwargs:
        names = ", ".join(origin.hidden_template_kwargs)
        log.info("The run gave the chat template %s, whose values are not stored. Give it the same.", names)
    checksums = _write_weights(model, saved, origin, folder, merge_adapters=merge_adapters)
    log.info("Loading the export to check it.")
    exported = replace(base, path=str(folder))
    check_chat(exported, chat, probing_kwargs(base, origin))
    check_weights(exported, checksums, dtype)


def _open_inputs(url: str, origin: Origin, dtype: torch.dtype, model_path: str | None) -> _ExportInputs:
    """Open the checkpoint and the run's model. Raise UsageError if they do not belong together."""
    transformers_logging.disable_progress_bar()
    path = os.path.expanduser(model_path or origin.model_path)
    base = default_config({"model.path": path, "model.trust_remote_code": origin.trust_remote_code}).model
    try:
        chat = ChatTemplate(base, probing_kwargs(base, origin))
        model = build_skeleton(base, dtype)
    except UsageError as error:
        is_gone = os.path.isabs(base.path) and not os.path.isdir(base.path)  # transformers takes it for a hub name
        cause = f"there is no folder {base.path}" if is_gone else str(error).removeprefix("model.path: ")
        raise UsageError(f"--model must name the run's model, for its config and tokenizer: {cause}") from error
    saved = SavedWeights(url)
    differing = saved.mismatches({name: tensor.shape for name, tensor in weights_of(model).items()})
    if differing:
        raise UsageError(
            f"--model: {base.path} is not the model of this checkpoint. They differ in the name or shape of "
            f"{len(differing)} tensors, such as {differing[0]}"
        )
    return _ExportInputs(base, chat, model, saved)


def _write_weights(
    model: CausalLM, saved: SavedWeights, origin: Origin, folder: Path, *, merge_adapters: bool
) -> dict[str, int]:
    """Write the shards and their index, and return the checksum of each tensor by its name in the model."""
    weights = weights_of(model)
    rounded = matrices_to_round(model) if origin.expert_format else {}
    merge_loss = MergeLoss(model.dtype)

    def read(name: str) -> Tensor:
        if name in rounded:
            # Rounding starts from the dtype that the trainer rounds from, or some elements would go the other way.
            experts = saved.read(name, getattr(torch, origin.compute_dtype))
            return round_to_mxfp4(experts, rounded[name]).to(model.dtype)
        if not isinstance(weights[name], nn.Parameter):  # buffers, such as a router's bias, keep their precision
            return saved.read(name, None)
        if merge_adapters and factors_of(name)[0] in saved.shapes:
            base = saved.read_base(name, weights[name].shape, torch.float32)
            exact = merged(base, name, lambda factor: saved.read(factor, None), origin.lora_alpha / origin.lora_rank)
            merge_loss.add(base, exact)
            return exact.to(model.dtype)
        return saved.read_base(name, weights[name].shape, model.dtype)

    shards = list(_shards(weights))
    size = sum(tensor.nbytes for tensor in weights.values())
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
        del tensors  # They are freed before the next shard is read.
    with writing():
        index = {"metadata": {"total_size": size}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    merge_loss.warn()
    return checksums


def _shards(weights: dict[str, Tensor]) -> Iterator[list[str]]:
    """Yield the names of each shard's tensors.

    A shard has whole layers, since undoing transformers' conversions may take several tensors of one layer.
    """
    shard: list[str] = []
    for _, names in itertools.groupby(sorted(weights), layer_of):
        layer = list(names)
        if shard and sum(weights[name].nbytes for name in shard + layer) > _SHARD_BYTES:
            yield shard
            shard = []
        shard += layer
    yield shard
