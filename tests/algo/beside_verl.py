"""Our losses, estimators and scorers beside the installed verl's. test_verl_parity.py runs this file in its Python."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from verl.trainer.ppo import core_algos
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_rejection_mask
from verl.utils.reward_score import default_compute_score
from verl.utils.torch_functional import get_cosine_schedule_with_warmup
from verl.workers.config import ActorConfig

from tests.support.config import make_config
from tests.support.episodes import episode
from verl_lite.algo.aggregation import token_weights
from verl_lite.algo.kl import kl_estimate
from verl_lite.algo.learning_rate import learning_rate
from verl_lite.algo.method import Method
from verl_lite.algo.sampler_correction import SamplerCorrection
from verl_lite.algo.whitening import Moments
from verl_lite.compat.verl.scorers import grade
from verl_lite.core.trajectory import Draw, Sample, Verdict
from verl_lite.preflight.settings.checks import training_config
from verl_lite.preflight.settings.compose import compose
from verl_lite.schedule.plan import assign_advantages, plan_step

pytestmark = pytest.mark.parametrize("seed", range(3))
GROUPS, SIZE, WIDTH = 3, 4, 9
INDEX = np.repeat(np.arange(GROUPS), SIZE)
MODES = ["token-mean", "token-sum", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"]


def assert_close(ours, theirs):
    np.testing.assert_allclose(np.asarray(ours), np.asarray(theirs), rtol=1e-6, atol=1e-6)


def translated(*overrides):
    """Return our config for a line of verl's keys, in which @ stands for their prefix."""
    line = [
        "@model.path=m",
        "data.train_files=t",
        f"@rollout.n={SIZE}",
        f"data.max_response_length={WIDTH}",
        *overrides,
    ]
    return training_config(compose([word.replace("@", "actor_rollout_ref.") for word in line]))


def random_batch(seed):
    """Return verl's padded tensors. Indexing one with the mask gives our flat form."""
    torch.manual_seed(seed)
    lengths = torch.randint(1, WIDTH + 1, (GROUPS * SIZE,))
    mask = torch.arange(WIDTH) < lengths[:, None]
    old, change, drift, advantages = torch.randn(4, GROUPS * SIZE, WIDTH, dtype=torch.float64)
    old = -old.abs()
    logprobs = (old + 0.6 * change).requires_grad_()
    return SimpleNamespace(
        lengths=lengths.tolist(),
        mask=mask,
        old=old,
        logprobs=logprobs,
        sampler=old + 0.4 * drift,
        advantages=advantages,
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["vanilla", "gspo", "cispo", "sapo", "geo_mean", "gpg"])
def test_losses_in_value_and_gradient(name, mode, seed):
    batch = random_batch(seed)
    batch.advantages[0] = 0
    keys = {"clip_ratio_low": 0.15, "clip_ratio_high": 0.3, "clip_ratio_c": 2.0, "tau_pos": 0.8, "tau_neg": 1.3}
    given = [f"@actor.{key}={value}" for key, value in (keys | {"loss_agg_mode": mode}).items()]
    config = translated("algorithm.adv_estimator=grpo", f"@actor.policy_loss.loss_mode={name}", *given)
    losses, _ = Method(config).loss.compute(
        logprobs=batch.logprobs[batch.mask],
        old_logprobs=batch.old[batch.mask],
        advantages=batch.advantages[batch.mask],
        lengths=batch.lengths,
    )
    weights = token_weights([batch.lengths], config.actor.loss_agg_mode, [1.0], WIDTH)
    ours = losses @ torch.tensor(np.repeat(weights, batch.lengths))

    actor = ActorConfig(strategy="fsdp", rollout_n=SIZE, ppo_micro_batch_size_per_gpu=1, **keys)
    if name == "gspo":  # 0.9.1 alone follows the key. The releases around it fix this mode.
        mode = "seq-mean-token-mean"
    their_loss = core_algos.get_policy_loss_fn(name)
    theirs, _ = their_loss(batch.old, batch.logprobs, batch.advantages, batch.mask, mode, actor)
    assert_close(ours.detach(), theirs.detach())
    assert_close(*(torch.autograd.grad(loss, batch.logprobs)[0] for loss in (ours, theirs)))


