"""Running Gymnasium environments, which are restored by replaying the current episode's seed and actions."""

from array import array
from collections import Counter
from collections.abc import Sequence
from functools import partial
from math import isfinite
from typing import Any, cast

import numpy as np

from fa_torch.arrays import Array
from fa_torch.errors import UserError
from fa_torch.seeds import seed_sequence
from fa_torch.td.bounds import BoundsCheck
from fa_torch.td.environments.factory import GymnasiumFactory, array_shapes, state_variables
from fa_torch.td.environments.validation import read_reset, read_step
from fa_torch.td.records import RATIO, REWARD, STATE, TERMINAL, TRUNCATED
from fa_torch.td.states import check_layout, flatten
from fa_torch.td.workers import RemoteObjects, WorkerPool

RESET, IDLE = -1, -2  # Given in place of an action: start an episode, or do nothing.
_LAYOUT_CHECKS = 8  # An environment's first observations are compared with the layout of its space.
_RECENT_NUMBERS = 2048  # Of the observations that wait to be checked against the bounds together.
# An environment has a time limit of its own once this many episodes were cut at one length, and none was longer.
_CUTS_DURING_RUN, _CUTS_AT_END = 20, 3


class MemberEnv:
    """One member's environment. It writes each transition to `row`, and checks it."""

    def __init__(self, factory: GymnasiumFactory, seed: int, row: Array, bounds: BoundsCheck) -> None:
        self.env, self._name = factory.make(), factory.name
        self._bounds, self._shapes = bounds, array_shapes(self.env.observation_space, "observation")
        self._recent = np.empty((max(1, _RECENT_NUMBERS // len(bounds.space)), len(bounds.space)))
        self._n_recent, self._layout_checks = 0, _LAYOUT_CHECKS
        self._limit, self._longest, self._cuts = factory.config.max_episode_steps, 0, Counter[int]()
        self._first_seed = int(seed_sequence(seed, "episodes").generate_state(1)[0])
        self._first_action = int(self.env.action_space.start)
        self._x = row[STATE:]
        self._row = cast(Any, row.data)  # Quicker than NumPy for single numbers.
        self._row[RATIO] = 1.0
        self._is_flat = self.env.observation_space.shape in ((), self._x.shape)
        # A basis would mistake a category that is not in the space for another.
        space = enumerate(state_variables(self.env.observation_space, "observation"), STATE)
        self._categories = [(at, float(own.low), float(own.high)) for at, own in space if own.nominal]
        self.resets = 0
        self.actions = array("B" if self.env.action_space.n <= 256 else "I")  # Of this episode.

    def step(self, action: int) -> None:
        """Take an action, or start an episode."""
        row = self._row
        if action == RESET:
            self._longest = max(self._longest, len(self.actions))
            del self.actions[:]
            self.resets += 1
            # A large odd stride keeps different members from sharing a run of seeds.
            result = self.env.reset(seed=(self._first_seed + self.resets * 0x9E3779B1) % 2**31)
            self._x[:] = read_reset(self._name, result, len(self._x))
            row[REWARD], terminated, truncated = 0.0, False, False
        else:
            self.actions.append(action)
            result = self.env.step(action + self._first_action)
            try:
                observation, reward, terminated, truncated, _ = result
                self._x[:] = observation if self._is_flat else flatten(observation)
                row[REWARD] = float(reward)
            except (TypeError, ValueError):
                self._x[:], row[REWARD], terminated, truncated = read_step(self._name, result, len(self._x))
        row[TERMINAL], row[TRUNCATED] = 1.0 if terminated else 0.0, 1.0 if truncated else 0.0
        if not isfinite(row[REWARD] if terminated else sum(row)):
            raise UserError(
                f"{self._name} returned the reward {row[REWARD]} and the observation {result[0]}, "
                f"{len(self.actions)} steps into an episode. Both must be finite."
            )
        if terminated:
            return
        for at, low, high in self._categories:
            if not low <= row[at] <= high:
                raise UserError(
                    f"{self._name} returned the observation {result[0]}, which is outside its observation_space: "
                    f"{row[at]:g} should be from {low:g} to {high:g}."
                )
        if self._layout_checks:
            self._layout_checks -= 1
            names = [own.name for own in self._bounds.space]
            check_layout(result[0], "observation", names, self._shapes, f"{self._name} returned a wrong observation")
        self._recent[self._n_recent] = self._x
        self._n_recent += 1
        if self._n_recent == len(self._recent):
            self._check_bounds()
        if truncated and self._limit:
            self._cuts[len(self.actions)] += 1
            self._check_time_limit(_CUTS_DURING_RUN)

    def _check_bounds(self) -> None:
        if self._n_recent:
            self._bounds.add(self._recent[: self._n_recent], self._name)
        self._n_recent = 0

    def _check_time_limit(self, cuts: int) -> None:
        """A limit that the environment counts for itself cannot be lifted, as a TimeLimit wrapper's is."""
        if self._limit and len(self._cuts) == 1:
            [(length, count)] = self._cuts.items()
            if count >= cuts and self._longest <= length < self._limit:
                raise UserError(
                    f"env.max_episode_steps: {self._limit} cannot be reached, because {self._name} itself truncates "
                    f"episodes after {length} steps. Raise the limit in the environment, or remove this key."
                )

    def close(self) -> None:
        self.env.close()
        self._check_bounds()
        self._check_time_limit(_CUTS_AT_END)

    def replay(self, actions: Sequence[int], x: Array) -> bool:
        """Go back to where a checkpoint was, and say whether the state there is x again."""
        self.resets -= 1
        self.step(RESET)
        for action in actions:
            if self._row[TERMINAL] or self._row[TRUNCATED]:
                return False
            self.step(action)
        return not (self._row[TERMINAL] or self._row[TRUNCATED]) and np.array_equal(self._x, x)


class GymnasiumEnvs:
    """The environments of some members."""

    def __init__(self, factory: GymnasiumFactory, seeds: Sequence[int], bounds: BoundsCheck) -> None:
        self.transitions = np.zeros((len(seeds), STATE + len(bounds.space)))
        self.each = [MemberEnv(factory, seed, row, bounds) for seed, row in zip(seeds, self.transitions, strict=True)]

    def step(self, actions: Array) -> Array:
        for env, action in zip(self.each, actions.tolist(), strict=True):
            if action != IDLE:
                env.step(action)
        return self.transitions

    def histories(self) -> list[Array]:
        """For each member, how many episodes it has begun, and then the actions of the last."""
        return [np.array([env.resets, *env.actions], dtype=np.int64) for env in self.each]

    def replay(self, histories: Sequence[Array], in_episode: Array, states: Array) -> Array:
        """Restore the episodes of the members that are in one. Returns which could not be."""
        lost = np.zeros(len(self.each), dtype=bool)
        for m, (env, history) in enumerate(zip(self.each, histories, strict=True)):
            env.resets = int(history[0])
            lost[m] = in_episode[m] and not env.replay(history[1:].tolist(), states[m])
        return lost

    def close(self) -> None:
        for env in self.each:
            env.close()


class PooledEnvs:
    """Gymnasium environments in a pool's processes, each of which takes a run of the members."""

    def __init__(self, factory: GymnasiumFactory, seeds: Sequence[int], bounds: BoundsCheck, pool: WorkerPool) -> None:
        self._parts = np.array_split(np.arange(len(seeds)), min(pool.size, len(seeds)))
        makers = [partial(GymnasiumEnvs, factory, [seeds[m] for m in part], bounds) for part in self._parts]
        self._groups = RemoteObjects(pool, makers, range(len(makers)))

    def step(self, actions: Array) -> Array:
        return np.concatenate(self._groups.call("step", [(actions[part],) for part in self._parts]))

    def histories(self) -> list[Array]:
        return [history for part in self._groups.call("histories") for history in part]

    def replay(self, histories: Sequence[Array], in_episode: Array, states: Array) -> Array:
        args = [([histories[m] for m in part], in_episode[part], states[part]) for part in self._parts]
        return np.concatenate(self._groups.call("replay", args))

    def close(self) -> None:
        self._groups.call("close")
