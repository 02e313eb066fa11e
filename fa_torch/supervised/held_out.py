"""Keep held-out rows apart from training rows: by group, by time, and by being no copies of them."""

from dataclasses import dataclass, replace

import numpy as np

from fa_torch.arrays import Array
from fa_torch.config.supervised import SupervisedConfig
from fa_torch.data import dataset
from fa_torch.data.copies import connect, find_copies, first_rows
from fa_torch.data.dataset import Dataset
from fa_torch.data.splits import Strata
from fa_torch.data.tables import Table, read_for_prediction
from fa_torch.errors import UserError
from fa_torch.seeds import generator

_MOST_SETS_LEFT_OUT = 1000  # Each takes a fit of its own, where leaving out single rows may have a closed form.


def read_times(table: Table, name: str, rows: Array) -> Array:
    """For these rows of the source, their times, with NaN where there is none."""
    table.require([name], "validation.time")
    found = table.columns([name])
    if found.category_names:
        raise UserError(f"validation.time: {name} holds neither numbers nor dates. Force one with data.types.")
    times: Array = found.numbers[np.isin(table.rows, rows), 0]
    return times


def strata_of(data: Dataset, copies: Array | None, folds: int | str | None) -> Strata:
    """Copies join their groups. Where that would leave too few groups or too many fits, they are omitted instead."""
    groups = data.groups
    omitted = np.zeros(len(data), dtype=bool) if data.times is None else np.isnan(data.times)
    if copies is not None:
        is_copy = copies != np.arange(len(data))
        if groups is not None:
            joined = connect(groups, copies)
            sizes, own = (np.unique(values, return_counts=True)[1] for values in (joined, groups))
            if len(sizes) >= min(len(own), 20) and sizes.max() <= max(own.max(), len(data) / 10):
                groups = joined
            else:  # Each set of copies stays in one of its groups, drawn so that no group is favoured.
                order = generator(0, "copies").permutation(len(data))
                omitted[order] |= groups[order] != groups[order][first_rows(copies[order])]
        elif (~is_copy).sum() > _MOST_SETS_LEFT_OUT and folds == "loo":
            omitted |= is_copy
        else:
            groups = copies
    labels = data.y[:, 0] if data.classes else None
    return Strata(len(data), labels, groups, data.times, omitted if omitted.any() else None)


@dataclass(frozen=True)
class HeldOutFile:
    """The table of `validation.test`."""

    whole: Dataset
    scored: Dataset
    overlap: str  # How some of its rows break the rule that the splits keep, if they do.

    @property
    def scored_overlap(self) -> str:
        """The overlap, if it is in the scored rows."""
        return self.overlap if len(self.scored) == len(self.whole) else ""


def read_test_file(data: Dataset, config: SupervisedConfig) -> HeldOutFile:
    """Rows that overlap the training rows are not scored, unless they are all that there is."""
    validation, group, time = config.validation, config.validation.group, config.validation.time
    table = read_for_prediction(str(validation.test), data.inputs.specs, config.data)
    test = dataset.like(data, table)
    if validation.test == config.data.path:
        return HeldOutFile(test, test, "they are the training rows")
    overlaps: dict[str, Array] = {}
    groups = np.arange(len(test))
    if group in table.names and (found := table.columns([str(group)], {str(group): "category"})).levels:
        codes = found.codes[np.isin(table.rows, test.rows), 0]
        known = np.append(np.isin(found.levels[0], data.group_names), False)
        overlaps[f"{known.sum():,} of their values of {group} are in the training rows too"] = known[codes]
        groups = np.where(codes < 0, -1 - groups, codes)
    if time in table.names and data.times is not None:
        early = read_times(table, str(time), test.rows) <= np.nanmax(data.times)
        overlaps[f"{early.sum():,} are no later in {time} than the training rows"] = early
    if validation.copies == "together" and (copies := find_copies(data, time, test)) is not None:
        trained = copies[len(data) :] < len(data)
        overlaps[f"{trained.sum():,} are copies of training rows"] = trained
        groups = connect(groups, copies[len(data) :])
    clean = ~np.any([np.zeros(len(test), dtype=bool), *overlaps.values()], axis=0)
    scored = replace(test, groups=groups if len(np.unique(groups)) < len(groups) else None)
    if clean.any() and validation.test_overlap == "omit":
        scored = scored.take(np.flatnonzero(clean))
    return HeldOutFile(test, scored, ", and ".join(words for words, rows in overlaps.items() if rows.any()))
