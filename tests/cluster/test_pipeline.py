"""SFT, PPO, LoRA and distillation as whole runs of tiny models, on one shared Ray."""

import json
from statistics import fmean, median

import pytest
import torch

from tests.support.models import build_tokenizer, save_model
from tests.support.runs import checkpoint_of, episodes_of, metrics_of, settings
from tests.support.teachers import save_student, source_keys, transcript
from verl_lite import UsageError, train

pytestmark = pytest.mark.usefixtures("shared_ray")


@pytest.mark.slow
def test_sft_then_ppo_from_its_masters_and_optimizer_then_a_resume(model_path, tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text("\n".join(json.dumps({"messages": transcript("left", i)}) for i in range(6)))
    sft = {"actor.policy_loss.loss_mode": "sft", "data.train_files": str(rows), "data.val_files": str(rows)}
    sft |= {"trainer.run_dir": str(tmp_path / "sft"), "trainer.total_training_steps": 9, "data.train_batch_size": 6}
    first = train(settings(tmp_path, model_path("dense"), sft))
    before, *lines = metrics_of(first)
    assert lines[0]["actor/sft_loss"] == pytest.approx(-before["val-core/default/logprob/mean"], rel=1e-5)
    assert lines[-1]["val-core/default/logprob/mean"] > before["val-core/default/logprob/mean"] + 2
    assert not any(name.startswith(("critic/", "dynsam/", "train_infer")) for name in lines[0])

    ppo = {"preset": "ppo", "rollout.n": 1, "trainer.init_from": first, "trainer.critic_warmup": 2}
    ppo |= {
        "trainer.save_freq": 2,
        "trainer.total_training_steps": 4,
        "actor.kl_loss_coef": 0.1,
        "critic.optim.lr": 1e-3,
    }
    values = settings(tmp_path, model_path("dense"), ppo | {"data.train_batch_size": 4})
    run = train(values)
    lines = metrics_of(run)
    episodes = episodes_of(run, 4)
    for state in ("model", "optimizer"):
        torch.testing.assert_close(checkpoint_of(run, 2)[state], checkpoint_of(first, 9)[state], atol=0, rtol=0)
    assert [line["actor/grad_norm"] > 0 for line in lines] == [False, False, True, True]
    assert all(line["train_infer_diff/max_abs"] < 1e-4 and line["critic/grad_norm"] > 0 for line in lines)
    assert lines[2]["actor/kl_loss"] < 1e-8 < lines[3]["actor/kl_loss"]  # so the reference is the SFT model
    assert lines[0]["critic/values/mean"] == 0 < lines[3]["critic/values/mean"]
    assert all(episode["advantage"] for episode in episodes)

    straight = checkpoint_of(run, 4)
    (tmp_path / "run/checkpoints/latest_checkpointed_iteration.txt").write_text("2")
    assert episodes_of(train(values), 4) == episodes
    torch.testing.assert_close(checkpoint_of(run, 4), straight, atol=0, rtol=0)
    with pytest.raises(UsageError, match=r"trainer\.init_from was trained from .*model\.path is another"):
        train(values | {"model.path": model_path("tied")})


@pytest.mark.slow
def test_a_split_lora_student_nears_each_sources_teacher_from_rollouts_and_from_prefixes(model_path, tmp_path):
    student = save_student(model_path("dense"), tmp_path / "student")
    overrides = {"preset": "mopd", "rollout.n": 1, "reward.fn": None, "data.train_files": None, "actor.optim.lr": 3e-3}
    overrides |= {"data.train_batch_size": 16, "trainer.total_training_steps": 25, "rollout.max_staleness": 0}
    overrides |= {"model.lora_rank": 8, "trainer.placement": "split"}
    overrides |= source_keys(student, "left", tmp_path, prefixes=False)
    overrides |= source_keys(student, "right", tmp_path, prefixes=True)
    values = settings(tmp_path, student, overrides)
    run = train(values)
    lines = metrics_of(run)
    for source in ("left", "right"):
        curve = [line[f"distill/{source}/kl"] for line in lines]
        assert median(curve[-8:]) < 0.1 < max(curve[:3])
    assert all(line["train_infer_diff/max_abs"] < 1e-4 for line in lines) and lines[-1]["ledger/left/filtered"] == 0
    logged = [(e["credit"]["teacher_kl"], e["response_length"]) for e in episodes_of(run, 1) if e["source"] == "left"]
    assert fmean(*zip(*logged, strict=True)) == pytest.approx(lines[0]["distill/left/kl"])
    prompts = {(e["source"], len(e["prompt"])) for step in (1, 2) for e in episodes_of(run, step)}
    assert prompts == {("left", 1), ("right", 1), ("right", 3)}

    with pytest.raises(UsageError, match=r"trained with another model\.lora_rank"):
        train(values | {"model.lora_rank": 0, "trainer.resume_allow_changes": True})
    foreign = save_model("dense", tmp_path / "foreign")
    tokenizer = build_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(foreign)
    with pytest.raises(UsageError, match=r"distill\.teacher: .*foreign has another vocabulary.*<new>"):
        train(values | {"data.sources.left.distill.teacher": foreign})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"algorithm.adv_estimator": "rloo", "rollout.n": 1}, "rollout.n must be at least 2: RLOO"),
        ({"algorithm.adv_estimator": "gae", "rollout.n": 1}, "filter_groups.enable=false"),
        ({"algorithm.adv_estimator": "gae", "reward.gar.enable": True}, "reward.gar.enable acts on a group's"),
        ({"trainer.critic_warmup": 3}, "critic_warmup need algorithm.adv_estimator=gae"),
        ({"distill.prefixes": True}, "need distill.teacher"),
        ({"distill.teacher": "t", "distill.outcome_coef": 1, "reward.fn": None}, "reward.fn is required"),
        ({"model.lora_alpha": 4}, "need model.lora_rank"),
        ({"model.lora_rank": 4, "actor.optim.name": "muown"}, "needs actor.optim.name=adamw"),
        ({"actor.policy_loss.loss_mode": "sft", "actor.kl_loss_coef": 0.1}, "SFT has none"),
        ({"actor.context_parallel_size": 2}, "must divide the 1 rank"),
        ({"trainer.init_from": "nowhere"}, "trainer.init_from: .*nowhere has no checkpoints"),
    ],
)
def test_keys_that_cannot_work_together_are_refused(overrides, cause, model_path, tmp_path):
    with pytest.raises(UsageError, match=cause):
        train(settings(tmp_path, model_path("dense"), overrides))
