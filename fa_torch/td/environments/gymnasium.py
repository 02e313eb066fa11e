"""Running Gymnasium environments, which are restored by replaying the current episode's seed and actions."""

import warnings
from array import array
from collections import Counter
from collections.abc import Sequence
from functools import partial
from math import isfinite
from typing import Any, cast

import numpy as np

from fa_torch.arrays import Array, State
from fa_torch.errors import UserError
from fa_torch.seeds import seed_sequence
from fa_torch.td.bounds import BoundsCheck
from fa_torch.td.environments.dynamics import CUT, RATIO, REWARD, STATE, TERMINAL
from fa_torch.td.environments.factory import Recipe, array_shapes, inputs
from fa_torch.td.environments.validation import read_answer, read_reset
from fa_torch.td.states import check_layout, flatten
from fa_torch.td.workers import Crew, Pool

RESET, IDLE = -1, -2  # Orders other than an action.
_LAYOUT_CHECKS = 8  # An environment's first observations are compared with the layout of its space.
_RECENT_NUMBERS = 2048  # Of the observations that wait to be checked against the bounds together.
# An environment has a time limit of its own once this many episodes were cut at one length, and none was longer.
_CUTS_DURING_RUN, _CUTS_AT_END = 20, 3


class Player:
    """One member's environment. It writes each step to the member's mail."""

    def __init__(self, recipe: Recipe, seed: int, mail: Array, bounds: BoundsCheck) -> None:
        self.env, self._name = recipe.make(), recipe.name
        self._bounds, self._shapes = bounds, array_shapes(self.env.observation_space, "observation")
        self._recent = np.empty((max(1, _RECENT_NUMBERS // len(bounds.space)), len(bounds.space)))
        self._n_recent, self._layout_checks = 0, _LAYOUT_CHECKS
        self._limit, self._longest, self._cuts = recipe.config.max_episode_steps, 0, Counter[int]()
        self._first_seed = int(seed_sequence(seed, "episodes").generate_state(1)[0])
        self._first_action = int(self.env.action_space.start)
        self._x = mail[STATE:]
        self._mail = cast(Any, mail.data)  # Quicker than NumPy for single numbers.
        self._mail[RATIO] = 1.0
        self._plain = self.env.observation_space.shape in ((), self._x.shape)
        # A basis would take a case that is not in the space for another one.
        space = enumerate(inputs(self.env.observation_space, "observation"), STATE)
        self._cases = [(at, float(own.low), float(own.high)) for at, own in space if own.nominal]
        self.resets = 0
        self.actions = array("B" if self.env.action_space.n <= 256 else "I")  # Of this episode.

    def obey(self, order: int) -> None:
        """Take an action, or start an episode."""
        mail = self._mail
        if order == RESET:
            self._longest = max(self._longest, len(self.actions))
            del self.actions[:]
            self.resets += 1
            # A large odd stride keeps different members from sharing a run of seeds.
            answer = self.env.reset(seed=(self._first_seed + self.resets * 0x9E3779B1) % 2**31)
            self._x[:] = read_reset(self._name, answer, len(self._x))
            mail[REWARD], terminated, truncated = 0.0, False, False
        else:
            self.actions.append(order)
            answer = self.env.step(order + self._first_action)
            try:
                observation, reward, terminated, truncated, _ = answer
                self._x[:] = observation if self._plain else flatten(observation)
                mail[REWARD] = float(reward)
            except (TypeError, ValueError):
                self._x[:], mail[REWARD], terminated, truncated = read_answer(self._name, answer, len(self._x))
        mail[TERMINAL], mail[CUT] = 1.0 if terminated else 0.0, 1.0 if truncated else 0.0
        if not isfinite(mail[REWARD] if terminated else sum(mail)):
            raise UserError(
                f"{self._name} returned the reward {mail[REWARD]} and the observation {answer[0]}, "
                f"{len(self.actions)} steps into an episode. Both must be finite."
            )
        if terminated:
            return
        for at, low, high in self._cases:
            if not low <= mail[at] <= high:
                raise UserError(
                    f"{self._name} returned the observation {answer[0]}, which is outside its observation_space: "
                    f"{mail[at]:g} should be from {low:g} to {high:g}."
                )
        if self._layout_checks:
            self._layout_checks -= 1
            names = [own.name for own in self._bounds.space]
            check_layout(answer[0], "observation", names, self._shapes, f"{self._name} returned a wrong observation")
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

    def replay(self, resets: int, actions: Sequence[int], x: Array) -> bool:
        """Go back to where a checkpoint was, and say whether the state there is x again."""
        self.resets = resets - 1
        self.obey(RESET)
        for action in actions:
            if self._mail[TERMINAL] or self._mail[CUT]:
                return False
            self.obey(action)
        return not (self._mail[TERMINAL] or self._mail[CUT]) and np.array_equal(self._x, x)


class Players:
    """The environments of some members."""

    def __init__(self, recipe: Recipe, seeds: Sequence[int], bounds: BoundsCheck) -> None:
        self.mail = np.zeros((len(seeds), STATE + len(bounds.space)))
        self.each = [Player(recipe, seed, mail, bounds) for seed, mail in zip(seeds, self.mail, strict=True)]

    def obey(self, orders: Array) -> Array:
        for player, order in zip(self.each, orders.tolist(), strict=True):
            if order != IDLE:
                player.obey(order)
        return self.mail

    def histories(self) -> list[Array]:
        """For each member, how many episodes it has begun, and then the actions of the last."""
        return [np.array([player.resets, *player.actions], dtype=np.int64) for player in self.each]

    def replay(self, histories: Sequence[Array], playing: Array, states: Array) -> Array:
        """Restore the episodes of the members that are playing one. Returns which could not be."""
        lost = np.zeros(len(self.each), dtype=bool)
        for m, (player, history) in enumerate(zip(self.each, histories, strict=True)):
            player.resets = int(history[0])
            lost[m] = playing[m] and not player.replay(player.resets, history[1:].tolist(), states[m])
        return lost

    def close(self) -> None:
        for player in self.each:
            player.close()


class SpreadPlayers:
    """Gymnasium environments in a pool's processes, each of which takes a run of the members."""

    def __init__(self, recipe: Recipe, seeds: Sequence[int], bounds: BoundsCheck, pool: Pool) -> None:
        self._parts = np.array_split(np.arange(len(seeds)), min(pool.size, len(seeds)))
        builders = [partial(Players, recipe, [seeds[m] for m in part], bounds) for part in self._parts]
        self._crew = Crew(pool, builders, range(len(builders)))

    def obey(self, orders: Array) -> Array:
        return np.concatenate(self._crew.call("obey", [(orders[part],) for part in self._parts]))

    def histories(self) -> list[Array]:
        return [history for part in self._crew.call("histories") for history in part]

    def replay(self, histories: Sequence[Array], playing: Array, states: Array) -> Array:
        args = [([histories[m] for m in part], playing[part], states[part]) for part in self._parts]
        return np.concatenate(self._crew.call("replay", args))

    def close(self) -> None:
        self._crew.call("close")


def pack(histories: Sequence[Array]) -> State:
    return {"histories": np.concatenate(histories), "history_ends": np.cumsum([len(own) for own in histories])}


def unpack(state: State) -> list[Array]:
    return np.split(state["histories"], state["history_ends"][:-1])


def begin_again(records: Array, lost: Array) -> None:
    """Drop the unfinished episodes of members whose environment did not repeat itself."""
    if lost.any():
        warnings.warn(
            "The environment did not repeat an episode from its seed and actions, so that episode starts afresh, "
            "and results will differ from an unbroken run's. Draw its random numbers from self.np_random.",
            stacklevel=2,
        )
        records["fresh"][lost], records["gain"][lost], records["age"][lost] = True, 0.0, 0
