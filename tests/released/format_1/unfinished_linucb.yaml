task: bandit
env: {name: linear, features: 2, arms: 3}
agent: {name: linucb}
rounds: 300
report: false
