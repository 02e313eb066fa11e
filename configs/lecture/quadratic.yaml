# The least-squares parabola through the ten points.
task: regression
data: {name: lecture}
model: {name: polynomial, degree: 2}
validation: {folds: loo}
