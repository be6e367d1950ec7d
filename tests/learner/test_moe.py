"""Mixtures of experts: frozen and restored routers, load, routing replay and MXFP4."""

import asyncio
import dataclasses
import itertools

import numpy as np
import pytest
import torch

from tests.learner.test_splitting import some_rows
from tests.support.engines import request, running_engine, sync
from tests.support.episodes import random_ids, row_of
from tests.support.models import MOE_FAMILIES, plain_logprobs, plain_model
from tests.support.ranks import on_ranks, whole
from tests.support.trainers import changed, own_rows, trainer_for, weights
from verl_lite.agent.token_model import complete_turn
from verl_lite.algo.mxfp4 import round_to_mxfp4
from verl_lite.core.errors import UsageError
from verl_lite.learner import moe, rounded_experts
from verl_lite.learner.objective import Objective
from verl_lite.models import routing
from verl_lite.models.experts import routers_of

R3 = {"rollout.enable_rollout_routing_replay": True}


def is_router(name):
    return ".gate." in name or ".router." in name


@pytest.mark.slow
@pytest.mark.parametrize(("name", "frozen"), [*((name, True) for name in MOE_FAMILIES), ("moe", False)])
def test_routers_are_frozen_unless_told_otherwise(name, frozen, model_path, one_rank):
    trainer = trainer_for(model_path(name), {"actor.freeze_router": frozen, "actor.optim.weight_decay": 0.1})
    before = weights(trainer)
    metrics = trainer.update([own_rows(trainer)], 0)
    routers = set(filter(is_router, before))
    assert routers and before.keys() - changed(before, weights(trainer)) == (routers if frozen else set())
    assert metrics["moe/peak_load/max"] >= metrics["moe/peak_load/layer_1"] > 1


def test_a_router_that_is_not_found_or_cannot_be_steered_is_refused(model_path, one_rank, monkeypatch):
    for module in (moe, routing):
        monkeypatch.setattr(module, "routers_of", lambda model: {})
    with pytest.raises(UsageError, match=r"actor\.freeze_router"):
        trainer_for(model_path("moe"))
    with pytest.raises(UsageError, match="cannot be steered"):
        trainer_for(model_path("moe"), R3 | {"actor.freeze_router": False})


def test_a_checkpoints_routers_can_be_restored_and_its_bounds_are_kept(model_path, one_rank, tmp_path):
    retune = {"actor.policy_loss.retune.enable": True, "actor.policy_loss.retune.target_entropy": 50}
    trainer = trainer_for(model_path("moe"), retune | {"actor.freeze_router": False})
    base = weights(trainer)
    trainer.update([own_rows(trainer)], 0)
    trainer.save(str(tmp_path))
    restored = trainer_for(model_path("moe"), retune | {"actor.restore_router": True})
    restored.load(str(tmp_path))
    routers = set(filter(is_router, base))
    assert changed(weights(trainer), weights(restored)) == routers == base.keys() - changed(base, weights(restored))
    assert restored.clip_bounds == trainer.clip_bounds
    rows = own_rows(restored)
    for row in rows:  # a ratio of 5.2 is now inside the positive bounds, and outside the negative
        row.sampled.logprobs[:] -= np.log(5.2)
    metrics = restored.update([rows], 1)
    assert metrics["actor/bounds/pos_high"] == 5 ** (1 + trainer.clip_bounds.widening) > 5.2
    assert metrics["actor/clipfrac/pos_high"] == 0 < metrics["actor/clipfrac/neg_high"]


def load_metrics(path, overrides):
    trainer = trainer_for(path, overrides)
    return trainer.update([own_rows(trainer)], 0)


