# @package _global_
# CISPO clips the importance weight, and only from above, so that no token loses its gradient.
actor:
  loss_agg_mode: token-mean
  policy_loss:
    loss_mode: cispo
  clip_ratio_low: 1.0
algorithm:
  norm_adv_by_std_in_grpo: true
