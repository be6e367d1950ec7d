# @package _global_
# One GPU of any size.
trainer:
  n_gpus_per_node: 1