@pytest.mark.parametrize("name", ["kl", "abs", "mse", "low_var_kl"])
def test_kl_estimators(name, seed):
    batch = random_batch(seed)
    ours = kl_estimate(batch.logprobs, batch.old, name)
    theirs = core_algos.kl_penalty(batch.logprobs, batch.old, name)
    assert_close(ours.detach(), theirs.detach())
    assert_close(*(torch.autograd.grad(kl.sum(), batch.logprobs)[0] for kl in (ours, theirs)))


def token_rewards(batch, scores, kl_coefficient):
    rewards = -kl_coefficient * (batch.old - batch.sampler) * batch.mask
    rewards[range(len(scores)), np.array(batch.lengths) - 1] += torch.tensor(scores)
    return rewards


@pytest.mark.parametrize("kl_coefficient", [0.0, 0.1])
@pytest.mark.parametrize("name", ["grpo", "dr_grpo", "rloo", "gpg", "reinforce_plus_plus_baseline"])
def test_estimators_of_groups(name, kl_coefficient, seed):
    batch = random_batch(seed)
    scores = np.random.default_rng(seed).choice([0.0, 0.0, 0.3, 1.0], GROUPS * SIZE)
    rewards = token_rewards(batch, scores, kl_coefficient)
    divides = name != "dr_grpo"
    name = name.removeprefix("dr_")
    method = Method(translated(f"algorithm.adv_estimator={name}", f"algorithm.norm_adv_by_std_in_grpo={divides}"))
    samples = as_samples([episode(score, length) for score, length in zip(scores.tolist(), batch.lengths, strict=True)])
    [items] = plan_step(samples, method)
    for item, cost in zip(items, (scores - rewards.sum(1).numpy()).tolist(), strict=True):
        item.kl_cost = cost
    assign_advantages(samples, items, method)

    options = {"norm_adv_by_std_in_grpo": divides} if name == "grpo" else {}
    their_estimator = core_algos.get_adv_estimator_fn(name)
    theirs, _ = their_estimator(token_level_rewards=rewards, response_mask=batch.mask.double(), index=INDEX, **options)
    assert_close([item.advantage for item in items], theirs[:, 0])


def as_samples(episodes):
    return [Sample(Draw(n, n, "default"), tuple(episodes[n * SIZE : (n + 1) * SIZE])) for n in range(GROUPS)]


def test_gdpo(seed):
    batch = random_batch(seed)
    parts = dict(zip("ab", np.random.default_rng(seed).integers(0, 3, (2, GROUPS * SIZE)).astype(float), strict=True))
    keys = {"gdpo_reward_keys": ["a", "b"], "gdpo_reward_weights": [1.0, 0.5]}
    given = ["+algorithm.gdpo_reward_keys=[a,b]", "+algorithm.gdpo_reward_weights=[1.0,0.5]"]
    episodes = [
        replace(episode(0.0, length), verdict=Verdict(0.0, extra={"a": a, "b": b}))
        for length, a, b in zip(batch.lengths, *parts.values(), strict=True)
    ]
    [items] = plan_step(as_samples(episodes), Method(translated("algorithm.adv_estimator=gdpo", *given)))
    tensors = {"prompts": torch.zeros(GROUPS * SIZE, 0), "attention_mask": batch.mask.long()}
    theirs, _ = core_algos.compute_gdpo_outcome_advantage(
        batch.old, batch.mask.double(), INDEX, config=keys, non_tensor_batch=parts, batch=tensors
    )
    assert_close([item.advantage for item in items], theirs[:, 0])


