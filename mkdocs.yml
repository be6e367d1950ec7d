# `mkdocs serve` shows the manual, and `mkdocs build` writes it to site/. Neither needs the network.
site_name: verl_lite
strict: true
use_directory_urls: false  # The built pages then also open from the disk.
theme:
  name: readthedocs
  highlightjs: false  # It would be loaded from a CDN.
extra_css: [manual.css]
hooks: [docs/source_links.py]
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: /source/
markdown_extensions:
  - sane_lists  # A numbered list may then go on after a heading.
  - toc:
      permalink: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - Overview: index.md
      - install.md
      - tutorial.md
  - Bring your own:
      - guides/data.md
      - guides/reward.md
      - guides/environment.md
      - guides/choosing-an-algorithm.md
      - guides/loss.md
      - guides/engine-and-tracker.md
      - guides/dialogues.md
  - Use published environments:
      - guides/games.md
      - guides/verifiers.md
      - guides/openenv.md
      - guides/harbor.md
  - Run:
      - guides/one-gpu.md
      - guides/cluster.md
      - guides/parallelism.md
      - guides/faster-rollout.md
      - guides/python.md
      - guides/from-verl.md
      - guides/from-trl.md
  - Fix a run:
      - guides/slow.md
      - guides/not-learning.md
      - guides/out-of-memory.md
      - guides/recovery.md
      - guides/check.md
      - guides/doctor.md
  - Train agents:
      - guides/agents.md
      - guides/model-families.md
      - guides/mcp.md
      - guides/sandboxes.md
      - guides/kubernetes.md
      - guides/gateway.md
      - guides/graders.md
      - guides/audit.md
      - guides/gates.md
      - guides/synthesis.md
      - guides/synthesis-paths.md
      - guides/synthesis-with-a-model.md
      - guides/recipes.md
  - Train in other ways:
      - guides/sft.md
      - guides/distillation.md
      - guides/lora.md
      - guides/mixing.md
      - guides/adaptive-rollout.md
      - guides/images.md
      - guides/mixture-of-experts.md
  - Use the results:
      - guides/viewer.md
      - guides/evaluation.md
      - guides/export.md
      - guides/secrets.md
  - Concepts:
      - concepts/step.md
      - concepts/token.md
      - concepts/algorithms.md
      - concepts/memory-plan.md
      - concepts/architecture.md
      - concepts/glossary.md
  - Reference:
      - reference/config.md
      - reference/commands.md
      - reference/api.md
      - reference/verl-keys.md
      - reference/public.md
      - reference/data-formats.md
      - reference/metrics.md
      - reference/run-folder.md
      - reference/hardware.md
      - reference/benchmarks.md
      - reference/experiments.md
