task: regression
seed: 0
seeds: 1
device: auto
precision: float32
select: valid_mse
report: false
checkpoint_seconds: 30.0
parallel: auto
data:
  path: ./houses.csv
  columns: null
  drop: [sold, band]
  missing: []
  types: {}
  sheet: null
  separator: null
  header_row: null
  skip_rows: []
  decimal: null
  date_order: null
  name: table
  target: price
  standardize: true
  transform: none
  min_category_rows: 5
  max_categories: 100
model:
  name: mlp
  hidden: [4]
fit:
  method: adam
  l1: 0.0
  l2: null
  lr: 0.01
  batch_size: 32
  epochs: 20
  shuffle: true
  schedule: constant
  beta1: 0.9
  beta2: 0.999
  eps: 1.0e-08
  weight_decay: 0.0
  average: 0.0
  patience: null
  grad_tol: null
  restarts: 1
validation:
  folds: 2
  test_fraction: null
  test: null
  group: null
  time: null
