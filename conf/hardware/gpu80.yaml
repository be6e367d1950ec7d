# @package _global_
# One card of 80 GB. It trains a model of 1.7B parameters in full.
trainer:
  n_gpus_per_node: 1
  device_memory_gib: 80
