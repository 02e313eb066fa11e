# The lecture's rule, w <- w + αδφ(s), on the 19-state random walk with one weight per state.
task: td
env: {name: random_walk, states: 19}
features: {name: tabular}
agent: {name: td, discount: 1}
episodes: 500
sweep: {agent.lr: [0.01, 0.03, 0.1, 0.3]}
seeds: 30
