opt: AdamW
lr: {schedule: WarmupRsqrtDecay, start_val: 0.001, max_val: 0.01, warmup_steps: 2, timescale: 4}
nesterov: true
eps_root: 1e-6
groups:
  vectors: {kind: vector, weight_decay: null}
  cautious: {match: cautious, cautious: true, cautious_decay: true, state_dtype: int8}
  hyperball: {match: hyperball, hyperball: true}
  adafactor: {match: adafactor, opt: Adafactor, lr: 0.01, min_dim_size_to_factor: 2, momentum: 0.5}
  lion:
    match: lion
    opt: Lion
    lr: {schedule: WarmupStableDecay, start_val: 0, min_val: 0, max_val: 0.01, num_steps: 12,
         warmup_steps: 1, decay_steps: 8, shape: sqrt}
  lamb: {match: lamb, opt: LAMB, lr: 0.01}
  lars: {match: lars, opt: LARS, lr: 1}
  normuon: {match: normuon, opt: NorMuon, lr: 0.02, coefficients: polar_express}
  schedule_free: {match: schedule_free, opt: ScheduleFreeAdamW}
  soap: {match: soap, opt: SOAP, lr: 0.01, precondition_frequency: 2}
layouts: {gains: so, normuon: soi, "*": si*o}
lr_scales: {lamb: [1, 0.5]}
sam: {rho: 0.05, adaptive: true, eta: 0.01}
skip_spikes: {window: 8}
stats: path
