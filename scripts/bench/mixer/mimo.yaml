# MiMo's scale. The report gives the ranges; the sources within them are made up. The slowest is also the hardest.
steps: 30
seeds: 5
settings:
  data.train_batch_size: 1568
  rollout.n: 16
  rollout.max_staleness: 4
  trainer.placement: colocated
train_s: null  # as long as the median rollout of a synchronous step

# About the largest cluster that staleness 4 can keep busy: with 4,174 slots, four steps' work takes as long as the
# longest episode that is expected in a step. The KV cache is 1.25 times the final lengths of a typical full replica.
replicas: 128
slots: 32
kv_tokens: 24000000
graders: 64
grading_s: 30
tick_s: 10

sigma: 0.8
task_share: 0.5
failure_rate: 0.006
context: 1048576
sources:  # a trained episode has 130,000 tokens on average
  s01: {weight: 1.5, acceptance: 0.75, seconds: 30, tokens: 6100}
  s02: {weight: 12.0, acceptance: 0.87, seconds: 36, tokens: 7400}
  s03: {weight: 9.2, acceptance: 0.43, seconds: 43, tokens: 8900}
  s04: {weight: 5.6, acceptance: 0.35, seconds: 51, tokens: 15600}
  s05: {weight: 2.0, acceptance: 0.29, seconds: 60, tokens: 12900}
  s06: {weight: 10.5, acceptance: 0.32, seconds: 72, tokens: 10700}
  s07: {weight: 1.8, acceptance: 0.64, seconds: 86, tokens: 18800}
  s08: {weight: 6.3, acceptance: 0.90, seconds: 102, tokens: 39800}
  s09: {weight: 1.3, acceptance: 0.81, seconds: 121, tokens: 57900}
  s10: {weight: 1.0, acceptance: 0.46, seconds: 144, tokens: 27300}
  s11: {weight: 3.5, acceptance: 0.26, seconds: 172, tokens: 22700}
  s12: {weight: 1.7, acceptance: 0.55, seconds: 205, tokens: 48000}
  s13: {weight: 1.0, acceptance: 0.49, seconds: 244, tokens: 69800}
  s14: {weight: 1.4, acceptance: 0.84, seconds: 290, tokens: 33000}
  s15: {weight: 8.1, acceptance: 0.52, seconds: 346, tokens: 101600}
  s16: {weight: 4.4, acceptance: 0.58, seconds: 411, tokens: 84200}
  s17: {weight: 7.1, acceptance: 0.67, seconds: 490, tokens: 122500}
  s18: {weight: 2.2, acceptance: 0.23, seconds: 583, tokens: 147800}
  s19: {weight: 3.9, acceptance: 0.40, seconds: 695, tokens: 178200}
  s20: {weight: 1.1, acceptance: 0.61, seconds: 827, tokens: 215000}
  s21: {weight: 1.2, acceptance: 0.78, seconds: 985, tokens: 377300}
  s22: {weight: 2.7, acceptance: 0.38, seconds: 1173, tokens: 259300}
  s23: {weight: 3.1, acceptance: 0.70, seconds: 1396, tokens: 455100}
  s24: {weight: 2.5, acceptance: 0.72, seconds: 1663, tokens: 312800}
  s25: {weight: 4.9, acceptance: 0.20, seconds: 1980, tokens: 549000}
