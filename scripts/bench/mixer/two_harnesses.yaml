# Made to provoke the other: one harness is half as long on the same tasks. Lengths vary little otherwise.
steps: 3
seeds: 5
settings: {data.train_batch_size: 256, rollout.n: 16}
replicas: 16
slots: 1024
kv_tokens: 2000000
tick_s: 5
sigma: 0.1
context: 262144
harnesses: [1, 0.5]
sources:
  code: {weight: 1, acceptance: 0.6, seconds: 600, tokens: 130000}
