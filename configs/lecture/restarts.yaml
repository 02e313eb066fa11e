# Six ReLUs fitted to a quartic: each seed ends in another local minimum.
# Trying 30 starts briefly and carrying on with the best finds a good one far more often.
task: regression
data: {name: polynomial, coefficients: [0, 0, -3, 0, 4], noise: 0.05, size: 80}
model: {name: mlp, hidden: [6]}
fit: {method: adam, lr: 0.03, batch_size: full, epochs: 1000, restart_epochs: 200}
validation: {folds: null}
sweep:
  fit.restarts: [1, 30]
seeds: 5
