# The LMS rule, on all ten points at once and on one at a time. The lecture's on-line alpha is 2 lr.
task: regression
data: {name: lecture, standardize: false}
model: {name: linear}
fit: {method: sgd, lr: 0.05, epochs: 60}
validation: {folds: null}
sweep:
  fit.batch_size: [full, 1]
