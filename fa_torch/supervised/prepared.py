"""A data set with its splits, and the features that a setting makes of one fold's rows."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from fa_torch.arrays import Array
from fa_torch.config.supervised import SupervisedConfig
from fa_torch.data import builtin, dataset
from fa_torch.data.columns import Columns
from fa_torch.data.copies import find_copies
from fa_torch.data.dataset import Dataset
from fa_torch.data.encoding import (
    Encoder,
    Levels,
    TensorEncoder,
    batches,
    encoded_width,
    fit_levels,
    gather,
    input_names,
)
from fa_torch.data.splits import NON_TEST, Splits
from fa_torch.data.tables import read_table
from fa_torch.data.tensors import read_dataset
from fa_torch.errors import UserError, suggest
from fa_torch.features.polynomial import Term, all_terms, factors, has_all_factors, parse_terms
from fa_torch.models.networks import expand
from fa_torch.supervised.held_out import read_test_file, read_times, strata_of

if TYPE_CHECKING:
    import pandas as pd

ENCODING_KEYS = ("standardize", "transform", "min_category_rows", "max_categories")  # They act on rows already read.


def source_key(config: SupervisedConfig) -> str:
    """Equal for settings that read the same rows and columns."""
    return repr([value for name, value in vars(config.data).items() if name not in ENCODING_KEYS])


def _without(data: Dataset, drop: list[str]) -> Dataset:
    names = data.inputs.number_names
    for name in drop:
        if name not in names:
            raise UserError(f"data.drop: there is no input {name}. {suggest(name, names)}")
    kept = [index for index, name in enumerate(names) if name not in drop]
    if not kept:
        raise UserError("data.drop leaves no inputs. Keep at least one.")
    specs = tuple(data.inputs.specs[index] for index in kept)
    return replace(data, inputs=replace(data.inputs, specs=specs, numbers=data.inputs.numbers[:, kept]))


def read_data(config: SupervisedConfig, frame: "pd.DataFrame | None") -> Dataset:
    data, validation = config.data, config.validation
    if data.name != "table":
        if frame is not None:
            raise UserError(f"a DataFrame was given, but data.name is {data.name}. Remove one.")
        if data.name == "custom":
            return read_dataset(data, config.task == "classification", config.seed)
        return _without(builtin.load(data, config.seed), data.drop)
    if frame is None and data.path is None:
        raise UserError("data.path is required: name the table, or choose a data.name such as wdbc.")
    table = read_table(data.path if frame is None else frame, data)
    targets = [data.target] if isinstance(data.target, str) else data.target or []
    classify = config.task == "classification"
    found = dataset.from_table(table, targets, classify, positive=data.positive, group=validation.group)
    if validation.time is None:
        return found
    if np.isnan(times := read_times(table, validation.time, found.rows)).all():
        raise UserError(f"validation.time: {validation.time} is empty in every row that has a target.")
    return replace(found, times=times)


@dataclass(frozen=True)
class Features:
    """What a model's first layer reads: encoded inputs or, for a polynomial, their products."""

    encoder: Encoder
    terms: list[Term] | None

    @property
    def width(self) -> int:
        return self.encoder.width if self.terms is None else len(self.terms)

    @cached_property
    def one_hot(self) -> Array:
        """A flag for each column that is a plain category indicator, which is never scaled."""
        terms = self.terms if self.terms is not None else [(i,) for i in range(self.width)]
        return np.array([len(term) == 1 and term[0] >= len(self.encoder.fill) for term in terms], dtype=bool)

    @cached_property
    def _table(self) -> torch.Tensor:
        return torch.from_numpy(factors(self.terms or [], self.encoder.width))

    def of(self, columns: Columns, rows: Array) -> Array:
        encoded = self.encoder.transform(columns, rows)
        return encoded if self.terms is None else expand(torch.from_numpy(encoded), self._table).numpy()


