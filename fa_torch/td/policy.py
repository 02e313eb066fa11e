"""A trained agent, as `fa_torch.load` returns it, and the files under model/ that it is read from."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fa_torch.arrays import Array, State
from fa_torch.errors import UserError
from fa_torch.features.maps import FOURIER, GRID, LISTED, POLYNOMIAL, RADIAL, Basis, dense_features, features
from fa_torch.features.space import StateSpace, StateVariable
from fa_torch.jit.streams import stream_keys
from fa_torch.online.exploration import choose
from fa_torch.storage.files import read_arrays, read_json, write_arrays, write_json
from fa_torch.td.bounds import check_states
from fa_torch.td.linear.rules import linear_values
from fa_torch.td.problem import TDProblem
from fa_torch.td.states import Shapes, read_states

FORMAT = 1
_CHUNK_VALUES = 2**22  # Features held at once.
_TABLE = {GRID: "offsets", POLYNOMIAL: "factors", LISTED: "rows", FOURIER: "cross", RADIAL: "width"}  # Saved as table/.


@dataclass(frozen=True)
class ValueFunction:
    """What turns a member's weights into values."""

    space: StateSpace
    basis_name: str
    basis: Basis
    sizes: Sequence[int]  # Layer widths; 2 if linear.
    actions: range | None  # None for an agent that only predicts.
    shapes: Shapes

    @classmethod
    def of(cls, problem: TDProblem) -> "ValueFunction":
        actions = problem.env.actions if problem.config.agent.controls else None
        return cls(problem.env.space, problem.basis_name, problem.basis, problem.sizes, actions, problem.env.shapes)

    def values(self, weights: Array, states: Array) -> Array:
        """(M, P) and (N, d) -> (M, N, A)."""
        count = max(1, len(states) * len(weights) * self.basis.size // _CHUNK_VALUES)
        return np.concatenate([self._values(weights, part) for part in np.array_split(states, count)], axis=1)

    def _values(self, weights: Array, states: Array) -> Array:
        values = np.empty((len(weights), len(states), self.sizes[-1]))
        if len(self.sizes) == 2:
            phi = features(self.basis, states)
            linear_values(np.ascontiguousarray(weights), np.arange(len(weights)), self.basis.size, phi, values)
        elif len(states):
            from fa_torch.online.networks import AgentNetworks
            from fa_torch.td.neural.agents import value_workload

            x = np.repeat(dense_features(self.basis, states)[None], len(weights), axis=0)
            values[:] = AgentNetworks(value_workload(self.sizes, weights, weights.dtype.name)).outputs(x)
        return values


class TrainedAgent:
    """One member of a study.

    A state is an observation as its environment gives it: a chain's state number, a vector, or for a log also
    a dict by column name. Several states are an array or a list with one in each row, or a DataFrame.
    """

    def __init__(self, function: ValueFunction, weights: Array, setting: Mapping[str, Any], seed: int) -> None:
        self._function, self.setting, self.seed = function, dict(setting), seed
        # A linear agent's are (D,) if it predicts and (A, D) if it controls. A network's are flat.
        by_action = len(function.sizes) == 2 and function.actions
        self.weights = weights.reshape(-1, function.basis.size) if by_action else weights
        self._stream = stream_keys([seed], "ties")

    def __repr__(self) -> str:
        return f"Agent(setting={self.setting}, seed={self.seed})"

    def value(self, state: Any) -> Any:
        """The value of a state, or an array for several. For control it is that of the best action."""
        values, single = self._values(state)
        return float(values.max()) if single else values.max(axis=1)

    def action_values(self, state: Any) -> Array:
        """(A,) for a state, or (N, A) for several."""
        self._actions()
        values, single = self._values(state)
        return values[0] if single else values

    def act(self, state: Any) -> Any:
        """The greedy action, or an array for several states. Ties are broken at random."""
        first = self._actions().start
        values, single = self._values(state)
        chosen = [first + int(choose(row[None], np.zeros(1), self._stream)[0][0]) for row in values]
        return chosen[0] if single else np.array(chosen, dtype=np.int64)

    def _actions(self) -> range:
        if self._function.actions is None:
            raise UserError("This agent only predicts, so use value(). To act, train sarsa, expected_sarsa or q.")
        return self._function.actions

    def _values(self, state: Any) -> tuple[Array, bool]:
        states, single = read_states(self._function.space, self._function.shapes, state)
        check_states(self._function.space, self._function.basis_name, self._function.basis, states)
        return self._function.values(self.weights.reshape(1, -1), states)[0], single


def save(
    folder: Path, problems: Sequence[TDProblem], swept: Sequence[Mapping[str, Any]], weights: Sequence[Array],
    diverged: Array, seeds: range, best: int,
) -> None:  # fmt: skip
    """For each setting: its problem, its swept keys, its (seeds, P) weights, and (seeds,) flags."""
    distinct = {id(problem): ValueFunction.of(problem) for problem in problems}
    places = {key: place for place, key in enumerate(distinct)}
    arrays: State = {f"weights/{place}": own for place, own in enumerate(weights)} | {"diverged": diverged}
    described = []
    for place, function in enumerate(distinct.values()):
        basis, actions = function.basis, function.actions and [function.actions.start, function.actions.stop]
        table = np.array(getattr(basis, _TABLE[basis.kind]) if basis.kind in _TABLE else 0, np.float64, ndmin=2)
        arrays |= {f"inputs/{place}": basis.inputs, f"table/{place}": table}
        states = {"space": [asdict(own) for own in function.space], "shapes": function.shapes, "actions": actions}
        described.append(states | {"basis": function.basis_name, "map": basis.kind, "sizes": function.sizes})
    write_arrays(folder / "model" / "weights.safetensors", arrays, {"format": FORMAT})
    settings = [{"swept": own, "form": places[id(problem)]} for own, problem in zip(swept, problems, strict=True)]
    document = {"best": best, "seeds": [seeds.start, seeds.stop], "settings": settings, "forms": described}
    write_json(folder / "model" / "agent.json", {"format": FORMAT, **document})


def _read_function(described: Mapping[str, Any], inputs: Array, table: Array) -> ValueFunction:
    space = [StateVariable(**{k: v for k, v in own.items() if v is not None}) for own in described["space"]]
    kind, sizes, actions = described["map"], described["sizes"], described["actions"] and range(*described["actions"])
    value = {FOURIER: bool(table[0, 0]), RADIAL: float(table[0, 0])}[kind] if kind in (FOURIER, RADIAL) else table
    field: dict[str, Any] = {_TABLE[kind]: value} if kind in _TABLE else {}
    basis = Basis(kind, sizes[0], inputs, **field)
    return ValueFunction(space, described["basis"], basis, sizes, actions, described.get("shapes", {}))


def _find_setting(settings: Sequence[Mapping[str, Any]], wanted: int | Mapping[str, Any]) -> int:
    if not isinstance(wanted, Mapping):
        if not isinstance(wanted, int | np.integer) or not 0 <= wanted < len(settings):
            raise UserError(
                f"setting: {wanted!r} should be a row of results.csv, from 0 to {len(settings) - 1}, "
                "or a dict of swept values."
            )
        return int(wanted)
    found = [i for i, own in enumerate(settings) if all(own["swept"].get(k, ...) == v for k, v in wanted.items())]
    if len(found) != 1:
        raise UserError(
            f"setting: {dict(wanted)} matches {len(found)} settings, and should match one. "
            f"The first setting is {settings[0]['swept']}."
        )
    return found[0]


def load(folder: Path, setting: int | Mapping[str, Any] | None = None, seed: int | None = None) -> TrainedAgent:
    """setting: a row of results.csv, or its swept values. The default is the best setting's first seed."""
    document = read_json(folder / "model" / "agent.json", FORMAT)
    arrays, _ = read_arrays(folder / "model" / "weights.safetensors")
    place = document["best"] if setting is None else _find_setting(document["settings"], setting)
    seeds, chosen = range(*document["seeds"]), document["settings"][place]
    if seed is None:
        seed = seeds[int(arrays["diverged"][place].argmin())]  # The first that did not diverge.
    if seed not in (seeds := seeds[: len(arrays[f"weights/{place}"])]):  # Halving may have stopped the setting.
        raise UserError(f"seed: {seed!r} was not trained. The seeds are {seeds[0]} to {seeds[-1]}.")
    if arrays["diverged"][place, seeds.index(seed)]:
        warnings.warn(f"Seed {seed} of this setting diverged or was stopped, so its values mean little.", stacklevel=3)
    own = chosen["form"]
    function = _read_function(document["forms"][own], arrays[f"inputs/{own}"], arrays[f"table/{own}"])
    return TrainedAgent(function, arrays[f"weights/{place}"][seeds.index(seed)].copy(), chosen["swept"], seed)
