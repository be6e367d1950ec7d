"""The methods that verl_lite adds to each of vLLM's workers. The engine calls them by name."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from vllm.config import ModelConfig
from vllm.device_allocator.cumem import CuMemAllocator
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

# Importing this module also registers the object_store backend in the worker.
from verl_lite.rollout.vllm_engine.receiver import repack_for_cpu
from verl_lite.rollout.vllm_engine.reloading import exempt_attention_sinks, settle_waiting_layers


class WorkerExtension:
    """vLLM mixes this class into its worker, which has the attributes that are declared here."""

    device: torch.device
    model_config: ModelConfig
    model_runner: Any
    get_model: Callable[[], nn.Module]
    get_draft_model: Callable[[], nn.Module]

    def prepare_reload(self) -> None:
        """Get the model ready for a weight update that is about to start."""
        exempt_attention_sinks(self.get_model())

    def find_missing_weights(self) -> list[str]:
        """Return the names of the parameters that the present weight update has not brought."""
        return settle_waiting_layers(self.get_model(), is_quantized=self.model_config.quantization is not None)

    def find_unapplied_adapters(self, lora_id: int) -> list[str]:
        """Return the names of the layers whose adapters vLLM has taken and would silently leave out.

        That happens to a layer that it has not wrapped, and to one that the model also holds outside its wrapper.
        """
        model: Any = self.get_model()
        wrappers = model.lora_manager.modules
        adapted = model.lora_manager.get_adapter(lora_id).loras.keys()
        unapplied = set(adapted - wrappers.keys())
        wrapped = {wrappers[name].base_layer: name for name in adapted & wrappers.keys()}
        for path, layer in model.named_modules(remove_duplicate=False):
            if layer in wrapped and not path.endswith(".base_layer"):
                unapplied.add(wrapped[layer])
        return sorted(unapplied)

    @torch.inference_mode()
    def fill_adapters_with_nan(self) -> None:
        """Overwrite the LoRA factors with NaN, so that one which the next sync misses shows."""
        model: Any = self.get_model()
        for layer in model.lora_manager.modules.values():
            for factor in (*layer.lora_a_stacked, *layer.lora_b_stacked):
                factor.fill_(torch.nan)

    @torch.no_grad()
    def fill_weights_with_nan(self) -> None:
        """Overwrite the weights with NaN, so that one which the next sync misses shows."""
        model = self.get_model()
        for layer in model.modules():
            if is_deferred_attention_layer(layer):  # Its parameters are scales of the KV cache, which no sync sends.
                continue
            for parameter in layer.parameters(recurse=False):
                if parameter.is_floating_point():
                    parameter.data.fill_(torch.nan)
        if self.device.type == "cpu":
            _fill_packed_linear_maps(model)
            repack_for_cpu(model)

    def find_unshared_draft_layers(self) -> list[str]:
        """Return the embeddings and output heads of an MTP head that are not the policy's, and so miss each sync."""
        of_the_policy = set(self.get_model().modules())
        layers = self.get_draft_model().named_modules()
        return [
            name for name, layer in layers if isinstance(layer, VocabParallelEmbedding) and layer not in of_the_policy
        ]

    def kv_cache_bytes(self) -> int:
        """Return the size of this worker's KV cache. Each entry of the list describes a view of that one allocation."""
        return int(self.model_runner.kv_cache_config.kv_cache_tensors[0].size)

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
    """Return the GPU memory that vLLM has put to sleep, and that torch still counts as allocated."""
    allocator = CuMemAllocator.instance
    if allocator is None:  # The engine does not share its GPU, so it never sleeps.
        return 0
    total = 0
    for allocation in allocator.pointer_to_data.values():
        if allocation.is_asleep:
            _, size, *_ = allocation.handle
            total += size
    return total


def _fill_packed_linear_maps(model: nn.Module) -> None:
    """Fill with NaN the weights that vLLM has moved into its CPU kernels, leaving empty parameters behind."""
    for layer in model.modules():
        if not isinstance(layer, LinearBase):
            continue
        weight = layer.get_parameter("weight")
        if weight.numel() == 0:
            parameters, _ = get_layerwise_info(layer).restore_metadata
            filled = torch.full(parameters["weight"].shape, torch.nan, dtype=weight.dtype)
            layer.weight = nn.Parameter(filled, requires_grad=False)
            layer.quant_method.process_weights_after_loading(layer)
