extends: music
data:
  train_files: ${recipe_dir:music}/ladder.py:training_tasks
  val_files: ${recipe_dir:music}/ladder.py:held_out_tasks
  task_kwargs:
    rung: 1  # from 1 to 4, as README.md describes
  max_response_length: 44  # The higher rungs need 1024.
rollout:
  name: torch
  max_staleness: 0
  val_kwargs:
    temperature: 1.0
    n: 2
actor:
  optim:
    lr: 2.0e-5
algorithm:
  filter_groups:
    enable: false  # A step then takes the same time, however many groups have equal rewards.
trainer:
  total_training_steps: 8
  test_freq: 8
  save_freq: -1
