# @package _global_
# One node of 8 GPUs, each shared by a trainer rank and an engine.
model:
  enable_gradient_checkpointing: true
reward:
  num_workers: 16
trainer:
  n_gpus_per_node: 8
