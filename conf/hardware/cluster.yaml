# @package _global_
# Four nodes of 8 GPUs: two generate while two train. Needs RAY_ADDRESS and a run folder that all nodes reach.
model:
  enable_gradient_checkpointing: true
rollout:
  gpu_memory_utilization: 0.85
reward:
  num_workers: 16
trainer:
  placement: split
  nnodes: 4
  n_gpus_per_node: 8
