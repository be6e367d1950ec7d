"""The parts of the GPU paths that run without a GPU, against vLLM's own classes."""

import dataclasses

import numpy as np
import pytest
import torch

from tests.support.config import make_config
from tests.support.engines import request
from tests.support.episodes import ids
from tests.support.ranks import CPU
from verl_lite.core.errors import UsageError
from verl_lite.learner.outgoing import OutgoingWeights
from verl_lite.learner.trainer import Trainer
from verl_lite.rollout.protocol import EngineSpec
from verl_lite.rollout.selection import create_engine

pytestmark = [pytest.mark.vllm, pytest.mark.slow]


def arguments_for(overrides, transport="ipc"):
    from verl_lite.rollout.vllm_engine.arguments import engine_arguments

    config = make_config(overrides)
    return engine_arguments(EngineSpec(config.model, config.rollout, 100, True, transport, transport == "ipc"))


def test_gpu_arguments_are_those_of_vllm(model_path):
    from vllm.engine.arg_utils import AsyncEngineArgs

    overrides = {"model.path": model_path("dense"), "rollout.top_p": 0.9, "rollout.tensor_model_parallel_size": 2}
    parsed = AsyncEngineArgs(**arguments_for(overrides | {"rollout.engine_kwargs": {"kv_cache_dtype": "fp8"}}))
    assert parsed.enable_sleep_mode and parsed.return_sampling_mask and parsed.enable_prefix_caching
    assert (parsed.tensor_parallel_size, parsed.kv_cache_dtype, parsed.dtype) == (2, "fp8", "bfloat16")
    assert not arguments_for({}, "nccl")["enable_sleep_mode"]


@pytest.mark.parametrize(
    ("kwargs", "cause"),
    [
        ({"kv_cache_dtyp": "fp8"}, "did you mean kv_cache_dtype"),
        ({"logprobs_mode": "raw_logprobs"}, "cannot be changed"),
        ({"max_model_len": 50}, "cut episodes short"),
    ],
)
def test_engine_arguments_that_cannot_work_are_refused(kwargs, cause):
    with pytest.raises(UsageError, match=cause):
        arguments_for({"rollout.engine_kwargs": kwargs})


def test_greedy_validation_is_legal_on_an_engine_that_records_candidates():
    from verl_lite.rollout.vllm_engine.engine import sampling_parameters

    greedy = sampling_parameters(request(ids(1), temperature=0.0), True)
    assert (greedy.temperature, greedy.top_k) == (1.0, 1)
    with pytest.raises(UsageError, match=r"rollout\.val_kwargs\.top_k"):
        arguments_for({"rollout.top_p": 0.9, "rollout.val_kwargs.temperature": 0.6})


def test_settings_that_vllm_refuses_are_a_mistake_before_weights_load(model_path):
    config = make_config({"model.path": model_path("dense"), "rollout.tensor_model_parallel_size": 3})
    with pytest.raises(UsageError, match=r"vLLM refuses(.|\n)*attention heads"):
        create_engine("vllm", EngineSpec(config.model, config.rollout, 100, False))


def test_candidates_are_read_from_the_sampling_mask():
    from vllm.logprobs import Logprob
    from vllm.outputs import CompletionOutput, SamplingMask

    from verl_lite.rollout.vllm_engine.engine import read_output

    asked = request(ids(1), top_k=3, record_candidates=True)
    output = CompletionOutput(0, "", [5, 6], None, [{5: Logprob(-1.0)}, {6: Logprob(0.0)}], finish_reason="abort")
    with pytest.raises(RuntimeError, match="0 of 2 tokens"):
        read_output(output, asked, 0)
    output.sampling_mask = SamplingMask([[4, 5, 9], [6]])
    candidates = read_output(output, asked, 0).sampled.candidates
    assert (candidates.ids.tolist(), candidates.counts.tolist()) == ([4, 5, 9, 6], [3, 1])


