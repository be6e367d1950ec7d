"""The trainer's weights as an engine wants them: whole, in its dtype, and a layer at a time."""

import itertools
import re
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import revert_weight_conversion

from verl_lite.algo.mxfp4 import round_to_mxfp4
from verl_lite.modeling.loading import compute_dtype
from verl_lite.modeling.state import weights_of
from verl_lite.modeling.vision import tower_of
from verl_lite.training.lora import factors_of, is_adapter, merged
from verl_lite.training.model import ShardedModel

_LAYER = re.compile(r".*?\.\d+\.")


class OutgoingWeights:
    """vLLM wants `checkpoint_names`, which transformers changes on loading: it fuses experts, for one."""

    def __init__(self, model: ShardedModel, *, checkpoint_names: bool) -> None:
        self._model, self._checkpoint_names = model, checkpoint_names

    def stream(self) -> Iterator[tuple[str, Tensor]]:
        """Gathers from all ranks, so all must iterate it. The shards may be offloaded."""
        return self._convert(self._gather)

    def shapes(self) -> Iterator[tuple[str, Tensor]]:
        """What `stream` yields, as meta tensors."""
        return self._convert(lambda _, tensor: torch.empty(tensor.shape, dtype=self._dtype(tensor), device="meta"))

    def _convert(self, materialise: Callable[[str, Tensor], Tensor]) -> Iterator[tuple[str, Tensor]]:
        self._weights = weights_of(self._model.lm)
        unused = tower_of(self._model.lm) if self._checkpoint_names else set()  # vLLM loads the text part alone
        weights = {name: t for name, t in self._weights.items() if not (is_adapter(name) or t in unused)}
        for _, names in itertools.groupby(sorted(weights), layer_of):
            if self._checkpoint_names:
                layer = {name: materialise(name, weights[name]) for name in names}
                yield from revert_weight_conversion(self._model.lm, layer).items()
            else:
                yield from ((name, materialise(name, weights[name])) for name in names)

    def _gather(self, name: str, tensor: Tensor) -> Tensor:
        whole, weights = self._whole(tensor, self._dtype(tensor)), self._weights
        if factors_of(name)[0] in weights:
            return merged(whole, name, lambda own: self._whole(weights[own], whole.dtype), self._model.lora_scale)
        return round_to_mxfp4(whole, self._model.rounded[name]) if name in self._model.rounded else whole

    def _whole(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        moved = tensor.detach().to(self._model.device, dtype)
        return moved.full_tensor() if isinstance(moved, DTensor) else moved

    def _dtype(self, tensor: Tensor) -> torch.dtype:
        """Buffers, such as a router's balancing bias, keep their precision."""
        return compute_dtype(self._model.device) if isinstance(tensor, nn.Parameter) else tensor.dtype


def layer_of(name: str) -> str:
    match = _LAYER.match(name)
    return match[0] if match else name
