# For examples/language_model.py: Adam everywhere, but the embedding keeps both of Adam's buffers
# in sketches of a fifth the size. With `buffers: [exp_avg_sq]` it keeps the momentum exact.
opt: Adam
lr: {schedule: CosineDecay, min_val: 0, max_val: 5e-3, num_steps: 500}
groups:
  - name: table
    role: embedding
    sketch: {size: 0.2, depth: 3}
