"""How to make a Gymnasium environment, in this process or in a worker, and what its spaces mean here."""

import copy
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from pickle import PicklingError
from typing import Any

import numpy as np

from fa_torch.config.td import TDEnvConfig
from fa_torch.errors import UserError
from fa_torch.features.space import StateVariable
from fa_torch.imports import find, load_module
from fa_torch.td.states import Shapes
from fa_torch.td.workers import pickler

_NO_BOUND = 1e30  # Many environments write the largest float32 where they mean infinity.


def import_gymnasium() -> Any:
    try:
        import gymnasium
    except ImportError:
        raise UserError(
            'env.name: gymnasium needs Gymnasium. Run `pip install ".[gymnasium]"` in the clone, '
            "or `pip install gymnasium`."
        ) from None
    return gymnasium


@dataclass(frozen=True)
class GymnasiumFactory:
    config: TDEnvConfig
    # Workers never ran the user's script, so they are sent the ID's entry in the registry, or the user's function.
    registered: Any = None
    function: Callable[..., Any] | None = None
    picklable: bool = True

    @property
    def name(self) -> str:
        return str(self.config.id or self.config.factory)

    def make(self) -> Any:
        gymnasium, config, name = import_gymnasium(), self.config, self.name
        key = "env.id" if config.id else "env.factory"
        kwargs = copy.deepcopy(config.kwargs)
        if self.registered is not None:
            gymnasium.registry.setdefault(self.registered.id, self.registered)
        place, _, own_id = name.rpartition(":")  # Reading a config puts the folder of an ID's module in front.
        try:
            if config.factory:
                env = (self.function or find(name, key))(**kwargs)
            else:
                env = gymnasium.make(f"{load_module(place, key).__name__}:{own_id}" if place else name, **kwargs)
        except UserError:
            raise
        except (gymnasium.error.Error, ImportError, TypeError, ValueError, KeyError) as error:
            given = f" with env.kwargs {config.kwargs}" if config.kwargs else ""
            raise UserError(f"{key}: cannot make {name}{given}: {type(error).__name__}: {error}") from error
        return env if config.max_episode_steps is None else _without_time_limits(env)

    def for_workers(self, env: Any) -> "GymnasiumFactory":
        """A factory of the same environment that needs none of the code that this process has run."""
        from gymnasium.envs.registration import load_env_creator, registry

        if Path(self.name).is_absolute():  # Workers import the file beside the config.
            return self
        if self.config.factory:
            maker: Any = find(self.name, "env.factory")
            factory = replace(self, function=maker)
        else:
            spec = registry[env.unwrapped.spec.id]
            maker = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
            factory = replace(self, registered=replace(spec, entry_point=maker))
        module = getattr(maker, "__module__", None) or "__main__"
        top = module.partition(".")[0]
        if module in sys.modules and top != "__main__" and not any(f.find_spec(top, None) for f in sys.meta_path):
            pickler().register_pickle_by_value(sys.modules[module])
        try:
            pickler().dumps(factory)
        except (TypeError, PicklingError):
            return replace(self, picklable=False)
        return factory


def _without_time_limits(env: Any) -> Any:
    """Take out every TimeLimit wrapper, however deep. The agent cuts episodes at env.max_episode_steps itself."""
    gymnasium = import_gymnasium()
    if isinstance(env, gymnasium.Wrapper):
        env.env = _without_time_limits(env.env)
    return env.env if type(env) is gymnasium.wrappers.TimeLimit else env


def _parts(space: Any, name: str) -> list[tuple[str, Any]]:
    """The spaces in a Tuple or a Dict, with their names, in the order in which they are flattened."""
    keys = sorted(space.spaces, key=str) if isinstance(space.spaces, dict) else range(len(space))
    return [(f"{name}[{key}]", space[key]) for key in keys]


def array_shapes(space: Any, name: str) -> Shapes:
    if space.shape is not None:
        return {name: [int(length) for length in space.shape]}
    return {key: shape for own, part in _parts(space, name) for key, shape in array_shapes(part, own).items()}


def state_variables(space: Any, name: str) -> Iterator[StateVariable]:
    spaces = import_gymnasium().spaces
    if isinstance(space, spaces.Discrete):
        yield StateVariable(name, int(space.start), int(space.start + space.n - 1), whole=True, nominal=True)
    elif isinstance(space, spaces.MultiDiscrete):
        for i, (start, count) in enumerate(zip(space.start.ravel().tolist(), space.nvec.ravel().tolist(), strict=True)):
            yield StateVariable(f"{name}[{i}]", start, start + count - 1, whole=True, nominal=True)
    elif isinstance(space, spaces.MultiBinary):
        yield from (StateVariable(f"{name}[{i}]", 0, 1, whole=True) for i in range(int(np.prod(space.shape))))
    elif isinstance(space, spaces.Box):
        lows = np.where(space.bounded_below, space.low, -np.inf).ravel().tolist()
        highs = np.where(space.bounded_above, space.high, np.inf).ravel().tolist()
        for i, (low, high) in enumerate(zip(lows, highs, strict=True)):
            bounds = low if low > -_NO_BOUND else -np.inf, high if high < _NO_BOUND else np.inf
            yield StateVariable(f"{name}[{i}]", *bounds, whole=space.dtype.kind in "iub")
    elif isinstance(space, spaces.Tuple | spaces.Dict):
        for part_name, part in _parts(space, name):
            yield from state_variables(part, part_name)
    else:
        raise UserError(
            f"the observation space {space} is not supported. It should be Box, Discrete, MultiDiscrete or "
            "MultiBinary, or a Tuple or Dict of those."
        )
