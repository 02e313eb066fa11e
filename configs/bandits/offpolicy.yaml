# What three other policies would have earned, judged from a log of the lecture's ads.
# Their true values are 0.4, 0.4 and 0.6. For your own log:
#   data: {path: log.csv, action: item, reward: click, propensity: p}
task: offpolicy
data: {name: ads, size: 10000}
sweep:
  policy:
    - {name: uniform}
    - {name: constant, action: ad1}
    - {name: column, column: matched}
