extends: general
data:
  train_files: ${recipe_dir:general}/ladder.py:training_tasks
  val_files: ${recipe_dir:general}/ladder.py:held_out_tasks
  task_kwargs:
    rung: 1
  train_batch_size: 6
  max_response_length: 64  # This is room for one call. From rung 3 on, set 2048.
rollout:
  name: torch
  max_staleness: 0
  n: 4
  val_kwargs:
    temperature: 1.0
agent:
  env_kwargs:
    tools: []
algorithm:
  filter_groups:
    enable: false  # Once the rung is learned, hardly a group would pass the filter.
actor:
  optim:
    lr: 2.0e-5
trainer:
  project_name: general_ladder
  total_training_steps: 8
  test_freq: 8
  save_freq: -1
