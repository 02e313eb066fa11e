# TD(0) on the 1000-state random walk with each basis (Sutton and Barto 2018, sections 9.3 to 9.5).
# Each starts with its default step size, 0.1 / E‖φ‖², which falls to zero.
task: td
env: {name: random_walk, states: 1000}
agent: {name: td, final_lr: 0}
episodes: 5000
sweep:
  features:
    - {name: tabular}
    - {name: aggregate, groups: 10}
    - {name: raw, scale: true}
    - {name: polynomial, degree: 5}
    - {name: fourier, order: 5}
    - {name: rbf, centers: 10}
    - {name: tiles, tilings: 50, tiles: 5}
seeds: 30
