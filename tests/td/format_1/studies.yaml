# Each NAME.state is this study's stack, saved part of the way by version 0.1.0.
tdc: {env: boyan, agent: {name: tdc, trace_decay: 0.5}, episodes: 20, seeds: 2}
lstd: {env: boyan, agent: lstd, episodes: 20, seeds: 2}
diverged: {env: random_walk, agent: {trace_decay: 0.5, trace: true_online}, episodes: 20, sweep: {agent.lr: [1.0e+9, 0.1]}}
