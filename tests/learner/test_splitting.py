"""Context parallelism, hybrid sharding, offloading and tiles: none changes a gradient, a sync or a checkpoint."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.distributed as dist
from transformers import AutoConfig

from tests.learner.test_gradient import MODES, assert_same_gradient, gradients, make_batch, oracle_gradient
from tests.support.engines import request, running_engine
from tests.support.episodes import random_ids, row_of, sequence_of, turn
from tests.support.ranks import CPU, on_ranks, whole
from tests.support.trainers import trainer_for, weights
from verl_lite.core.errors import UsageError
from verl_lite.core.trajectory import Candidates, Segment
from verl_lite.learner.context_parallel import require_splittable
from verl_lite.learner.objective import Objective
from verl_lite.learner.outgoing import OutgoingWeights
from verl_lite.learner.rows import rows_of
from verl_lite.models.state import into_buckets

SPLIT = {"actor.context_parallel_size": 2}
HYBRID = {"actor.fsdp_config.fsdp_size": 2}


def all_gradients(jobs):
    return [gradients(*job) for job in jobs]


@pytest.mark.slow
def test_two_ranks_that_split_packed_rows_have_the_gradient_of_one(model_path, tmp_path, one_rank):
    cases = {
        "tied": [SPLIT | {"actor.loss_agg_mode": mode, "actor.ppo_max_token_len_per_gpu": 20} for mode in MODES],
        "llama": [SPLIT, SPLIT | {"actor.ppo_max_token_len_per_gpu": 1}],  # which has grouped heads on each rank
        "qwen3_moe": [SPLIT | {"model.enable_activation_offload": True}],
        "mimo_v2_flash": [SPLIT | {"model.enable_gradient_checkpointing": True}],  # with sinks and windows
    }
    jobs = [(model_path(name), make_batch(model_path(name)), own) for name, own in cases.items()]
    largest = 0
    for (path, batch, own), results in zip(jobs, on_ranks(2, tmp_path, all_gradients, jobs)[0], strict=True):
        for case, (gradient, metrics) in zip(own, results, strict=True):
            [(lone, expected)] = gradients(path, batch, [case | dict.fromkeys(SPLIT, 1)])
            assert_same_gradient(gradient, oracle_gradient(path, batch, case.get("actor.loss_agg_mode", MODES[0])))
            assert metrics == pytest.approx(expected, rel=1e-4, abs=1e-6)
            scale = max(own.abs().max() for own in lone.values())
            largest = max(largest, *((gradient[name] - lone[name]).abs().max() / scale for name in lone))
    print(f"largest difference from one rank: {largest:.1e} of the largest element")
    assert largest < 1e-4


@pytest.mark.slow
def test_four_ranks_in_two_copies_of_the_model_and_two_halves_of_the_batch(model_path, tmp_path):
    batch = make_batch(path := model_path("tied"))
    for gradient, _ in on_ranks(4, tmp_path, gradients, path, batch, [HYBRID, HYBRID | SPLIT, SPLIT])[3]:
        assert_same_gradient(gradient, oracle_gradient(path, batch, "prompt-mean"))


def some_rows(routed=False):
    rng, rows = np.random.default_rng(0), []
    for length in (1, 4, 7, 2):
        routes = np.argsort(rng.random((9 + length, 2, 8)))[..., :2] if routed else None
        sequence = sequence_of(
            Segment(random_ids(rng, 9)), turn(random_ids(rng, length), [-5.0] * length), routes=routes
        )
        [row] = rows_of(sequence, rng.normal(), 0.1)
        sets = Candidates.from_lists([[int(t), *range(330, 333 + i)] for i, t in enumerate(row.token_ids[9:])])
        rows.append(
            dataclasses.replace(row, sampled=dataclasses.replace(row.sampled, candidates=sets)) if routed else row
        )
    return rows


def own_share(trainer, rows):
    return rows[
        dist.get_rank() // trainer.context_parallel_size :: dist.get_world_size() // trainer.context_parallel_size
    ]


def replayed_gradient(path, overrides):
    overrides |= {"rollout.enable_rollout_routing_replay": True, "actor.policy_loss.loss_mode": "vanilla"}
    trainer = trainer_for(path, overrides)
    trainer.backward(some_rows(routed=True), Objective(trainer.method, 0, CPU))
    return {name: whole(p.grad) for name, p in trainer.trained.items()}, trainer.expert_load.take_metrics()


def test_routes_and_candidates_are_split_with_their_tokens(model_path, tmp_path, one_rank):
    gradient, load = on_ranks(2, tmp_path, replayed_gradient, model_path("moe"), SPLIT)[1]
    expected, expected_load = replayed_gradient(model_path("moe"), {})
    assert_same_gradient(gradient, expected)
    assert load == pytest.approx(expected_load)


def update_and_save(path, overrides, url):
    trainer = trainer_for(path, overrides)
    trainer.update([own_share(trainer, some_rows())], 0)
    trainer.save(url)
    trainer.update([own_share(trainer, some_rows())], 1)
    return weights(trainer), list(into_buckets(OutgoingWeights(trainer, checkpoint_names=False).stream(), 2**20))


@pytest.mark.slow
async def test_a_hybrid_split_run_under_muown_syncs_and_resumes_on_one_rank(model_path, tmp_path, one_rank):
    path, url = model_path("dense"), str(tmp_path / "saved")
    settings = {"actor.optim.name": "muown", "actor.optim.eps": 1e-3, "actor.policy_loss.loss_mode": "vanilla"}
    expected, buckets = on_ranks(4, tmp_path, update_and_save, path, settings | HYBRID | SPLIT, url)[3]
    (trainer := trainer_for(path, settings)).load(url)
    trainer.update([some_rows()], 1)
    torch.testing.assert_close(weights(trainer), expected, rtol=0, atol=2e-5)

    async with running_engine("torch", path) as engine:
        await engine.pause()
        await engine.start_weight_update()
        for bucket in buckets:
            await engine.update_weights(bucket)
        await engine.resume(1)
        completion = await engine.generate(request(prompt := np.arange(9, dtype=np.int32)))
    assert np.abs(trainer.logprobs([row_of(prompt, completion)])[0] - completion.sampled.logprobs).max() < 1e-3


@pytest.mark.parametrize("name", ["qwen3_5", "mimo_v2_flash"])
def test_offloading_and_tiles_change_no_gradient(name, model_path, one_rank):
    batch = make_batch(path := model_path(name))
    cases = [{"model.enable_activation_offload": True, "model.mlp_tile_tokens": 5}, {"model.mlp_tile_tokens": 7}]
    for gradient, _ in gradients(path, batch, cases):
        assert_same_gradient(gradient, oracle_gradient(path, batch, "prompt-mean"))


def test_a_layer_offloads_its_input_alone_and_its_mlp_sees_one_tile(model_path, one_rank, monkeypatch):
    offloaded, tiles = [], []

    def hooks(pin_memory):
        return torch.autograd.graph.saved_tensors_hooks(lambda t: offloaded.append(t.shape) or t, lambda t: t)

    trainer = trainer_for(model_path("qwen3_5"), {"model.enable_activation_offload": True, "model.mlp_tile_tokens": 4})
    monkeypatch.setattr(torch.autograd.graph, "save_on_cpu", hooks)
    trainer.lm.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, inputs, out: tiles.append(len(out)))
    trainer.backward(some_rows()[2:3], Objective(trainer.method, 0, CPU))
    assert [shape for shape in offloaded if shape.numel()] == [(1, 15, trainer.lm.config.hidden_size)] * 2
    assert set(tiles) == {4, 3}


def test_what_cannot_be_split_is_refused_by_name(model_path):
    with pytest.raises(UsageError, match="gemma2 cannot be split"):
        require_splittable(AutoConfig.from_pretrained(model_path("gemma2")), 2)
