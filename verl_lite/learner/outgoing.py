"""The trainer's weights as an engine wants them: whole, in its dtype, and a layer at a time."""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import revert_weight_conversion

from verl_lite.algo.mxfp4 import round_to_mxfp4
from verl_lite.learner.model import ShardedModel
from verl_lite.models.families import family_of
from verl_lite.models.loading import compute_dtype
from verl_lite.models.lora import is_adapter
from verl_lite.models.nf4 import dequantize, is_quantized_state, quantized_layers
from verl_lite.models.state import weights_of
from verl_lite.models.vision import tower_of

_LAYER = re.compile(r".*?\.\d+\.")


class OutgoingWeights:
    """Reads a trainer's weights for a sync. It gathers from all ranks, so all must make the same calls.

    transformers renames and fuses some tensors when it loads them. With `checkpoint_names` that is undone, as vLLM
    needs, except that experts stay stacked in the families for which vLLM takes them so.
    """

    def __init__(self, model: ShardedModel, *, checkpoint_names: bool, with_tower: bool = True) -> None:
        self._model = model
        self._checkpoint_names = checkpoint_names
        self._with_tower = with_tower
        self._dtype = compute_dtype(model.device)
        self._quantized = quantized_layers(model.lm)

    def stream(self) -> Iterator[tuple[str, Tensor]]:
        """Yield all weights but the adapters, with the values that the trainer computes with."""
        return self._convert(self._gather)

    def shapes(self) -> Iterator[tuple[str, Tensor]]:
        """Yield what `stream` yields, as meta tensors."""
        return self._convert(self._describe)

    def adapters(self) -> dict[str, Tensor]:
        """Return the factors of LoRA on the CPU, named as in peft's files: MAP.lora_A.weight and MAP.lora_B.weight."""
        factors = {
            name.replace(".default.", "."): self._whole(tensor).cpu()
            for name, tensor in weights_of(self._model.lm).items()
            if is_adapter(name)
        }
        return self._rename(factors)

    def _convert(self, materialise: Callable[[str, Tensor], Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Yield what `materialise` makes of each base weight. Renaming can split or join tensors within a layer."""
        weights = self._base_weights()
        for _, names in itertools.groupby(sorted(weights), layer_of):
            if self._checkpoint_names:
                layer = {name: materialise(name, weights[name]) for name in names}
                yield from self._rename(layer).items()
            else:
                yield from ((name, materialise(name, weights[name])) for name in names)

    def _base_weights(self) -> dict[str, Tensor]:
        """Return the weights without the adapters. A 4-bit map has no weight, so a meta tensor stands for it."""
        lm = self._model.lm
        unused = set() if self._with_tower else tower_of(lm)
        weights = {
            name: tensor
            for name, tensor in weights_of(lm).items()
            if not (is_adapter(name) or is_quantized_state(name) or tensor in unused)
        }
        for name, layer in self._quantized.items():
            weights[name] = torch.empty(layer.out_features, layer.in_features, dtype=self._dtype, device="meta")
        return weights

    def _rename(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the tensors under the names, and in the layout, that the engine wants."""
        if not self._checkpoint_names:
            return tensors
        stacked_names = family_of(self._model.lm.config).vllm_experts
        stacked = {}
        others = dict(tensors)
        for name in tensors:
            for ending, vllm_ending in stacked_names.items():
                if name.endswith(ending):
                    stacked[name.removesuffix(ending) + vllm_ending] = others.pop(name)
        renamed: dict[str, Tensor] = revert_weight_conversion(self._model.lm, others)
        return renamed | stacked

    def _gather(self, name: str, tensor: Tensor) -> Tensor:
        """Return a weight unsharded, with the values that the trainer's forward pass uses."""
        if name in self._quantized:
            return self._dequantize(name, tensor.shape)
        return self._whole(tensor, rounded_along=self._model.rounded_experts.get(name))

    def _describe(self, name: str, tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=self._dtype_of(tensor), device="meta")

    def _dequantize(self, name: str, shape: torch.Size) -> Tensor:
        layer = self._quantized[name]
        codes = layer.nf4_codes.to(self._model.device)
        scales = layer.nf4_scales.to(self._model.device)
        return dequantize(codes, scales, shape).to(self._dtype)

    def _whole(self, tensor: Tensor, rounded_along: int | None = None) -> Tensor:
        """Gather a tensor. Given the index of its input dimension, each rank first rounds its shard to MXFP4."""
        # An offloaded shard moves before it is cast. In one call, torch would cast it on the CPU, into unpinned memory.
        shard = tensor.detach().to(self._model.device)
        shard = shard.to(self._dtype_of(tensor))
        if not isinstance(shard, DTensor):
            return shard
        if rounded_along is not None:
            shard = cast(DTensor, shard.clone())  # Without a cast, it is still the master.
            shard.to_local().copy_(round_to_mxfp4(shard.to_local(), rounded_along))
        return shard.full_tensor()

    def _dtype_of(self, tensor: Tensor) -> torch.dtype:
        """Return the dtype that a tensor is sent in. Buffers, such as a router's balancing bias, keep theirs."""
        return self._dtype if isinstance(tensor, nn.Parameter) else tensor.dtype


def layer_of(name: str) -> str:
    """Return the prefix that a weight shares with its layer, such as "model.layers.3.", or its name if it has none."""
    match = _LAYER.match(name)
    return match[0] if match else name
