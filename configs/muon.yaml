# Muon on the hidden matrices and AdamW on everything else, for any model from nfopt.read_model.
# With `scale: match_adamw`, the two rules take rates of the same size.
opt: AdamW
lr: &lr {schedule: WarmupStableDecay, start_val: 0, min_val: 0, max_val: 1e-2, num_steps: 500, warmup_steps: 25, decay_steps: 200}
beta2: 0.95
weight_decay: 0.1
groups:
  - {name: vectors, role: vector, weight_decay: null}
  - {name: ends, role: [embedding, input, head]}
  - {name: hidden, role: hidden, opt: Muon, lr: *lr, scale: match_adamw, weight_decay: 0.1}
clip_norm: 1.0
