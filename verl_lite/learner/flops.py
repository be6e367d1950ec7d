"""Counts the arithmetic of an update, for the model FLOPs utilisation (MFU)."""

import math
import time

import numpy as np
import torch

from verl_lite.config.schema import ModelConfig
from verl_lite.learner.microbatch import MicroBatch
from verl_lite.models.cache_sizes import head_counts, kv_numbers_a_token, layer_configs, layer_kinds
from verl_lite.models.experts import active_parameters
from verl_lite.models.layers import layers_of
from verl_lite.models.loading import build_skeleton, compute_dtype

# The makers' figures for dense bf16, in TFLOP/s. The first entry that is part of the device's name counts.
_PEAK_TFLOPS = {
    "GB200": 2500,
    "B200": 2250,
    "MI300X": 1307,
    "H100 PCIe": 756,
    "H800 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "H800": 989,
    "A100": 312,
    "A800": 312,
    "L40S": 362,
    "RTX 4090": 165,
}


class FlopCounter:
    """Counts the matrix products of a forward and a backward pass, with 2 FLOPs for a multiply and an add.

    It counts what had to be computed: a shared prefix once, and the head only at trained tokens. Padding, a vision
    tower, recomputation and the recurrence of linear attention do not count.
    """

    def __init__(self, config: ModelConfig) -> None:
        plain = build_skeleton(config, torch.float32)
        text = plain.config.get_text_config()
        self._passes = 2 if config.lora_rank else 3  # A backward pass costs two, unless the weights need no gradient.
        self._in_layers = 2 * sum(active_parameters(layer, plain.config) for layer in layers_of(plain))
        self._in_head = 2 * plain.get_output_embeddings().weight.numel()
        self._a_pair: dict[float, float] = {}  # for a query and a key, in all the layers with each size of window
        for layer, kind in zip(layer_configs(text), layer_kinds(text), strict=True):
            if kind in ("full_attention", "sliding_attention"):
                window = text.sliding_window if kind == "sliding_attention" else math.inf
                heads, kv_heads = head_counts(layer)
                self._a_pair[window] = self._a_pair.get(window, 0) + 2 * kv_numbers_a_token(layer) * heads / kv_heads

    def of(self, batch: MicroBatch, *, has_backward: bool = True) -> float:
        keys_seen = batch.computed_positions() + 1
        attention = sum(flops * np.minimum(keys_seen, window).sum() for window, flops in self._a_pair.items())
        head = self._in_head * len(np.unique(batch.sources))
        with_weights = self._in_layers * len(keys_seen) + head
        return float(self._passes * with_weights + 3 * attention if has_backward else with_weights + attention)


def peak_flops(device: torch.device) -> float:
    """Return a device's FLOPs a second. For a CPU or a GPU that is not listed, a large matrix product is timed."""
    is_gpu = device.type == "cuda"
    name = torch.cuda.get_device_name(device) if is_gpu else ""
    for known, tflops in _PEAK_TFLOPS.items():
        if known in name:
            return tflops * 1e12
    size = 4096 if is_gpu else 768
    matrix = torch.ones(size, size, dtype=compute_dtype(device), device=device)
    seconds = []
    for _ in range(5):
        started_at = time.perf_counter()
        torch.nn.functional.linear(matrix, matrix)[0, 0].item()  # Reading a number waits for the device.
        seconds.append(time.perf_counter() - started_at)
    return 2 * size**3 / min(seconds)
