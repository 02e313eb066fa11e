# Double DQN balances the pole. An episode is cut at 500 steps, so 500 is the best possible return.
task: td
env: {name: cart_pole}
model: {name: mlp, hidden: [64, 64]}
agent:
  name: q
  double: true
  lr: 0.001
  final_lr: 0
  epsilon: 1
  final_epsilon: 0.05
  epsilon_fraction: 0.2
  target_every: 100
  replay: {batch_size: 64, start: 64, every: 1}
steps: 50000
keep_best: 25   # DQN's policy swings between good and bad, so end with the weights that did best in 25 trials.
seeds: 10
select: greedy_return
