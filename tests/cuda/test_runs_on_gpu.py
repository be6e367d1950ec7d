"""Whole runs on one GPU with the torch engine. Of the tests in this folder, only these need Ray and Hydra."""

import importlib.util

import pytest
import torch

from tests.support.runs import metrics_of, settings
from tests.test_learning import first_and_last_rewards
from verl_lite import train

pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() and importlib.util.find_spec("ray")), reason="needs a GPU and Ray"
)
ON_A_GPU = {"trainer.n_gpus_per_node": 1}
OFFLOADED = {"actor.fsdp_config.param_offload": True, "actor.fsdp_config.optimizer_offload": True}


@pytest.mark.parametrize("overrides", [{}, {"rollout.max_staleness": 2}], ids=["synchronous", "partial rollout"])
def test_grpo_raises_the_reward(overrides, model_path, tmp_path):
    first, last = first_and_last_rewards(model_path("dense"), tmp_path, ON_A_GPU | overrides)
    print(f"The reward rose from {first:.2f} to {last:.2f}.")
    assert first < 0.3 and last > first + 0.3


@pytest.mark.parametrize(
    "overrides",
    [{"preset": "ppo", "actor.kl_loss_coef": 0.01} | OFFLOADED, {"model.lora_rank": 4}],
    ids=["critic and reference", "lora"],
)
def test_a_resumed_run_samples_from_the_weights_that_it_trains(overrides, model_path, tmp_path):
    values = settings(tmp_path, model_path("dense"), ON_A_GPU | {"rollout.max_staleness": 0} | overrides)
    train(values | {"trainer.total_training_steps": 2})
    lines = metrics_of(train(values | {"trainer.total_training_steps": 4}))
    assert [line["step"] for line in lines] == [1, 2, 3, 4]
    assert all(line["train_infer_diff/mean_abs"] < 0.1 for line in lines)
    assert lines[-1]["actor/weights_changed"] > 0
