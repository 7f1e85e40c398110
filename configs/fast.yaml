# The fewest steps in docs/choosing.md, for any model from nfopt.read_model.
# Muon on the hidden matrices, and Adafactor, with rates of Adam's size, on everything else.
# The rates are for a width of 64: pass tuned_on for another, as in docs/widths.md.
# They are for training from scratch, and reach 0 at num_steps: set that to your run's length.
opt: Adafactor
lr: &lr {schedule: WarmupStableDecay, start_val: 0, min_val: 0, max_val: 1e-2, num_steps: 500, warmup_steps: 25, decay_steps: 200}
multiply_by_parameter_scale: false
min_dim_size_to_factor: 32
groups:
  - {name: vectors, role: vector}
  - name: ends
    role: [embedding, input, head]
    lr: {schedule: WarmupStableDecay, start_val: 0, min_val: 0, max_val: 2.83e-2, num_steps: 500, warmup_steps: 25, decay_steps: 200}
  - {name: hidden, role: hidden, opt: Muon, lr: *lr, scale: match_adamw, momentum: 0.9, weight_decay: 0.1}
clip_norm: 1.0
