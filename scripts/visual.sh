#!/usr/bin/env bash
# Trains on web pages. Arguments are passed on as overrides; LOCAL=1 runs on one GPU or a CPU.
recipe=visual nodes=8 prompts=32 group=8 asks_judge=1
defaults=(agent.max_turns=64 rollout.max_staleness=4 rollout.temperature=0.6 rollout.top_p=0.95 rollout.top_k=20)
source "$(dirname "$0")/launch.sh"
