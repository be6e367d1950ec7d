# @package _global_
# One GPU: the engine sleeps while the trainer runs, and the trainer offloads while the engine runs.
model:
  enable_gradient_checkpointing: true
trainer:
  n_gpus_per_node: 1
