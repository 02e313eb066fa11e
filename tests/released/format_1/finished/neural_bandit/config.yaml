task: bandit
seed: 0
seeds: 1
device: auto
precision: float32
select: regret
report: false
checkpoint_seconds: 30.0
parallel: auto
env:
  name: linear
  standardize: true
  features: 2
  arms: 3
  noise: 0.5
  nonlinear: 0.0
agent:
  name: neural
  explore: squarecb
  alpha: 2.0
  gamma: 30.0
  epsilon: 0.0
  forgetting: 1.0
  hidden: [4]
  lr: 0.005
  weight_decay: 0.1
  replay:
    batch_size: 8
    start: 8
    every: 1
    size: 64
rounds: 100
