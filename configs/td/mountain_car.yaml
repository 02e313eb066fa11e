# One-step SARSA with tile coding (Sutton and Barto 2018, figure 10.2). The step sizes are 0.1, 0.2 and 0.5 over 8.
# Weights start at zero, which is optimistic, so the agent explores without ε.
task: td
env: {name: mountain_car}
features: {name: tiles, tilings: 8, tiles: 8}
agent: {name: sarsa, discount: 1, epsilon: 0}
episodes: 500
sweep: {agent.lr: [0.0125, 0.025, 0.0625]}
seeds: 100
