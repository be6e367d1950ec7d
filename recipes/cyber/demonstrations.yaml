extends: cyber_ladder
data:
  train_files: ${recipe_dir:cyber}/ladder.py:demonstrations
  val_files: null
  batch_source: transcripts
  train_batch_size: 2
  max_response_length: 1024
actor:
  policy_loss:
    loss_mode: sft
  optim:
    lr: 1.0e-4
trainer:
  total_training_steps: 9
  save_freq: 9
