# @package _global_
# The settings of the MiMo-V2.6 report. Its loss, staleness, filter and frozen routers are the defaults already.
rollout:
  n: 16
  enable_rollout_routing_replay: true
actor:
  optim:
    name: muown
    lr: 3.0e-6
    betas: [0.95, 0.95]
  policy_loss:
    retune:
      enable: true
  expert_format: mxfp4
algorithm:
  length_penalty:
    enable: true
  penalties:
    rules:
      malformed_call: shape
      unknown_tool: shape
      broken_markup: shape
reward:
  gar:
    enable: true
