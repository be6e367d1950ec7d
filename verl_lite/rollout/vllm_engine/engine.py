"""The vLLM engine, which puts vLLM's AsyncLLM behind the engine protocol."""

import asyncio
import contextlib
import os
import uuid
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from vllm import SamplingParams
from vllm.config import ModelConfig
from vllm.distributed.weight_transfer.base import WeightTransferInitRequest, WeightTransferUpdateRequest
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader.utils import get_model_cls
from vllm.model_executor.models import supports_lora
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from verl_lite.core.errors import UsageError
from verl_lite.core.seeds import derive_seed
from verl_lite.core.trajectory import Candidates, Completion, Routes, Sampled
from verl_lite.models.state import Bucket
from verl_lite.rollout.protocol import EngineDead, EngineSpec, Request
from verl_lite.rollout.vllm_engine.adapters import AdapterFolder
from verl_lite.rollout.vllm_engine.arguments import engine_arguments, environment
from verl_lite.rollout.vllm_engine.caches import cache_variables
from verl_lite.rollout.vllm_engine.prompts import prompt_of
from verl_lite.rollout.vllm_support import find_sync_obstacle

_NAMES_IN_A_MESSAGE = 5


class VllmEngine:
    """An Engine that runs vLLM in processes of its own, on the devices that this process sees.

    See protocol.py for what each method does.
    """

    def __init__(self, spec: EngineSpec) -> None:
        self._spec = spec
        for name, value in environment(spec).items():
            os.environ.setdefault(name, value)
        if spec.on_gpu:  # On a CPU the model runs eagerly, so nothing is compiled.
            os.environ.update(cache_variables(os.environ))
        arguments = engine_arguments(spec)
        try:
            self._arguments = AsyncEngineArgs(**arguments)
            self._config = self._arguments.create_engine_config()
        except (ValueError, TypeError, AssertionError, NotImplementedError) as error:
            raise UsageError(f"vLLM refuses this model with these rollout.* settings: {error}") from error
        if spec.transport is not None:
            _require_sync_support(spec, self._config.model_config)
        self._llm: Any = None
        self._adapter_folder: AdapterFolder | None = None
        self._adapter: LoRARequest | None = None
        self._has_frozen_base = False
        self._resumed = asyncio.Event()
        self._in_flight = 0  # the number of requests that vLLM has not answered yet
        self._version = 0
        self._peak_bytes = 0
        self._counts = Counter[str]()

    async def start(self) -> None:
        self._llm = AsyncLLM.from_vllm_config(
            self._config,
            enable_log_requests=self._arguments.enable_log_requests,
            disable_log_stats=self._arguments.disable_log_stats,
        )
        if self._spec.rollout.speculative.method == "mtp" and self._spec.transport is not None:
            unshared = await self._ask_workers("find_unshared_draft_layers")
            if unshared:
                raise UsageError(
                    f"rollout.speculative.method=mtp: vLLM gives this model's MTP head its own {_list_some(unshared)}, "
                    "which would fall behind the policy. Use another method"
                )

    async def kv_tokens(self) -> int | None:
        tokens: int | None = self._llm.vllm_config.cache_config.kv_cache_size_tokens
        host_bytes = self._spec.rollout.kv_offload_gib * 2**30
        if not (tokens and host_bytes):
            return tokens
        # The host has a copy of what is on the devices, so the two sizes do not add up.
        device_bytes = sum(await self._call("collective_rpc", "kv_cache_bytes"))
        return int(tokens * max(1, host_bytes / device_bytes))

    async def generate(self, request: Request) -> Completion:
        prompt = await self._prompt_of(request)
        while not self._resumed.is_set():
            await self._resumed.wait()
        parameters = sampling_parameters(request, self._spec.rollout.records_candidates)
        version = self._version
        self._in_flight += 1
        try:
            stream = self._llm.generate(prompt, parameters, uuid.uuid4().hex, lora_request=self._adapter)
            with self._noticing_death():
                outputs = [output async for output in stream]
        finally:
            self._in_flight -= 1
        self._count(request, outputs[-1])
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
        # Level 2 discards the weights. Level 1 keeps them in CPU memory, for those that would not be sent again.
        keeps_weights = self._spec.takes_adapters or "speculative_config" in self._spec.rollout.engine_kwargs
        await self._call("sleep", level=1 if keeps_weights else 2)

    async def wake_up(self, tag: Literal["weights", "kv_cache"]) -> None:
        await self._note_peak_memory()
        await self._call("wake_up", tags=[tag])

    async def init_weight_transfer(self, init_info: dict[str, Any]) -> None:
        self._has_frozen_base = False
        await self._call("init_weight_transfer_engine", WeightTransferInitRequest(init_info))

    async def start_weight_update(self) -> None:
        await self._call("collective_rpc", "prepare_reload")
        await self._call("start_weight_update")

    async def update_weights(self, update: Bucket | dict[str, Any]) -> None:
        if isinstance(update, Bucket):  # receiver.py rebuilds the bucket in each worker.
            update = {"entries": update.entries, "data": update.data.data}
        await self._call("update_weights", WeightTransferUpdateRequest(update))

    async def finish_weight_update(self) -> None:
        missing = await self._ask_workers("find_missing_weights")
        await self._call("finish_weight_update")
        if missing:
            raise RuntimeError(f"the weight update left out {_list_some(missing)}")
        self._has_frozen_base = self._spec.takes_adapters

    async def update_adapters(self, factors: Bucket) -> None:
        if not self._has_frozen_base:
            raise RuntimeError("The engine got LoRA adapters, but not the base that they were trained on.")
        if self._adapter_folder is None:
            self._adapter_folder = AdapterFolder(self._spec.model)
        self._adapter = await asyncio.to_thread(self._adapter_folder.replace, factors.tensors())
        await self._call("add_lora", self._adapter)  # vLLM has room for one, so this evicts the last.
        unapplied = await self._ask_workers("find_unapplied_adapters", self._adapter.lora_int_id)
        if unapplied:
            raise UsageError(
                f"vLLM would not apply the adapters of {_list_some(unapplied)}. "
                "Leave those out of model.target_modules, or use rollout.name=torch"
            )

    async def fill_with_nan(self) -> None:
        method = "fill_adapters_with_nan" if self._has_frozen_base else "fill_weights_with_nan"
        await self._call("collective_rpc", method)

    async def take_peak_memory(self) -> int:
        await self._note_peak_memory()
        peak = self._peak_bytes
        self._peak_bytes = 0
        return peak

    def take_counts(self) -> Counter[str]:
        counts = self._counts
        self._counts = Counter()
        return counts

    async def close(self) -> None:
        if self._llm is not None:
            self._llm.shutdown()
        if self._adapter_folder is not None:
            self._adapter_folder.close()

    async def _prompt_of(self, request: Request) -> Any:
        if not request.images:
            return prompt_of(request, self._config.model_config)
        if not self._spec.takes_images:
            raise UsageError(
                "a tool has returned an image, and vLLM was started without its vision tower. "
                "Name PIL.Image.Image in the tool's return annotation"
            )
        return await asyncio.to_thread(prompt_of, request, self._config.model_config)

    def _count(self, request: Request, output: Any) -> None:
        """Add the tokens of vLLM's RequestOutput to the counts."""
        [completion] = output.outputs
        if completion.token_ids:  # A request that was aborted before its first token may not have read its prompt.
            self._counts.update(prompt_tokens=len(request.token_ids), cached_tokens=output.num_cached_tokens or 0)
        drafts = completion.spec_decode_metrics
        if drafts:
            accepted = sum(length * count for length, count in enumerate(drafts.histogram))
            self._counts.update(drafted_tokens=drafts.num_draft_tokens, accepted_tokens=accepted)

    async def _ask_workers(self, method: str, *arguments: object) -> list[str]:
        """Call a method of WorkerExtension in every worker, and return the names that any of them answers with."""
        answers = await self._call("collective_rpc", method, args=arguments)
        return sorted({name for names in answers for name in names})

    async def _note_peak_memory(self) -> None:
        """Read and reset the workers' peaks. A peak is wrong if it spans a sleep or a wake-up, so both call this."""
        peaks = await self._call("collective_rpc", "take_peak_memory")
        self._peak_bytes = max(self._peak_bytes, *peaks)

    async def _call(self, method: str, *arguments: object, **options: object) -> Any:
        """Call a method of AsyncLLM, and watch for the death of its core, whose answer vLLM would await for ever."""
        call = asyncio.ensure_future(getattr(self._llm, method)(*arguments, **options))
        with self._noticing_death():
            while True:
                done, _ = await asyncio.wait([call], timeout=1)
                if done:
                    return call.result()
                if self._llm.errored:
                    raise self._llm.dead_error

    @contextlib.contextmanager
    def _noticing_death(self) -> Iterator[None]:
        """Turn any error into EngineDead if vLLM's core has died."""
        try:
            yield
        except Exception as error:
            if self._llm.errored:
                raise EngineDead(str(error)) from error
            raise