@pytest.mark.parametrize("model", ["tied", "mimo_v2_flash"])
def test_the_nccl_sender_accepts_the_source_and_it_has_the_checkpoints_names(model, model_path, one_rank):
    from safetensors.torch import load_file
    from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerWeightTransferEngine

    from verl_lite.rollout.vllm_engine.sender import TrainerWeightSource, init_info

    weights = OutgoingWeights(Trainer(make_config({"model.path": model_path(model)}), CPU), checkpoint_names=True)
    source = TrainerWeightSource(weights.stream, weights.shapes())
    sent = dict(NCCLTrainerWeightTransferEngine._checked_iter(source, source.metadata()))
    saved = load_file(f"{model_path(model)}/model.safetensors")
    assert sent.keys() == saved.keys() and all(sent[name].equal(saved[name]) for name in saved)

    options = {"rank": 0, "address": "127.0.0.1", "engine_devices": 4, "bucket_bytes": 8}
    assert init_info("nccl", source, **options).world_size == 5
    assert init_info("ipc", source, **options).packed_buffer_size_bytes == max(t.nbytes for t in saved.values())


def test_experts_go_to_vllm_stacked(model_path, one_rank):
    weights = OutgoingWeights(Trainer(make_config({"model.path": model_path("moe")}), CPU), checkpoint_names=True)
    experts = {name: tuple(tensor.shape) for name, tensor in weights.shapes() if ".0.mlp.experts." in name}
    prefix = "model.layers.0.mlp.experts."
    assert experts == {prefix + "gate_up_proj": (8, 128, 64), prefix + "down_proj": (8, 64, 64)}


def test_each_gpu_has_its_own_compile_caches_under_the_users_roots():
    from verl_lite.rollout.vllm_engine.caches import cache_variables

    roots = {"VLLM_CACHE_ROOT": "/fast/vllm", "TRITON_CACHE_DIR": "/fast/triton"}
    first = cache_variables(roots | {"CUDA_VISIBLE_DEVICES": "0,1"})
    second = cache_variables(roots | {"CUDA_VISIBLE_DEVICES": "2,3"})
    assert len({*first.values(), *second.values()}) == 6
    assert all(first[name].startswith(f"{root}/") for name, root in roots.items())
    assert cache_variables(first | {"CUDA_VISIBLE_DEVICES": "0,1"}) == first


def test_routes_are_read_from_vllms_output_and_must_cover_the_request():
    from vllm.logprobs import Logprob
    from vllm.outputs import CompletionOutput

    from verl_lite.rollout.vllm_engine.engine import read_output, sampling_parameters

    asked = dataclasses.replace(request(np.arange(5, dtype=np.int32), record_routes=True), routes_from=3)
    assert sampling_parameters(asked, False).routed_experts_prompt_start == 3
    logprobs, routes = [{7: Logprob(-1.0)}, {8: Logprob(-2.0)}], np.ones((3, 2, 2), np.uint8)
    output = CompletionOutput(0, "", [7, 8], None, logprobs, routed_experts=routes, finish_reason="length")
    assert read_output(output, asked, 0).routes is routes
    with pytest.raises(RuntimeError, match="routes for 3 of 6 tokens"):
        read_output(output, dataclasses.replace(asked, routes_from=0), 0)


def test_vllm_understands_fp8_and_the_kv_offload(model_path):
    from vllm.config.quantization import resolve_quantization_config
    from vllm.engine.arg_utils import AsyncEngineArgs

    overrides = {"model.path": model_path("dense"), "rollout.quantization": "fp8", "rollout.kv_offload_gib": 64}
    parsed = AsyncEngineArgs(**arguments_for(overrides))
    # vLLM's plain "fp8" wants a quantised checkpoint.
    online = resolve_quantization_config(parsed.quantization, parsed.quantization_config)
    assert online.linear.weight.dtype == online.moe.weight.dtype == torch.float8_e4m3fn
    assert "*.gate" in online.ignore and (parsed.moe_backend, parsed.kv_offloading_size) == ("triton", 64)
    with pytest.raises(UsageError, match=r"engine_kwargs\.quantization cannot be changed"):
        arguments_for({"rollout.quantization": "fp8", "rollout.engine_kwargs": {"quantization": "mxfp8"}})
