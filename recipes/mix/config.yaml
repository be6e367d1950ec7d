model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train_batch_size: 5
  sources:
    code: {recipe: code, weight: 1}
    cyber: {recipe: cyber, weight: 1}
    general: {recipe: general, weight: 1}
    visual: {recipe: visual, weight: 1}
    music: {recipe: music, weight: 1}
trainer:
  project_name: mix
