#!/usr/bin/env bash
# Trains on reproducing crashes. Arguments are passed on as overrides; LOCAL=1 runs on one GPU or a CPU.
recipe=cyber nodes=8 prompts=64 group=16
defaults=(agent.max_turns=300 rollout.max_staleness=8)
source "$(dirname "$0")/launch.sh"