def test_load_is_that_of_the_trained_tokens_on_any_layout(model_path, one_rank, tmp_path):
    model, counts = plain_model(model_path("moe")), torch.zeros(8)
    for row in own_rows(trainer_for(model_path("moe"))):
        logits = model(torch.tensor(row.inputs)[None].long(), output_router_logits=True).router_logits[1]
        counts += logits[row.positions - 1].topk(2).indices.flatten().bincount(minlength=8)
    load = (counts / counts.mean()).numpy()
    overrides = {"model.enable_gradient_checkpointing": True, "actor.ppo_max_token_len_per_gpu": 20}
    for metrics in (
        load_metrics(model_path("moe"), {}),
        on_ranks(2, tmp_path, load_metrics, model_path("moe"), overrides)[0],
    ):
        measured = [metrics[f"moe/{name}/layer_1"] for name in ("load_cv", "peak_load", "cold_share")]
        assert measured == pytest.approx([load.std(), load.max(), (load < 0.1).mean()])


async def sample_rows(engine, interrupt=None):
    """Two turns each, for prompts with a common start, so that the engine reuses prefixes and their routes."""
    rng = np.random.default_rng(0)
    start = random_ids(rng, 12)

    async def play(prompt, seed):
        first = await complete_turn(engine.generate, request(prompt, 24, range(0, 384, 24), seed, record_routes=True))
        longer = np.concatenate([prompt, first.token_ids, start[:3]])
        asked = dataclasses.replace(request(longer, 16, (), seed, record_routes=True), routes_from=len(first.routes))
        second = await complete_turn(engine.generate, asked)
        routes = np.concatenate([first.routes, second.routes])
        assert len(routes) == len(longer) + 15
        return dataclasses.replace(row_of(longer, second, advantage=1.0, weight=0.01), routes=routes)

    playing = asyncio.gather(*(play(np.concatenate([start, random_ids(rng, i // 2)]), i) for i in range(6)))
    versions = itertools.count(1)
    while not (await asyncio.wait([playing], timeout=0.02 if interrupt else None))[0]:
        await engine.pause()
        interrupt()
        await engine.resume(next(versions))
    return playing.result()


@torch.no_grad()
def perturb_routers(engine, size=0.05):
    for router in routers_of(engine._model).values():
        router.weight.add_(size * torch.randn_like(router.weight))


def mean_gap(trainer, rows):
    return np.abs(np.concatenate(trainer.logprobs(rows)) - np.concatenate([r.sampled.logprobs for r in rows])).mean()


def assert_uses_recorded_experts(trainer, rows):
    """In every call of the experts, in the forward pass and where the backward pass repeats it."""
    calls, blocks = [], {n.rpartition(".")[0] for n in routers_of(trainer.lm)}
    for block in blocks:
        experts, layer = trainer.lm.get_submodule(f"{block}.experts"), int(block.split(".")[2])
        experts.register_forward_pre_hook(lambda _, given, layer=layer: calls.append((layer, given[1].numpy())))
    [(indices, batch)] = trainer.micro_batches(rows)
    trainer.backward(rows, Objective(trainer.method, 0, trainer.device))
    for (layer, used), (index, places) in itertools.product(calls, zip(indices, batch._places, strict=True)):
        np.testing.assert_array_equal(np.sort(used[places]), np.sort(rows[index].routes[:, layer]))
    return len(calls) // len(blocks)


@pytest.mark.slow
@pytest.mark.parametrize("name", MOE_FAMILIES)
async def test_replay_uses_the_engines_experts_and_weighs_them_as_the_model_does(name, model_path, one_rank):
    path, free = model_path(name), {"actor.freeze_router": False}
    replaying, plain = trainer_for(path, R3 | free), trainer_for(path, free)
    async with running_engine("torch", path, R3) as engine:
        same = await sample_rows(engine)
        await engine.pause()
        torch.manual_seed(0)
        perturb_routers(engine)
        await engine.resume(0)
        rows = await sample_rows(engine)
    assert mean_gap(replaying, same) < 2e-5
    for trainer in (replaying, plain):  # where the choices agree anyway, so does every gradient, the router's too
        trainer.backward(same, Objective(trainer.method, 0, trainer.device))
    gradients = [{n: whole(p.grad) for n, p in trainer.trained.items()} for trainer in (replaying, plain)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
    assert assert_uses_recorded_experts(replaying, rows) == 1
    with_replay, without = mean_gap(replaying, rows), mean_gap(plain, rows)
    print(f"{name}: the mean gap is {with_replay:.3f} with replay and {without:.3f} without")
    assert with_replay < without


async def test_replay_holds_across_a_partial_rollout_and_activation_checkpointing(model_path, one_rank):
    path = model_path("moe")
    replaying = trainer_for(path, R3 | {"model.enable_gradient_checkpointing": True})
    torch.manual_seed(0)
    async with running_engine("torch", path, R3) as engine:
        perturb_routers(engine)
        whole_rows, broken = await sample_rows(engine), await sample_rows(engine, lambda: None)
        drifting = await sample_rows(engine, lambda: perturb_routers(engine, 0.01))
    assert any(len(set(row.sampled.versions)) > 1 for row in broken)
    assert all(np.array_equal(a.routes, b.routes) for a, b in zip(whole_rows, broken, strict=True))
    with_replay, without = mean_gap(replaying, broken), mean_gap(trainer_for(path), broken)
    print(f"partial rollout: the mean gap is {with_replay:.3f} with replay and {without:.3f} without")
    assert with_replay < 0.7 * without
    # The rows' common start was routed by other weights in these, so it must not be shared with them.
    assert not np.array_equal(drifting[0].routes, broken[0].routes)
    other = dataclasses.replace(broken[0], routes=(broken[0].routes + 1) % 8)
    assert assert_uses_recorded_experts(replaying, [*broken, *drifting, other]) == 2
    [(_, batch)] = replaying.micro_batches(broken)
    assert batch.inputs["input_ids"].numel() <= sum(len(row.inputs) for row in broken) - 5 * 12


@pytest.mark.slow
@pytest.mark.parametrize("name", MOE_FAMILIES)
async def test_both_sides_compute_with_mxfp4_experts_and_the_masters_stay_exact(name, model_path, one_rank):
    path, rounded = model_path(name), plain_model(model_path(name))
    trainer = trainer_for(path, {"actor.expert_format": "mxfp4", "model.enable_gradient_checkpointing": name == "moe"})
    for parameter in (p for own, p in rounded.named_parameters() if ".experts." in own and p.ndim == 3):
        parameter.data = round_to_mxfp4(parameter, -2 if name == "gpt_oss" else -1)
    async with running_engine("torch", path) as engine:
        await sync(engine, "torch", trainer, 0)
        prompt = random_ids(np.random.default_rng(0), 9)
        row = row_of(prompt, await engine.generate(request(prompt)), advantage=1.0, weight=1.0)
    assert mean_gap(trainer, [row]) < 2e-5 < 1e-2 < mean_gap(trainer_for(path), [row])
    trainer.backward([row], Objective(trainer.method, 0, trainer.device))
    (-plain_logprobs(rounded, row.token_ids, row.positions).sum()).backward()
    for own, parameter in trainer.trained.items():
        torch.testing.assert_close(whole(parameter.grad), rounded.get_parameter(own).grad, atol=2e-3, rtol=2e-3)
    assert not changed(dict(plain_model(path).named_parameters()), weights(trainer))


def test_experts_are_rounded_once_a_step_however_many_micro_batches_it_has(model_path, one_rank, monkeypatch):
    settings = {"actor.expert_format": "mxfp4", "model.enable_gradient_checkpointing": True}
    trainer = trainer_for(model_path("moe"), settings | {"actor.ppo_max_token_len_per_gpu": 1})
    rounded = []
    monkeypatch.setattr(rounded_experts, "round_to_mxfp4", lambda shard, _: rounded.append(shard.shape) or shard)
    trainer.update([some_rows()], 0)
    assert len(some_rows()) > 2 and len(rounded) == len(trainer.rounded_experts) == 4
