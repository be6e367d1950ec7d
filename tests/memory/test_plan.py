"""What the plan chooses and refuses, for real models' shapes. test_dry_run.py checks its sizes."""

import pytest
from transformers import AutoConfig

from scripts.dry_run.models import write_config
from tests.support.config import make_config
from verl_lite.config import planned
from verl_lite.core.errors import UsageError
from verl_lite.preflight.memory import profile
from verl_lite.preflight.memory.hardware import GIB, hardware_for
from verl_lite.preflight.memory.job import PlannedJob, ProfileCache
from verl_lite.preflight.memory.plan import MemoryPlan
from verl_lite.preflight.memory.remedies import remedies_for

NO_RECOMPUTING = {planned.CHECKPOINTING: False}


@pytest.fixture(scope="module")
def plan_for(tmp_path_factory):
    folder, profiles = tmp_path_factory.mktemp("shapes"), ProfileCache()

    def plan(model, gpus=1, gib=80, overrides=None, *, nodes=1, longest=1536, host_gib=None, engine="vllm"):
        values = {"model.path": write_config(model, folder), "data.max_response_length": longest - 1024}
        config = make_config(values | (overrides or {}))
        hardware = hardware_for(config.trainer, nodes, gpus, gib * GIB, host_gib and host_gib * GIB)
        return MemoryPlan.make(PlannedJob(config, {None: longest}, engine, profiles), hardware)

    return plan


def test_a_model_with_room_to_spare_pays_for_no_saving(plan_for):
    chosen = plan_for("SmolLM2-360M").chosen
    savings = (planned.CHECKPOINTING, planned.TILE_TOKENS, planned.ACTIVATION_OFFLOAD, planned.OFFLOAD_POLICY)
    assert not any(chosen[key] for key in (*savings, planned.PARAM_OFFLOAD, planned.OPTIMIZER_OFFLOAD))
    assert (chosen[planned.PLACEMENT], chosen[planned.TENSOR_PARALLEL]) == ("colocated", 1)


def test_a_users_value_wins_and_the_others_make_room_for_it(plan_for):
    overrides = {planned.MICRO_BATCH_TOKENS: 16_384, planned.ENGINE_SHARE: 0.85}
    plan = plan_for("SmolLM2-360M", gib=24, overrides=overrides)
    assert plan.fits and overrides.keys().isdisjoint(plan.chosen)
    assert {key: planned.value_of(plan.config, key) for key in overrides} == overrides
    assert plan.config.model.enable_gradient_checkpointing and plan.config.actor.fsdp_config.optimizer_offload


def test_a_users_values_that_cannot_fit_are_refused_with_values_that_do(plan_for):
    overrides = NO_RECOMPUTING | {planned.MICRO_BATCH_TOKENS: 32_768}
    plan = plan_for("SmolLM2-360M", gib=24, overrides=overrides)
    with pytest.raises(UsageError, match=r"the update needs \d+\.\d GiB on a GPU"):
        plan.require_fit()
    [remedy] = remedies_for(plan.usage)
    assert remedy.keys() <= overrides.keys() and plan_for("SmolLM2-360M", gib=24, overrides=overrides | remedy).fits


@pytest.mark.slow
def test_a_large_mixture_leaves_its_gpus_to_tensor_parallel_engines(plan_for):
    plan = plan_for("Qwen3-30B-A3B", 8, overrides={"data.train_batch_size": 256}, longest=4096)
    fsdp, share = plan.config.actor.fsdp_config, plan.config.rollout.gpu_memory_utilization
    assert plan.fits and fsdp.optimizer_offload and plan.config.rollout.tensor_model_parallel_size > 1
    stays = 0 if fsdp.param_offload else 30.5e9 * 4 / 8
    assert share * 80 * GIB + stays < 78 * GIB


@pytest.mark.slow
def test_a_colocated_checkpoint_takes_24_bytes_a_parameter_of_the_host(plan_for):
    offloaded = {planned.PARAM_OFFLOAD: True, planned.OPTIMIZER_OFFLOAD: True}
    parts = plan_for("Qwen3-30B-A3B", 8, overrides=offloaded).usage.host_parts
    assert parts["offloaded models"] + parts["a checkpoint"] == pytest.approx(24 * 30.53e9, rel=0.001)

    plan = plan_for("Qwen3-30B-A3B", 8, host_gib=300)
    with pytest.raises(UsageError, match=r"of a node's CPU memory(.|\n)*  trainer\.save_freq=-1\n"):
        plan.require_fit()


