task: regression
validation: {folds: 2}
data: {path: houses.csv, target: price, drop: [sold, band]}
model: {factory: 'own_code:smooth'}
fit: {epochs: 10, method: sgd, momentum: 0.5}
precision: float64
report: false
