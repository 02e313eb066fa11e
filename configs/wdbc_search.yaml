# 81 sampled networks on the breast cancer data. Halving stops the poor ones early, and the report says which of the
# rest cannot be told from the winner.
task: classification
data: {name: wdbc}
model: {name: mlp}
fit: {epochs: 54}
sweep:
  fit.lr: {log: [1e-4, 1e-1]}
  fit.weight_decay: {uniform: [0, 1]}
  model.hidden: [[16], [64], [64, 64]]
search: {samples: 81, halving: 3}
