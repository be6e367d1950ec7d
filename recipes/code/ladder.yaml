extends: code
data:
  train_files: ${recipe_dir:code}/ladder.py:training_tasks
  val_files: ${recipe_dir:code}/ladder.py:held_out_tasks
  task_kwargs:
    rung: 1  # from 1 to 4, as ladder.md describes
  max_response_length: 64  # Rungs 3 and 4 need 512 for their tool calls.
rollout:
  name: torch
  max_staleness: 0
  val_kwargs:
    temperature: 1.0
algorithm:
  filter_groups:
    enable: false  # A step then takes the same time, however many groups have equal rewards.
actor:
  optim:
    lr: 2.0e-5
trainer:
  total_training_steps: 8
  test_freq: 8
  save_freq: -1
