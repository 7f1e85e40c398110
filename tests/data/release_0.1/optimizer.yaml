opt: SGD
lr: {schedule: WarmupCosineDecay, start_val: 0.01, min_val: 0, max_val: 0.1, num_steps: 20, warmup_steps: 2}
momentum: 0.9
groups:
  - {match: frozen, frozen: true}
  - {match: agc, opt: SGD_AGC, lr: 0.1, momentum: 0.9, nesterov: true, clipping: 0.5}
  - {match: amsgrad, opt: Adam, lr: 1e-2, betas: [0.8, 0.9], amsgrad: true}
  - {match: adamax, opt: Adamax, lr: {schedule: CosineDecay, min_val: 0, max_val: 0.01, num_steps: 20}}
  - {match: rmsprop, opt: RMSProp, lr: 1e-2, decay: 0.9, momentum: 0.5}
  - {match: adagrad, opt: Adagrad, lr: 0.1}
  - {match: fromage, opt: Fromage, lr: 1e-2}
  - {match: muon, opt: Muon, lr: 0.02}
  - {match: soap, opt: SOAP, lr: 1e-2, precondition_frequency: 2}
  - {name: narrow, regex: "int8_.*", opt: AdamW, lr: 1e-2, state_dtype: int8}
  - {match: bfloat16, state_dtype: bfloat16}
  - {match: stochastic, rounding: stochastic}
  - {match: sketched, opt: Adam, lr: 1e-2, sketch: {size: 0.75, clean_every: 2, track_error: true}}
  - {match: optax, opt: optax.adam, lr: 1e-2}
lr_scales: {adamax: 0.5}
sam: {rho: 0.05, groups: {narrow: {rho: 0.1}}}
skip_nonfinite: true
accumulate: 2
clip_norm: 10
ema: 0.9
lookahead: {k: 2, init_slow: first_sync}
