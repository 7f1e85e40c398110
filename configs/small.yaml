# AdamW's loss with 14% of its state in docs/choosing.md, for any model from nfopt.read_model.
# Adafactor, with rates of Adam's size and a momentum in int8.
# The rates are for a width of 64: pass tuned_on for another, as in docs/widths.md.
# They are for training from scratch, and reach 0 at num_steps: set that to your run's length.
opt: Adafactor
lr: {schedule: WarmupStableDecay, start_val: 0, min_val: 0, max_val: 2.5e-3, num_steps: 500, warmup_steps: 25, decay_steps: 200}
multiply_by_parameter_scale: false
min_dim_size_to_factor: 32
momentum: 0.6
state_dtype: int8
weight_decay_rate: 5e-4
groups:
  - {name: vectors, role: vector, weight_decay_rate: null}
  - name: ends
    role: [embedding, input, head]
    lr: {schedule: WarmupStableDecay, start_val: 0, min_val: 0, max_val: 4e-2, num_steps: 500, warmup_steps: 25, decay_steps: 200}
clip_norm: 1.0
