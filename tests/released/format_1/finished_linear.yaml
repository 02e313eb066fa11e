task: regression
validation: {folds: 2}
data: {path: houses.csv, target: price, drop: [sold, band]}
sweep: {fit.l2: [0.01, 1]}
report: false
