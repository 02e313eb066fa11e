task: regression
validation: {folds: 2}
data: {path: houses.csv, target: price, drop: [sold, band]}
model: {name: mlp, hidden: [4]}
fit: {epochs: 20, lr: 0.01}
report: false
