# Thirty inputs and ten rows: countless weights fit exactly. Gradient descent from zero finds those of
# least norm. Train again with `fit={method: exact}`, and coefficients.csv is the same.
task: regression
data: {name: polynomial, coefficients: [1, 2, -1], inputs: 30, size: 10}
model: {name: linear}
fit: {method: sgd, lr: 0.05, batch_size: full, epochs: 2000}
precision: float64
validation: {folds: null}
