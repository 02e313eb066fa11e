# Will a tumour recur? Logistic regression on the lecture's data set. Expect an AUC near 0.61.
task: classification
data: {name: wpbc, target: outcome}
model: {name: linear}
