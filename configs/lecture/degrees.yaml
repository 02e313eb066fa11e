# Which degree? Training error falls all the way, but leave-one-out picks 2.
task: regression
data: {name: lecture}
model: {name: polynomial}
validation: {folds: loo}
sweep:
  model.degree: [1, 2, 3, 4, 5, 6, 7, 8, 9]
