"""The critic, GSPO, distillation and SFT, each against a plain loop over one sequence at a time."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.learner.test_gradient import assert_same_gradient
from tests.support.config import make_config
from tests.support.episodes import random_ids, sequence_of, turn
from tests.support.models import plain_logprobs, plain_model
from tests.support.ranks import CPU, on_ranks, whole
from tests.support.trainers import changed, own_rows, trainer_for, weights
from verl_lite.algo.estimators.gae import gae_advantages
from verl_lite.algo.estimators.rloo import rloo_advantages
from verl_lite.core.trajectory import Segment
from verl_lite.learner.critic import Critic
from verl_lite.learner.objective import Objective
from verl_lite.learner.rows import ADVANTAGES, OLD_LOGPROBS, TEACHER_LOGPROBS, rows_of
from verl_lite.learner.token_credit import ScoredEpisode

GAMMA, LAM, CLIP = 0.9, 0.7, 0.005


def plain_gae(values, reward, gamma=GAMMA, lam=LAM):
    advantages, later = [], 0.0
    for t in reversed(range(len(values))):
        delta = (reward if t == len(values) - 1 else gamma * values[t + 1]) - values[t]
        advantages.insert(0, later := delta + gamma * lam * later)
    return np.array(advantages)


@pytest.mark.parametrize("length", [1, 2, 5, 64, 1000])
@pytest.mark.parametrize(("gamma", "lam"), [(1, 1), (GAMMA, LAM), (1, 0)])
def test_gae_is_the_recursion(length, gamma, lam):
    values = np.random.default_rng(length).normal(size=length).astype(np.float32)
    rewards = np.append(np.zeros(length - 1), 0.8)
    np.testing.assert_allclose(
        gae_advantages(values, rewards, gamma, lam), plain_gae(values, 0.8, gamma, lam), atol=1e-4
    )


def test_rloo_leaves_each_reward_out_of_its_baseline():
    assert rloo_advantages(np.array([0.1, 0.4, 1.0])) == pytest.approx([0.1 - 0.7, 0.4 - 0.55, 1.0 - 0.25])
    assert not rloo_advantages(np.full(16, 0.7)).any()


def make_rows(path):
    """Two turns around an observation, with every column far enough from the model for some tokens to be clipped."""
    rng, model, rows = np.random.default_rng(0), plain_model(path), []
    for index in range(7):
        parts = [Segment(random_ids(rng, 4)), turn(random_ids(rng, 1 + index)), Segment(random_ids(rng, 3))]
        [row] = rows_of(sequence_of(*parts, turn(random_ids(rng, 2))), (-1) ** index * rng.random(), rng.random() / 9)
        exact = plain_logprobs(model, row.token_ids, row.positions).detach().numpy()
        row.sampled.logprobs[:], anchor, other = (exact + rng.normal(0, 0.7, len(exact)) for _ in range(3))
        rows.append(dataclasses.replace(row, columns={OLD_LOGPROBS: anchor, "other": other}))
    return rows


def columns_for(case, index, row):
    other = row.columns["other"]
    own = {
        "gspo": {OLD_LOGPROBS: row.columns[OLD_LOGPROBS]},
        "ppo": {OLD_LOGPROBS: row.columns[OLD_LOGPROBS], ADVANTAGES: other + 6},
    }
    return own.get(
        case, {TEACHER_LOGPROBS: other} if case == "mopd" and index % 3 else {}
    )  # a mix has rows without a teacher


def plain_loss(case, logprobs, row):
    columns = {name: torch.tensor(column, dtype=torch.float32) for name, column in row.columns.items()}
    advantage = columns.get(ADVANTAGES, torch.tensor(row.advantage))
    if case == "sft":
        return -logprobs
    if case == "mopd":
        ratio = (logprobs.detach() - torch.tensor(row.sampled.logprobs)).exp()
        advantage = advantage + (columns[TEACHER_LOGPROBS] - logprobs.detach() if TEACHER_LOGPROBS in columns else 0)
        return -ratio * ((ratio >= 0.2) & (ratio <= 5)) * advantage * logprobs
    ratio = (logprobs - columns[OLD_LOGPROBS]).exp()
    if case == "gspo":  # the sequence's ratio, with each token's own gradient, so that a weight acts on that token
        ratio = (logprobs.detach() - columns[OLD_LOGPROBS]).mean().exp() * (logprobs - logprobs.detach()).exp()
    correction = (columns[OLD_LOGPROBS] - torch.tensor(row.sampled.logprobs)).exp().clamp(max=5)
    return -correction * torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)


CASES = {"gspo": "gspo", "ppo": "vanilla", "mopd": "mimo", "sft": "sft"}


def rows_for(case, rows):
    return [dataclasses.replace(row, columns=columns_for(case, i, row)) for i, row in enumerate(rows)]


def actor_gradients(path, rows, overrides):
    results = {}
    for case, mode in CASES.items():
        trainer = trainer_for(path, overrides | {"actor.policy_loss.loss_mode": mode, "actor.clip_ratio_c": None})
        own = rows_for(case, rows)[
            dist.get_rank() // trainer.context_parallel_size :: dist.get_world_size() // trainer.context_parallel_size
        ]
        trainer.backward(own, objective := Objective(trainer.method, 0, CPU))
        results[case] = {name: whole(p.grad) for name, p in trainer.trained.items()}, objective.metrics(1)
    return results


CUTS = [(1, {}), (3, {"actor.ppo_max_token_len_per_gpu": 1}), (2, {"actor.context_parallel_size": 2})]


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "overrides"), CUTS)
def test_each_loss_has_the_plain_gradient_however_it_is_cut(ranks, overrides, model_path, tmp_path):
    rows = make_rows(path := model_path("tied"))
    for case, (gradient, metrics) in on_ranks(ranks, tmp_path, actor_gradients, path, rows, overrides)[0].items():
        model = plain_model(path)
        for row in rows_for(case, rows):
            (row.weight * plain_loss(case, plain_logprobs(model, row.token_ids, row.positions), row)).sum().backward()
        assert_same_gradient(gradient, {name: parameter.grad for name, parameter in model.named_parameters()})
        assert case == "sft" or 0 < metrics["actor/pg_clipfrac"] < 0.7


def critic_for(path, overrides=None):
    settings = {"algorithm.gamma": GAMMA, "algorithm.lam": LAM, "critic.cliprange_value": CLIP, "critic.optim.lr": 1e-3}
    return Critic(
        make_config({"model.path": path, "algorithm.adv_estimator": "gae"} | settings | (overrides or {})), CPU
    )


def episodes_of(rows):
    """The first has two contexts."""
    return [(rows[:2], 0.9), *(([row], 0.1 * index) for index, row in enumerate(rows[2:]))]


def two_critic_steps(path, rows, overrides, url):
    """The second update has two mini-batches. Returns its weights and gradient at each, and its advantages."""
    critic, seen = critic_for(path, overrides), []
    own = [ScoredEpisode(*episode) for episode in episodes_of(rows)][
        dist.get_rank() // critic.context_parallel_size :: dist.get_world_size() // critic.context_parallel_size
    ]
    critic.update([own], 0)
    critic.save(url)
    step = critic._step
    critic._step = lambda: (
        seen.append((weights(critic), {n: whole(p.grad) for n, p in critic.trained.items()})) or step()
    )
    return seen, critic.update([own, own], 1)


def plain_values(model, head, row):
    hidden = model.model(torch.tensor(row.token_ids, dtype=torch.long)[None]).last_hidden_state[0]
    return head(hidden[row.positions - 1]).squeeze(1)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "overrides"), CUTS)
def test_the_critics_advantages_and_gradient_are_the_plain_ones_and_it_resumes(
    ranks, overrides, model_path, tmp_path, one_rank
):
    rows, url = make_rows(path := model_path("dense")), str(tmp_path / "saved")
    seen, (advantages, metrics) = on_ranks(ranks, tmp_path, two_critic_steps, path, rows, overrides, url)[0]
    before = None
    for state, gradient in seen:
        model = plain_model(path)
        model.value_head = torch.nn.Linear(model.config.hidden_size, 1)
        model.load_state_dict(state)
        values = [
            torch.cat([plain_values(model, model.value_head, row) for row in own]) for own, _ in episodes_of(rows)
        ]
        before = before or [own.detach() for own in values]
        gaps = [plain_gae(old.numpy(), reward) for old, (_, reward) in zip(before, episodes_of(rows), strict=True)]
        for now, old, own_gaps, (own, _) in zip(values, before, gaps, episodes_of(rows), strict=True):
            returns, held = old + torch.tensor(own_gaps).float(), old + (now - old).clamp(-CLIP, CLIP)
            weight = torch.cat([torch.full((len(row.positions),), row.weight) for row in own])
            (0.5 * weight * torch.maximum((now - returns) ** 2, (held - returns) ** 2)).sum().backward()
        assert_same_gradient(gradient, {n: p.grad for n, p in model.named_parameters() if p.grad is not None})
    everything = np.concatenate(gaps * 2)  # Both mini-batches have every episode.
    np.testing.assert_allclose(
        np.concatenate(advantages[0]), (gaps[0] - everything.mean()) / everything.std(ddof=1), atol=1e-3
    )
    assert 0 < metrics["critic/vf_clipfrac"] < 0.5

    (critic := critic_for(path)).load(url)
    assert not changed(weights(critic), seen[0][0]) and seen[0][0]["value_head.weight"].any()


def test_while_the_critic_warms_up_the_actor_stands_still(model_path, one_rank):
    trainer = trainer_for(model_path("dense"), {"trainer.critic_warmup": 1, "actor.optim.lr_warmup_steps": 2})
    start, metrics = weights(trainer), trainer.update([own_rows(trainer)], 0)
    assert not changed(start, weights(trainer)) and metrics["train_infer_diff/max_abs"] < 1e-4
    assert trainer.update([own_rows(trainer)], 1)["actor/lr"] == 5e-4 and changed(start, weights(trainer))
