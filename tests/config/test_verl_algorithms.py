"""verl's keys for today's algorithms and for other backends, and the report of all problems in one launch."""

import pytest

from tests.config.test_verl import BASE, GRPO, said, values_of, words  # noqa: F401
from tests.support.runs import in_process
from verl_lite.core.errors import UsageError
from verl_lite.preflight.settings.checks import training_config
from verl_lite.preflight.settings.compose import compose

OURS = "model.path=m data.train_files=t.jsonl reward.fn=math"
CORRECTION = "algorithm.rollout_correction"
OVERLONG = "+reward.reward_kwargs.overlong_buffer_cfg"
DAPO = f"{GRPO} data.max_response_length=1000 {OVERLONG}.enable=True {OVERLONG}.len=200"
TEACHER = f"{GRPO} distillation.enabled=True distillation.teacher_models.teacher_model.model_path=big"
K1 = "distillation.distillation_loss.loss_mode=k1 distillation.distillation_loss.use_policy_gradient=True"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            f"{GRPO} @actor.policy_loss.loss_mode=gspo @actor.loss_agg_mode=token-mean",
            {"actor.loss_agg_mode": "seq-mean-token-mean"},
        ),
        (
            f"{GRPO} @actor.policy_loss.loss_mode=gspo actor.loss_agg_mode=token-mean",
            {"actor.loss_agg_mode": "token-mean"},
        ),
        (f"{OURS} actor.policy_loss.loss_mode=gspo", {"actor.loss_agg_mode": "prompt-mean"}),
        (f"{GRPO} @actor.policy_loss.loss_mode=sapo @actor.tau_neg=1.2", {"actor.policy_loss.kwargs.tau_neg": 1.2}),
        (f"{GRPO} @actor.policy_loss.loss_mode=cispo @actor.clip_ratio_low=10", {"actor.clip_ratio_low": 10}),
        (
            f"{BASE} algorithm.adv_estimator=remax algorithm.use_kl_in_reward=True algorithm.kl_penalty=k3",
            {"algorithm.kl_reward_coef": 0.001, "algorithm.kl_penalty": "low_var_kl"},
        ),
        (f"{GRPO} algorithm.kl_ctrl.kl_coef=0.1 algorithm.kl_penalty=full", {"algorithm.kl_reward_coef": 0.0}),
        (
            f"{DAPO} reward.reward_manager.name=dapo +reward.reward_kwargs.max_resp_len=900",
            {"algorithm.overlong_penalty.buffer_tokens": 300, "algorithm.overlong_penalty.factor": 1.5},
        ),
        (DAPO, {"algorithm.overlong_penalty.buffer_tokens": 0}),
        (
            f"{GRPO} algorithm.filter_groups.enable=True algorithm.filter_groups.metric=acc",
            {"algorithm.filter_groups.fn": "varied_metric", "algorithm.filter_groups.kwargs.metric": "acc"},
        ),
        (
            f"{GRPO} {CORRECTION}.bypass_mode=true {CORRECTION}.loss_type=reinforce {CORRECTION}.rollout_is=sequence",
            {"actor.policy_loss.loss_mode": "gpg", "algorithm.sampler_correction.cap": 2.0},
        ),
        (
            f"{GRPO} {CORRECTION}.bypass_mode=true {CORRECTION}.rollout_is=token",
            {"algorithm.sampler_correction.bypass": True, "algorithm.sampler_correction.cap": None},
        ),
        (
            f"{TEACHER} {K1} distillation.distillation_loss.distillation_loss_coef=0.5 @actor.entropy_coeff=0.1",
            {"distill.teacher": "big", "distill.outcome_coef": 2.0, "actor.entropy_coeff": 0.2},
        ),
        (
            f"{TEACHER} {K1} distillation.distillation_loss.use_task_rewards=False "
            "distillation.distillation_loss.loss_max_clamp=8",
            {"distill.outcome_coef": 0.0, "algorithm.teacher_clip": 8.0},
        ),
        (
            f"{GRPO} reward.reward_model.enable=True reward.reward_model.model_path=rm",
            {"reward.fn": "model", "reward.model.path": "rm", "reward.model.device": "cuda"},
        ),
        (f"{BASE} algorithm.adv_estimator=rloo", {"algorithm.adv_estimator": "reinforce"}),
        (f"{GRPO} model_engine=veomni", {"actor.optim.lr_scheduler_type": "cosine"}),
        (f"{GRPO} @actor.megatron.router_replay.mode=R3", {"rollout.enable_rollout_routing_replay": True}),
        (f"{GRPO} @actor.ppo_epochs=null @actor.optim.num_cycles=1 data.val_max_samples=null", {"actor.ppo_epochs": 1}),
        (
            f"{GRPO} @actor.policy_loss.loss_mode=cispo {CORRECTION}.bypass_mode=true",
            {"actor.policy_loss.loss_mode": "cispo", "algorithm.sampler_correction.bypass": True},
        ),
        (
            f"{TEACHER} {K1} distillation.distillation_loss.use_task_rewards=False @actor.use_kl_loss=True",
            {"actor.kl_loss_coef": 0.0},
        ),
        (f"{OURS} preset=dapo algorithm.filter_groups.enable=false", {"algorithm.filter_groups.enable": False}),
        (f"{GRPO} trainer.logger=[console,file]", {"trainer.logger": ["console"]}),
        (f"{GRPO} data.truncation=left", {"data.long_prompts": "keep_end"}),
        (f"{GRPO} data.truncation=left data.filter_overlong_prompts=True", {"data.long_prompts": "leave_out"}),
        (f"{GRPO} trainer.resume_from_path=old", {"trainer.resume_from_path": None}),
        (f"{GRPO} trainer.resume_from_path=old trainer.resume_mode=resume_path", {"trainer.resume_from_path": "old"}),
        (f"{OURS} trainer.resume_from_path=old", {"trainer.resume_from_path": "old"}),
        (
            f"{GRPO} @actor.optim.lr=1e-5 @actor.optim.lr_decay_style=cosine @actor.optim.min_lr=5e-6",
            {"actor.optim.lr_scheduler_type": "cosine", "actor.optim.min_lr_ratio": 0.5},
        ),
        (f"{GRPO} @model.lora.rank=8", {"model.lora_rank": 8, "model.lora_alpha": 32}),
        (
            f"{OURS} preset=dapo data.max_response_length=100",
            {"algorithm.overlong_penalty.buffer_tokens": 20, "actor.clip_ratio_high": 0.28},
        ),
    ],
)
def test_translations(line, expected):
    values = values_of(line)
    assert {key: values[key] for key in expected} == expected


