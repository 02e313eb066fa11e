task: bandit
env: {name: linear, features: 2, arms: 3}
agent: {name: lints, degree: 2}
rounds: 100
report: false
