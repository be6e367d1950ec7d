model:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  train_files: hf://datasets/openai/gsm8k/main/train-*.parquet
  # The hub's test split goes with the hub's training split; with your own files, name your own.
  val_files: ${if_hub:${data.train_files},hf://datasets/openai/gsm8k/main/test-*.parquet}
  prompt_key: question
  answer_key: answer
  default_source: gsm8k
  max_prompt_length: 512
reward:
  fn: math
trainer:
  project_name: gsm8k
