task: regression
validation: {folds: 2}
data: {path: houses.csv, target: price, drop: [sold, band]}
model: {factory: 'own_code:noisy'}
fit: {epochs: 3, batch_size: full}
report: false
