# Fine-tunes a language model with next to no state, for bfloat16 params and update_in_backward.
# Adafactor, with a rate of Adam's size: the best for DistilGPT2 in docs/fine-tuning.md.
# Its own limit on each update takes the place of clip_norm, which would cost a second backward pass.
opt: Adafactor
lr: {schedule: WarmupStableDecay, start_val: 0, min_val: 0, max_val: 2e-4, num_steps: 50, warmup_steps: 5, decay_steps: 25}
multiply_by_parameter_scale: false
rounding: stochastic
