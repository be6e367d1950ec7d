extends: code_ladder
data:
  train_files: ${recipe_dir:code}/ladder.py:demonstrations
  val_files: null
  batch_source: transcripts
  shuffle: false  # Each batch then has the same share of right replies.
actor:
  policy_loss:
    loss_mode: sft
  optim:
    lr: 1.0e-4
trainer:
  total_training_steps: 16
  save_freq: 16
