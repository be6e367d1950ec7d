model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train_files: ${recipe_dir:arithmetic}/sums.py:training_tasks
  val_files: ${recipe_dir:arithmetic}/sums.py:held_out_tasks
  default_source: arithmetic
  train_batch_size: 4
  max_response_length: 16
actor:
  optim:
    lr: 1.0e-5
reward:
  fn: ${recipe_dir:arithmetic}/sums.py:compute_score
  num_workers: 1
trainer:
  project_name: arithmetic
  total_training_steps: 30
