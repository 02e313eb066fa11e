"""All that members of one shape share: the environment, the basis, and the length of the run."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fa_torch import limits
from fa_torch.arrays import Array
from fa_torch.config.td import TDConfig
from fa_torch.errors import UserError
from fa_torch.features.bases import chosen_name, listed, make_basis, with_bounds
from fa_torch.features.maps import GRID, RAW, Basis, features
from fa_torch.features.space import StateSpace
from fa_torch.td.bounds import BoundsCheck
from fa_torch.td.environments.description import EnvDescription, TrueValues
from fa_torch.td.environments.dynamics import CompiledEnv
from fa_torch.td.records import STATE, TERMINAL

_POINTS = 250
_LSTD_POINTS = 50  # Each costs a solve.
_STEP_SHARE = 0.1  # The default step moves a typical state's value this share of the way to its target.


def shape_of(config: TDConfig) -> tuple[object, ...]:
    """Members agree on these. The other keys are numbers in each member's record."""
    agent = config.agent
    sections = config.env, config.features, config.model, agent.replay
    choices = agent.name, agent.optimizer, agent.loss, agent.double, agent.target_every > 1, agent.trace == "replacing"
    return *map(repr, sections), *choices, config.episodes, config.steps, agent.discount


@dataclass(frozen=True)
class TDProblem:
    config: TDConfig  # Of one of the members.
    env: EnvDescription
    truth: TrueValues | None

    @property
    def neural(self) -> bool:
        return self.config.model.name == "mlp"

    @property
    def compiled_env(self) -> CompiledEnv:
        assert isinstance(self.env.source, CompiledEnv)
        return self.env.source

    @cached_property
    def space(self) -> StateSpace:
        return with_bounds(self.env.space, self.config.features)

    @cached_property
    def basis_name(self) -> str:
        return chosen_name(self.config.features, self.space)

    @cached_property
    def basis(self) -> Basis:
        if self.env.features is not None and self.basis_name == "raw":
            return listed(self.env.features)
        basis = make_basis(self.config.features, self.space, constant=not self.neural)
        if self.truth is not None and basis.kind not in (GRID, RAW):  # Few states: compute each one's features once.
            return listed(features(basis, self.truth.states))
        return basis

    def bounds_check(self) -> BoundsCheck:
        return BoundsCheck(self.env.space, self.space, self.basis_name, self.config.features.scale)

    @property
    def n_outputs(self) -> int:
        return len(self.env.actions) if self.config.agent.controls else 1

    @property
    def sizes(self) -> tuple[int, ...]:
        """The widths of the value function's layers."""
        return self.basis.size, *(self.config.model.hidden if self.neural else ()), self.n_outputs

    @property
    def first_weights(self) -> Array | float:
        return self.env.weights if self.env.weights is not None and self.basis_name == "raw" else 0.0

    @property
    def by_steps(self) -> bool:
        return self.config.episodes is None

    @property
    def budget(self) -> int:
        """The length of the run, in episodes or in steps."""
        return self.config.episodes or self.config.steps or self.config.env.passes * len(self.compiled_env.log)

    @property
    def limit(self) -> int | None:
        return self.config.env.max_episode_steps or self.env.limit

    @cached_property
    def points(self) -> Array:
        """The episodes or steps after which the curves have a point."""
        width = -(-self.budget // (_LSTD_POINTS if self.config.agent.name == "lstd" else _POINTS))
        return np.arange(width, self.budget + width, width).clip(max=self.budget)

    def typical_states(self) -> Array:
        if self.env.sample is not None:
            return self.env.sample()
        starts, lengths = np.array([own.span for own in self.space]).T
        return np.asarray(starts + lengths * np.random.default_rng(0).random((200, len(self.space))))

    @cached_property
    def default_lr(self) -> float:
        """0.1 / E‖φ‖² (Sutton and Barto 2018, section 9.6)."""
        if self.basis.kind == GRID:
            return _STEP_SHARE / int(self.basis.offsets.shape[1])
        states = self.typical_states() if self.truth is None else self.truth.states
        squares = np.concatenate(
            [np.square(features(self.basis, part)).sum(axis=1) for part in np.array_split(states, 20)]
        )
        mean = float(np.average(squares, weights=None if self.truth is None else self.truth.weights))
        return float(f"{_STEP_SHARE / mean:.3g}") if mean > 0 else _STEP_SHARE

    def check(self) -> None:
        agent, size = self.config.agent, self.basis.size
        if agent.trace == "replacing" and self.basis.kind != GRID:
            raise UserError("agent.trace: replacing needs features that are 0 or 1: tabular, aggregate or tiles.")
        if agent.name == "lstd" and size > limits.LSTD_FEATURES:
            raise UserError(
                f"agent.name: lstd takes at most {limits.LSTD_FEATURES:,} features, and there are {size:,}. "
                "Use fewer, or td."
            )
        if size * self.n_outputs > limits.PARAMETERS:
            raise UserError(
                f"features: {size:,} of them for each of {self.n_outputs:,} actions are too many weights; the limit "
                f"is {limits.PARAMETERS:,}. Use fewer."
            )
        if self.config.env.name == "table":
            log = self.compiled_env.log
            self.bounds_check().add(log[:, STATE : STATE + len(self.space)], "the log")
            if agent.name == "lstd" and agent.discount == 1 and not log[:, TERMINAL].any():
                raise UserError(
                    "agent.discount: 1 leaves lstd without a solution, because no row of the log is terminal. "
                    "Use a discount below 1, or check env.terminal."
                )
        if self.neural and self.by_steps:
            agent.replay.check(self.budget, "steps" if self.config.steps else "the log's steps")
