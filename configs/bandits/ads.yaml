# The lecture's ads, with click rates that add an effect of the newspaper and one of the topic.
# The linear model shares what it learns between the four contexts, and so learns faster than the table.
task: bandit
env: {name: ads}
sweep: {agent.name: [linucb, lints, ucb, uniform]}
rounds: 10000
seeds: 100
