task: classification
validation: {folds: 2}
data: {path: houses.csv, target: sold, drop: [price, band]}
model: {name: mlp, hidden: [4]}
fit: {epochs: 40, batch_size: 4, patience: 25, lr: 0.01}
precision: float64
report: false
