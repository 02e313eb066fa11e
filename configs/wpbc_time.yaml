# Months until recurrence or the last check-up, by ridge regression with the penalty chosen from the data.
task: regression
data: {name: wpbc, target: time}
model: {name: linear}
fit: {l2: auto}
validation: {folds: 5, test_fraction: 0}
