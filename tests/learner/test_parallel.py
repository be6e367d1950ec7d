"""On four ranks, no parallel dimension changes a gradient, an update, a sync or a checkpoint."""

import dataclasses
import itertools

import pytest
import torch

from tests.learner.test_gradient import assert_same_gradient, gradients, make_batch, oracle_gradient
from tests.learner.test_out_of_memory import assert_same_update, update_with
from tests.learner.test_splitting import own_share, some_rows
from tests.support.config import make_config
from tests.support.models import MOE_FAMILIES, save_model
from tests.support.out_of_memory import recorded_update, rows_for, run_out
from tests.support.ranks import CPU, on_ranks, whole
from tests.support.trainers import trainer_for, weights
from verl_lite.config.parallel import ParallelSizes
from verl_lite.core.errors import UsageError
from verl_lite.learner.critic import Critic
from verl_lite.learner.model import ShardedModel
from verl_lite.learner.outgoing import OutgoingWeights
from verl_lite.learner.token_credit import ScoredEpisode
from verl_lite.preflight.run_checks import check_models

SHARDS, CONTEXT, EXPERT = "actor.fsdp_config.fsdp_size", "actor.context_parallel_size", "actor.expert_parallel_size"
RECOMPUTED = {"model.enable_gradient_checkpointing": True}
SMALL = {"actor.ppo_max_token_len_per_gpu": 12}


def layouts(has_experts):
    """Every way to divide four ranks."""
    choices = itertools.product((1, 2, 4), (1, 2, 4), (1, 2, 4) if has_experts else (1,))
    return [
        {SHARDS: shards, CONTEXT: context, EXPERT: expert} for shards, context, expert in choices if expert <= shards
    ]


def largest_difference(gradient, expected):
    """As a share of the gradient's largest element."""
    assert gradient.keys() == expected.keys()
    scale = max(tensor.abs().max() for tensor in expected.values())
    return float(max((gradient[name] - expected[name]).abs().max() for name in expected) / scale)


def each_job(function, jobs):
    return [function(*job) for job in jobs]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dense", "moe", "qwen3_5", "qwen3_5_moe", "mimo_v2_flash"])
def test_every_layout_gives_the_gradient_of_one_process(name, model_path, tmp_path, one_rank):
    """The models have two heads and one KV head, so four ranks are more than either."""
    batch = make_batch(path := model_path(name))
    [(lone, lone_metrics)] = gradients(path, batch, [{}])
    assert_same_gradient(lone, oracle_gradient(path, batch, "prompt-mean"))
    extras = itertools.cycle([{}, RECOMPUTED | SMALL])
    cases = [layout | next(extras) for layout in layouts(name in MOE_FAMILIES)]
    if name in MOE_FAMILIES:  # Copies of split experts meet only after the last micro-batch.
        cases.append({SHARDS: 2, EXPERT: 2} | RECOMPUTED | SMALL)
    results = on_ranks(4, tmp_path, gradients, path, batch, cases)[3]
    differences = [largest_difference(gradient, lone) for gradient, _ in results]
    print(f"{name}: in {len(cases)} layouts, the largest difference is {max(differences):.1e} of the largest element")
    assert max(differences) < 1e-5, list(zip(cases, differences, strict=True))
    for _, metrics in results:
        assert metrics == pytest.approx(lone_metrics, rel=1e-4, abs=1e-6)


@pytest.mark.slow
def test_three_ranks_split_a_row_whatever_the_heads_and_the_window(model_path, tmp_path):
    """A slice is narrower than the window of 6 when each row is a micro-batch, and wider when all share one."""
    cases = [{CONTEXT: 3}, {CONTEXT: 3, "actor.ppo_max_token_len_per_gpu": 1}]
    paths = [model_path(name) for name in ("llama", "gemma3_text", "qwen3_next")]
    paths.append(save_model("mistral", tmp_path / "six", num_attention_heads=6, num_key_value_heads=2))
    jobs = [(path, make_batch(path), cases) for path in paths]
    for (path, batch, _), results in zip(jobs, on_ranks(3, tmp_path, each_job, gradients, jobs)[1], strict=True):
        for gradient, _ in results:
            assert_same_gradient(gradient, oracle_gradient(path, batch, "prompt-mean"))


