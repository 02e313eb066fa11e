# SARSA(λ) with a Fourier basis on Gymnasium's Acrobot. It needs `pip install gymnasium`.
task: td
env: {name: gymnasium, id: Acrobot-v1}
features: {name: fourier, order: 2}
agent: {name: sarsa, trace_decay: 0.9, discount: 1, epsilon: 0}
episodes: 100
seeds: 8
