task: td
seed: 0
seeds: 1
device: auto
select: final_return
report: false
checkpoint_seconds: 30.0
parallel: auto
env:
  name: gymnasium
  max_episode_steps: null
  id: null
  factory: ./own_code:Drift
  kwargs: {}
features:
  name: fourier
  low: null
  high: null
  order: 5
  cross: true
model:
  name: linear
agent:
  name: sarsa
  lr: null
  final_lr: null
  discount: 0.99
  trace_decay: 0.0
  trace: accumulating
  epsilon: 0.1
  final_epsilon: null
episodes: 5
give_up_steps: 100000
greedy_episodes: 10
greedy_steps: 5000
keep_best: null
