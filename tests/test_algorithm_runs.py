"""The estimators that need more than a group's rewards, and the ordinary settings, in whole runs."""

import json
from collections import defaultdict

import numpy as np
import pytest
import torch

from tests.support.config import make_config
from tests.support.plugins import plugin
from tests.support.runs import checkpoint_of, episodes_of, metrics_of, settings
from verl_lite import UsageError, train
from verl_lite.core.task import Task
from verl_lite.preflight.best_metric import check_best_metric

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shared_ray")]
UNFILTERED = {"rollout.max_staleness": 0, "algorithm.filter_groups.enable": False, "actor.optim.lr": 1e-2}
KL_IN_THE_REWARD = UNFILTERED | {"algorithm.kl_reward_coef": 0.05, "algorithm.kl_penalty": "mse"}
RECORDING_ENGINE = """\
import json
from verl_lite.rollout.torch_engine.engine import TorchEngine

class Recording(TorchEngine):
    async def generate(self, request):
        with open({path!r}, "a") as file:
            file.write(json.dumps(request.token_ids.tolist()) + "\\n")
        return await super().generate(request)

    needs_gpu = True  # so that no trial with another model is recorded
"""


def assert_same_weights(first, second, step):
    torch.testing.assert_close(
        checkpoint_of(first, step)["model"], checkpoint_of(second, step)["model"], rtol=0, atol=0
    )


@pytest.mark.parametrize("overrides", [{}, {"model.lora_rank": 4, "actor.kl_loss_coef": 0.01}], ids=["pool", "lora"])
def test_the_kl_lowers_each_reward_before_the_group_is_compared(overrides, model_path, tmp_path):
    run = train(settings(tmp_path, model_path("dense"), KL_IN_THE_REWARD | overrides))
    assert max(line["credit"]["kl_cost"] for line in episodes_of(run, 1)) < 1e-6
    groups = defaultdict(list)
    for line in episodes_of(run, 3):
        assert line["reward"] == pytest.approx(line["score"] - line["credit"]["kl_cost"])
        groups[line["sample_id"]].append(line)
    for group in groups.values():
        rewards = np.array([line["reward"] for line in group])
        np.testing.assert_allclose([line["advantage"] for line in group], rewards - rewards.mean(), atol=1e-9)
    kl = [line["credit"]["kl_cost"] / 0.05 / line["response_length"] for line in episodes_of(run, 3)]
    assert metrics_of(run)[-1]["actor/reward_kl_penalty"] == pytest.approx(np.mean(kl)) and min(kl) > 1e-3


@pytest.mark.parametrize("estimator", ["reinforce_plus_plus", "reinforce_plus_plus_baseline", "gae"])
def test_advantages_are_whitened_over_the_tokens_of_two_ranks(estimator, model_path, tmp_path):
    overrides = {"algorithm.adv_estimator": estimator, "actor.n_devices": 2, "trainer.total_training_steps": 2}
    run = train(settings(tmp_path, model_path("dense"), KL_IN_THE_REWARD | overrides))
    for step in (1, 2):
        lines = episodes_of(run, step)
        of_tokens = np.repeat([line["advantage"] for line in lines], [line["response_length"] for line in lines])
        assert abs(of_tokens.mean()) < 1e-5
        if step == 1:  # With no KL yet and values of 0, all tokens of an episode have the same advantage.
            assert of_tokens.std(ddof=1) == pytest.approx(1, abs=1e-4)


def test_remax_subtracts_the_score_that_greedy_validation_gets_and_resumes_bit_for_bit(model_path, tmp_path):
    overrides = UNFILTERED | {"algorithm.adv_estimator": "remax", "rollout.n": 1, "data.train_batch_size": 5}
    values = settings(tmp_path, model_path("dense"), overrides | {"trainer.save_freq": 1})
    values["data.val_files"] = values["data.train_files"]
    run = train(values)
    lines = episodes_of(run, 1)
    greedy_rewards = [line["credit"]["greedy_reward"] for line in lines]
    assert np.mean(greedy_rewards) == pytest.approx(metrics_of(run)[0]["val-core/sums/acc/mean@1"])
    expected = [line["score"] - baseline for line, baseline in zip(lines, greedy_rewards, strict=True)]
    np.testing.assert_allclose([line["advantage"] for line in lines], expected, atol=1e-6)

    elsewhere = {
        "trainer.run_dir": str(tmp_path / "fork"),
        "trainer.resume_from_path": f"{run}/checkpoints/global_step_1",
    }
    with pytest.raises(UsageError, match=r"differs from this run in rollout\.temperature"):
        train(values | elsewhere | {"rollout.temperature": 0.5})
    assert not (tmp_path / "fork").exists()
    fork = train(values | elsewhere)
    assert [line["step"] for line in metrics_of(fork)] == [2, 3]
    assert_same_weights(run, fork, 3)
    assert train(values | elsewhere) == fork and len(metrics_of(fork)) == 2  # The same command finds it done.
    with pytest.raises(UsageError, match="has a checkpoint of its own, of step 3"):
        train(values | elsewhere | {"trainer.run_dir": run})


