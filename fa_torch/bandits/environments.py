"""Simulated environments. A seed fixes the contexts and the reward noise, whichever arms an agent plays."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fa_torch.arrays import Array
from fa_torch.bandits.inputs import ContextInput, check_magnitudes
from fa_torch.bandits.outliers import clip_isolated
from fa_torch.config.bandit import BanditEnvConfig
from fa_torch.data.columns import Columns
from fa_torch.data.dataset import from_table
from fa_torch.data.encoding import Encoder, Levels, batches, fit_levels
from fa_torch.data.tables import read_table
from fa_torch.errors import UserError
from fa_torch.jit.decorators import jit_kernel
from fa_torch.jit.simd import dot
from fa_torch.jit.streams import below, bits_at, normal, permuted, stream_keys, uniform
from fa_torch.seeds import generator

if TYPE_CHECKING:
    import pandas as pd


class Rounds(NamedTuple):
    x: Array  # (M, n, D)
    expected: Array  # (M, n, A)
    rewards: Array  # (M, n, A), of which an agent sees only the arm that it plays.


class BanditEnvironment(ABC):
    """It has no state: any stretch of any seed's rounds can be drawn at any time."""

    inputs: list[ContextInput]
    arms: list[str]
    fingerprint = ""
    note = ""
    n_contexts = 0  # How many distinct contexts there are, where that is finite.

    @abstractmethod
    def rounds(self, seeds: list[int], start: int, stop: int) -> Rounds: ...

    def _empty_rounds(self, n_members: int, n_rounds: int) -> Rounds:
        widths = len(self.inputs), len(self.arms), len(self.arms)
        return Rounds(*(np.empty((n_members, n_rounds, width)) for width in widths))


@jit_kernel
def _ads(keys: Array, start: int, rates: Array, stream: Array, x: Array, expected: Array, rewards: Array) -> None:
    for m in range(len(keys)):
        for t in range(x.shape[1]):
            stream[0] = bits_at(keys[m], start + t)
            page, draw = below(stream, 0, 4), uniform(stream, 0)
            x[m, t, 0], x[m, t, 1] = page // 2, page % 2
            for arm in range(len(rates)):
                expected[m, t, arm], rewards[m, t, arm] = rates[arm, page], draw < rates[arm, page]


class AdsEnvironment(BanditEnvironment):
    """An article is in one of two newspapers and on one of two topics, and the reader may click on the ad."""

    def __init__(self, config: BanditEnvConfig) -> None:
        self._rates, self.n_contexts = np.array(config.click_rates, dtype=np.float64), 4
        self.inputs = [ContextInput("raw", "newspaper"), ContextInput("raw", "topic")]  # 1 is WSJ, and sports.
        self.arms = [f"ad{arm}" for arm in range(len(self._rates))]

    def rounds(self, seeds: list[int], start: int, stop: int) -> Rounds:
        rounds = self._empty_rounds(len(seeds), stop - start)
        _ads(stream_keys(seeds, "contexts"), start, self._rates, np.zeros(1, np.uint64), *rounds)
        return rounds


@jit_kernel
def _synthetic(
    key: np.uint64, start: int, weights: Array, share: float, noise: float, stream: Array, x: Array, expected: Array,
    rewards: Array,
) -> None:  # fmt: skip
    for t in range(len(x)):
        stream[0] = bits_at(key, start + t)
        for j in range(x.shape[1]):
            x[t, j] = np.sqrt(12.0) * (uniform(stream, 0) - 0.5)
        error = noise * normal(stream, 0)
        for arm in range(weights.shape[1]):
            mean = dot(weights[0, arm], x[t], x.shape[1])
            if share > 0:
                mean += share * ((dot(weights[1, arm], x[t], x.shape[1]) ** 2 - 1) / np.sqrt(2.0) - mean)
            expected[t, arm], rewards[t, arm] = mean, mean + error