@pytest.mark.slow
def test_pools_get_their_own_gpus_when_the_host_cannot_take_the_offload_or_the_user_counts_them(plan_for):
    unsaved = {"trainer.save_freq": -1}
    assert plan_for("Qwen3-8B", 8, overrides={"rollout.n_devices": 2}).chosen[planned.PLACEMENT] == "split"
    greedy_engine = unsaved | {planned.ENGINE_SHARE: 0.9}
    assert plan_for("Qwen3-8B", 8, overrides=greedy_engine).chosen[planned.PLACEMENT] == "colocated"
    assert plan_for("Qwen3-8B", 8, overrides=greedy_engine, host_gib=64).chosen[planned.PLACEMENT] == "split"


def test_several_nodes_each_get_a_copy_and_a_very_long_row_is_split(plan_for):
    assert plan_for("Qwen3-8B", 8, nodes=4).chosen[planned.FSDP_SIZE] == 8
    plan = plan_for("Qwen3-8B", 8, nodes=4, longest=262_144)
    assert plan.fits and plan.chosen[planned.CONTEXT_PARALLEL] > 1


@pytest.mark.slow
def test_the_launchers_length_fits_once_its_rows_are_split(plan_for):
    plan = plan_for("Qwen3.5-9B", 8, nodes=4, longest=262_144)
    assert plan.fits and plan.chosen[planned.CONTEXT_PARALLEL] == 4
    unsplit = plan_for("Qwen3.5-9B", 8, overrides={planned.CONTEXT_PARALLEL: 1}, nodes=4, longest=262_144)
    assert not unsplit.fits and remedies_for(unsplit.usage) == [{planned.CONTEXT_PARALLEL: 4}]


@pytest.mark.slow
def test_a_length_that_cannot_fit_is_refused_with_one_that_does(plan_for):
    plan = plan_for("Qwen3.5-9B", 1, overrides={"model.lora_rank": 32}, longest=262_144)
    assert not plan.fits
    length = 1024 + remedies_for(plan.usage)[0]["data.max_response_length"]
    assert plan_for("Qwen3.5-9B", 1, overrides={"model.lora_rank": 32}, longest=length).fits
    assert not plan_for("Qwen3.5-9B", 1, overrides={"model.lora_rank": 32}, longest=length + 32_768).fits


@pytest.mark.slow
def test_a_large_mixture_splits_its_experts_and_a_dense_model_has_none_to_split(plan_for):
    plan = plan_for("Qwen3-30B-A3B", 8)
    assert plan.fits and plan.chosen[planned.EXPERT_PARALLEL] == 8
    assert "Without it, that would be 19" in "\n".join(plan.describe())
    assert planned.EXPERT_PARALLEL not in plan_for("Qwen3-8B", 8).chosen
    with pytest.raises(UsageError, match="the 6 ranks that share a copy of the model must divide its 128 experts"):
        plan_for(
            "Qwen3-30B-A3B",
            6,
            overrides={planned.EXPERT_PARALLEL: 2, planned.FSDP_SIZE: -1, planned.PLACEMENT: "colocated"},
        )


@pytest.mark.slow
def test_ranks_share_a_row_rather_than_idle(plan_for):
    four_rows = {"data.train_batch_size": 1, "rollout.n": 4}
    assert plan_for("Qwen3-8B", 8, overrides=four_rows, nodes=4, longest=131_072).chosen[planned.CONTEXT_PARALLEL] == 8


@pytest.mark.slow
def test_the_engines_accelerations_are_counted(plan_for, tmp_path):
    fixed = {planned.TENSOR_PARALLEL: 1, planned.PARAM_OFFLOAD: True, planned.OPTIMIZER_OFFLOAD: True}
    draft = {"rollout.speculative.method": "draft_model"}
    draft["rollout.speculative.draft_path"] = write_config("Qwen3-0.6B", tmp_path)
    plain, fp8, drafting, offloading = (
        plan_for("Qwen3-8B", 8, overrides=fixed | overrides).usage
        for overrides in ({}, {"rollout.quantization": "fp8"}, draft, {"rollout.kv_offload_gib": 100})
    )
    assert drafting.cache_tokens < 0.6 * plain.cache_tokens < 0.6 * fp8.cache_tokens
    assert "sleeping drafts" in drafting.host_parts.keys() - plain.host_parts.keys()
    assert offloading.host - plain.host == pytest.approx(8 * 100 * GIB)


def test_a_critic_and_a_reference_that_stay_on_the_gpu_are_counted(plan_for):
    fixed = NO_RECOMPUTING | {planned.MICRO_BATCH_TOKENS: 4096, planned.LOGITS_CHUNK: 256}
    fixed |= {planned.PARAM_OFFLOAD: False, planned.OPTIMIZER_OFFLOAD: False}
    more = {"algorithm.adv_estimator": "gae", "actor.kl_loss_coef": 0.1}
    alone, together = (
        plan_for("SmolLM2-360M", overrides=fixed | overrides).usage.update_peak for overrides in ({}, more)
    )
    assert together - alone == pytest.approx((12 + 2) * 361.8e6, rel=0.001)


