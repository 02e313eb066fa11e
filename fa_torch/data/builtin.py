"""The data sets that a config can name."""

from itertools import count
from math import comb

import numpy as np

from fa_torch.arrays import Array
from fa_torch.config.supervised import DataConfig
from fa_torch.data.dataset import Dataset, from_arrays, order_classes
from fa_torch.devices import require_memory
from fa_torch.features.polynomial import all_terms
from fa_torch.seeds import generator

_LECTURE_X = [0.86, 0.09, -0.85, 0.87, -0.44, -0.43, -1.10, 0.40, -0.96, 0.17]
_LECTURE_Y = [2.49, 0.83, -0.25, 3.10, 0.87, 0.02, -0.12, 1.81, -0.83, 0.43]
_TRAITS = (
    *("radius", "texture", "perimeter", "area", "smoothness"),
    *("compactness", "concavity", "concave points", "symmetry", "fractal dimension"),
)
# Both Wisconsin sets describe cell nuclei by these, spelled as in scikit-learn.
NUCLEUS = [pattern.format(trait) for pattern in ("mean {}", "{} error", "worst {}") for trait in _TRAITS]


def _two_classes(
    x: Array, names: list[str], target: str, ill: Array, labels: tuple[str, str], config: DataConfig
) -> Dataset:
    classes = order_classes(labels, ill.astype(int), False, config.positive or labels[1], "data")
    return from_arrays(x, ill if classes == labels else ~ill, names, target, classes)


def _wdbc(config: DataConfig) -> Dataset:
    from sklearn.datasets import load_breast_cancer

    x, benign = load_breast_cancer(return_X_y=True)
    return _two_classes(x, NUCLEUS, "diagnosis", benign == 0, ("benign", "malignant"), config)


def _wpbc(config: DataConfig) -> Dataset:
    from fa_torch.data import wpbc

    cells = np.array([line.replace("?", "nan").split(",") for line in wpbc.fetch().split()])  # ID, outcome, time, ...
    names = [*NUCLEUS, "tumour size", "lymph nodes"] if config.clinical else NUCLEUS
    x = cells[:, 3 : 3 + len(names)].astype(np.float64)
    if config.target == "time":
        return from_arrays(x, cells[:, 2].astype(np.float64), names, "time")
    return _two_classes(x, names, "outcome", cells[:, 1] == "R", ("no recurrence", "recurrence"), config)


def _polynomial(config: DataConfig, seed: int) -> Dataset:
    require_memory(8 * config.size * (config.inputs + 3), f"data.size: {config.size:,}", "Use fewer rows or inputs.")
    x = generator(seed, "inputs").uniform(-1, 1, (config.size, config.inputs))
    degree = next(d for d in count() if comb(config.inputs + d, d) >= len(config.coefficients))
    terms = [(), *all_terms(config.inputs, degree, key="data.coefficients: degree")]
    y = generator(seed, "noise").normal(0, config.noise, config.size)
    for coefficient, term in zip(config.coefficients, terms, strict=False):
        y += coefficient * x[:, list(term)].prod(axis=1)
    return from_arrays(x, y, ["x"] if config.inputs == 1 else [f"x{i}" for i in range(config.inputs)], "y")


def load(config: DataConfig, seed: int) -> Dataset:
    if config.name == "lecture":
        return from_arrays(np.array(_LECTURE_X)[:, None], np.array(_LECTURE_Y), ["x"], "y")
    if config.name == "polynomial":
        return _polynomial(config, seed)
    return _wdbc(config) if config.name == "wdbc" else _wpbc(config)
