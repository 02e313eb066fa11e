"""`init`: a short commented config that compares linear, polynomial and network models on one table."""

import os
from collections.abc import Sequence
from math import comb
from pathlib import Path
from typing import Any

import numpy as np

from fa_torch.config import keys, text
from fa_torch.config.study import parse_overrides, read_study
from fa_torch.config.supervised import DataConfig, SupervisedConfig
from fa_torch.data import dataset
from fa_torch.data.dataset import Dataset
from fa_torch.data.encoding import fit_levels, input_names
from fa_torch.data.tables import read_table
from fa_torch.errors import UserError
from fa_torch.supervised.roles import Roles, judge
from fa_torch.supervised.verdict import RARE

_NETWORK_OPERATIONS = 6e11  # Of one member: a few seconds.


def _comment(words: str) -> str:
    return "# " + "".join(letter if letter.isprintable() else " " for letter in words)


def _grids(data: Dataset) -> tuple[dict[str, Any], list[tuple[str, dict[str, list[Any]]]]]:
    """How networks train, and each grid of the sweep with a remark."""
    n_rows = len(data)
    width = len(input_names(data.inputs, fit_levels(data.inputs, np.arange(n_rows))))
    both = ["none", "quantile"] if data.inputs.number_names else ["none"]
    grids: list[tuple[str, dict[str, list[Any]]]] = []
    path: list[Any] = ["auto"] if n_rows * (width * data.n_out) ** 2 < 3e10 or not data.classes else [1e-2, 1e-4]
    grids.append(("Linear, over a path of ridge penalties.", {"model": [{"name": "linear"}], "fit.l2": path}))

    # An exact fit costs rows x parameters², and a logistic one many times that.
    affordable = min(3000, ((4e9 if data.classes else 1e11) / n_rows) ** 0.5) / data.n_out
    if 2 * width <= affordable:
        model: dict[str, Any] = {"name": "polynomial", "degree": 2}
        model |= {} if comb(width + 2, 2) <= affordable else {"cross": False}
        models = [model, *([model | {"degree": 3}] if comb(width + 3, 3) <= min(affordable / 3, n_rows / 2) else [])]
        penalties = [1e-1, 1e-2, 1e-3, 1e-4] if data.classes else [1.0, 1e-1, 1e-2, 1e-3, 1e-5]
        grids.append(("Polynomials.", {"model": models, "data.transform": both[-1:], "fit.l2": penalties}))

    large = n_rows >= 5000
    hidden, batch = ([128, 128, 128], 512 if n_rows > 200_000 else 128) if large else ([64, 64], 32)
    weights = sum(a * b for a, b in zip([width, *hidden], [*hidden, data.n_out], strict=True))
    epochs = int(np.clip(_NETWORK_OPERATIONS / (6 * weights * n_rows), 4, 100 if large else 200))
    fit = {"lr": 3e-3, "batch_size": batch, "epochs": epochs, "schedule": "cosine"}
    network: dict[str, list[Any]] = {"model": [{"name": "mlp", "hidden": hidden}], "data.transform": both}
    decays = [0.2] if n_rows > 100_000 else [0.1, 0.3] if large else [0.01, 0.3, 1.0, 3.0]
    grids.append(
        ("ReLU networks. quantile gives skewed inputs a normal shape.", network | {"fit.weight_decay": decays})
    )
    return fit, grids


def _validation(roles: Roles, n_rows: int) -> list[str]:
    units = min([n_rows, *roles.repeating.values()])
    lines = ["validation:", f"  folds: {min(5 if n_rows < 200_000 else 3, units)}"]
    if units < 10:
        lines.append("  test_fraction: 0  # Too few to set any aside.")
    elif n_rows >= 100:
        lines.append("  test_fraction: 0.2  # Untouched until the winner is chosen.")
    for name in roles.repeating:
        lines.append(f"  group: {text.inline(name)}  # This ID repeats, so its rows stay together in every split.")
    if roles.dates:
        name = max(roles.dates, key=roles.dates.__getitem__)
        if roles.dates[name] and not roles.repeating:
            lines.append(
                f"  time: {text.inline(name)}  # Train on the past and score on the future. Remove it to shuffle."
            )
        else:
            lines.append("  " + _comment(f"time: {text.inline(name)}  # To train on the past and score on the future."))
    return lines


def starter(path: Path, targets: list[str], overrides: Sequence[str]) -> str:
    changes = dict(parse_overrides(overrides))
    task = changes.pop("task", None)
    if task not in (None, "regression", "classification") or any(not name.startswith("data.") for name in changes):
        raise UserError("init takes task=regression, task=classification and keys of data, such as data.missing=-200.")
    own = keys.unflatten(SupervisedConfig, keys.flatten(SupervisedConfig, changes)).get("data", {})
    given = {"path": os.path.abspath(path.expanduser()), "target": targets[0] if len(targets) == 1 else targets} | own
    options = keys.validate(DataConfig, given)
    table = read_table(path, options)
    roles = judge(table, targets, task)
    for name in sorted(roles.repeating, key=roles.repeating.__getitem__)[1:]:  # The coarsest one is the group.
        roles.dropped[name] = "an ID"
        del roles.repeating[name]
    dropped = dict.fromkeys(options.drop, "as asked") | roles.dropped
    table.options = options.model_copy(update={"drop": list(dropped)})
    data = dataset.from_table(
        table, targets, roles.classify, positive=options.positive, group=next(iter(roles.repeating), None)
    )

    lines = [
        _comment(f"{path.name}: {len(data):,} rows and {len(data.inputs.specs):,} inputs. Run it with fa-torch train.")
    ]
    lines += [*map(_comment, roles.hints), f"task: {'classification' if roles.classify else 'regression'}", "data:"]
    lines += [f"  {name}: {text.inline(value)}" for name, value in given.items() if name != "drop"]
    if len(data.classes) == 2 and options.positive is None:
        lines.append(f"  positive: {text.inline(data.classes[1])}  # The rarer class: {data.y.mean():.1%} of the rows.")
    lines += (
        ["  drop:", *(f"    - {text.inline(name)}  {_comment(why)}" for name, why in dropped.items())]
        if dropped
        else []
    )
    if len(data.classes) == 2 and data.y.mean() < RARE:
        lines.append("threshold: auto  # At 0.5, a rare class would hardly ever be predicted.")
    fit, grids = _grids(data)
    lines += [*_validation(roles, len(data)), f"fit: {text.inline(fit)}  # For the networks.", "sweep:"]
    for remark, grid in grids:
        lines.append(f"  {_comment(remark)}")
        lines += [
            f"  {' ' if at else '-'} {name}: {text.inline(values)}" for at, (name, values) in enumerate(grid.items())
        ]
    config = "\n".join(lines) + "\n"
    read_study(text.parse(config))
    return config