def test_a_card_may_be_named_smaller_than_it_is(plan_for):
    plan = plan_for("SmolLM2-360M", gib=80, overrides={"trainer.device_memory_gib": 24})
    assert plan.usage.update_peak < 24 * GIB and plan.config.rollout.gpu_memory_utilization * 80 < 24


def test_a_card_is_never_taken_to_be_larger_than_it_is(plan_for):
    named, measured = (
        plan_for("SmolLM2-360M", gib=8, overrides=overrides) for overrides in ({"trainer.device_memory_gib": 24}, {})
    )
    assert named.chosen == measured.chosen and named.usage.update_peak < 8 * GIB


def test_a_refusal_can_be_overruled(plan_for, caplog):
    plan = plan_for("Qwen3-8B", gib=8, overrides={"trainer.require_fit": False})
    plan.require_fit()
    assert not plan.fits and "may not fit" in caplog.text


@pytest.mark.parametrize("kwargs", [{"gpu_memory_utilization": 0.9}, {"kv_cache_memory_bytes": 60 * GIB}])
def test_the_trainer_makes_room_for_what_the_engines_own_arguments_ask(kwargs, plan_for):
    assert not plan_for("Qwen3-1.7B").chosen[planned.OPTIMIZER_OFFLOAD]
    assert plan_for("Qwen3-1.7B", overrides={"rollout.engine_kwargs": kwargs}).chosen[planned.OPTIMIZER_OFFLOAD]


def test_a_split_engine_leaves_room_to_receive_weights(plan_for):
    plan = plan_for("Qwen3.5-9B", 8, gib=40, overrides={planned.PLACEMENT: "split"}, nodes=2)
    head_bytes = 248_320 * 4096 * 2
    assert plan.fits and (1 - plan.chosen[planned.ENGINE_SHARE]) * 40 * GIB > 3 * head_bytes + 1.5 * GIB


@pytest.mark.parametrize("gpus", [0, 2])
def test_a_plug_in_engine_is_planned_like_the_torch_engine(gpus, plan_for):
    plug_in, torch = (plan_for("SmolLM2-360M", gpus, engine=name) for name in ("engine.py:Engine", "torch"))
    assert plug_in.values == torch.values
    assert plug_in.usage.host_parts == torch.usage.host_parts
    assert plug_in.usage.cache_tokens == torch.usage.cache_tokens


def test_sources_that_share_a_reward_model_count_it_once(tmp_path):
    path = write_config("SmolLM2-360M", tmp_path)
    sources = {name: {"files": "tasks.jsonl"} for name in "abc"}
    config = make_config({"model.path": path, "reward.fn": "model", "reward.model.path": path, "data.sources": sources})
    assert len(PlannedJob(config, {None: 8}, "torch", ProfileCache()).reward_models["cpu"]) == config.reward.num_workers


@pytest.mark.slow
def test_a_model_whose_layers_differ_in_their_heads_has_a_plan(tmp_path):
    architecture = AutoConfig.for_model("gemma4_text", num_hidden_layers=6)
    architecture.save_pretrained(tmp_path)
    config = make_config({"model.path": str(tmp_path)})
    job = PlannedJob(config, {None: 1536}, "vllm", ProfileCache())
    assert MemoryPlan.make(job, hardware_for(config.trainer, 1, 1, None, None)).fits
    layers = architecture.per_layer_config
    assert job.actor.kv_numbers_per_token == sum(2 * layer.num_key_value_heads * layer.head_dim for layer in layers)


def test_on_a_cpu_the_nodes_memory_decides_and_a_card_cannot_be_named(plan_for):
    options = {"gpus": 0, "longest": 8192, "engine": "torch"}
    assert not plan_for("SmolLM2-360M", host_gib=64, **options).chosen[planned.CHECKPOINTING]
    assert plan_for("SmolLM2-360M", host_gib=24, **options).chosen[planned.CHECKPOINTING]
    assert not plan_for("SmolLM2-360M", host_gib=8, **options).fits
    with pytest.raises(UsageError, match="names a GPU, and this run has none"):
        plan_for("SmolLM2-360M", overrides={"trainer.device_memory_gib": 24}, **options)


def test_layers_that_cannot_be_traced_are_guessed_on_the_high_side(tmp_path, monkeypatch):
    config = make_config({"model.path": write_config("SmolLM2-360M", tmp_path)})
    traced = profile.ModelProfile(config, trainable=True).activations()[0]
    monkeypatch.setattr("transformers.models.llama.modeling_llama.LlamaMLP.forward", lambda self, x: x.item())
    guessed = profile.ModelProfile(config, trainable=True).activations()[0]
    assert 1.5 * traced.saved.per_token < guessed.saved.per_token < 3 * traced.saved.per_token
