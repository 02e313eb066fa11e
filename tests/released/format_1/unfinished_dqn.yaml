task: td
env: {name: cart_pole}
model: {name: mlp, hidden: [4]}
agent: {name: q, replay: {size: 64, batch_size: 8, start: 8}}
steps: 2000
precision: float64
report: false
