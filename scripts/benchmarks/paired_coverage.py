"""How often do the paired intervals of equal settings cover zero? Arguments: the names of the cases to run."""

import sys
from collections.abc import Callable
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

import fa_torch

Study = tuple[dict[str, Any], pd.DataFrame | None]


def bandits(n_settings: int, seed: int) -> Study:
    """Uniform play earns 0 on average, however many features the environment has."""
    config = {"task": "bandit", "seed": 100 * seed, "seeds": 10, "rounds": 100, "select": "reward", "agent": "uniform"}
    sweep = {"env.features": list(range(30, 30 + n_settings))}
    return config | {"env": {"name": "linear", "arms": 3}, "sweep": sweep}, None


def policies(n_settings: int, seed: int) -> Study:
    rng, actions = np.random.default_rng(seed), [f"a{number}" for number in range(n_settings)]
    log = {"action": rng.choice(actions, 2000), "reward": 1 * (rng.random(2000) < 0.2), "propensity": 1 / n_settings}
    sweep = {"policy": [{"name": "constant", "action": action} for action in actions]}
    return {"task": "offpolicy", "sweep": sweep}, pd.DataFrame(log)


def _regression(seed: int, folds: int | str) -> dict[str, Any]:
    validation = {"folds": folds, "test_fraction": 0}
    return {"task": "regression", "seed": seed, "data": {"target": "y"}, "validation": validation}


def columns(signal: float, folds: int | str, n_settings: int, seed: int) -> Study:
    """Each setting reads one column, which is signal × the target plus noise."""
    rng, names = np.random.default_rng(seed), [f"x{number}" for number in range(n_settings)]
    y = rng.normal(size=200)
    frame = pd.DataFrame(rng.normal(size=(200, n_settings)) + signal * y[:, None], columns=names).assign(y=y)
    sweep = {"data.drop": [[name for name in names if name != kept] for kept in names]}
    return _regression(seed, folds) | {"sweep": sweep}, frame


def networks(n_settings: int, seed: int) -> Study:
    frame = pd.DataFrame(np.random.default_rng(seed).normal(size=(200, 6)), columns=list("abcdey"))
    sweep = {"model.hidden": [[24 + number] for number in range(n_settings)]}
    return _regression(seed, 5) | {"model": "mlp", "fit": {"epochs": 10}, "sweep": sweep}, frame


_TABLE_STUDIES = {2: 150, 20: 60, 81: 25}
# For each number of settings, how many studies are trained.
CASES: dict[str, tuple[Callable[[int, int], Study], dict[int, int]]] = {
    "bandits": (bandits, {2: 150, 20: 30}),
    "policies": (policies, {2: 150, 20: 30}),
    "columns": (partial(columns, 1, 5), _TABLE_STUDIES),
    "columns-loo": (partial(columns, 1, "loo"), _TABLE_STUDIES),
    "noise": (partial(columns, 0, 5), _TABLE_STUDIES),
    "noise-loo": (partial(columns, 0, "loo"), _TABLE_STUDIES),
    "networks": (networks, {2: 60, 20: 20}),
}


def covered(config: dict[str, Any], frame: pd.DataFrame | None) -> float:
    with TemporaryDirectory() as folder:
        losers = fa_torch.train(config | {"report": False}, folder, data=frame).results.query("rank > 1")
    return float(((losers["difference_low"] <= 0) & (losers["difference_high"] >= 0)).mean())


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        make, counts = CASES[name]
        for n_settings, n_studies in counts.items():
            shares = pd.Series([covered(*make(n_settings, seed)) for seed in range(n_studies)])
            print(f"{name}, {n_settings} settings: {shares.mean():.1%} ± {shares.sem():.1%}", flush=True)
