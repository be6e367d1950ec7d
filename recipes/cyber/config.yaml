model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train_files: ${recipe_dir:cyber}/samples.py:tasks
  default_source: cyber
  train_batch_size: 4
  max_prompt_length: 2048
  max_response_length: 4096
agent:
  env: ${recipe_dir:cyber}/environment.py:Cyber
  env_kwargs:
    tools: [bash, read, write, grep]  # beside submit; [] leaves them to agent.harness
    max_input_bytes: 1048576  # keep it below sandbox.max_output_mb
    # The rest is for rows with a docker_image. One that does not match the pattern is used as it is.
    image_pattern: 'arvo-rl:v1-arvo-(\d+)$'
    image: xiaomimimo/mimo-v2.6-rl-oss:arvo-v1-{0}
    # A line of sh, to which the input's path is appended. A row's own comes first. With neither, an image with the tag
    # arvo-v1-N is laid out like the MiMo release's, and any other like ARVO's.
    harness_command: null
    # These are deleted before the model starts: an answer, a build with the fix, and a script for another verifier.
    remove: [/tmp/poc, /root/fix_binary, /home/agent/submit.sh]
  timeout_s: 3600
trainer:
  project_name: cyber