@pytest.mark.slow
def test_the_experts_of_every_family_can_be_split(model_path, tmp_path):
    jobs = [(model_path(name), make_batch(model_path(name)), [{EXPERT: 2}]) for name in MOE_FAMILIES]
    for (path, batch, _), [(gradient, _)] in zip(
        jobs, on_ranks(2, tmp_path, each_job, gradients, jobs)[0], strict=True
    ):
        assert_same_gradient(gradient, oracle_gradient(path, batch, "prompt-mean"))


# A large eps keeps Adam from magnifying rounding errors, and the clip is low enough to act.
UPDATE = {"actor.optim.eps": 1e-3, "actor.policy_loss.loss_mode": "vanilla", "actor.grad_clip": 0.1}
REPLAY = {"rollout.enable_rollout_routing_replay": True}
FEATURES = {
    "frozen routers": {},
    "muown": {"actor.optim.name": "muown"},
    "lora": {"model.lora_rank": 4} | RECOMPUTED,
    "qlora": {"model.lora_rank": 4, "model.load_in_4bit": True},
    "mxfp4": {"actor.expert_format": "mxfp4"},
    "replay": REPLAY | RECOMPUTED,
    "replay onto one rank's experts": REPLAY,
    "offloaded": {"actor.fsdp_config.offload_policy": True, "actor.fsdp_config.param_offload": True},
}
EXPERT_LAYOUTS = [{EXPERT: 4}, {EXPERT: 2, CONTEXT: 2}, {EXPERT: 2, SHARDS: 2}]


def two_updates(path, feature, layout):
    """Return the second update's metrics, and the weights that vLLM and a reference model then get."""
    settings = UPDATE | FEATURES[feature] | layout
    trainer = trainer_for(path, settings)
    rows = some_rows(routed=feature.startswith("replay"))
    if feature.endswith("one rank's experts"):
        rows = [dataclasses.replace(row, routes=row.routes * 0 + [0, 1]) for row in rows]
    for version in range(2):
        metrics = trainer.update([own_share(trainer, rows)], version)
        trainer.offload()
        outgoing = OutgoingWeights(trainer, checkpoint_names=True)
        sent = {name: tensor.clone() for name, tensor in outgoing.stream()} | outgoing.adapters()
        trainer.onload()
    reference = ShardedModel(make_config({"model.path": path} | settings), trainer.device, trainable=False)
    return metrics, sent, reference.logprobs(some_rows())


@pytest.mark.slow
def test_each_feature_of_experts_gives_the_same_update_and_sync_when_they_are_split(model_path, tmp_path, one_rank):
    jobs = [(model_path("moe"), feature, layout) for feature in FEATURES for layout in EXPERT_LAYOUTS]
    expected = {feature: two_updates(model_path("moe"), feature, {}) for feature in FEATURES}
    for (_, feature, layout), result in zip(jobs, on_ranks(4, tmp_path, each_job, two_updates, jobs)[2], strict=True):
        metrics, *tensors = result
        lone_metrics, *lone_tensors = expected[feature]
        for name in ("actor/grad_norm", "actor/pg_loss", "moe/peak_load/max"):
            assert metrics[name] == pytest.approx(lone_metrics[name], rel=1e-4), (feature, layout)
        assert metrics["actor/grad_norm"] > UPDATE["actor.grad_clip"]
        torch.testing.assert_close(tensors, lone_tensors, atol=2e-5, rtol=0, msg=lambda m, f=feature: f"{f}: {m}")


def critic_and_teacher(mixture, dense, layout):
    settings = {"model.path": mixture, "algorithm.adv_estimator": "gae"} | UPDATE | layout
    critic = Critic(make_config(settings), CPU)
    episodes = [ScoredEpisode([row], 0.3 * number) for number, row in enumerate(some_rows())]
    _, [gradient], _ = recorded_update(critic, [own_share(critic, episodes)])
    teacher = ShardedModel(make_config({"model.path": dense} | layout), CPU, trainable=False)
    return gradient, teacher.logprobs(some_rows())


@pytest.mark.slow
def test_a_critic_is_split_too_and_a_dense_teacher_as_far_as_it_can_be(model_path, tmp_path, one_rank):
    paths = model_path("qwen3_5_moe"), model_path("dense")
    split = on_ranks(2, tmp_path, critic_and_teacher, *paths, {EXPERT: 2, CONTEXT: 2})[1]
    torch.testing.assert_close(split, critic_and_teacher(*paths, {}), atol=2e-5, rtol=1e-4)


