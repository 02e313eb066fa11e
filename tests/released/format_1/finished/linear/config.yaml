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
  name: linear
  intercept: true
fit:
  method: exact
  l1: 0.0
validation:
  folds: 2
  test_fraction: null
  test: null
  group: null
  time: null
sweep:
  fit.l2: [0.01, 1]
