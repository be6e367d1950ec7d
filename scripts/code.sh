#!/usr/bin/env bash
# Trains on repository fixes. Arguments are passed on as overrides; LOCAL=1 runs on one GPU or a CPU.
recipe=code nodes=8 prompts=64 group=16
defaults=(
  agent.max_turns=500 agent.max_turn_tokens=32768 rollout.max_staleness=2 rollout.top_p=0.95 rollout.top_k=20
  actor.clip_ratio_c=3 actor.optim.weight_decay=0.01 ++rollout.engine_kwargs.kv_cache_dtype=fp8
  trainer.total_training_steps=200 sandbox.cpus=4 sandbox.memory_mb=6348  # the pod's hard limit is then 8 GiB
)
source "$(dirname "$0")/launch.sh"
