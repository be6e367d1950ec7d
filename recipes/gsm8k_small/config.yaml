model:
  path: ibm-granite/granite-4.0-350m
data:
  train_files: hf://datasets/openai/gsm8k/main/train-*.parquet
  # The hub's test split goes with the hub's training split; with your own files, name your own.
  val_files: ${if_hub:${data.train_files},hf://datasets/openai/gsm8k/main/test-*.parquet}
  prompt_key: question
  answer_key: answer
  default_source: gsm8k
  train_batch_size: 3
  max_prompt_length: 80  # keeps the shortest problems, whose solutions are short too
  max_response_length: 112
mixer:
  oversampling: 1.0
rollout:
  n: 4
  temperature: 0.8
agent:
  harness: ${recipe_dir:gsm8k_small}/harness.yaml
actor:
  optim:
    lr: 1.0e-6
reward:
  fn: ${recipe_dir:gsm8k_small}/reward.py:compute_score
  num_workers: 1
trainer:
  project_name: gsm8k_small
  total_training_steps: 15
  test_freq: 15
