# @package _global_
# No GPU: one trainer and one engine take turns on the cores, in fp32.
trainer:
  n_gpus_per_node: 0
