task: td
seed: 0
seeds: 1
device: auto
select: value_rmse
report: false
checkpoint_seconds: 30.0
parallel: auto
env:
  name: random_walk
  max_episode_steps: null
  states: 5
  jump: 1
  weighting: visits
features:
  name: tabular
model:
  name: linear
agent:
  name: td
  lr: null
  final_lr: null
  discount: 1.0
  trace_decay: 0.0
  trace: accumulating
episodes: 20
give_up_steps: 1000000