def test_a_script_for_megatron_and_sglang_is_taken_and_told_what_runs(said):  # noqa: F811
    idle = """model_engine=megatron @actor.megatron.tensor_model_parallel_size=4 @rollout.expert_parallel_size=8
        +@actor.megatron.override_transformer_config.recompute_method=uniform
        +@rollout.engine_kwargs.sglang.attention_backend=triton ray_kwargs.ray_init.runtime_env.py_executable=uv"""
    assert values_of(f"{GRPO} @rollout.name=sglang {idle}")["rollout.name"] == "auto"
    assert "names SGLang" in said.text and "is for Megatron" in said.text
    assert all(word.lstrip("+").partition("=")[0] in said.messages[-1] for word in words(idle))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{GRPO} +@actor.megatron.override_transformer_config.moe_aux_loss_coeff=0.01", "balances the experts"),
        (f"{GRPO} +@actor.megatron.override_transformer_config.num_layers=2", "may change the model"),
        (f"{GRPO} +ray_kwargs.ray_init.runtime_env.env_vars.MY_URL=x", "Export MY_URL"),
        (f"{GRPO} algorithm.use_kl_in_reward=True algorithm.kl_ctrl.type=adaptive", "constant here"),
        (TEACHER, "Only k1"),
        (f"{TEACHER} {K1} +distillation.teacher_models.other.model_path=small", "must name a data_source"),
        (f"{TEACHER} {K1} @actor.clip_ratio_high=0.28", "share one loss"),
        (f"{GRPO} {CORRECTION}.rollout_rs=token_k9 {CORRECTION}.rollout_rs_threshold=2", "token_k9 is no rule"),
        (f"{GRPO} {CORRECTION}.rollout_rs=token_k1", "rollout_rs_threshold must be a number"),
        (f"{GRPO} data.truncation=right", "use left"),
        (f"{OURS} actor.loss_scale_factor=100", "needs actor.loss_agg_mode"),
        (f"{OURS} actor.optim.min_lr_ratio=0.1", "needs actor.optim.lr_scheduler_type"),
        (f"{GRPO} @actor.clip_ratio_low=20", "below 1"),
        (f"{GRPO} @actor.megatron.qat.enable=True", "changes the model"),
        (f"{GRPO} @actor.optim.lr_scheduler_type=cosine @actor.optim.num_cycles=2", "falls once"),
        (f"{GRPO} algorithm.adv_estimator=[a]", "must be text"),
        (
            f"{OURS} algorithm.adv_estimator=gdpo +algorithm.adv_kwargs.reward_keys=[a] algorithm.kl_reward_coef=0.1",
            "reads only the figures",
        ),
        (f"{OURS} gradient_accumulation_steps=4", "the memory plan cuts"),
        (f"{OURS} num_iterations=2", r"did you mean actor.ppo_epochs\?"),
        (f"{OURS} lr_scheduler_type=cosine", r"did you mean actor.optim.lr_scheduler_type\?"),
        (f"{OURS} beta=0.1", r"did you mean actor.kl_loss_coef\?"),
    ],
)
def test_refusals(line, message):
    with pytest.raises(UsageError, match=message):
        training_config(compose(words(line)))


@pytest.mark.parametrize("command", ["train", "check"])
@pytest.mark.parametrize(
    ("line", "bad_keys"),
    [
        (GRPO, "@actor.optim.lrr=1 learning_rate=1 @rollout.ignore_eos=True @actor.use_kl_loss=7 data.shuffle=maybe"),
        (OURS, "rollout.n=0 actor.optim.lr=fast rollout.top_p=2 trainer.nnodes=-1 actor.policy_loss.loss_mode=best"),
        (
            OURS,
            "rollout.top_k=1 actor.ppo_mini_batch_size=5 algorithm.lam=0.5 model.lora_alpha=4 distill.prefixes=true",
        ),
        (OURS, "rolout.n=4 +reward.kwarg.x=1 rollout.n=0 bf16=true algorithm.adv_estimator=best"),
        (
            f"{GRPO} algorithm.use_kl_in_reward=True",
            "algorithm.kl_ctrl.type=adaptive actor.ppo_mini_batch_size=100 trainer.logger=[mlflow] "
            "actor.clip_ratio_low=3 data.truncation=right",
        ),
    ],
    ids=["verl's keys", "values", "combinations", "unknown keys", "refusals and combinations"],
)
def test_five_bad_keys_are_reported_in_one_launch(command, line, bad_keys, capsys):
    assert in_process(command, *words(f"{line} {bad_keys}")) == 2
    heading, *problems = capsys.readouterr().err.strip().splitlines()
    assert heading == "error: 5 settings cannot be honoured:" and len(problems) == 5
    for word in words(bad_keys):
        assert any(word.lstrip("+").partition("=")[0] in problem for problem in problems), word
