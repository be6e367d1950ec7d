"""The plan against the real trainer on fake tensors. The models are wide and shallow, since only operations cost."""

from concurrent.futures import ProcessPoolExecutor

import pytest
from transformers import AutoConfig

from scripts.dry_run.trainer import dry_run, frozen_peak_bytes
from tests.support.config import make_config
from tests.support.models import ARCHITECTURES, MORE_EXPERTS
from tests.support.ranks import _CONTEXT
from verl_lite.algo.method import Method
from verl_lite.preflight.memory.hardware import hardware_for
from verl_lite.preflight.memory.job import PlannedJob, ProfileCache
from verl_lite.preflight.memory.plan import MemoryPlan

WIDE = {
    "vocab_size": 32_000,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 2,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
WIDER = {"moe_intermediate_size": 1024, "shared_intermediate_size": 8192, "sliding_window": 128}
WIDER |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128}
WIDER |= {"linear_value_head_dim": 128, "v_head_dim": 128}
RECOMPUTE = {"model.enable_gradient_checkpointing": True}
OFFLOAD = {"model.enable_activation_offload": True, "model.mlp_tile_tokens": 4096}
CONTEXT, EXPERT = "actor.context_parallel_size", "actor.expert_parallel_size"
CASES = [
    ("tied", 1, 1536, {}),
    ("qwen3", 8, 1536, RECOMPUTE | {"actor.fsdp_config.fsdp_size": 4}),
    ("dense", 2, 32_768, OFFLOAD | {"actor.context_parallel_size": 2}),
    ("dense", 1, 1536, RECOMPUTE | {"model.lora_rank": 16, "model.load_in_4bit": True}),
    ("dense", 1, 1536, {"actor.fsdp_config.offload_policy": True, "actor.entropy_coeff": 0.01}),
    ("dense", 1, 512, {"actor.optim.name": "muown", "actor.ppo_max_token_len_per_gpu": 1024}),
    ("moe", 4, 1536, RECOMPUTE | {"actor.expert_format": "mxfp4", EXPERT: 1}),
    ("moe", 4, 1536, {EXPERT: 2}),
    ("moe", 4, 1536, RECOMPUTE | {EXPERT: 4}),
    ("qwen3_5", 2, 1536, {}),
    ("qwen3_5", 32, 262_144, RECOMPUTE | {CONTEXT: 16}),
    ("mimo_v2_flash", 4, 16_384, RECOMPUTE | {CONTEXT: 4, EXPERT: 4, "actor.ppo_max_token_len_per_gpu": 4096}),
    ("gemma2", 1, 2048, {}),  # Its attention keeps a score for each pair of tokens.
]


@pytest.fixture(scope="module")
def apart():
    """A process of its own, since torch keeps meshes of the fake process group in its caches."""
    with ProcessPoolExecutor(1, _CONTEXT) as pool:
        yield pool


def planned_and_measured(folder, name, ranks, longest, overrides):
    model_type, options = (ARCHITECTURES | MORE_EXPERTS)[name]
    shape = options | WIDE | {key: value for key, value in WIDER.items() if key in options}
    AutoConfig.for_model(model_type, **shape).save_pretrained(folder)
    config = make_config({"model.path": str(folder), "actor.ppo_max_token_len_per_gpu": 16_384} | overrides)
    hardware = hardware_for(config.trainer, 1, ranks, None, None)
    plan = MemoryPlan.make(PlannedJob(config, {None: longest}, "vllm", ProfileCache()), hardware)
    if Method(config).needs_reference_pool:
        return plan.usage._references[0].forward_peak, frozen_peak_bytes(plan.config, ranks, longest)
    peak, received = dry_run(plan.config, ranks, longest)
    # The dry run's experts get more than their share, and its rank has the first part of a row, which sees least.
    assert plan.usage.traffic.a_micro_batch == pytest.approx(received, rel=0.25)
    return plan.usage.update_peak, peak


@pytest.mark.slow
@pytest.mark.parametrize(("name", "ranks", "longest", "overrides"), CASES)
def test_the_plan_is_at_or_a_little_above_the_dry_run(name, ranks, longest, overrides, apart, tmp_path):
    planned, measured = apart.submit(planned_and_measured, tmp_path, name, ranks, longest, overrides).result()
    # The plan gives a sliding window the room that full attention needs for a split row.
    assert measured <= planned <= (1.2 if CONTEXT in overrides else 1.15) * measured


def test_the_plan_is_above_the_dry_run_of_a_reference(apart, tmp_path):
    """It is a loose bound, which never decides: a reference's pass is far smaller than the update."""
    case = "qwen3", 2, 1536, {"actor.kl_loss_coef": 0.1}
    planned, measured = apart.submit(planned_and_measured, tmp_path, *case).result()
    assert measured <= planned <= 2 * measured
