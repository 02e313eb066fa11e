"""What agents need to know of an environment, and how it is found for built-in and Gymnasium ones."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from inspect import signature
from typing import NamedTuple

import numpy as np

from fa_torch.arrays import Array
from fa_torch.config.td import TDEnvConfig
from fa_torch.errors import UserError
from fa_torch.features.space import StateSpace, StateVariable
from fa_torch.imports import source_hash
from fa_torch.td.environments import dynamics
from fa_torch.td.environments.dynamics import CompiledEnv
from fa_torch.td.environments.factory import GymnasiumFactory, array_shapes, import_gymnasium, state_variables
from fa_torch.td.environments.validation import read_reset, read_step
from fa_torch.td.states import Shapes

_SAMPLE_STEPS = 500


@dataclass(frozen=True)
class EnvDescription:
    space: StateSpace
    source: CompiledEnv | GymnasiumFactory
    actions: range = range(1)
    limit: int | None = None  # Its own limit on an episode's steps.
    sample: Callable[[], Array] | None = None  # Typical states, (N, d). Without it, they are uniform in the bounds.
    features: Array | None = None  # (S, D), if it comes with its own,
    weights: Array | None = None  # and perhaps (D,) weights to start from.
    fingerprint: str = ""
    notes: tuple[str, ...] = ()
    shapes: Shapes = field(default_factory=dict)


class TrueValues(NamedTuple):
    states: Array  # (S, 1)
    values: Array  # (S,)
    weights: Array  # (S,), which sum to 1.


def _chain(kind: int, states: int, moves: int, nominal: bool = False) -> tuple[StateSpace, CompiledEnv]:
    return [StateVariable("state", 1, states, whole=True, nominal=nominal)], CompiledEnv(kind, states, moves)


def describe_built_in(config: TDEnvConfig) -> EnvDescription:
    if config.name == "random_walk":
        return EnvDescription(*_chain(dynamics.WALK, config.states, 2 * config.jump))
    if config.name == "boyan":  # Boyan 2002. The features interpolate between states 12, 8, 4 and 0.
        peaks = 1 - np.abs(np.arange(1, 13)[:, None] - [12, 8, 4, 0]) / 4
        return EnvDescription(*_chain(dynamics.BOYAN, 12, 2), features=peaks.clip(min=0))
    if config.name == "baird":  # Sutton and Barto 2018, figure 11.1.
        features = np.column_stack([np.diag([2.0] * 6 + [1.0]), [1.0] * 6 + [2.0]])
        weights = np.array([1.0, 1, 1, 1, 1, 1, 10, 1])
        return EnvDescription(*_chain(dynamics.BAIRD, 7, 7, nominal=True), features=features, weights=weights)
    if config.name == "mountain_car":
        space = [StateVariable("position", -1.2, 0.5), StateVariable("velocity", -0.07, 0.07)]
        return EnvDescription(space, CompiledEnv(dynamics.MOUNTAIN_CAR), range(3))
    # The two speeds have no limits. These hold nearly all that are seen before the pole falls.
    reach = {"position": 2.4, "velocity": 3.0, "angle": dynamics.POLE_ANGLE, "angular velocity": 3.5}
    space = [StateVariable(name, -most, most) for name, most in reach.items()]
    return EnvDescription(space, CompiledEnv(dynamics.CART_POLE), range(2), limit=500)


def _random_states(factory: GymnasiumFactory, actions: range, size: int) -> Array:
    """The states that random actions lead to."""
    env, rng, states, ended = factory.make(), np.random.default_rng(0), [], True
    for step in range(_SAMPLE_STEPS):
        if ended:
            states.append(read_reset(factory.name, env.reset(seed=step), size).copy())
        x, _, terminated, truncated = read_step(factory.name, env.step(actions[rng.integers(len(actions))]), size)
        if not (ended := terminated or truncated):
            states.append(x.copy())
    env.close()
    return np.array(states)


def describe_gymnasium(config: TDEnvConfig) -> EnvDescription:
    """Make the environment once, to learn its spaces and to refuse what cannot be used."""
    gymnasium, factory = import_gymnasium(), GymnasiumFactory(config)
    env, name = factory.make(), factory.name
    if not isinstance(env, gymnasium.Env):
        raise UserError(f"env.factory: {name} should return a gymnasium.Env, not a {type(env).__name__}.")
    try:
        moves = getattr(env, "action_space", None)
        if not isinstance(moves, gymnasium.spaces.Discrete):
            raise UserError(
                f"the action space {moves} is not supported: TD agents need discrete actions. Wrap the environment "
                "so that its action space is Discrete, and name the wrapper in env.factory."
            )
        space = list(state_variables(getattr(env, "observation_space", None), "observation"))
        parameters = signature(env.reset).parameters.values()
        if not any(own.name == "seed" or own.kind == own.VAR_KEYWORD for own in parameters):
            raise UserError("reset() should take a seed: def reset(self, *, seed=None, options=None).")
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    finally:
        env.close()
    actions, limit = range(int(moves.start), int(moves.start + moves.n)), env.spec and env.spec.max_episode_steps
    source = factory.for_workers(env)
    note = f"{name} cannot be sent to other processes, so it uses one core. Define it in a module of its own."
    sample = partial(_random_states, source, actions, len(space))
    shapes = array_shapes(env.observation_space, "observation")
    notes = () if source.picklable else (note,)
    return EnvDescription(
        space, source, actions, limit, sample=sample, fingerprint=source_hash(name), notes=notes, shapes=shapes
    )


def solve_chain(env: CompiledEnv, discount: float, uniform: bool) -> TrueValues:
    """v = r + γPv under the target policy, and each state's share of the behaviour's visits."""
    size = env.states + 1
    start, reward, behaviour, target = np.zeros(size), np.zeros(size), np.zeros((size, size)), np.zeros((size, size))
    dynamics.chain_tables(env.kind, env.states, env.moves, start, behaviour, target, reward)
    identity = np.eye(env.states)
    values = np.linalg.solve(identity - discount * target[1:, 1:], reward[1:]) if reward.any() else reward[1:]
    if uniform or not behaviour[:, 0].any():  # Baird's never ends, and visits all of its states alike.
        visits: Array = np.ones(env.states)
    else:
        visits = np.linalg.solve(identity - behaviour[1:, 1:].T, start[1:])
    return TrueValues(np.arange(1.0, size)[:, None], values, visits / visits.sum())