class SyntheticEnvironment(BanditEnvironment):
    """Uniform contexts of variance 1. An arm pays (1 - c) θ·x + c ((v·x)² - 1)/√2 for unit vectors θ and v."""

    def __init__(self, config: BanditEnvConfig) -> None:
        self._config = config
        self.inputs = [ContextInput("number" if config.standardize else "raw", f"x{j}") for j in range(config.features)]
        self.arms = [f"arm{arm}" for arm in range(config.arms)]

    def rounds(self, seeds: list[int], start: int, stop: int) -> Rounds:
        config, rounds, stream = self._config, self._empty_rounds(len(seeds), stop - start), np.zeros(1, np.uint64)
        for seed, key, *own in zip(seeds, stream_keys(seeds, "contexts"), *rounds, strict=True):
            weights = generator(seed, "arms").normal(size=(2, config.arms, config.features))
            weights /= np.sqrt(np.square(weights).sum(axis=2, keepdims=True))
            _synthetic(key, start, weights, float(config.nonlinear), float(config.noise), stream, *own)
        return rounds


@jit_kernel
def _passes(keys: Array, start: int, count: int, rows: Array) -> None:
    for m in range(len(keys)):
        for t in range(rows.shape[1]):
            rows[m, t] = permuted((start + t) % count, count, bits_at(keys[m], (start + t) // count), 8, 0)


class TableEnvironment(BanditEnvironment):
    """Shuffled passes over a table. The arm of a row's class pays 1, and the others 0."""

    def __init__(self, config: BanditEnvConfig, frame: "pd.DataFrame | None") -> None:
        if frame is None and config.path is None:
            raise UserError("env.path is required: name the table to play.")
        assert config.target is not None
        table = read_table(config.path if frame is None else frame, config, section="env")
        data = from_table(table, [config.target], classify=True)
        check_magnitudes(data.inputs.numbers, data.inputs.number_names, table.source, data.rows)
        self._classes = data.y[:, 0].astype(np.int64)
        self.arms, self.fingerprint = list(data.classes), data.fingerprint()
        self._fit_encoder(data.inputs, config)
        sizes = f"{len(data):,} rows, {len(self.inputs):,} inputs and {len(self.arms):,} arms."
        self.note = " ".join([sizes, *data.notes])

    def _fit_encoder(self, columns: Columns, config: BanditEnvConfig) -> None:
        """Numbers stay unscaled and NaN, with an indicator if any is missing. Rare and missing categories are all 0."""
        names, missing = columns.number_names, np.isnan(columns.numbers)
        flagged = np.flatnonzero(missing.any(axis=0))
        self._columns = replace(columns, numbers=np.column_stack([clip_isolated(columns.numbers), missing[:, flagged]]))
        self.inputs = [ContextInput("number" if config.standardize else "raw", name) for name in names]
        self.inputs += [ContextInput("missing", names[at]) for at in flagged]
        fitted = fit_levels(columns, np.arange(len(columns)), config.min_category_rows, config.max_categories)
        levels, ones = [Levels(tuple(filter(None, own.kept)), pooled=True) for own in fitted], np.ones(len(self.inputs))
        self._encoder = Encoder(fill=np.nan * ones, centre=0 * ones, gain=ones, levels=tuple(levels))
        used = [True] * len(ones)
        for name, own in zip(columns.category_names, levels, strict=True):
            self.inputs += [ContextInput("level", name, level) for level in own.kept]
            used += [True] * len(own.kept) + [False]
        self._used = np.flatnonzero(used)

    def _contexts(self, rows: Array) -> Array:
        encoded = self._encoder.transform(self._columns, rows.ravel())
        return encoded.take(self._used, axis=1).reshape(*rows.shape, len(self._used))

    @cached_property
    def n_contexts(self) -> int:  # type: ignore[override]
        parts = batches(np.arange(len(self._classes)), len(self.inputs))
        return len({hash(x.tobytes()) for rows in parts for x in np.nan_to_num(self._contexts(rows)) + 0.0})

    def rounds(self, seeds: list[int], start: int, stop: int) -> Rounds:
        rows = np.empty((len(seeds), stop - start), dtype=np.int64)
        _passes(stream_keys(seeds, "contexts"), start, len(self._classes), rows)
        rewards = (self._classes[rows][..., None] == np.arange(len(self.arms))).astype(np.float64)
        return Rounds(self._contexts(rows), rewards, rewards)


def make_environment(config: BanditEnvConfig, frame: "pd.DataFrame | None" = None) -> BanditEnvironment:
    if config.name == "table":
        return TableEnvironment(config, frame)
    if frame is not None:
        raise UserError(f"env.name: {config.name} would not use the DataFrame. Set env.name: table and env.target.")
    return AdsEnvironment(config) if config.name == "ads" else SyntheticEnvironment(config)
