"""The optimizer's gradient under algorithm.sampler_correction and with several epochs, against a plain loop."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.learner.test_gradient import TEMPERATURE, assert_same_gradient, make_batch
from tests.support.models import plain_logprobs, plain_model
from tests.support.ranks import on_ranks, whole
from tests.support.trainers import own_rows, trainer_for
from verl_lite.learner.rows import rows_of

KEY = "algorithm.sampler_correction"
LOSS = "actor.policy_loss.loss_mode"
CASES = {
    "normalised sequences": {LOSS: "gpg", f"{KEY}.level": "sequence", f"{KEY}.cap": 2.0, f"{KEY}.normalise": True},
    "normalised tokens": {LOSS: "vanilla", f"{KEY}.bounds": [0.5, 2.0], f"{KEY}.normalise": True},
    "bypass": {LOSS: "vanilla", f"{KEY}.bypass": True, f"{KEY}.reject": {"seq_max_k2": 2.0}},
}


def some_rows(path):
    episodes = [episode for sample in make_batch(path) for episode in sample.scored]
    return [rows_of(episode.payload[0], number - 3.3, 0.02)[0] for number, episode in enumerate(episodes)]


def oracle(path, case):
    model = plain_model(path)
    rows = some_rows(path)
    logprobs = [plain_logprobs(model, row.token_ids, row.positions, TEMPERATURE) for row in rows]
    ratios = [(own - torch.tensor(row.sampled.logprobs)).exp() for row, own in zip(rows, logprobs, strict=True)]
    if case == "normalised sequences":
        weights = [ratio.detach().prod().clamp(max=2) for ratio in ratios]
        mean = torch.stack(weights).mean()
    else:
        weights = [ratio.detach() * (ratio >= 0.5) * (ratio <= 2) for ratio in ratios]
        mean = torch.cat(weights).mean()
    for row, own, ratio, weight in zip(rows, logprobs, ratios, weights, strict=True):
        advantage = float(row.advantage[0])
        gains = weight / mean * own
        if case == "bypass":
            is_kept = ratio.log().square().max() / 2 <= 2
            gains = is_kept * (ratio.clamp(max=1.2) if advantage > 0 else ratio.clamp(0.8, 3))
        (-0.02 * advantage * gains).sum().backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def stepped_gradients(path, budget):
    results = {}
    for case, overrides in CASES.items():
        settings = {"rollout.temperature": TEMPERATURE, "actor.ppo_max_token_len_per_gpu": budget}
        trainer = trainer_for(path, settings | overrides | {"actor.optim.betas": [0.0, 0.9], "actor.grad_clip": 1e9})
        trainer.update([some_rows(path)[dist.get_rank() :: dist.get_world_size()]], 0)
        results[case] = {name: whole(state["exp_avg"]) for name, state in trainer.optimizer_state().items()}
    return results


@pytest.mark.parametrize(("ranks", "budget"), [(1, 4096), (2, 1)])
def test_no_cut_changes_a_corrected_gradient(ranks, budget, model_path, tmp_path):
    path = model_path("tied")
    for case, gradient in on_ranks(ranks, tmp_path, stepped_gradients, path, budget)[0].items():
        expected = oracle(path, case)
        assert any(part.any() for part in expected.values())
        assert_same_gradient(gradient, expected)


def test_later_epochs_are_clipped_against_the_policy_from_before_the_first(model_path, one_rank):
    trainer = trainer_for(model_path("dense"), {LOSS: "vanilla", "actor.ppo_epochs": 3, "actor.optim.lr": 1e-2})
    metrics = trainer.update([own_rows(trainer)], 0)
    assert {float(state["step"]) for state in trainer.optimizer_state().values()} == {3.0}
    assert metrics["actor/pg_clipfrac"] > 0.2 and metrics["train_infer_diff/max_abs"] < 1e-5


@pytest.mark.parametrize(
    ("schedule", "later"), [("constant", [1, 1, 1]), ("linear", [1, 0.7, 0.4]), ("cosine", [1, 0.775, 0.325])]
)
def test_the_schedules_of_the_learning_rate(schedule, later, model_path, one_rank):
    keys = {"lr_scheduler_type": schedule, "lr_warmup_steps_ratio": 0.4, "min_lr_ratio": 0.1}
    overrides = {f"actor.optim.{key}": value for key, value in keys.items()} | {"trainer.total_training_steps": 5}
    trainer = trainer_for(model_path("dense"), overrides)
    rates = [trainer.update([own_rows(trainer)], version)["actor/lr"] for version in range(5)]
    np.testing.assert_allclose(rates, 1e-3 * np.array([0.5, 1, *later]))
