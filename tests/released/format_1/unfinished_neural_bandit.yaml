task: bandit
env: {name: linear, features: 2, arms: 3}
agent: {name: neural, hidden: [4], replay: {size: 64, batch_size: 8, start: 8}}
rounds: 200
precision: float64
report: false
