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
  name: lints
  alpha: 0.5
  epsilon: 0.0
  forgetting: 1.0
  degree: 2
  l2: 1.0
rounds: 100
