extends: mix
data:
  train_batch_size: 8
  sources:
    code: {recipe: code_ladder, weight: 2}
    cyber: {recipe: cyber_ladder, weight: 2}
    general: {recipe: general_ladder, weight: 2}
    visual: {recipe: visual_ladder, weight: 1}
    music: {recipe: music_ladder, weight: 1}
rollout:
  name: torch
  max_staleness: 0
  n: 4
  val_kwargs:
    temperature: 1.0
actor:
  optim:
    lr: 2.0e-5
trainer:
  total_training_steps: 6
  test_freq: 6
  save_freq: -1
