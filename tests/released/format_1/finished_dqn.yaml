task: td
env: {name: cart_pole}
model: {name: mlp, hidden: [4]}
agent: {name: q, replay: {size: 64, batch_size: 8, start: 8}}
steps: 200
report: false
