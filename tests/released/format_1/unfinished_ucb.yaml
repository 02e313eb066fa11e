task: bandit
agent: {name: ucb}
rounds: 300
report: false
