task: td
seed: 0
seeds: 1
device: auto
precision: float32
select: final_return
report: false
checkpoint_seconds: 30.0
parallel: auto
env:
  name: cart_pole
  max_episode_steps: null
features:
  name: raw
  low: null
  high: null
  scale: true
model:
  name: mlp
  hidden: [4]
agent:
  name: q
  lr: 0.001
  final_lr: null
  discount: 0.99
  trace_decay: 0.0
  epsilon: 0.1
  final_epsilon: null
  optimizer: adam
  loss: squared
  target_every: 100
  double: false
  replay:
    batch_size: 8
    start: 8
    every: 1
    size: 64
steps: 200
greedy_episodes: 10
greedy_steps: 5000
keep_best: null
