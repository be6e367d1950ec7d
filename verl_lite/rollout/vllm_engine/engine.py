"""vLLM's AsyncLLM behind the engine protocol."""

import asyncio
import contextlib
import os
import uuid
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from vllm import SamplingParams
from vllm.distributed.weight_transfer.base import WeightTransferInitRequest, WeightTransferUpdateRequest
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from verl_lite.errors import UsageError
from verl_lite.modeling.state import Bucket
from verl_lite.rollout.protocol import Completion, EngineDead, EngineSpec, Request
from verl_lite.rollout.vllm_engine.arguments import engine_arguments, environment
from verl_lite.seeds import derive_seed
from verl_lite.trajectory import Candidates, Sampled


class VllmEngine:
    def __init__(self, spec: EngineSpec) -> None:
        self._spec = spec
        for name, value in environment(spec).items():
            os.environ.setdefault(name, value)
        arguments = engine_arguments(spec)
        try:
            self._arguments = AsyncEngineArgs(**arguments)
            self._config = self._arguments.create_engine_config()
        except (ValueError, TypeError, AssertionError, NotImplementedError) as error:
            raise UsageError(f"vLLM refuses this model with these rollout.* settings: {error}") from error
        self._llm: Any = None
        self._resumed = asyncio.Event()
        self._in_flight = 0
        self._version = 0
        self._peak_bytes = 0

    async def start(self) -> None:
        self._llm = AsyncLLM.from_vllm_config(
            self._config,
            enable_log_requests=self._arguments.enable_log_requests,
            disable_log_stats=self._arguments.disable_log_stats,
        )

    async def kv_tokens(self) -> int | None:
        tokens: int | None = self._llm.vllm_config.cache_config.kv_cache_size_tokens
        return tokens

    async def generate(self, request: Request) -> Completion:
        if request.images:
            raise UsageError("a tool has returned an image, which only the torch engine takes. Use rollout.name=torch")
        while not self._resumed.is_set():
            await self._resumed.wait()
        parameters = sampling_parameters(request, self._spec.rollout.records_candidates)
        version = self._version
        self._in_flight += 1
        try:
            stream = self._llm.generate(tokens_input(request.token_ids.tolist()), parameters, uuid.uuid4().hex)
            with self._noticing_death():
                outputs = [output async for output in stream]
        finally:
            self._in_flight -= 1
        return read_output(outputs[-1].outputs[0], request, version)

    async def pause(self) -> None:
        self._resumed.clear()
        await self._call("pause_generation", mode="abort", clear_cache=True)
        # A request that was on its way to the engine core would otherwise run after the update, mislabelled.
        while self._in_flight:
            await self._call("pause_generation", mode="abort", clear_cache=True)

    async def resume(self, version: int) -> None:
        await self._call("resume_generation")
        self._version = version
        self._resumed.set()

    async def sleep(self) -> None:
        await self._note_peak_memory()
        # Level 2 discards the weights, but a draft model's would never be sent again.
        await self._call("sleep", level=1 if self._config.speculative_config else 2)

    async def wake_up(self, part: Literal["weights", "kv_cache"]) -> None:
        await self._note_peak_memory()
        await self._call("wake_up", tags=[part])

    async def init_weight_transfer(self, init_info: dict[str, Any]) -> None:
        await self._call("init_weight_transfer_engine", WeightTransferInitRequest(init_info))

    async def start_weight_update(self) -> None:
        await self._call("start_weight_update")

    async def update_weights(self, update: Bucket | dict[str, Any]) -> None:
        info = {"entries": update.entries, "data": update.data.data} if isinstance(update, Bucket) else update
        await self._call("update_weights", WeightTransferUpdateRequest(info))

    async def finish_weight_update(self) -> None:
        await self._call("finish_weight_update")

    async def fill_with_nan(self) -> None:
        await self._call("collective_rpc", "fill_weights_with_nan")

    async def take_peak_memory(self) -> int:
        await self._note_peak_memory()
        peak = self._peak_bytes
        self._peak_bytes = 0
        return peak

    async def close(self) -> None:
        if self._llm is not None:
            self._llm.shutdown()

    async def _note_peak_memory(self) -> None:
        """A worker's peak is right only while the same memory sleeps, so it is also read before each change of that."""
        peaks = await self._call("collective_rpc", "take_peak_memory")
        self._peak_bytes = max(self._peak_bytes, *peaks)

    async def _call(self, method: str, *arguments: object, **options: object) -> Any:
        """vLLM would wait for ever for the answer of a core that has died."""
        call = asyncio.ensure_future(getattr(self._llm, method)(*arguments, **options))
        with self._noticing_death():
            while not (await asyncio.wait([call], timeout=1))[0]:
                if self._llm.errored:
                    raise self._llm.dead_error
            return call.result()

    @contextlib.contextmanager
    def _noticing_death(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._llm.errored:
                raise EngineDead(str(error)) from error
            raise


def sampling_parameters(request: Request, engine_records_candidates: bool) -> SamplingParams:
    temperature, top_k = request.sampling.temperature, request.sampling.top_k
    if engine_records_candidates and not temperature:  # such an engine refuses a temperature of 0
        temperature, top_k = 1.0, 1
    return SamplingParams(
        temperature=temperature,
        top_p=request.sampling.top_p,
        top_k=top_k,
        max_tokens=request.max_tokens,
        stop_token_ids=list(request.stop_ids),
        ignore_eos=True,  # the request's stop ids are the only ones
        # With the same seed again, a continuation would reuse the noise of the first tokens.
        seed=derive_seed(request.seed, len(request.token_ids)),
        logprobs=0,
        routed_experts_prompt_start=request.routes_from,
        detokenize=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
    )


def read_output(output: Any, request: Request, version: int) -> Completion:
    if output.finish_reason not in ("stop", "length", "abort"):
        raise RuntimeError(f"vLLM ended a request with the reason {output.finish_reason!r}")
    tokens = list(output.token_ids)
    logprobs = [position[token].logprob for token, position in zip(tokens, output.logprobs or [], strict=True)]
    candidates = None
    if request.sampling.record_candidates:
        sets = output.sampling_mask.token_ids if output.sampling_mask else []
        if len(sets) != len(tokens):
            raise RuntimeError(f"vLLM recorded candidates for {len(sets)} of {len(tokens)} tokens")
        candidates = Candidates.from_lists(sets)
    sampled = Sampled(np.array(logprobs, np.float32), np.full(len(tokens), version, np.int32), candidates)
    routes = None
    if request.sampling.record_routes and tokens:
        routes, wanted = output.routed_experts, len(request.token_ids) + len(tokens) - 1 - request.routes_from
        if routes is None or len(routes) != wanted:
            raise RuntimeError(f"vLLM recorded routes for {0 if routes is None else len(routes)} of {wanted} tokens")
    return Completion(np.array(tokens, np.int32), sampled, output.finish_reason, routes)
