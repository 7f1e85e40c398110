opt: AdamW
lr: {schedule: Piecewise, steps: [0, 2, 12], values: [0.001, 0.01, 0], shape: cosine}
weight_decay_rate: 1e-3
groups:
  vectors: {role: vector, weight_decay_rate: null, project: {clip: 0.9}}
  table: {role: embedding, state_dtype: int8, project: keep_zeros}
  hidden: {role: hidden, opt: Muon, lr: 0.02, project: {max_norm: 1.0}}
  head: {role: [input, head], opt: Adafactor, lr: 0.01, min_dim_size_to_factor: 2}
lr_scales: {stack: [1, 0.5]}
accumulate: 2
skip_spikes: {window: 8}
ema: 0.9
