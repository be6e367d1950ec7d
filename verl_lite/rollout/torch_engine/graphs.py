"""Replays decode steps as CUDA graphs.

A step launches over a thousand small kernels, and Python takes several times longer to launch them than a GPU to run
them. A graph records them once and launches them together.
"""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from verl_lite.models.experts import count_experts
from verl_lite.models.loading import CausalLM
from verl_lite.rollout.torch_engine.decode_step import decode_step
from verl_lite.rollout.torch_engine.kv_cache import SlotCache

_LEAST_ROWS = 32  # Up to here a step takes as long as reading the weights, whatever its size.
_GROWING_ROPES = ("dynamic", "longrope")


def can_replay(model: CausalLM) -> bool:
    """Return whether a decode step runs on a GPU and never asks it for a value, which a graph could not do.

    Experts may ask how many tokens each has got, and some rotary embeddings ask for the largest position.
    """
    rope_types = [str(module.rope_type) for module in model.modules() if hasattr(module, "rope_type")]
    has_growing_rope = any(name in rope_type for name in _GROWING_ROPES for rope_type in rope_types)
    return model.device.type == "cuda" and not count_experts(model.config) and not has_growing_rope


@dataclass(frozen=True)
class _Recording:
    """A graph with the tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    inputs: Tensor  # [2, rows]: the token ids and the positions
    logits: Tensor  # [rows, vocabulary]


class DecodeGraphs:
    """Runs decode steps with one graph for each power of two of rows.

    A graph holds the addresses of the weights and the cache, so this object must not outlive a move of the weights.
    """

    def __init__(self, model: CausalLM, cache: SlotCache) -> None:
        self._model = model
        self._cache = cache
        self._recordings: dict[int, _Recording] = {}  # by their number of rows
        self._cache_allocations = cache.allocations

    def step(self, token_ids: list[int], positions: list[int]) -> Tensor:
        """Add a token to each of the first slots, and return their logits. The next step overwrites those."""
        if self._cache_allocations != self._cache.allocations:
            self._recordings.clear()
            self._cache_allocations = self._cache.allocations
        count = len(token_ids)
        rows = max(_LEAST_ROWS, 1 << (count - 1).bit_length())
        padding = rows - count
        inputs = torch.tensor([token_ids + [0] * padding, positions + [-1] * padding])
        if rows not in self._recordings:
            self._recordings[rows] = self._record(inputs.to(self._model.device))
        recording = self._recordings[rows]
        recording.inputs.copy_(inputs, non_blocking=True)
        recording.graph.replay()
        return recording.logits[:count]

    def _record(self, inputs: Tensor) -> _Recording:
        # Kernels are compiled and workspaces made in a first run, which a graph may not do. Repeating a step is safe.
        stream = _recording_stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            decode_step(self._model, self._cache, inputs)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            logits = decode_step(self._model, self._cache, inputs)
        return _Recording(graph, inputs, logits)


@functools.cache
def _recording_stream() -> torch.cuda.Stream:
    """Return the one stream for all recordings, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream()
