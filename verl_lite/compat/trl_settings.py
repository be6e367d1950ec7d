"""What to write for the settings of TRL's GRPOConfig whose meaning no one key of ours has."""

_PLANNED = "the memory plan cuts the micro-batches, and data.train_batch_size counts the prompts of a step"
_PRECISION = "a GPU always computes in bf16 with fp32 master weights, so leave it out"
ADVICE = {
    "per_device_train_batch_size": _PLANNED,
    "gradient_accumulation_steps": _PLANNED,
    "generation_batch_size": "data.train_batch_size counts prompts, so divide this by rollout.n",
    "steps_per_generation": "actor.ppo_mini_batch_size gives several optimizer steps a batch",
    "bf16": _PRECISION,
    "fp16": _PRECISION,
    "mixed_precision": _PRECISION,
    "loss_type": "use preset=grpo, dapo, dr_grpo or cispo, or set actor.policy_loss.loss_mode and actor.loss_agg_mode",
    "importance_sampling_level": "for sequence, use preset=gspo",
    "scale_rewards": "for group, set algorithm.norm_adv_by_std_in_grpo=true",
    "mask_truncated_completions": "set algorithm.penalties.rules.overlong=mask",
    "epsilon": "set both actor.clip_ratio_low and actor.clip_ratio_high",
    "use_vllm": "rollout.name=auto takes vLLM wherever that is faster",
    "vllm_mode": "set trainer.placement to colocated or split",
    "min_p": "it is not built; sampling has rollout.temperature, rollout.top_p and rollout.top_k",
    "repetition_penalty": "it would make the sampler differ from the trainer; see algorithm.penalties.rules.repetition",
    "lora_dropout": "dropout is always off, so leave it out",
    "sync_ref_model": "it is not built; the reference is the starting model",
    "logging_steps": "every step is logged, so leave it out",
}
