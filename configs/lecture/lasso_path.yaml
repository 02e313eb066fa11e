# Only three of twelve inputs matter. The lasso sets weights exactly to zero.
task: regression
data: {name: polynomial, coefficients: [1, 3, 0, -2, 0, 1], inputs: 12, noise: 0.5, size: 80}
model: {name: linear}
fit: {l1: auto}
