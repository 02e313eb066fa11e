task: td
env: {name: mountain_car}
features: {name: tiles, tilings: 4, tiles: 6}
agent: {trace_decay: 0.5}
episodes: 30
greedy_episodes: 1
report: false
