# The best ad depends on the newspaper and the topic together, which no sum of two effects can express.
# The linear model's regret grows without end. The table learns, as does a model with the product term.
task: bandit
env:
  name: ads
  click_rates:  # NYT politics, NYT sports, WSJ politics, WSJ sports
    - [0.7, 0.2, 0.2, 0.7]
    - [0.2, 0.7, 0.7, 0.2]
sweep:
  agent: [{name: linucb}, {name: ucb}, {name: linucb, degree: 2}]
rounds: 10000
seeds: 100
