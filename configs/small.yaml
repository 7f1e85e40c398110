# On examples/transformer.py, 1.5% of AdamW's state. docs/choosing.md has its loss.
# The rate is a share of each array's own size.
opt: Adafactor
lr: {schedule: WarmupStableDecay, start_val: 0, min_val: 0, max_val: 4e-2, num_steps: 500, warmup_steps: 25, decay_steps: 200}
min_dim_size_to_factor: 32
clip_norm: 1.0
