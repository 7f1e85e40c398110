# For examples/finetune.py, once the new head is trained: the rate falls with each layer below it.
opt: AdamW
lr:
  schedule: WarmupCosineDecay
  start_val: 0
  min_val: 0
  max_val: 0.004
  num_steps: 150
  warmup_steps: 15
weight_decay: 0.05
groups:
  gains: {kind: vector, weight_decay: null}
lr_scales:
  "layer4_*": 0.8
  "layer3_*": 0.64
  "layer2_*": 0.51
  "layer1_*": 0.41
  "conv1/*": 0.33
  "bn1/*": 0.33
ema: 0.9
