task: classification
validation: {folds: 2}
data: {path: houses.csv, target: band, drop: [price, sold]}
model: {name: mlp, hidden: [4]}
fit: {epochs: 20, lr: 0.01}
report: false
