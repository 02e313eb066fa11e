task: regression
validation: {folds: 2}
data: {path: houses.csv, target: price, drop: [sold, band]}
model: {factory: 'own_code:noisy'}
fit: {epochs: 10, batch_size: 8}
precision: float64
report: false
