opt: Adafactor
lr: {schedule: WarmupStableDecay, start_val: 0, min_val: 0, max_val: 2e-4, num_steps: 50, warmup_steps: 5, decay_steps: 25}
multiply_by_parameter_scale: false
rounding: stochastic
