task: regression
validation: {folds: 2}
data: {path: houses.csv, target: price, drop: [sold, band]}
model: {name: mlp, hidden: [4]}
fit: {epochs: 40, restarts: 2, restart_epochs: 30}
precision: float64
report: false
