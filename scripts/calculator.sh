#!/usr/bin/env bash
# The whole pipeline on a CPU: SFT, RL from its masters and optimizer, an export, and an evaluation of that.
#   scripts/calculator.sh [FOLDER]
set -euo pipefail
out=${1:-runs/calculator/$(date +%Y%m%d-%H%M%S)}

# shellcheck disable=SC2016  # Hydra resolves it
verl-lite sft recipe=calculator 'data.train_files=${recipe_dir:calculator}/products.py:demonstrations' \
  data.val_files=null actor.optim.lr=1e-4 trainer.total_training_steps=null trainer.total_epochs=2 \
  "trainer.run_dir=$out/sft"
verl-lite train recipe=calculator rollout.name=torch "trainer.init_from=$out/sft" "trainer.run_dir=$out/rl"
verl-lite export "$out/rl" "$out/model"
verl-lite eval recipe=calculator rollout.name=torch "model.path=$out/model" "trainer.run_dir=$out/eval"
echo "The pipeline took $SECONDS s."
