# @package _global_
# DAPO: a higher upper clip, a mean over tokens, dynamic sampling by accuracy, and a penalty near the limit of length.
actor:
  loss_agg_mode: token-mean
  policy_loss:
    loss_mode: vanilla
  clip_ratio_high: 0.28
  clip_ratio_c: 10.0
algorithm:
  norm_adv_by_std_in_grpo: true
  filter_groups:
    fn: varied_metric
  overlong_penalty:
    buffer_tokens: ${share_of:0.2,${data.max_response_length}}
