"""A sweep of linear, polynomial and network models, sized to the table."""

from math import comb
from typing import Any

import numpy as np

from fa_torch.config.supervised import DataConfig
from fa_torch.data.dataset import Dataset
from fa_torch.data.encoding import encoded_width, fit_levels

_NETWORK_OPERATIONS = 6e11  # Of one member: a few seconds.
_ENCODED_VALUES = 2**28  # Rows times encoded columns. A fold holds that many in memory: 1 GiB.
_WIDEST = 8000
_WIDEST_EXACT = 2000  # An exact fit costs rows x width², and a logistic one that much for each step.


def _width(data: Dataset, min_rows: int, most: int) -> int:
    return encoded_width(data.inputs, fit_levels(data.inputs, np.arange(len(data)), min_rows, most))


def level_limits(data: Dataset, options: DataConfig) -> dict[str, int]:
    """The keys of `data` to change so that few levels are pooled, as far as time and memory allow."""
    min_rows, best = options.min_category_rows, options.max_categories
    widest = min(_WIDEST, _ENCODED_VALUES // len(data))
    for most in (150, 200, 300, 500, 700, 1000, 1500, 2000, 3000, 5000, _WIDEST):
        if most > best and _width(data, min_rows, best) < _width(data, min_rows, most) <= widest:
            best = most
    if best == options.max_categories:
        return {}
    if 1.25 * _width(data, min_rows, best) < _width(data, 3, _WIDEST) <= widest:  # Many codes have only a few rows.
        return {"max_categories": _WIDEST, "min_category_rows": 3}
    return {"max_categories": best}


def grids(data: Dataset, options: DataConfig) -> tuple[dict[str, Any], list[tuple[str, dict[str, list[Any]]]]]:
    """How networks train, and each grid of the sweep with a remark."""
    n_rows, width = len(data), _width(data, options.min_category_rows, options.max_categories)
    both = ["none", "quantile"] if data.inputs.number_names else ["none"]
    found: list[tuple[str, dict[str, list[Any]]]] = []
    linear: dict[str, list[Any]] = {"model": [{"name": "linear"}], "fit.l2": ["auto"]}
    if data.classes and n_rows * (width * data.n_out) ** 2 >= 3e10:
        linear["fit.l2"] = [1e-2, 1e-4]
    many_levels = width - len(data.inputs.number_names) > _WIDEST_EXACT / (2 if data.classes else 1)
    if many_levels:
        linear |= {"fit.l2": [1e-4, 2e-5, 4e-6], "fit.method": ["adam"], "fit.lr": [0.01], "fit.epochs": [15]}
    found.append(("Linear, with ridge penalties.", linear))

    # An exact fit costs rows x parameters², and a logistic one many times that.
    affordable = min(3000, ((4e9 if data.classes else 1e11) / n_rows) ** 0.5) / data.n_out
    if 2 * width <= affordable:
        model: dict[str, Any] = {"name": "polynomial", "degree": 2}
        model |= {} if comb(width + 2, 2) <= affordable else {"cross": False}
        models = [model, *([model | {"degree": 3}] if comb(width + 3, 3) <= min(affordable / 3, n_rows / 2) else [])]
        penalties = [1e-1, 1e-2, 1e-3, 1e-4] if data.classes else [1.0, 1e-1, 1e-2, 1e-3, 1e-5]
        found.append(("Polynomials.", {"model": models, "data.transform": both[-1:], "fit.l2": penalties}))

    large = n_rows >= 5000
    hidden, batch = ([128, 128, 128], 512 if n_rows > 200_000 else 128) if large else ([64, 64], 32)
    weights = sum(a * b for a, b in zip([width, *hidden], [*hidden, data.n_out], strict=True))
    epochs = int(np.clip(_NETWORK_OPERATIONS / (6 * weights * n_rows), 4, 100 if large else 200))
    fit = {"lr": 3e-3, "batch_size": batch, "epochs": epochs, "schedule": "cosine"}
    network: dict[str, list[Any]] = {"model": [{"name": "mlp", "hidden": hidden}], "data.transform": both}
    decays = [0.2] if n_rows > 100_000 else [0.1, 0.3] if large else [0.01, 0.3, 1.0, 3.0]
    if many_levels and large:  # A network soon overfits rare levels.
        network["fit.epochs"], decays = sorted({2, 3, epochs}), decays[-1:]
    found.append(
        ("ReLU networks. quantile gives skewed inputs a normal shape.", network | {"fit.weight_decay": decays})
    )
    return fit, found
