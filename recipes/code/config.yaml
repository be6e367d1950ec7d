model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train_files: ${recipe_dir:code}/samples.py:tasks
  default_source: code
  train_batch_size: 4
  max_prompt_length: 2048
  max_response_length: 4096
agent:
  env: ${recipe_dir:code}/environment.py:Code
  env_kwargs:
    tools: [bash, read, write, edit, grep, glob]  # for repository tasks; [] leaves them to agent.harness
    image: xiaomimimo/mimo-v2.6-rl-oss:{name}  # for a docker_image with no /: {name} is its part before the colon, {image} all
    # The model's changes to these files, in any folder, are left out of what is tested.
    protected: [
      test_*.py, "*_test.py", tests/*, conftest.py, sitecustomize.py, pytest.py, pytest/*, _pytest/*, "*.dist-info/*",
      "*.egg-info/*", pytest.ini, .pytest.ini, pytest.toml, .pytest.toml, pyproject.toml, setup.cfg, tox.ini,
    ]
  timeout_s: 3600
trainer:
  project_name: code
