"""Under the benchmark's settings, a step of `train` has the gradient of TRL's GRPOTrainer for the same replies."""

from unittest import mock

import pytest
import torch

from scripts.bench.step import TRLS_OBJECTIVE
from tests.support.models import save_model
from tests.support.plugins import plugin
from tests.support.runs import checkpoint_of, read_lines, settings
from verl_lite import train

pytestmark = [pytest.mark.slow, pytest.mark.extra("trl"), pytest.mark.usefixtures("shared_ray")]
PROMPTS = 4
GROUP = 8
RECORDING_REWARD = """\
import json

def record(prompts, completion_ids, **_):
    rewards = [sum(ids) % 7 / 7 for ids in completion_ids]
    with open({path!r}, "a") as file:
        file.write(json.dumps({{"prompt": prompts[0], "ids": completion_ids, "rewards": rewards}}) + "\\n")
    return rewards
"""


def our_gradient(model, folder):
    """Return the gradient by name, and the groups. With β₁ = 0, Adam's first moment is the gradient."""
    values = TRLS_OBJECTIVE | {
        "reward.fn": plugin(folder, RECORDING_REWARD.format(path=str(folder / "groups.jsonl"))),
        "data.train_batch_size": PROMPTS,
        "data.max_response_length": 100,  # Some replies end earlier, so the aggregation of tokens matters.
        "rollout.n": GROUP,
        "actor.optim.betas": [0.0, 0.999],
        "actor.grad_clip": 1e9,
        "trainer.total_training_steps": 1,
    }
    run = train(settings(folder, model, values))
    gradient = {name: state["exp_avg"] for name, state in checkpoint_of(run, 1)["optimizer"].items()}
    return gradient, read_lines(folder / "groups.jsonl")


def trls_gradient(model, folder, groups):
    """Only TRL's sampling is replaced."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    gradient = {}

    class KeepGradient(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradient.update({name: parameter.grad.clone() for name, parameter in model.named_parameters()})

    def reward(**_):
        return [reward for group in groups for reward in group["rewards"]]

    config = GRPOConfig(
        output_dir=str(folder / "trl"),
        max_steps=1,
        num_generations=GROUP,
        per_device_train_batch_size=PROMPTS * GROUP,
        max_grad_norm=1e9,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
    )
    rows = Dataset.from_list([{"prompt": [{"role": "user", "content": group["prompt"]}]} for group in groups])
    trainer = GRPOTrainer(model, reward, config, rows, callbacks=[KeepGradient()])
    replies = [ids for group in groups for ids in group["ids"]]
    with mock.patch.object(trainer, "_generate_single_turn", return_value=(replies, None, None)):
        trainer.train()
    return gradient


def test_the_gradient_is_trls(tmp_path):
    model = save_model("tied", tmp_path / "model", attention_dropout=0.0)
    ours, groups = our_gradient(model, tmp_path)
    theirs = trls_gradient(model, tmp_path, groups)
    assert len(groups) == PROMPTS and len({len(ids) for group in groups for ids in group["ids"]}) > 3
    assert ours.keys() == theirs.keys()
    errors = [float(torch.dist(ours[name], theirs[name]) / theirs[name].norm()) for name in theirs]
    print(f"The largest relative error of a tensor's gradient is {max(errors):.1e}.")
    assert max(errors) < 1e-3  # TRL adds 1e-4 to the rewards' standard deviation, which alone makes about 4e-4.
