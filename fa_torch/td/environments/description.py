"""What agents need to know of an environment, and the descriptions of the built-in ones."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fa_torch.arrays import Array
from fa_torch.config.td import EnvConfig
from fa_torch.features.space import Input, Space
from fa_torch.td.environments import dynamics
from fa_torch.td.environments.dynamics import World
from fa_torch.td.states import Shapes

if TYPE_CHECKING:
    from fa_torch.td.environments.factory import Recipe


@dataclass(frozen=True)
class Environment:
    space: Space
    source: "World | Recipe"
    actions: range = range(1)
    limit: int | None = None  # Its own limit on an episode's steps.
    sample: Callable[[], Array] | None = None  # Typical states, (N, d). Without it, they are uniform in the bounds.
    features: Array | None = None  # (S, D), if it comes with its own,
    weights: Array | None = None  # and perhaps (D,) weights to start from.
    fingerprint: str = ""
    notes: tuple[str, ...] = ()
    shapes: Shapes = field(default_factory=dict)


class Truth(NamedTuple):
    states: Array  # (S, 1)
    values: Array  # (S,)
    weights: Array  # (S,), which sum to 1.


def _chain(kind: int, states: int, moves: int, nominal: bool = False) -> tuple[Space, World]:
    return [Input("state", 1, states, whole=True, nominal=nominal)], World(kind, states, moves)


def built_in(config: EnvConfig) -> Environment:
    if config.name == "random_walk":
        return Environment(*_chain(dynamics.WALK, config.states, 2 * config.jump))
    if config.name == "boyan":  # Boyan 2002. The features interpolate between states 12, 8, 4 and 0.
        peaks = 1 - np.abs(np.arange(1, 13)[:, None] - [12, 8, 4, 0]) / 4
        return Environment(*_chain(dynamics.BOYAN, 12, 2), features=peaks.clip(min=0))
    if config.name == "baird":  # Sutton and Barto 2018, figure 11.1.
        features = np.column_stack([np.diag([2.0] * 6 + [1.0]), [1.0] * 6 + [2.0]])
        weights = np.array([1.0, 1, 1, 1, 1, 1, 10, 1])
        return Environment(*_chain(dynamics.BAIRD, 7, 7, nominal=True), features=features, weights=weights)
    if config.name == "mountain_car":
        space = [Input("position", -1.2, 0.5), Input("velocity", -0.07, 0.07)]
        return Environment(space, World(dynamics.MOUNTAIN_CAR), range(3))
    # The two speeds have no limits. These hold nearly all that are seen before the pole falls.
    reach = {"position": 2.4, "velocity": 3.0, "angle": dynamics.POLE_ANGLE, "angular velocity": 3.5}
    return Environment(
        [Input(name, -most, most) for name, most in reach.items()], World(dynamics.CART_POLE), range(2), 500
    )


def solve_chain(world: World, discount: float, uniform: bool) -> Truth:
    """v = r + γPv under the target policy, and each state's share of the behaviour's visits."""
    size = world.states + 1
    start, reward, behaviour, target = np.zeros(size), np.zeros(size), np.zeros((size, size)), np.zeros((size, size))
    dynamics.chain_tables(world.kind, world.states, world.moves, start, behaviour, target, reward)
    identity = np.eye(world.states)
    values = np.linalg.solve(identity - discount * target[1:, 1:], reward[1:]) if reward.any() else reward[1:]
    if uniform or not behaviour[:, 0].any():  # Baird's never ends, and visits all of its states alike.
        visits: Array = np.ones(world.states)
    else:
        visits = np.linalg.solve(identity - behaviour[1:, 1:].T, start[1:])
    return Truth(np.arange(1.0, size)[:, None], values, visits / visits.sum())