class PreparedData:
    """A data set with its splits. It caches the encoders that are fitted to each fold."""

    def __init__(
        self, data: Dataset, config: SupervisedConfig, several_settings: bool, copies: Array | None = None
    ) -> None:
        """copies: each row's set of copies, which a study finds once for all its settings."""
        validation = config.validation
        self.data, self.seed = data, config.seed
        if copies is None and config.fit.patience is not None and validation.copies == "together":
            copies = find_copies(data, validation.time)
        self.copies, self.strata = copies, strata_of(data, copies, validation.folds)
        fraction = validation.test_fraction
        if fraction is None:
            fraction = 0.2 if several_settings and len(data) >= 100 and validation.test is None else 0.0
        self.splits = Splits.make(self.strata, validation.folds, fraction, config.seed)
        self.test_file = None if validation.test is None else read_test_file(data, config)
        # A regression's sums of squares are taken about this, so that a target far from zero loses no digits.
        self.y_centre = None if data.classes else np.median(data.y[self.splits.train(NON_TEST)[:1001]], axis=0)
        self._levels: dict[tuple[int, int, int], tuple[Levels, ...]] = {}
        self._terms: dict[object, list[Term] | None] = {}
        self._encoders: dict[object, Encoder] = {}

    @cached_property
    def incomplete(self) -> Array:
        """The rows that lack a number."""
        with np.errstate(all="ignore"):
            return np.flatnonzero(np.isnan(self.data.inputs.numbers.sum(axis=1)))

    @cached_property
    def x_centre(self) -> Array:
        """A typical value of each numeric input, from a sample of the non-test rows."""
        sample = gather(self.data.inputs.numbers, self.splits.train(NON_TEST)[:: max(1, len(self.data) // 31)])
        return np.asarray(np.nan_to_num(np.sort(sample, axis=0)[(len(sample) - 1) // 2]))

    @property
    def missing_counts(self) -> Array:
        numbers = self.data.inputs.numbers
        counts = (np.isnan(gather(numbers, rows)).sum(axis=0) for rows in batches(self.incomplete, numbers.shape[1]))
        return sum(counts, np.zeros(numbers.shape[1], dtype=np.int64))

    def test_rows(self) -> Dataset | None:
        """With the groups and copies that make them less than independent."""
        if self.test_file is not None:
            return self.test_file.scored
        rows = self.splits.test
        return replace(self.data, groups=self.strata.groups).take(rows) if len(rows) else None

    def levels(self, config: SupervisedConfig, fold: int) -> tuple[Levels, ...]:
        if not self.data.inputs.levels:
            return ()
        # A level that a chosen term names must not be pooled away.
        key = fold, 1 if config.model.terms else config.data.min_category_rows, config.data.max_categories
        if key not in self._levels:
            self._levels[key] = fit_levels(self.data.inputs, self.splits.train(fold), *key[1:])
        return self._levels[key]

    def terms(self, config: SupervisedConfig, fold: int) -> list[Term] | None:
        """A polynomial's terms. Products within one category column are left out: they are 0, or repeats."""
        model, levels = config.model, self.levels(config, fold)
        if model.name != "polynomial":
            return None
        key = levels, model.degree, model.cross, str(model.terms)
        if key not in self._terms:
            names = input_names(self.data.inputs, levels)
            runs = [len(own.names) for own in levels]
            if model.terms is None:
                self._terms[key] = all_terms(len(names), model.degree, model.cross, runs=runs)
            else:
                self._terms[key] = parse_terms(model.terms, names)
        return self._terms[key]

    def features(self, config: SupervisedConfig, fold: int, centred: bool = False) -> Features:
        """As fitted on the fold's training rows. centred: shift the inputs even if they are not standardised."""
        data, model, terms = config.data, config.model, self.terms(config, fold)
        centred = (
            (centred or data.standardize) and model.intercept and (model.terms is None or has_all_factors(terms or []))
        )
        levels, quantile = self.levels(config, fold), data.transform == "quantile"
        key = (model.name == "custom",) if self.data.tensors else (fold, levels, centred, data.standardize, quantile)
        if key not in self._encoders and self.data.tensors:
            self._encoders[key] = TensorEncoder.of(self.data.tensors.examples, flatten=model.name != "custom")
        elif key not in self._encoders:
            rows, scaled = self.splits.train(fold), data.standardize
            self._encoders[key] = Encoder.fit(self.data.inputs, rows, levels, centred, scaled, quantile)
        return Features(self._encoders[key], terms)


class FitSpec(NamedTuple):
    """One model to fit."""

    prepared: PreparedData
    config: SupervisedConfig
    seed: int
    fold: int  # From 0, or NON_TEST or EVERY_ROW.

    @property
    def data(self) -> Dataset:
        return self.prepared.data

    @property
    def splits(self) -> Splits:
        return self.prepared.splits

    @property
    def width(self) -> int:
        """Of its features."""
        if (terms := self.prepared.terms(self.config, self.fold)) is not None:
            return len(terms)
        return encoded_width(self.data.inputs, self.prepared.levels(self.config, self.fold))

    @property
    def features(self) -> Features:
        return self.prepared.features(self.config, self.fold)

    @property
    def encoding_key(self) -> Hashable:
        """Equal for models whose rows are read and encoded alike."""
        return id(self.prepared), *(getattr(self.config.data, name) for name in ENCODING_KEYS)


def one_per_setting(specs: Iterable[FitSpec]) -> list[FitSpec]:
    """Each fitted to the non-test rows."""
    return [spec._replace(fold=NON_TEST) for spec in {id(spec.config): spec for spec in specs}.values()]
