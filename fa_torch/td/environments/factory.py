"""How to make a Gymnasium environment, in this process or in a worker, and what its spaces mean here."""

import copy
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from inspect import signature
from pathlib import Path
from pickle import PicklingError
from typing import Any

import numpy as np

from fa_torch.arrays import Array
from fa_torch.config.td import EnvConfig
from fa_torch.errors import UserError
from fa_torch.features.space import Input
from fa_torch.imports import find, load_module
from fa_torch.td.environments.description import Environment
from fa_torch.td.environments.validation import read_answer, read_reset
from fa_torch.td.states import Shapes
from fa_torch.td.workers import pickler

_NO_BOUND = 1e30  # Many environments write the largest float32 where they mean infinity.
_SAMPLE_STEPS = 500


def _gymnasium() -> Any:
    try:
        import gymnasium
    except ImportError:
        raise UserError(
            'env.name: gymnasium needs Gymnasium. Run `pip install ".[gymnasium]"` in the clone, '
            "or `pip install gymnasium`."
        ) from None
    return gymnasium


@dataclass(frozen=True)
class Recipe:
    config: EnvConfig
    # Workers never ran the user's script, so they are sent the ID's entry in the registry, or the factory itself.
    registered: Any = None
    factory: Any = None
    travels: bool = True

    @property
    def name(self) -> str:
        return str(self.config.id or self.config.factory)

    def make(self) -> Any:
        gymnasium, config, name = _gymnasium(), self.config, self.name
        key = "env.id" if config.id else "env.factory"
        kwargs = copy.deepcopy(config.kwargs)
        if self.registered is not None:
            gymnasium.registry.setdefault(self.registered.id, self.registered)
        try:
            if config.factory:
                env = (self.factory or find(name, key))(**kwargs)
            else:
                env = gymnasium.make(_located(name), **kwargs)
        except UserError:
            raise
        except (gymnasium.error.Error, ImportError, TypeError, ValueError, KeyError) as error:
            given = f" with env.kwargs {config.kwargs}" if config.kwargs else ""
            raise UserError(f"{key}: cannot make {name}{given}: {type(error).__name__}: {error}") from error
        return env if config.max_episode_steps is None else _without_time_limits(env)


def _without_time_limits(env: Any) -> Any:
    """Take out every TimeLimit wrapper, however deep. The agent cuts episodes at env.max_episode_steps itself."""
    gymnasium = _gymnasium()
    if isinstance(env, gymnasium.Wrapper):
        env.env = _without_time_limits(env.env)
    return env.env if type(env) is gymnasium.wrappers.TimeLimit else env


def _located(name: str) -> str:
    """An ID as the user wrote it. Reading a config puts the folder of its module in front."""
    place, colon, own = name.rpartition(":")
    if not colon:
        return name
    return f"{load_module(place, 'env.id').__name__}:{own}"


def _for_workers(config: EnvConfig, env: Any) -> Recipe | None:
    """A recipe that needs none of the code that this process has run, or None if it cannot be sent."""
    from gymnasium.envs.registration import load_env_creator, registry

    if Path(config.id or config.factory or "").is_absolute():  # Workers import the file beside the config.
        return Recipe(config)
    if config.factory:
        maker: Any = find(config.factory, "env.factory")
        recipe = Recipe(config, factory=maker)
    else:
        spec = registry[env.unwrapped.spec.id]
        maker = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
        recipe = Recipe(config, registered=replace(spec, entry_point=maker))
    home = getattr(maker, "__module__", None) or "__main__"
    top = home.partition(".")[0]
    if home in sys.modules and top != "__main__" and not any(f.find_spec(top, None) for f in sys.meta_path):
        pickler().register_pickle_by_value(sys.modules[home])
    try:
        pickler().dumps(recipe)
    except (TypeError, PicklingError):
        return None
    return recipe


def _parts(space: Any, name: str) -> list[tuple[str, Any]]:
    """The spaces in a Tuple or a Dict, with their names, in the order in which they are flattened."""
    keys = sorted(space.spaces, key=str) if isinstance(space.spaces, dict) else range(len(space))
    return [(f"{name}[{key}]", space[key]) for key in keys]


