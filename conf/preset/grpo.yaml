# @package _global_
# GRPO as the DeepSeekMath paper has it: PPO's clip, rewards divided by their deviation, and a KL term in the loss.
actor:
  loss_agg_mode: seq-mean-token-mean
  policy_loss:
    loss_mode: vanilla
  clip_ratio_c: null
  kl_loss_coef: 0.04
algorithm:
  norm_adv_by_std_in_grpo: true
  filter_groups:
    enable: false
