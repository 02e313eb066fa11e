# A large constant step size keeps bubbling about the minimum. Robbins-Monro sequences settle.
task: regression
data: {name: lecture, standardize: false}
model: {name: linear}
fit: {method: sgd, lr: 0.3, batch_size: 1, epochs: 60, stage_steps: 10}
validation: {folds: null}
sweep:
  fit.schedule: [constant, inverse, halving]
