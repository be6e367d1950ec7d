# @package _global_
# Dr. GRPO divides neither by the rewards' deviation nor by an episode's length, since both bias the gradient.
actor:
  loss_agg_mode: seq-mean-token-sum-norm
  policy_loss:
    loss_mode: vanilla
  clip_ratio_c: null
algorithm:
  filter_groups:
    enable: false