def array_shapes(space: Any, name: str) -> Shapes:
    if space.shape is not None:
        return {name: [int(length) for length in space.shape]}
    return {key: shape for own, part in _parts(space, name) for key, shape in array_shapes(part, own).items()}


def inputs(space: Any, name: str) -> Iterator[Input]:
    spaces = _gymnasium().spaces
    if isinstance(space, spaces.Discrete):
        yield Input(name, int(space.start), int(space.start + space.n - 1), whole=True, nominal=True)
    elif isinstance(space, spaces.MultiDiscrete):
        for i, (start, count) in enumerate(zip(space.start.ravel().tolist(), space.nvec.ravel().tolist(), strict=True)):
            yield Input(f"{name}[{i}]", start, start + count - 1, whole=True, nominal=True)
    elif isinstance(space, spaces.MultiBinary):
        yield from (Input(f"{name}[{i}]", 0, 1, whole=True) for i in range(int(np.prod(space.shape))))
    elif isinstance(space, spaces.Box):
        lows = np.where(space.bounded_below, space.low, -np.inf).ravel().tolist()
        highs = np.where(space.bounded_above, space.high, np.inf).ravel().tolist()
        for i, (low, high) in enumerate(zip(lows, highs, strict=True)):
            bounds = low if low > -_NO_BOUND else -np.inf, high if high < _NO_BOUND else np.inf
            yield Input(f"{name}[{i}]", *bounds, whole=space.dtype.kind in "iub")
    elif isinstance(space, spaces.Tuple | spaces.Dict):
        for part_name, part in _parts(space, name):
            yield from inputs(part, part_name)
    else:
        raise UserError(
            f"the observation space {space} is not supported. It should be Box, Discrete, MultiDiscrete or "
            "MultiBinary, or a Tuple or Dict of those."
        )


def _wander(recipe: Recipe, actions: range, size: int) -> Array:
    """The states that random actions lead to."""
    env, rng, states, ended = recipe.make(), np.random.default_rng(0), [], True
    for step in range(_SAMPLE_STEPS):
        if ended:
            states.append(read_reset(recipe.name, env.reset(seed=step), size).copy())
        x, _, terminated, truncated = read_answer(recipe.name, env.step(actions[rng.integers(len(actions))]), size)
        if not (ended := terminated or truncated):
            states.append(x.copy())
    env.close()
    return np.array(states)


def inspect(config: EnvConfig) -> Environment:
    """Make the environment once, to learn its spaces and to refuse what cannot be used."""
    gymnasium, recipe, name = _gymnasium(), Recipe(config), config.id or config.factory
    env = recipe.make()
    if not isinstance(env, gymnasium.Env):
        raise UserError(f"env.factory: {name} should return a gymnasium.Env, not a {type(env).__name__}.")
    try:
        moves = getattr(env, "action_space", None)
        if not isinstance(moves, gymnasium.spaces.Discrete):
            raise UserError(
                f"the action space {moves} is not supported: TD agents need discrete actions. Wrap the environment "
                "so that its action space is Discrete, and name the wrapper in env.factory."
            )
        space = list(inputs(getattr(env, "observation_space", None), "observation"))
        if not any(
            own.name == "seed" or own.kind == own.VAR_KEYWORD for own in signature(env.reset).parameters.values()
        ):
            raise UserError("reset() should take a seed: def reset(self, *, seed=None, options=None).")
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    finally:
        env.close()
    actions = range(int(moves.start), int(moves.start + moves.n))
    limit = env.spec.max_episode_steps if env.spec else None
    notes: tuple[str, ...] = ()
    if (source := _for_workers(config, env)) is None:
        source = Recipe(config, travels=False)
        notes = (f"{name} cannot be sent to other processes, so it uses one core. Define it in a module of its own.",)
    sample, shapes = partial(_wander, source, actions, len(space)), array_shapes(env.observation_space, "observation")
    return Environment(space, source, actions, limit, sample=sample, notes=notes, shapes=shapes)
