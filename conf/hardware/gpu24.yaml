# @package _global_
# One card of 24 GB. It trains a model of 0.6B parameters in full.
trainer:
  n_gpus_per_node: 1
  device_memory_gib: 24
