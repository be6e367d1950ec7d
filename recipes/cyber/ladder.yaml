extends: cyber
data:
  train_files: ${recipe_dir:cyber}/ladder.py:training_tasks
  val_files: ${recipe_dir:cyber}/ladder.py:held_out_tasks
  task_kwargs:
    rung: 1
  max_response_length: 24  # Rung 4 needs that of config.yaml.
rollout:
  name: torch
  max_staleness: 0
  n: 6
  val_kwargs:
    temperature: 1.0
algorithm:
  filter_groups:
    enable: false  # Once the rung is learned, hardly a group would pass the filter.
actor:
  optim:
    lr: 2.0e-5
trainer:
  project_name: cyber_ladder
  total_training_steps: 10
  test_freq: 10
  save_freq: -1
