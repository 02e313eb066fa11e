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
  name: ads
  standardize: true
  click_rates: [[0.6, 0.4, 0.4, 0.2], [0.4, 0.6, 0.2, 0.4], [0.4, 0.2, 0.6, 0.4],
    [0.2, 0.4, 0.4, 0.6]]
agent:
  name: ucb
  alpha: 1.0
  epsilon: 0.0
  forgetting: 1.0
  delta: 0.05
rounds: 300
