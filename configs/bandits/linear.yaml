# How much LinUCB and Thompson sampling should explore, when rewards really are linear.
task: bandit
env: {name: linear, features: 10, arms: 10, noise: 1}
sweep:
  agent.name: [linucb, lints]
  agent.alpha: [0.06, 0.125, 0.25, 0.5, 1, 2, 4]
rounds: 5000
seeds: 50
