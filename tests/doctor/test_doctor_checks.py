"""The parts of the checks that the command reaches only on a machine with GPUs."""

import pytest
import torch

from tests.support.config import make_config
from verl_lite.cluster.diagnostics import try_collectives
from verl_lite.cluster.placement import Placement
from verl_lite.config.planned import with_values
from verl_lite.doctor import accelerations, devices, linear_attention
from verl_lite.doctor.bench import Bench
from verl_lite.doctor.gap import Gap
from verl_lite.doctor.nvidia_smi import Driver
from verl_lite.doctor.settings import read_overrides


@pytest.mark.slow
async def test_the_collectives_of_the_nccl_check_are_exact_over_gloo(shared_ray):
    placement = Placement(make_config({"trainer.n_gpus_per_node": 0, "actor.n_devices": 2}))
    try:
        assert await try_collectives(placement, timeout_s=120) == []
    finally:
        placement.release()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot use a GPU")
@pytest.mark.parametrize(
    ("newest_cuda", "cause"),
    [("12.8", "supports CUDA up to 12.8, and torch is built for CUDA 13.1"), ("13.0", "torch cannot use them")],
)
def test_only_an_older_major_version_of_cuda_is_blamed_on_the_driver(newest_cuda, cause, monkeypatch, tmp_path):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.1")
    monkeypatch.setattr(devices, "read_driver", lambda: Driver("570.1", newest_cuda, ["NVIDIA H100, 81559 MiB"]))
    outcome = devices.check_driver(Bench(read_overrides([]), tmp_path))
    assert outcome.status == "FAIL" and cause in outcome.message


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("gpus", "torch_version", "status", "message"),
    [
        (0, torch.__version__, "pass", "is a CPU build, and suits"),
        (1, torch.__version__, "FAIL", "cannot sample on these GPUs"),
        (0, "2.11.0+cpu", "FAIL", "and torch is 2.11.0+cpu"),
    ],
)
def test_vllm_must_be_built_for_the_device_and_for_torch(gpus, torch_version, status, message, monkeypatch, tmp_path):
    monkeypatch.setattr(torch, "__version__", torch_version)
    overrides = [f"trainer.n_gpus_per_node={gpus}", "rollout.name=vllm"]
    outcome = devices.check_vllm_build(Bench(read_overrides(overrides), tmp_path))
    assert outcome.status == status and message in outcome.message


def test_one_bad_token_or_no_comparison_at_all_is_not_rounding():
    assert Gap(mean=0.02, largest=0.1, on_gpu=True).is_rounding
    assert not Gap(mean=0.02, largest=0.1, on_gpu=False).is_rounding
    assert not Gap(mean=0.02, largest=2.0, on_gpu=True).is_rounding
    assert not Gap.of({}, on_gpu=True).is_rounding


def test_the_check_of_linear_attention_allows_for_bf16_and_sees_rows_that_meet(monkeypatch):
    """Plain torch stands in for the kernels here."""
    assert 0 < linear_attention.largest_error(torch.device("cpu")) < 0.02
    real = linear_attention.delta_rule

    def as_one_row_in_bf16(inputs, starts):
        return real(inputs, starts[[0, -1]] if inputs.value.dtype == torch.bfloat16 else starts)

    monkeypatch.setattr(linear_attention, "delta_rule", as_one_row_in_bf16)
    assert linear_attention.largest_error(torch.device("cpu")) > 0.2


@pytest.fixture
def bench(tmp_path):
    bench = Bench(read_overrides(["trainer.n_gpus_per_node=0"]), tmp_path)
    bench.deadline_s = 600
    yield bench
    bench.close()


@pytest.mark.slow
@pytest.mark.vllm
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_the_check_of_speculation_passes(method, bench, shared_ray):
    bench.config = with_values(bench.config, {"rollout.speculative.method": method})
    outcome = accelerations.check_speculation(bench)
    assert outcome.status == "pass" and "drafts were accepted" in outcome.message, outcome


@pytest.mark.slow
@pytest.mark.vllm
@pytest.mark.parametrize(("cache_mib", "message"), [(4, "found only 0 of"), (64, "and none after a sync")])
def test_the_check_of_the_kv_offload_passes_only_if_the_cache_is_kept(cache_mib, message, bench, shared_ray):
    """A CPU has no offload, so a cache that is large enough stands in for one."""
    bench.config = with_values(bench.config, {"rollout.name": "vllm"})
    settings = accelerations.SMALL_CACHE | {"rollout.engine_kwargs.kv_cache_memory_bytes": cache_mib * 2**20}
    outcome = bench.loop.run(accelerations.resume_an_episode(bench.trial("colocated", settings)))
    assert message in outcome.message, outcome
