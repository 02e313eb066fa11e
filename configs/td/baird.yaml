# Baird's counterexample (Sutton and Barto 2018, sections 11.2 and 11.7).
# Off-policy, semi-gradient TD diverges, while TDC stays bounded.
task: td
env: {name: baird}
agent: {lr: 0.01, discount: 0.99}
steps: 3000
sweep: {agent.name: [td, tdc]}
seeds: 30
