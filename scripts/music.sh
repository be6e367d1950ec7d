#!/usr/bin/env bash
# Trains on composing. Arguments are passed on as overrides; LOCAL=1 runs on one GPU or a CPU.
recipe=music nodes=8 prompts=32 group=8
defaults=(agent.max_turns=1 rollout.max_staleness=4 data.max_response_length=100000 agent.sandbox=bubblewrap)
source "$(dirname "$0")/launch.sh"
