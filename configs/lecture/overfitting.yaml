# The overfitting curve: 30 noisy points from the cubic 2x^3 - x.
task: regression
data: {name: polynomial, coefficients: [0, -1, 0, 2], noise: 0.15, size: 30}
model: {name: polynomial}
validation: {folds: 10}
sweep:
  model.degree: [0, 1, 2, 3, 4, 5, 6, 8, 10, 12]