def _require_sync_support(spec: EngineSpec, model_config: ModelConfig) -> None:
    """Raise UsageError if vLLM could not take this model's weights or adapters from a trainer."""
    obstacle = find_sync_obstacle(spec.model, on_gpu=spec.on_gpu, is_vllm_required=True)
    if obstacle is None and spec.takes_adapters and not supports_lora(get_model_cls(model_config)):
        obstacle = f"vLLM has no LoRA for {model_config.architecture}"
    if obstacle:
        raise UsageError(f"This model cannot be trained with vLLM: {obstacle}. Use rollout.name=torch")


def _list_some(names: list[str]) -> str:
    listed = ", ".join(names[:_NAMES_IN_A_MESSAGE])
    left_out = len(names) - _NAMES_IN_A_MESSAGE
    return f"{listed} and {left_out} more" if left_out > 0 else listed


def sampling_parameters(request: Request, engine_records_candidates: bool) -> SamplingParams:
    """Return vLLM's parameters for a request."""
    temperature = request.sampling.temperature
    top_k = request.sampling.top_k
    if engine_records_candidates and not temperature:
        # Such an engine refuses a temperature of 0. A top-k of 1 is greedy too.
        temperature = 1.0
        top_k = 1
    return SamplingParams(
        temperature=temperature,
        top_p=request.sampling.top_p,
        top_k=top_k,
        max_tokens=request.max_tokens,
        stop_token_ids=list(request.stop_ids),
        ignore_eos=True,  # The request's stop ids are the only ones.
        # With the same seed again, a continuation would reuse the noise of the first tokens.
        seed=derive_seed(request.seed, len(request.token_ids)),
        logprobs=0,  # This asks for the log-prob of the sampled token alone.
        routed_experts_prompt_start=request.routes_from,
        detokenize=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
    )


