"""A stack of agents that play an environment, and their cumulative regret."""

import time
from collections.abc import Sequence

import numpy as np
import torch

from fa_torch.arrays import Array, State, nest, unnest
from fa_torch.bandits.agents.base import BanditAgent
from fa_torch.bandits.environments import BanditEnvironment
from fa_torch.jit.decorators import jit_kernel
from fa_torch.jit.threads import parallel_for
from fa_torch.study.results import Curve

_POINTS = 200
_SLICE_SECONDS = 0.25
_CHUNK_VALUES = 2**17  # A member's rounds are drawn in chunks that stay in the cache.


@jit_kernel
def _add_up(expected: Array, rewards: Array, arms: Array, done: int, steps: Array, sums: Array, points: Array) -> None:
    """Add to each member's regret and reward, (m, 2), and copy them to points, (m, 2, T), at the listed steps."""
    first = 0
    while steps[first] <= done:
        first += 1
    for m in range(len(arms)):
        point, regret, reward = first, sums[m, 0], sums[m, 1]
        for t in range(arms.shape[1]):
            best = played = expected[m, t, arms[m, t]]
            for arm in range(expected.shape[2]):
                best = expected[m, t, arm] if expected[m, t, arm] > best else best
            gap = abs(best - played)  # abs keeps the compiler from reordering the running sum.
            regret, reward = regret + gap, reward + rewards[m, t, arms[m, t]]
            if done + t + 1 == steps[point]:
                points[m, 0, point], points[m, 1, point] = regret, reward
                point += 1
        sums[m, 0], sums[m, 1] = regret, reward


def _curve_rounds(rounds: int) -> Array:
    return np.unique(-(-np.arange(1, _POINTS + 1) * rounds // _POINTS))


class Simulation:
    _state_bytes: int | None = 0

    def __init__(self, agent: BanditAgent, environment: BanditEnvironment, seconds: float, saved: list[int]) -> None:
        """seconds: a guess at one member's round. saved: the members whose agents the outcome holds."""
        self._agent, self._environment, self._saved = agent, environment, saved
        self.device, self.engine = torch.device(agent.spec.device), agent.engine
        self._rounds, self._done, count = agent.spec.rounds, 0, len(agent.seeds)
        self._steps = _curve_rounds(self._rounds)
        self._sums, self._points = np.zeros((count, 2)), np.zeros((count, 2, len(self._steps)))
        self._seconds = seconds * count + (1e-4 if agent.lockstep else 0.0)
        self._chunk = max(16, _CHUNK_VALUES // (len(environment.inputs) + 2 * len(environment.arms)))
        if agent.lockstep:
            self._chunk = max(16, min(self._chunk, 32 * self._chunk // count))

    @property
    def progress(self) -> float:
        return self._done / self._rounds

    def advance(self) -> None:
        count, began = len(self._sums), time.perf_counter()
        stop = min(self._rounds, self._done + max(1, int(_SLICE_SECONDS / self._seconds)))

        def one_by_one(first: int, last: int) -> None:
            for m in range(first, last):
                self._play(slice(m, m + 1), stop)

        if self._agent.lockstep:
            self._play(slice(0, count), stop)
        else:
            parallel_for(one_by_one, count, self._seconds * (stop - self._done))
        measured = (time.perf_counter() - began) / (stop - self._done)
        self._seconds, self._done = min(max(measured, self._seconds / 2), self._seconds * 4), stop

    def _play(self, members: slice, stop: int) -> None:
        seeds = list(self._agent.seeds[members])
        for start in range(self._done, stop, self._chunk):
            x, expected, rewards = self._environment.rounds(seeds, start, min(stop, start + self._chunk))
            arms = self._agent.play(members.start, x, rewards, start + 1)
            _add_up(expected, rewards, arms, start, self._steps, self._sums[members], self._points[members])

    def curves(self) -> dict[str, Curve]:
        steps = self._steps[self._steps <= self._done]
        regret, reward = self._points[:, :, : len(steps)].swapaxes(0, 1)
        recent = np.diff(reward, prepend=0.0) / np.diff(steps, prepend=0)
        return {"regret": Curve(steps, regret.copy()), "reward": Curve(steps, recent)}

    def state(self) -> State:
        own = {"done": np.array([self._done]), "sums": self._sums, "points": self._points}
        return own | {"streams": self._agent.streams} | nest("agent", self._agent.state())

    def restore(self, state: State) -> None:
        self._done = int(state["done"][0])
        self._sums[:], self._points[:], self._agent.streams[:] = state["sums"], state["points"], state["streams"]
        self._agent.restore(unnest("agent", state))

    def continue_from(self, states: Sequence[State]) -> None:
        """The curves' earlier points are interpolated between those of the shorter run."""
        stacked = {name: np.array([state[name] for state in states]) for name in states[0]}
        logged = np.append(0, _curve_rounds(int(stacked["done"][0])))
        points = [[np.interp(self._steps, logged, np.append(0, own)) for own in both] for both in stacked["points"]]
        self.restore(stacked | {"points": np.array(points)})

    def end_at(self, stop: int | None, most_bytes: int | None) -> None:
        """UCB's widths and the size of a network's replay depend on the number of rounds, so they cannot go on."""
        self._state_bytes = 0 if self._agent.configs[0].name in ("ucb", "neural") else most_bytes

    def outcome(self) -> State:
        regret, reward = self._sums.T
        outcome = {"regret": regret.copy(), "reward": reward / self._rounds, "diverged": self._agent.diverged()}
        learned = self._agent.state() if self._saved else {}
        for m in self._saved:
            outcome |= nest(f"agent{m}", {name: array[m : m + 1].copy() for name, array in learned.items()})
        if self._state_bytes and sum(values.nbytes for values in self.state().values()) <= self._state_bytes:
            count = len(self._sums)
            outcome |= nest(
                "state", self.state() | {"done": np.full(count, self._done), "extendable": np.ones(count, bool)}
            )
        return outcome
