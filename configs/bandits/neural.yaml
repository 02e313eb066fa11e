# Four ways for a network to explore, on rewards that are mostly quadratic, beside LinUCB.
task: bandit
env: {name: linear, features: 6, arms: 4, nonlinear: 0.7}
sweep:
  - {agent.name: [neural], agent.explore: [squarecb, epsilon, ucb, ts]}
  - {agent.name: [linucb]}
rounds: 4000
seeds: 10
