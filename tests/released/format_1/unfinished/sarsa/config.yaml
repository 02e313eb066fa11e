task: td
seed: 0
seeds: 1
device: auto
select: final_return
report: false
checkpoint_seconds: 30.0
parallel: auto
env:
  name: mountain_car
  max_episode_steps: null
features:
  name: tiles
  low: null
  high: null
  tilings: 4
  tiles: 6
model:
  name: linear
agent:
  name: sarsa
  lr: null
  final_lr: null
  discount: 1.0
  trace_decay: 0.5
  trace: accumulating
  epsilon: 0.1
  final_epsilon: null
episodes: 30
give_up_steps: 1000000
greedy_episodes: 1
greedy_steps: 5000
keep_best: null
