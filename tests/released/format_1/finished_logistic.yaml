task: classification
validation: {folds: 2}
data: {path: houses.csv, target: sold, drop: [price, band]}
threshold: auto
report: false
