task: regression
validation: {folds: 2}
data: {path: houses.csv, target: price, drop: [sold, band]}
sweep: {model: [{name: linear}, {name: polynomial}]}
report: false
