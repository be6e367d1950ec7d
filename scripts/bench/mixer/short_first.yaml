# Made to provoke one of MiMo's dispatch failures: short episodes finish first. Only the KV cache limits the replicas.
steps: 3
seeds: 5
settings: {data.train_batch_size: 256, rollout.n: 16}
replicas: 16
slots: 1024
kv_tokens: 8000000
tick_s: 5
context: 1048576
sources:
  code: {weight: 1, acceptance: 0.6, seconds: 600, tokens: 100000}
