"""However a batch is cut, its gradient is that of a plain loop over one sequence at a time."""

import dataclasses
import itertools
import random
import shutil

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.support.config import make_config
from tests.support.episodes import random_ids, sequence_of, turn
from tests.support.models import ARCHITECTURES, MORE_EXPERTS, plain_distribution, plain_logprobs, plain_model
from tests.support.ranks import CPU, on_ranks, whole
from verl_lite.algo.method import Method
from verl_lite.core.trajectory import Draw, Episode, Sample, Segment, Verdict
from verl_lite.learner.objective import Objective
from verl_lite.learner.rows import REF_LOGPROBS, rows_of
from verl_lite.learner.trainer import Trainer
from verl_lite.models.families import FAMILIES, PACKABLE_FAMILIES
from verl_lite.schedule.plan import balance, plan_step, with_gradient

AGAINST_TRANSFORMERS = ARCHITECTURES | {name: MORE_EXPERTS[name] for name in ("qwen3_5_moe", "qwen3_next")}
MODES = ("prompt-mean", "token-mean", "seq-mean-token-mean", "seq-mean-token-sum")
TEMPERATURE, KL, ENTROPY = 0.8, 0.3, 0.05
SETTINGS = {"rollout.temperature": TEMPERATURE, "actor.kl_loss_coef": KL, "actor.entropy_coeff": ENTROPY}


def make_batch(path, scores=((0.1, 0.9, None, 0.4), (0.7, 0.2), (0.0, 0.3, 0.8))):
    """Uneven groups with shared prefixes, a failed episode, observations, and ratios beyond the bounds."""
    rng, model, batch = np.random.default_rng(0), plain_model(path), []
    for index, group in enumerate(scores):
        prompt, opening, episodes = Segment(random_ids(rng, 3 + 5 * index)), random_ids(rng, 2), []
        for member, score in enumerate(group):
            segments = [prompt, turn(np.concatenate([opening, random_ids(rng, rng.integers(0, 9))]))]
            if member == 1:
                segments += [Segment(random_ids(rng, 4)), turn(np.zeros(3, np.int32))]  # the pad id, generated
            sequence = sequence_of(*segments)
            [row] = rows_of(sequence)
            exact = plain_logprobs(model, row.token_ids, row.positions, TEMPERATURE).detach().numpy()
            noisy = iter(exact + rng.normal(0, 1.2, len(exact)))
            for sampled in sequence.contexts[0].turns():
                sampled.logprobs[:] = [next(noisy) for _ in sampled.logprobs]
            reference = (exact + rng.normal(0, 0.5, len(exact))).astype(np.float32)
            episodes.append(Episode.of(sequence, Verdict(score), (sequence, reference)))
        batch.append(Sample(Draw(index, 0, "default"), tuple(episodes)))
    return batch


def oracle_gradient(path, batch, mode, kl=KL, entropy=ENTROPY):
    model = plain_model(path)
    episodes = [episode for sample in batch for episode in sample.scored]
    for sample in batch:
        for episode in sample.scored:
            sequence, reference = episode.payload
            [row] = rows_of(sequence)
            distribution = plain_distribution(model, row.token_ids, row.positions, TEMPERATURE)
            logprobs = distribution[range(len(row.positions)), row.token_ids[row.positions]]
            ratio = (logprobs.detach() - torch.tensor(row.sampled.logprobs)).exp()
            advantage = episode.verdict.score - np.mean(sample.scores)
            difference = torch.tensor(reference) - logprobs
            losses = -ratio * ((ratio >= 0.2) & (ratio <= 5)) * advantage * logprobs
            losses += kl * ratio.clamp(max=5) * (difference.exp() - difference - 1)
            losses += entropy * (distribution.exp() * distribution).sum(-1)
            denominator = {
                "prompt-mean": len(batch) * sum(e.response_length for e in sample.scored),
                "token-mean": sum(e.response_length for e in episodes),
                "seq-mean-token-mean": len(episodes) * episode.response_length,
                "seq-mean-token-sum": len(episodes),
            }[mode]
            (losses.sum() / denominator).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def gradients(path, batch, cases):
    results = []
    for order, case in enumerate(cases):
        config = make_config({"model.path": path, "actor.freeze_router": False} | SETTINGS | case)
        trainer = Trainer(config, CPU)
        [items] = plan_step(batch, Method(config))
        items = with_gradient(items, Method(config))
        random.Random(order).shuffle(items)
        rows = [
            row
            for item in balance(items, dist.get_world_size() // trainer.context_parallel_size)[
                dist.get_rank() // trainer.context_parallel_size
            ]
            for row in rows_of(
                item.episode.payload[0], item.advantage, item.weight, {REF_LOGPROBS: [item.episode.payload[1]]}
            )
        ]
        objective = Objective(trainer.method, 0, CPU)
        trainer.backward(rows, objective)
        metrics = objective.metrics(1)
        del metrics["perf/update_flops"]  # It depends on the cut, since only the rows of a micro-batch share prefixes.
        results.append(({name: whole(p.grad) for name, p in trainer.trained.items()}, metrics))
    return results


def assert_same_gradient(actual, expected):
    assert actual.keys() == expected.keys()
    scale = max(gradient.abs().max() for gradient in expected.values())
    for name, gradient in expected.items():
        torch.testing.assert_close(actual[name], gradient, rtol=1e-3, atol=3e-5 * scale, msg=lambda m, n=name: n + m)


