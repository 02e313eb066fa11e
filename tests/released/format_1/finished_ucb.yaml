task: bandit
agent: {name: ucb}
rounds: 100
report: false
