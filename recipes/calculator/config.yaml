model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train_files: ${recipe_dir:calculator}/products.py:training_tasks
  val_files: ${recipe_dir:calculator}/products.py:held_out_tasks
  default_source: calculator
  train_batch_size: 4
  max_response_length: 96
rollout:
  max_staleness: 0  # on two cores, generating ahead only delays the updates
  val_kwargs:
    temperature: 1.0
agent:
  tools: ${recipe_dir:calculator}/products.py:multiply
  max_turns: 2
  max_turn_tokens: 48
actor:
  optim:
    lr: 3.0e-5
reward:
  fn: ${recipe_dir:calculator}/products.py:compute_score
  num_workers: 1
trainer:
  project_name: calculator
  total_training_steps: 12
  test_freq: 12
