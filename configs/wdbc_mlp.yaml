# 8 settings x 5 folds x 5 seeds of a ReLU network on the Wisconsin diagnostic breast cancer data.
task: classification
data: {name: wdbc}
model: {name: mlp, hidden: [64, 64]}
fit: {method: adam, batch_size: 32, epochs: 50}
validation: {folds: 5, test_fraction: 0.2}
sweep:
  fit.lr: [3e-4, 1e-3, 3e-3, 1e-2]
  fit.l2: [1e-4, 3e-3]
seeds: 5
