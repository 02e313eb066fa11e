# Ridge tames a polynomial of degree 9: every weight shrinks, and none reaches zero.
task: regression
data: {name: lecture}
model: {name: polynomial, degree: 9}
validation: {folds: loo}
sweep:
  fit.l2: {log: [1e-6, 10], count: 22}
