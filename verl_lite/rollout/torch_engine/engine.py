"""The torch engine, which runs the batcher on a thread of its own, behind the engine protocol.

transformers has continuous batching too. It is not used, since it has no seed for each request, records no candidates
and does not take recurrent layers.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch

from verl_lite.config.parse import parse
from verl_lite.config.schema import Count
from verl_lite.core.trajectory import Completion
from verl_lite.models.attention import decodes_with_layouts
from verl_lite.models.cache_sizes import kv_numbers_a_token, layer_configs
from verl_lite.models.families import family_of
from verl_lite.models.loading import compute_dtype, load_model
from verl_lite.models.norms import fuse_norms
from verl_lite.models.routing import Routing
from verl_lite.models.state import Bucket, weights_of
from verl_lite.rollout.protocol import EngineSpec, Request
from verl_lite.rollout.torch_engine.adapters import adapters_of, set_adapters
from verl_lite.rollout.torch_engine.batcher import Batcher, BatchLimits, DecodeJob
from verl_lite.rollout.torch_engine.cpu_linear import tune_for_cpu

T = TypeVar("T")
_WAVE_DEADLINE_S = 10.0  # A wave that is still incomplete after this long starts anyway.
_CPU_KV_BYTES = 4 * 2**30
_PREFILL_TOKENS = 4096
_KEPT_SHARE = 0.25  # of the KV cache, for turns that have ended


@dataclass(frozen=True)
class _EngineKwargs:
    """The keys of rollout.engine_kwargs that this engine takes. They have the same names as in vLLM."""

    kv_cache_memory_bytes: Count | None
    max_num_batched_tokens: Count | None


class TorchEngine:
    """An Engine on a stock transformers model, for a CPU or one GPU. Engine says what each method does.

    To change how tokens are generated, subclass it, override `generate`, and name the class in rollout.name. It refuses
    keys of rollout.engine_kwargs that it does not know, so a subclass takes its own out of the spec that it passes on.
    """

    def __init__(self, spec: EngineSpec) -> None:
        self._spec = spec
        self._options = parse(_EngineKwargs, spec.rollout.engine_kwargs, "rollout.engine_kwargs")
        self._device = torch.device("cuda" if spec.on_gpu else "cpu")
        self._thread = ThreadPoolExecutor(1, "torch-engine")
        self._futures: dict[DecodeJob, asyncio.Future[Completion]] = {}  # of the jobs that a caller still waits for
        self._wave: list[DecodeJob] = []  # the jobs that wait for the rest of their wave
        self._wave_deadline: asyncio.TimerHandle | None = None
        self._waiting: deque[DecodeJob] = deque()
        self._loop: asyncio.Task[None] | None = None
        self._paused = True
        self._version = 0
        self._has_frozen_base = False

    async def start(self) -> None:
        dtype = compute_dtype(self._device)
        self._model = await self._run(lambda: load_model(self._spec.model, dtype).to(self._device))
        await self._run(fuse_norms if self._spec.on_gpu else tune_for_cpu, self._model)
        self._routing = Routing(self._model) if self._spec.rollout.enable_rollout_routing_replay else None
        cache_tokens = self._kv_bytes() // _kv_bytes_a_token(self._model.config.get_text_config(), dtype)
        kept_tokens = int(_KEPT_SHARE * cache_tokens) if decodes_with_layouts(self._model.config) else 0
        self._limits = BatchLimits(
            sequences=self._spec.rollout.max_num_seqs,
            kv_tokens=cache_tokens - kept_tokens,
            kept_tokens=kept_tokens,
            prefill_tokens=self._options.max_num_batched_tokens or _PREFILL_TOKENS,
        )
        self._batcher = self._new_batcher()

    async def kv_tokens(self) -> int:
        return self._limits.kv_tokens + self._limits.kept_tokens

    async def generate(self, request: Request) -> Completion:
        job = DecodeJob(request)
        future = asyncio.Future[Completion]()
        self._futures[job] = future
        if request.wave <= 1:
            self._waiting.append(job)
            self._wake_loop()
        else:
            self._join_wave(job)
        try:
            return await future
        finally:
            del self._futures[job]

    async def pause(self) -> None:
        if self._paused:  # Requests that arrived during the pause keep waiting, as they do on vLLM.
            return
        self._paused = True
        if self._loop:
            await self._loop
        self._batcher.collect_routes(self._batcher.running)
        self._answer([*self._batcher.running, *self._waiting])
        self._waiting.clear()
        self._batcher = self._new_batcher()

    async def resume(self, version: int) -> None:
        self._paused = False
        self._version = version
        self._wake_loop()

    async def sleep(self) -> None:
        if not self._spec.on_gpu:
            return
        if self._has_frozen_base:
            await self._run(lambda: self._model.to("cpu"))
        else:  # All weights will be sent again, so copying them to the host would be wasted.
            for parameter in self._model.parameters():
                parameter.untyped_storage().resize_(0)
        torch.cuda.empty_cache()

    async def wake_up(self, tag: Literal["weights", "kv_cache"]) -> None:
        if tag != "weights":  # The KV cache grows again by itself.
            return
        for parameter in self._model.parameters():
            if not parameter.untyped_storage().nbytes():
                parameter.untyped_storage().resize_(parameter.nbytes)
        await self._run(lambda: self._model.to(self._device))

    async def init_weight_transfer(self, init_info: dict[str, Any]) -> None:
        # Buckets arrive as arguments, so there is nothing to connect. But a new trainer sends its base again.
        self._has_frozen_base = False

    async def start_weight_update(self) -> None:
        self._awaited_weights = weights_of(self._model)

    async def update_weights(self, update: Bucket) -> None:
        def load() -> None:
            for name, tensor in update.tensors():
                self._awaited_weights.pop(name).detach().copy_(tensor)

        await self._run(load)

    async def finish_weight_update(self) -> None:
        if self._awaited_weights:
            raise RuntimeError(f"the weight update left out {', '.join(self._awaited_weights)}")
        self._has_frozen_base = self._spec.takes_adapters

    async def update_adapters(self, factors: Bucket) -> None:
        if not self._has_frozen_base:
            raise RuntimeError("The engine got LoRA adapters, but not the base that they were trained on.")
        scale = self._spec.model.lora_alpha / self._spec.model.lora_rank
        await self._run(set_adapters, self._model, factors.tensors(), scale)

    async def fill_with_nan(self) -> None:
        def fill() -> None:
            base = [] if self._has_frozen_base else list(weights_of(self._model).values())
            for tensor in base + adapters_of(self._model):
                if tensor.is_floating_point():
                    tensor.detach().fill_(torch.nan)

        await self._run(fill)

    async def take_peak_memory(self) -> int:
        if not self._spec.on_gpu:
            return 0
        peak = torch.cuda.max_memory_allocated(self._device)
        torch.cuda.reset_peak_memory_stats(self._device)
        return peak

    async def close(self) -> None:
        self._paused = True
        if self._loop:
            await self._loop
        self._thread.shutdown()

    def _new_batcher(self) -> Batcher:
        """Return a batcher with no jobs and an empty KV cache."""
        return Batcher(self._model, self._limits, self._routing)

    def _join_wave(self, job: DecodeJob) -> None:
        """Hold a job back until its whole wave has arrived, or the wave's deadline has passed."""
        self._wave.append(job)
        if len(self._wave) >= job.request.wave:
            self._release_wave()
        elif len(self._wave) == 1:
            self._wave_deadline = asyncio.get_running_loop().call_later(_WAVE_DEADLINE_S, self._release_wave)

    def _release_wave(self) -> None:
        """Queue the jobs of the wave, in an order that does not depend on when each arrived."""
        if self._wave_deadline:
            self._wave_deadline.cancel()
        self._waiting += sorted(self._wave, key=lambda job: (job.request.token_ids.tobytes(), job.request.seed))
        self._wave = []
        self._wake_loop()

    def _wake_loop(self) -> None:
        if self._loop is None or self._loop.done():
            self._loop = asyncio.create_task(self._serve())

    async def _serve(self) -> None:
        """Run forward passes until the engine is paused or has no jobs left."""
        try:
            while not self._paused and (self._waiting or self._batcher.running):
                admitted = [job for job in self._batcher.admit(self._waiting) if job in self._futures]
                cancelled = {job for job in self._batcher.running if job not in self._futures}
                ended = await self._run(self._batcher.step, admitted, cancelled)
                self._answer(ended)
        except Exception as error:  # The cache may be half written, so every request fails.
            self._batcher = self._new_batcher()
            for future in self._futures.values():
                if not future.done():
                    future.set_exception(error)

    def _answer(self, jobs: list[DecodeJob]) -> None:
        """Hand each job's tokens to its caller, unless the caller has stopped waiting."""
        for job in jobs:
            future = self._futures.get(job)
            if future is not None and not future.done():
                future.set_result(job.completion(self._version))

    async def _run(self, function: Callable[..., T], *arguments: object) -> T:
        """Call a function on the engine's thread, so that the event loop stays free to take requests."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    def _kv_bytes(self) -> int:
        """Return the size of the KV cache. On a GPU, the default is what the weights leave of the engine's share."""
        if self._options.kv_cache_memory_bytes:
            return self._options.kv_cache_memory_bytes
        if self._device.type == "cpu":
            return _CPU_KV_BYTES
        total_memory = torch.cuda.get_device_properties(self._device).total_memory
        share = self._spec.rollout.gpu_memory_utilization * total_memory
        return int(share - torch.cuda.memory_allocated(self._device))


def _kv_bytes_a_token(text_config: Any, dtype: torch.dtype) -> int:
    """Return what a token takes in the KV cache. That is too high for recurrent layers, which is the safe side."""
    numbers = sum(kv_numbers_a_token(layer) for layer in layer_configs(text_config))
    return numbers * family_of(text_config).kv_cache_factor * dtype.itemsize
