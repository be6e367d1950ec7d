extends: visual
data:
  train_files: ${recipe_dir:visual}/ladder.py:training_tasks
  val_files: ${recipe_dir:visual}/ladder.py:held_out_tasks
  task_kwargs:
    rung: 1  # from 1 to 4, as README.md describes
  max_response_length: 36  # The higher rungs need 1024.
agent:
  env_kwargs:
    reuse_screenshots: true  # The first rung has only 48 right pages.
rollout:
  name: torch
  max_staleness: 0
  val_kwargs:
    temperature: 1.0
    n: 2
actor:
  optim:
    lr: 3.0e-5
algorithm:
  filter_groups:
    enable: false  # Once the rung is learned, the filter would reject every group.
trainer:
  total_training_steps: 10
  test_freq: 10
  save_freq: -1
