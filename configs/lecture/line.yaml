# The least-squares line through the ten points, and its leave-one-out error row by row.
task: regression
data: {name: lecture}
model: {name: linear}
validation: {folds: loo}