@pytest.mark.parametrize("ranks", [1, 2, pytest.param(3, marks=pytest.mark.slow)])
def test_mode_micro_batch_size_rank_count_and_row_order_change_nothing(ranks, model_path, tmp_path):
    path = model_path("tied")
    batch = make_batch(path)
    cases = [
        {"actor.loss_agg_mode": mode, "actor.ppo_max_token_len_per_gpu": budget}
        for mode, budget in itertools.product(MODES, (1, 40, 4096))
    ]
    results = on_ranks(ranks, tmp_path, gradients, path, batch, cases)[0]
    oracles = {mode: oracle_gradient(path, batch, mode) for mode in MODES}
    for case, (gradient, metrics) in zip(cases, results, strict=True):
        assert_same_gradient(gradient, oracles[case["actor.loss_agg_mode"]])
        assert 0.05 < metrics["actor/pg_clipfrac"] < 0.5
        assert metrics["actor/entropy"] == pytest.approx(results[0][1]["actor/entropy"], rel=1e-5)


def test_recomputation_offload_and_chunked_logits_change_nothing(model_path, tmp_path):
    path = model_path("tied")
    batch = make_batch(path)
    cases = [
        {"model.enable_gradient_checkpointing": True},
        {"actor.fsdp_config.offload_policy": True, "actor.ppo_max_token_len_per_gpu": 40},
        {"actor.logits_chunk_mb": 0.005},
    ]
    for gradient, _ in on_ranks(2, tmp_path, gradients, path, batch, cases)[0]:
        assert_same_gradient(gradient, oracle_gradient(path, batch, "prompt-mean"))


def test_fewer_rows_than_ranks_and_idle_experts(model_path, tmp_path):
    path = model_path("moe")
    batch = make_batch(path, [(0.2, 0.9)])
    [(gradient, _)] = on_ranks(3, tmp_path, gradients, path, batch, [{}])[0]
    assert_same_gradient(gradient, oracle_gradient(path, batch, "prompt-mean"))


@pytest.mark.slow
@pytest.mark.parametrize("name", AGAINST_TRANSFORMERS)
def test_shared_and_lone_rows_agree_with_transformers_in_every_architecture(name, model_path, one_rank):
    batch = make_batch(model_path(name))
    cases = [{"model.enable_gradient_checkpointing": True}, {"actor.ppo_max_token_len_per_gpu": 1}]
    expected = oracle_gradient(model_path(name), batch, "prompt-mean")
    for gradient, _ in gradients(model_path(name), batch, cases):
        assert_same_gradient(gradient, expected)


@pytest.mark.slow
@pytest.mark.parametrize(("kl", "entropy"), [(0.0, 0.0), (KL, 0.0), (0.0, ENTROPY)])
def test_episodes_without_advantage_stay_in_the_denominators_and_the_other_terms(kl, entropy, model_path, one_rank):
    path = model_path("dense")
    batch = make_batch(path, [(0.7, 0.7), (0.0, 0.5, 1.0)])
    cases = [{"actor.loss_agg_mode": mode, "actor.kl_loss_coef": kl, "actor.entropy_coeff": entropy} for mode in MODES]
    for mode, (gradient, _) in zip(MODES, gradients(path, batch, cases), strict=True):
        assert_same_gradient(gradient, oracle_gradient(path, batch, mode, kl, entropy))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_compiling_changes_nothing(model_path, one_rank):
    path = model_path("tied")
    batch = make_batch(path)
    case = {"actor.use_torch_compile": True, "actor.ppo_max_token_len_per_gpu": 40}
    [(gradient, _)] = gradients(path, batch, [case | {"model.enable_gradient_checkpointing": True}])
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert_same_gradient(gradient, oracle_gradient(path, batch, "prompt-mean"))


def test_every_packable_architecture_is_among_those_tested():
    tested = {model_type for model_type, _ in AGAINST_TRANSFORMERS.values()}
    # A model that sees has its text model inside, and test_images.py packs rows with images.
    text_models = {f"{name}_text" if FAMILIES[name].takes_images else name for name in PACKABLE_FAMILIES}
    assert tested >= text_models


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_masked_token_may_hold_anything(poison, model_path, one_rank):
    results = []
    for value in (200.0, poison):  # the first gives a ratio of exactly 0
        batch = make_batch(model_path("dense"))
        batch[0].episodes[0].payload[0].contexts[0].turns()[0].logprobs[1] = value
        results += gradients(model_path("dense"), batch, [{}])
    (masked, _), (poisoned, metrics) = results
    assert all(poisoned[name].equal(masked[name]) for name in masked)
    assert np.isfinite(list(metrics.values())).all()


def test_replayed_gradient_is_that_of_the_renormalised_distribution(model_path, one_rank):
    from verl_lite.core.trajectory import Candidates

    path, rng = model_path("dense"), np.random.default_rng(1)
    [row] = rows_of(sequence_of(Segment(random_ids(rng, 5)), turn(random_ids(rng, 4), [-1.0] * 4)), 0.5, 0.25)
    sets = [[int(token), *range(330, 330 + 2 * i)] for i, token in enumerate(row.token_ids[row.positions])]
    row = dataclasses.replace(row, sampled=dataclasses.replace(row.sampled, candidates=Candidates.from_lists(sets)))
    bounds = {"actor.policy_loss.positive_bounds": [0.0, 1e9], "actor.entropy_coeff": ENTROPY}
    config = make_config({"model.path": path} | bounds)
    trainer = Trainer(config, CPU)
    trainer.backward([row], Objective(trainer.method, 0, CPU))

    model = plain_model(path)
    kept = [
        full[ids].log_softmax(0)
        for full, ids in zip(plain_distribution(model, row.token_ids, row.positions), sets, strict=True)
    ]
    sum(0.25 * (-(p[0].detach() + 1).exp() * 0.5 * p[0] + ENTROPY * (p.exp() * p).sum()) for p in kept).backward()
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert_same_gradient({name: whole(p.grad) for name, p in trainer.trained.items()}, expected)