@pytest.mark.parametrize("name", ["reinforce_plus_plus", "remax", "gae"])
def test_estimators_of_tokens_with_kl_in_the_reward(name, seed):
    batch = random_batch(seed)
    scores, baselines = np.random.default_rng(seed).random((2, GROUPS * SIZE))
    rewards = token_rewards(batch, scores, 0.1)
    values = batch.advantages.float()
    method = Method(translated(f"algorithm.adv_estimator={name}", "algorithm.gamma=0.9", "algorithm.lam=0.8"))
    of_episodes = [
        method.estimator.of_tokens(rewards[row, :length].numpy(), values[row, :length].numpy(), baselines[row])
        for row, length in enumerate(batch.lengths)
    ]
    ours = np.concatenate(of_episodes, dtype=np.float64)
    if method.estimator.is_whitened or method.needs_critic:
        ours = Moments.of_sums(len(ours), ours.sum(), ours @ ours).whiten(ours)

    inputs = {
        "reinforce_plus_plus": {"config": SimpleNamespace(gamma=0.9)},
        "remax": {"reward_baselines": torch.tensor(baselines)},
        "gae": {"values": values.double(), "gamma": 0.9, "lam": 0.8},
    }
    their_estimator = core_algos.get_adv_estimator_fn(name)
    theirs, _ = their_estimator(token_level_rewards=rewards, response_mask=batch.mask.double(), **inputs[name])
    assert_close(ours, theirs[batch.mask])


@pytest.mark.parametrize(
    ("level", "threshold", "rules", "limits"),
    [
        ("token", "1.5", "token_k1,seq_max_k2", "0.6_1.6,0.3"),
        ("sequence", "2.0", "seq_sum_k1", "2.0"),
        ("token", "0.7_1.3", "seq_mean_k1,token_k3", "0.9_1.2,0.2"),
        ("sequence", "0.5_4.0", "token_k2,seq_sum_k2,seq_sum_k3,seq_max_k3", "0.4"),
        ("token", "2.0", "seq_mean_k2,seq_mean_k3", "0.07"),
    ],
)
def test_rollout_correction(level, threshold, rules, limits, seed):
    batch = random_batch(seed)
    keys = {"rollout_is": level, "rollout_is_threshold": threshold, "rollout_rs": rules, "rollout_rs_threshold": limits}
    config = translated(*(f"algorithm.rollout_correction.{key}='{value}'" for key, value in keys.items()))
    correction = SamplerCorrection(config)
    inputs = (batch.old[batch.mask], batch.sampler[batch.mask], batch.lengths)
    weights, mask, _ = compute_rollout_correction_and_rejection_mask(
        batch.old, batch.sampler, batch.mask.double(), **keys
    )
    assert_close(correction.weights(*inputs)[0], weights.batch["rollout_is_weights"][batch.mask])
    assert correction.rejected(*inputs).tolist() == (mask[batch.mask] == 0).tolist()
    assert 0 < mask.sum() < batch.mask.sum()


def test_the_cosine_after_the_warm_up(seed):
    keys = {"lr": 1.0, "lr_scheduler_type": "cosine", "min_lr_ratio": seed / 10, "lr_warmup_steps": 2 * seed}
    optim = make_config({f"actor.optim.{key}": value for key, value in keys.items()}).actor.optim
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    [their_factor] = get_cosine_schedule_with_warmup(optimizer, 2 * seed, 20, seed / 10).lr_lambdas
    steps = range(2 * seed, 20)
    assert_close([learning_rate(optim, step, 20) for step in steps], [their_factor(step) for step in steps])


@pytest.mark.parametrize("source", ["math_dapo", "aime24", "hiyouga/geometry3k"])
def test_scorers(source, seed):
    truth = ["34", "1200", "-7"][seed]
    replies = [
        f"So we get it.\nAnswer: {truth}",
        f"answer : ${truth}$\n",
        f"Answer: 5\nNo, wait.\nAnswer: \\boxed{{{truth}}}",
        f"Answer: {truth}\nAnswer: 5",
        f"Answer: x = {truth}",
        f"Answer: {truth} degrees",
        f"Answer: {truth} or 5",
        f"Answer: {truth}\n" + "and so on " * 40,
        f"It is \\boxed{{{truth}}}.",
        f"<think>Let me see.</think> It is \\boxed{{{truth}}}.",
        "<think>Let me see.</think> It is \\boxed{5}.",
        f"It is {truth}.",
        "",
    ]
    for reply in replies:
        theirs = default_compute_score(source, reply, truth)
        assert grade(source, reply, truth)["score"] == (theirs["score"] if isinstance(theirs, dict) else theirs), reply
