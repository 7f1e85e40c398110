# Two rules in one optimizer: the convolutions' kernels take SGD with adaptive gradient clipping,
# and the classifier, the gains and the biases take Adam.
# The first group that fits a parameter wins. A group with its own `opt` inherits nothing.
groups:
  - name: kernels
    role: [input, hidden]
    opt: SGD_AGC
    lr:
      schedule: WarmupCosineDecay
      start_val: 0
      min_val: 0
      max_val: 0.3
      num_steps: 600
      warmup_steps: 50
    momentum: 0.9
    nesterov: true
    weight_decay: 5e-4
    clipping: 0.1

  - name: head_and_gains  # all that is left
    opt: Adam
    lr:
      schedule: WarmupCosineDecay
      start_val: 0
      min_val: 0
      max_val: 0.01
      num_steps: 600
      warmup_steps: 50
