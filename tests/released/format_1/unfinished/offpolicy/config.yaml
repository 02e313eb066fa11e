task: offpolicy
seed: 0
seeds: 1
device: auto
precision: float32
select: dr
report: false
checkpoint_seconds: 30.0
parallel: auto
data:
  name: ads
  size: 300
policy:
  actions: null
  epsilon: 0.0
model:
  degree: 1
  folds: 5
sweep:
  policy:
  - name: uniform
  - name: constant
    action: ad1