def run_out_with_no_rows(path):
    trainer = trainer_for(path, {EXPERT: 2, "actor.ppo_max_token_len_per_gpu": 40})
    run_out(trainer, "forward", [1], rank=0)
    return trainer.update([rows_for(trainer) if torch.distributed.get_rank() else []], 0)["perf/micro_batch_tokens"]


@pytest.mark.slow
def test_a_rank_that_runs_out_on_the_tokens_of_another_halves_theirs(model_path, tmp_path):
    assert on_ranks(2, tmp_path, run_out_with_no_rows, model_path("moe")) == [20, 20]


def state_of(trainer):
    optimizer = trainer.optimizer_state()
    return weights(trainer), {name: {key: whole(t) for key, t in state.items()} for name, state in optimizer.items()}


def hand_on(path, settings, chain, folder, first=0):
    """Each layout loads the checkpoint of the one before it, takes a step and saves. Return each state on the way."""
    states = []
    for step, layout in enumerate(chain, start=first):
        trainer = trainer_for(path, settings | layout)
        if step:
            trainer.load(f"{folder}/{step - 1}")
        loaded = state_of(trainer)
        trainer.update([own_share(trainer, some_rows())], step)
        trainer.save(f"{folder}/{step}")
        states.append((loaded, state_of(trainer)))
    return states


@pytest.mark.slow
@pytest.mark.parametrize(("name", "optimizer"), [("qwen3_5_moe", "adamw"), ("moe", "muown")])
def test_a_checkpoint_resumes_under_any_other_layout(name, optimizer, model_path, tmp_path, one_rank):
    path = model_path(name)
    settings = UPDATE | {"actor.optim.name": optimizer}
    chain = [{EXPERT: 2}, {CONTEXT: 4}, {EXPERT: 2, CONTEXT: 2}, {EXPERT: 2, SHARDS: 2}, {EXPERT: 4}]
    states = on_ranks(4, tmp_path, hand_on, path, settings, chain, tmp_path)[1]
    states += hand_on(path, settings, [{}], tmp_path, first=len(chain))
    for (_, saved), (loaded, _) in itertools.pairwise(states):
        torch.testing.assert_close(loaded, saved, atol=0, rtol=0)

    unbroken = trainer_for(path, settings)
    for step in range(len(states)):
        unbroken.update([some_rows()], step)
    _, (last_weights, _) = states[-1]
    torch.testing.assert_close(last_weights, weights(unbroken), atol=5e-5, rtol=0)


@pytest.mark.slow
def test_a_rank_that_runs_out_of_memory_between_exchanges_leaves_none_waiting(model_path, tmp_path):
    split = {EXPERT: 2, CONTEXT: 2, "actor.ppo_max_token_len_per_gpu": 10} | RECOMPUTED
    faults = [(), ("forward", [2], 1), ("backward", [2], 2)]
    jobs = [(model_path("qwen3_5_moe"), split, *fault) for fault in faults]
    for clean, *retried in on_ranks(4, tmp_path, each_job, update_with, jobs):
        for update in retried:
            assert_same_update(update, clean)


@pytest.mark.parametrize(
    ("overrides", "ranks", "cause"),
    [
        ({EXPERT: 4}, 6, r"expert_parallel_size=4 must divide the 6 rank"),
        ({EXPERT: 4, SHARDS: 2}, 4, r"expert_parallel_size=4 must divide actor.fsdp_config.fsdp_size=2"),
        ({EXPERT: 2}, 6, "the 6 ranks that share a copy of the model must divide its 8 experts"),
    ],
)
def test_ranks_that_do_not_divide_into_groups_are_refused(overrides, ranks, cause):
    with pytest.raises(UsageError, match=cause):
        ParallelSizes.of(make_config(overrides).actor, ranks).require_equal_shares(8)


@pytest.mark.parametrize(("name", "cause"), [("dense", "has no experts"), ("moe", "must divide the model's 8 experts")])
def test_experts_that_cannot_be_split_are_refused(name, cause, model_path):
    with pytest.raises(UsageError, match=cause):
        check_models(make_config({"model.path": model_path(name), EXPERT: 3}), 100)
