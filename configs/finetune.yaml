# Fine-tuning: the stem is frozen, and the rate halves with each block below the classifier.
# Gains and biases have no weight decay.
# examples/train.py starts from random weights, so there the stem stays a random filter bank.
# examples/finetune.py, which has real weights, takes resnet.yaml.
opt: AdamW
lr:
  schedule: WarmupStableDecay
  start_val: 0
  min_val: 0
  max_val: 0.02
  num_steps: 600
  warmup_steps: 50
  decay_steps: 300
weight_decay: 0.05
groups:
  - {name: stem, match: "stem/*", frozen: true}
  - {name: gains, kind: vector, weight_decay: null}
lr_scales:
  "block_1/*": 0.5
  "block_0/*": 0.25
