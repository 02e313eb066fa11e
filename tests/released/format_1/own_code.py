import gymnasium
import numpy as np
from torch import nn


def smooth(n_in, n_out):
    return nn.Sequential(nn.Linear(n_in, 4), nn.Tanh(), nn.Linear(4, n_out))


def noisy(n_in, n_out):
    return nn.Sequential(nn.Linear(n_in, 4), nn.BatchNorm1d(4), nn.Dropout(0.1), nn.Linear(4, n_out))


class Drift(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (1,), float), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-0.2, 0.2)
        return np.array([self.x]), {}

    def step(self, action):
        self.x = min(1.0, max(-1.0, self.x + 0.1 * (action - 0.5) + self.np_random.normal(0, 0.05)))
        return np.array([self.x]), -1.0, bool(abs(self.x) == 1), False, {}
