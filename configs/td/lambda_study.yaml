# Every step size against every λ on the 19-state walk, by the mean error over the first 10 episodes
# (Sutton and Barto 2018, figure 12.8). For figure 12.6, add the override agent.trace=accumulating.
task: td
env: {name: random_walk, states: 19, weighting: uniform}
agent: {name: td, trace: true_online}
episodes: 10
sweep:
  agent.lr: [0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95, 1]
  agent.trace_decay: [0, 0.4, 0.8, 0.9, 0.95, 0.975, 0.99, 1]
seeds: 100
select: mean_value_rmse