def read_output(output: Any, request: Request, version: int) -> Completion:
    """Return vLLM's CompletionOutput as a Completion. Raise if it lacks something that the request asked for."""
    if output.finish_reason not in ("stop", "length", "abort"):
        raise RuntimeError(f"vLLM ended a request with the reason {output.finish_reason!r}")
    tokens = list(output.token_ids)
    logprobs = [position[token].logprob for token, position in zip(tokens, output.logprobs or [], strict=True)]
    sampled = Sampled(
        logprobs=np.array(logprobs, np.float32),
        versions=np.full(len(tokens), version, np.int32),
        candidates=_read_candidates(output, len(tokens)) if request.sampling.record_candidates else None,
    )
    routes = None
    if request.sampling.record_routes and tokens:
        # The last new token has not passed through the model, so it has no route.
        routes = _read_routes(output, len(request.token_ids) + len(tokens) - 1 - request.routes_from)
    return Completion(np.array(tokens, np.int32), sampled, output.finish_reason, routes)


def _read_candidates(output: Any, token_count: int) -> Candidates:
    sets = output.sampling_mask.token_ids if output.sampling_mask else []
    if len(sets) != token_count:
        raise RuntimeError(f"vLLM recorded candidates for {len(sets)} of {token_count} tokens")
    return Candidates.from_lists(sets)


def _read_routes(output: Any, token_count: int) -> Routes:
    routes: Routes | None = output.routed_experts
    if routes is None or len(routes) != token_count:
        recorded = 0 if routes is None else len(routes)
        raise RuntimeError(f"vLLM recorded routes for {recorded} of {token_count} tokens")
    return routes
