"""Translates an EngineSpec into vLLM's engine arguments and environment variables."""

import dataclasses
from typing import Any

from vllm.config import WeightTransferConfig
from vllm.engine.arg_utils import AsyncEngineArgs

from verl_lite.config.parse import did_you_mean
from verl_lite.core.errors import UsageError
from verl_lite.models.families import family_of
from verl_lite.models.loading import read_architecture
from verl_lite.rollout.protocol import EngineSpec
from verl_lite.rollout.vllm_engine.accelerations import acceleration_arguments
from verl_lite.rollout.vllm_engine.adapters import lora_arguments
from verl_lite.rollout.vllm_engine.worker import WorkerExtension

_CPU_KV_BYTES = 2**30
# A weight transfer counts one rank for each tensor-parallel device, so no other parallelism can be used.
_UNSUPPORTED = ("data_parallel_size", "pipeline_parallel_size")


def engine_arguments(spec: EngineSpec) -> dict[str, Any]:
    """Return the fields of AsyncEngineArgs: our defaults, then rollout.engine_kwargs, then what must not change."""
    rollout = spec.rollout
    if rollout.records_candidates and rollout.val_kwargs.temperature and rollout.val_kwargs.top_k <= 0:
        raise UsageError(
            "rollout.val_kwargs.top_k must be set for sampled validation: "
            "while vLLM records candidates for training, it wants a top-k in every request"
        )
    fixed = _fixed_arguments(spec)
    _check_engine_kwargs(rollout.engine_kwargs, fixed)
    arguments = _default_arguments(spec) | rollout.engine_kwargs | fixed

    max_model_len = arguments["max_model_len"]
    if isinstance(max_model_len, int) and 0 < max_model_len < spec.max_model_len:
        raise UsageError(
            f"rollout.engine_kwargs.max_model_len={max_model_len} would cut episodes short: "
            f"the longest prompt and data.max_response_length need {spec.max_model_len}"
        )
    return arguments


def environment(spec: EngineSpec) -> dict[str, str]:
    """Return defaults for the environment variables that vLLM reads when an engine starts."""
    variables = {"VLLM_NO_USAGE_STATS": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    if spec.transport == "ipc":  # CUDA IPC handles reach vLLM's own workers as pickles.
        variables["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"
    if not spec.on_gpu:  # Leave the cores unbound for the trainer, and run the model in the engine core.
        variables |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    return variables


def _fixed_arguments(spec: EngineSpec) -> dict[str, Any]:
    """Return the arguments that verl_lite depends on, which a user cannot change."""
    rollout = spec.rollout
    fixed = {
        "model": spec.model.path,
        "trust_remote_code": spec.model.trust_remote_code,
        "tensor_parallel_size": rollout.tensor_model_parallel_size,
        "logprobs_mode": "processed_logprobs",  # The default ignores the temperature, top-k and top-p.
        "generation_config": "vllm",  # The checkpoint's sampling defaults must not apply.
        "return_sampling_mask": rollout.records_candidates,
        "enable_return_routed_experts": rollout.enable_rollout_routing_replay,
        "language_model_only": not spec.takes_images,
        "enable_sleep_mode": spec.on_gpu and spec.shares_device,
        "weight_transfer_config": WeightTransferConfig(backend=spec.transport or "object_store"),
        "worker_extension_cls": f"{WorkerExtension.__module__}.{WorkerExtension.__name__}",
    }
    fixed |= acceleration_arguments(rollout)
    if spec.takes_images:
        fixed["skip_tokenizer_init"] = False  # vLLM sizes its memory with made-up images, for which it needs one.
        fixed["mm_processor_cache_gb"] = 0  # That cache belongs to vLLM's processor, which prompts.py passes over.
        fixed["mm_device_do_normalize"] = False  # The pixels are normalised already.
    if spec.takes_adapters:
        fixed |= lora_arguments(spec.model)
    if not spec.on_gpu:
        # After a chunk of a prompt, vLLM rewinds the request's random generator, which on a CPU kills the engine.
        fixed["enable_chunked_prefill"] = False
        if rollout.speculative.method or rollout.engine_kwargs.keys() & {"speculative_config", "spec_method"}:
            fixed["worker_cls"] = f"{__package__}.cpu_kernels.SpeculatingCpuWorker"
    return fixed


def _default_arguments(spec: EngineSpec) -> dict[str, Any]:
    """Return the arguments that rollout.engine_kwargs may override."""
    rollout = spec.rollout
    defaults: dict[str, Any] = {
        "dtype": "bfloat16" if spec.on_gpu else "float32",
        "max_model_len": spec.max_model_len,
        "max_num_seqs": rollout.max_num_seqs,
        "gpu_memory_utilization": rollout.gpu_memory_utilization,
        "enable_prefix_caching": True,
        "skip_tokenizer_init": True,
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
        # Left to itself, vLLM would see Ray and place workers outside the replica's devices.
        "distributed_executor_backend": "uni" if rollout.tensor_model_parallel_size == 1 else "mp",
    }
    if spec.takes_images:
        defaults["limit_mm_per_prompt"] = {"video": 0}
    if not spec.on_gpu:
        defaults |= {"enforce_eager": True, "kv_cache_memory_bytes": _CPU_KV_BYTES}
        if family_of(read_architecture(spec.model)).has_delta_rule:
            # Its CPU kernels take only bf16, and caching its states needs the chunked prefill that is off there.
            defaults |= {"dtype": "bfloat16", "enable_prefix_caching": False}
    return defaults


def _check_engine_kwargs(engine_kwargs: dict[str, Any], fixed: dict[str, Any]) -> None:
    known = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
    for name in engine_kwargs:
        if name in fixed or name in _UNSUPPORTED:
            raise UsageError(f"rollout.engine_kwargs.{name} cannot be changed: verl_lite depends on its value")
        if name not in known:
            advice = did_you_mean(name, known)
            raise UsageError(f"rollout.engine_kwargs.{name} is not an argument of vLLM{advice}")
