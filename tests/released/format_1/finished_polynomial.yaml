task: regression
validation: {folds: 2}
data: {path: houses.csv, target: price, drop: [sold, band], transform: quantile}
model: {name: polynomial}
fit: {l1: 0.1}
report: false