def test_dapo_with_epochs_a_cosine_and_few_validation_tasks(model_path, tmp_path):
    overrides = {"preset": "dapo", "actor.ppo_epochs": 2, "actor.optim.lr_scheduler_type": "cosine"}
    overrides |= {"trainer.total_training_steps": None, "data.max_response_length": 10, "reward.pass_score": 0.01}
    overrides |= {"data.val_max_samples": 3, "rollout.val_kwargs.n": 2, "rollout.val_kwargs.temperature": 1.0}
    values = settings(tmp_path, model_path("dense"), overrides)
    run = train(values | {"data.val_files": values["data.train_files"]})
    first, *steps = metrics_of(run)
    assert first["val-aux/sums/tasks"] == 3 and first["val-aux/sums/acc/pass@2"] == 1
    assert [line["actor/lr"] for line in steps] == pytest.approx([1e-3, 7.5e-4, 2.5e-4])
    assert steps[0]["dynsam/avg@n"] > 0.8
    for line in episodes_of(run, 1):
        assert line["score"] - line["reward"] == pytest.approx(max(0, line["response_length"] - 8) / 2)

    for name in steps[-1].keys() - {"step"}:  # Whatever a run logs may be its best_metric.
        config = make_config({"trainer.best_metric": name, "rollout.val_kwargs.n": 2})
        check_best_metric(config, [Task([], None, "sums", {})])


def test_a_long_prompt_keeps_its_end_in_training_and_validation(model_path, tmp_path):
    from transformers import AutoTokenizer

    engine = tmp_path / "engine.py"
    engine.write_text(RECORDING_ENGINE.format(path=str(tmp_path / "prompts.jsonl")))
    overrides = {"data.truncation": "left", "data.max_prompt_length": 20, "rollout.name": f"{engine}:Recording"}
    values = settings(tmp_path, model_path("dense"), UNFILTERED | overrides | {"trainer.total_training_steps": 1})
    prompt = [{"role": "user", "content": "some words " * 400 + "What is 1 + 7?"}]
    (tmp_path / "tasks.jsonl").write_text(json.dumps({"prompt": prompt, "answer": "8"}))
    run = train(values | {"data.val_files": values["data.train_files"]})
    whole = AutoTokenizer.from_pretrained(model_path("dense")).apply_chat_template(prompt, add_generation_prompt=True)
    assert set((tmp_path / "prompts.jsonl").read_text().splitlines()) == {json.dumps(whole["input_ids"][-20:])}
    assert metrics_of(run)[-1]["train_infer_diff/max_abs"] < 1e-4


def test_a_users_estimator_gets_the_seams_of_the_built_in_ones(model_path, tmp_path):
    source = "import verl_lite\n\n@verl_lite.whitened\ndef lead(rewards, greedy_reward, batch_rewards):\n"
    source += "    return (rewards - greedy_reward) / (batch_rewards.std() + 0.1)\n"
    overrides = {"algorithm.adv_estimator": plugin(tmp_path, source), "trainer.total_training_steps": 1}
    lines = episodes_of(train(settings(tmp_path, model_path("dense"), UNFILTERED | overrides)), 1)
    deviation = np.std([line["reward"] for line in lines])
    for line in lines:
        credit = line["credit"]
        assert credit["relative"] == pytest.approx((line["score"] - credit["greedy_reward"]) / (deviation + 0.1))
        assert credit["whitened"] == line["advantage"] != credit["relative"]


def test_verls_teachers_each_teach_the_rows_of_their_data_source(model_path, tmp_path):
    student = model_path("dense")
    values = settings(tmp_path, student, {"preset": "verl", "algorithm.adv_estimator": "grpo", "rollout.n": 1})
    rows = [{"prompt": f"What is {n}?", "answer": "1", "data_source": name} for n, name in enumerate(["a/b", "c"])]
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    loss = {"loss_mode": "k1", "use_policy_gradient": True, "use_task_rewards": False}
    teachers = {"same": {"key": "a/b", "model_path": student}, "other": {"key": "c", "model_path": model_path("tied")}}
    values["distillation"] = {"enabled": True, "distillation_loss": loss, "teacher_models": teachers}
    [metrics] = metrics_of(train(values | {"trainer.total_training_steps": 1}))
    assert abs(metrics["distill/a/b/kl"]) < 1e-4 and metrics["distill/c/kl"] > 0.5

    teachers["other"]["key"] = "d"
    with pytest.raises(UsageError, match="has no teacher for c"):
        train(values | {"trainer.run_dir": str(tmp_path / "second")})
