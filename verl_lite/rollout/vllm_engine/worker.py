"""The methods that verl_lite adds to each of vLLM's workers. The engine calls them by name."""

from collections.abc import Callable

import torch
from torch import nn
from vllm.device_allocator.cumem import CuMemAllocator
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

# Importing this module also registers the object_store backend in the worker.
from verl_lite.rollout.vllm_engine.receiver import repack_for_cpu


class WorkerExtension:
    """vLLM mixes this class into its worker, which has the attributes that are declared here."""

    device: torch.device
    get_model: Callable[[], nn.Module]

    @torch.no_grad()
    def fill_weights_with_nan(self) -> None:
        model = self.get_model()
        for layer in model.modules():
            if is_deferred_attention_layer(layer):  # its parameters are scales of the KV cache, which no sync sends
                continue
            for parameter in layer.parameters(recurse=False):
                if parameter.is_floating_point():
                    parameter.data.fill_(torch.nan)
        if self.device.type == "cpu":
            _fill_packed_linear_maps(model)
            repack_for_cpu(model)

    def take_peak_memory(self) -> int:
        """Return the peak since the last call, which must not span a sleep or a wake-up.

        Sleep takes the memory from under torch's tensors, and torch goes on counting them. So they are subtracted.
        """
        if self.device.type == "cpu":
            return 0
        peak = torch.cuda.max_memory_allocated(self.device)
        torch.cuda.reset_peak_memory_stats(self.device)
        return max(0, peak - _sleeping_bytes())


def _sleeping_bytes() -> int:
    allocator = CuMemAllocator.instance
    if allocator is None:  # the engine does not share its GPU, so it never sleeps
        return 0
    total = 0
    for allocation in allocator.pointer_to_data.values():
        if allocation.is_asleep:
            _, size, *_ = allocation.handle
            total += size
    return total


def _fill_packed_linear_maps(model: nn.Module) -> None:
    """On a CPU, vLLM moves a linear map's weight into its kernel and leaves an empty parameter behind."""
    for layer in model.modules():
        if isinstance(layer, LinearBase) and layer.weight.numel() == 0:
            parameters, _ = get_layerwise_info(layer).restore_metadata
            filled = torch.full(parameters["weight"].shape, torch.nan, dtype=layer.weight.dtype)
            layer.weight = nn.Parameter(filled, requires_grad=False)
            layer.quant_method.process_weights_after_loading(layer)
