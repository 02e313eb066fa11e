# Your own module, found beside this file.
task: regression
data: {name: polynomial, coefficients: [0, 1, -1, 2, 1, 0], inputs: 2, size: 500}
model: {name: custom, factory: "gated:Gated", kwargs: {width: 16}}
fit: {epochs: 30}
sweep: {fit.lr: [3e-3, 1e-2]}
