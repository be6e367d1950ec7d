"""A pass that runs out of memory starts again with smaller micro-batches, and gives what a clean pass gives."""

import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.learner.test_gradient import assert_same_gradient
from tests.support.config import make_config
from tests.support.out_of_memory import recorded_update, rows_for, run_out
from tests.support.ranks import CPU, on_ranks
from tests.support.trainers import trainer_for
from verl_lite.core.errors import RunError
from verl_lite.learner.critic import Critic
from verl_lite.learner.model import ShardedModel
from verl_lite.learner.objective import Objective
from verl_lite.learner.token_credit import ScoredEpisode

LIMIT = "actor.ppo_max_token_len_per_gpu"
# Four rows make two micro-batches. A large eps keeps Adam from magnifying rounding errors.
SETTINGS = {LIMIT: 20, "actor.optim.eps": 1e-3}
HYBRID = {"actor.fsdp_config.fsdp_size": 2}
SPLIT = {"actor.context_parallel_size": 2, LIMIT: 10}
RECOMPUTED = {"model.enable_gradient_checkpointing": True}


def update_with(path, overrides, *fault, steps=1):
    """Each optimizer step has two micro-batches."""
    trainer = trainer_for(path, SETTINGS | overrides)
    if fault:
        run_out(trainer, *fault)
    return recorded_update(trainer, [rows_for(trainer, seed) for seed in range(steps)])


def assert_same_update(retried, clean, prefix="perf"):
    metrics, gradients, weights = retried
    clean_metrics, clean_gradients, clean_weights = clean
    assert clean_metrics[f"{prefix}/oom_retries"] == 0
    halved = {
        f"{prefix}/oom_retries": 1,
        f"{prefix}/micro_batch_tokens": clean_metrics[f"{prefix}/micro_batch_tokens"] / 2,
    }
    assert metrics == pytest.approx(clean_metrics | halved, rel=1e-3, abs=1e-6)
    for gradient, clean_gradient in zip(gradients, clean_gradients, strict=True):
        assert_same_gradient(gradient, clean_gradient)
    torch.testing.assert_close(weights, clean_weights, atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_an_error_in_the_middle_of_a_step_changes_nothing(phase, model_path, one_rank, caplog):
    retried = update_with(model_path("moe"), {}, phase, [4], steps=2)
    [warning] = [record.getMessage() for record in caplog.records if "out of memory" in record.getMessage()]
    assert f"{LIMIT}=10" in warning
    assert "moe/peak_load/max" in retried[0]
    assert_same_update(retried, update_with(model_path("moe"), {}, steps=2))


def test_the_critic_counts_nothing_twice(model_path, one_rank):
    results = []
    for failing in ([4], []):  # the first two micro-batches compute the values
        settings = {"model.path": model_path("dense"), "algorithm.adv_estimator": "gae"} | SETTINGS
        critic = Critic(make_config(settings), CPU)
        run_out(critic, "backward", failing)
        episodes = [ScoredEpisode([row], 0.3 * number) for number, row in enumerate(rows_for(critic))]
        (_, metrics), gradients, weights = recorded_update(critic, [episodes])
        results.append((metrics, gradients, weights))
    assert_same_update(*results, prefix="perf/critic")


def test_a_reference_halves_what_it_built_and_keeps_that_size(model_path, one_rank):
    reference = ShardedModel(make_config({"model.path": model_path("dense"), LIMIT: 4096}), CPU, trainable=False)
    rows = rows_for(reference)
    expected = reference.logprobs(rows)
    run_out(reference, "forward", [1])
    np.testing.assert_allclose(reference.logprobs(rows), expected, atol=1e-5)
    assert [len(indices) for indices, _ in reference.micro_batches(rows)] == [2, 2]
    assert reference.micro_batch_limit.take_metrics("perf") == {"perf/micro_batch_tokens": 20, "perf/oom_retries": 1}


def test_a_short_last_row_is_not_blamed_but_a_row_that_never_fits_is(model_path, one_rank):
    trainer = trainer_for(model_path("dense"), SETTINGS | RECOMPUTED)
    run_out(trainer, "forward", [2, 3])  # the lone third row, and then the first row of the retry
    with pytest.raises(RunError, match=r"single row of 10 tokens.* model\.enable_activation_offload=true") as raised:
        trainer.update([rows_for(trainer, count=3)], 0)
    assert "enable_gradient_checkpointing" not in str(raised.value)
    assert trainer.micro_batch_limit.tokens == 10


def test_the_failed_attempts_activations_are_freed_before_the_next(model_path, one_rank):
    trainer = trainer_for(model_path("dense"), SETTINGS)
    outputs, alive = [], []
    first_mlp = trainer.lm.model.layers[0].mlp
    first_mlp.up_proj.register_forward_hook(lambda _, inputs, out: outputs.append(weakref.ref(out.untyped_storage())))
    trainer.policy.register_forward_pre_hook(lambda *_: alive.append(sum(own() is not None for own in outputs)))
    run_out(trainer, "forward", [1])
    trainer.update([rows_for(trainer)], 0)
    assert alive == [0] * 5


def count_all_reduces(path):
    """Count those between the two copies of the model, in a step of two micro-batches."""
    trainer = trainer_for(path, HYBRID | SETTINGS)
    between_copies = [dist.get_rank() % 2, dist.get_rank() % 2 + 2]
    groups = []
    all_reduce = dist.all_reduce

    def counted(*arguments, group=None, **keywords):
        groups.append(dist.get_process_group_ranks(group))
        return all_reduce(*arguments, group=group, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_reduce", counted)
        trainer.backward(rows_for(trainer), Objective(trainer.method, 0, CPU))
    return groups.count(between_copies)


def error_for_a_lone_row(path):
    trainer = trainer_for(path, {LIMIT: 10})
    run_out(trainer, "last", [1], rank=2)
    with pytest.raises(RunError) as raised:
        trainer.logprobs(rows_for(trainer, count=1))
    return str(raised.value)


CASES = {
    "sharded": RECOMPUTED | {"actor.fsdp_config.offload_policy": True},
    "hybrid and split": HYBRID | SPLIT | {"model.enable_activation_offload": True, "model.mlp_tile_tokens": 4},
    "replicated": {"actor.fsdp_config.fsdp_size": 1},
}


def work_of_four_ranks(path):
    updates = {}
    for name, overrides in CASES.items():
        faults = [(), ("forward", [2], 1), ("backward", [2], 2)]
        updates[name] = [update_with(path, overrides, *fault) for fault in faults]
    return {"updates": updates, "all_reduces": count_all_reduces(path), "error": error_for_a_lone_row(path)}


@pytest.fixture(scope="module")
def four_ranks(model_path, tmp_path_factory):
    return on_ranks(4, tmp_path_factory.mktemp("ranks"), work_of_four_ranks, model_path("tied"))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_an_error_on_one_rank_of_four_changes_nothing_on_any(case, four_ranks):
    for rank in four_ranks:
        clean, after_forward, after_backward = rank["updates"][case]
        assert_same_update(after_forward, clean)
        assert_same_update(after_backward, clean)


@pytest.mark.slow
def test_all_ranks_stop_for_a_row_that_fails_after_the_last_collective(four_ranks):
    for rank in four_ranks:
        assert rank["error"].startswith("rank 2 of the actor ran out of memory on a single row of 10 tokens")


@pytest.mark.slow
def test_hybrid_sharding_all_reduces_each_unit_once_a_step(four_ranks):
    assert [rank["all_reduces"] for rank in four_ranks] == [3] * 4  # two layers and the root
