# @package _global_
# One node of 8 GPUs. With 80 GB cards it trains Qwen3-8B or Qwen3-30B-A3B in full.
reward:
  num_workers: 16
trainer:
  n_gpus_per_node: 8
