task: td
env: {name: random_walk, states: 5}
episodes: 20
report: false
