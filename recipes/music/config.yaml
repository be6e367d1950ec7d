model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train_files: ${recipe_dir:music}/samples.py:tasks
  default_source: music
  train_batch_size: 4
  max_prompt_length: 1024
  max_response_length: 1024
agent:
  env: ${recipe_dir:music}/environment.py:Music
  env_kwargs:
    abc2midi: abc2midi  # a name on the host's PATH, or a path; outside /usr, add its folder to sandbox.mounts
    timeout_s: 20  # for abc2midi; a tune that takes longer scores 0
trainer:
  project_name: music
