# @package _global_
# GSPO clips one ratio for each sequence. That is a geometric mean, so its range is far narrower than a token's.
actor:
  loss_agg_mode: seq-mean-token-mean
  policy_loss:
    loss_mode: gspo
  clip_ratio_low: 3.0e-4
  clip_ratio_high: 4.0e-4
algorithm:
  norm_adv_by_std_in_grpo: true
  filter_groups:
    enable: false
