"""Gymnasium environments, as a user might write them."""

import itertools
import os
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

SEEN = []  # For each Maze in this process: (state, action, reward, next state, terminated, truncated).


class Maze(gymnasium.Env):
    """Random moves and rewards among five states, the last of which ends the episode. Actions are -1, 0 and 1."""

    observation_space, action_space = spaces.Discrete(5), spaces.Discrete(3, start=-1)

    def __init__(self, bonus=0.0, limit=6):
        self.bonus, self.limit, self.seen = bonus, limit, []
        SEEN.append(self.seen)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.age = int(self.np_random.integers(4)), 0
        return self.state, {}

    def step(self, action):
        assert self.action_space.contains(action)
        before, self.age = self.state, self.age + 1
        self.state = int(self.np_random.integers(5))
        result = self.np_random.normal() + action * (before - 1.5) + self.bonus, self.state == 4, self.age == self.limit
        self.seen.append((before, action + 1, result[0], self.state, *result[1:]))
        return self.state, *result, {}


class Treadmill(gymnasium.Env):
    """One state, which pays at every step and never ends by itself."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(1)

    def __init__(self, pay=1.0, ends=False, notes=None, pause=0.0, fails_in=None):
        self.pay, self.ends, self.pause, self.fails_in = float(pay), ends, pause, fails_in
        if notes:
            Path(notes, str(os.getpid())).touch()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        if self.pause:
            print("stepping", flush=True)
            time.sleep(self.pause)
        if self.fails_in is not None and self.fails_in != os.getpid():
            raise ZeroDivisionError("the belt snapped")
        return 0, self.pay, self.ends, False, {}


class Counter(Treadmill):
    """Its k-th episode has one step, and pays k."""

    def step(self, action):
        self.pay += 1
        return 0, self.pay - 1, True, False, {}


class Peak(Counter):
    """Its k-th episode pays -|k - 12|."""

    def step(self, action):
        return 0, -abs(super().step(action)[1] - 12), True, False, {}


class Clockwork(Treadmill):
    """It ignores its seed, so no episode can be repeated."""

    observation_space, ticks = spaces.Box(0, np.inf, (1,), np.float64), itertools.count()

    def reset(self, *, seed=None, options=None):
        return np.array([1e-3 * next(self.ticks)]), {}

    def step(self, action):
        return self.reset()[0], 1.0, False, False, {}


class Nested(Treadmill):
    """It pays the action that equals its observation's `side`."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        side=spaces.Discrete(2), noise=spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3])])
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        side, *bits, third = self.np_random.integers([2, 2, 2, 2, 3])
        self.now = {"side": side, "noise": (np.array(bits[:2], np.int8), np.array([bits[2], third]))}
        return self.now, {}

    def step(self, action):
        return self.now, float(action == self.now["side"]), True, False, {}


class Wordy(Treadmill):
    observation_space = spaces.Text(5)


class Scripted(Treadmill):
    """It returns what it is told to, whether or not that fits its spaces."""

    def __init__(self, first=(0, {}), then=(0, 1.0, True, False, {}), box=False):
        self.first, self.then = first, then
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,)) if box else spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        return self.first

    def step(self, action):
        return self.then


class Unseeded(Treadmill):
    def reset(self):
        return 0, {}


class Dial(Treadmill):
    """It declares a reading from 0 to 10, and pays for saying which half of its real range one is in."""

    action_space = spaces.Discrete(2)

    def __init__(self, low=0, high=10, dtype="float64", spike_every=0):
        self.observation_space = spaces.Box(0, 10, (1,), np.dtype(dtype).type)
        self.low, self.high, self.spike_every, self.count = low, high, spike_every, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count += 1
        self.reading = self.np_random.uniform(self.low, self.high, 1).astype(self.observation_space.dtype)
        if self.spike_every and self.count % self.spike_every == 0:
            self.reading[0] = 1e4
        return self.reading, {}

    def step(self, action):
        return self.reading, float(action == (self.reading[0] >= (self.low + self.high) / 2)), True, False, {}


class Grid(Treadmill):
    observation_space = spaces.Dict(cells=spaces.Box(0, 1, (2, 3)), turn=spaces.Box(0, 1, (2,)))

    def __init__(self, key="turn"):
        self.now = {"cells": np.ones((2, 3), np.float32), key: np.zeros(2, np.float32)}

    def reset(self, *, seed=None, options=None):
        return self.now, {}

    def step(self, action):
        return self.now, 1.0, True, False, {}


class Sprint(Treadmill):
    """It counts its own steps, and truncates after four."""

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return 0, {}

    def step(self, action):
        self.age += 1
        return 0, 1.0, False, self.age == 4, {}


def doubled_and_limited():
    return gymnasium.wrappers.TransformReward(gymnasium.wrappers.TimeLimit(Treadmill(), 4), lambda reward: 2 * reward)


def not_an_environment():
    return 3


gymnasium.registry.pop("OwnMaze-v0", None)
gymnasium.register("OwnMaze-v0", Maze)
gymnasium.registry.pop("OwnLimited-v0", None)
gymnasium.register("OwnLimited-v0", doubled_and_limited, max_episode_steps=3)
