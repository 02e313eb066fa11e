"""Find the unit that rows share, such as a patient, which a model could recognise instead of learning."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fa_torch.arrays import Array
from fa_torch.supervised.starter.anova import anova, one_row_each, standard_scores
from fa_torch.supervised.starter.columns import Column, named_as_code, named_as_id, named_as_person, words
from fa_torch.supervised.starter.leakage import determines

_FEWEST = 8  # Values of a column, unless it is named for people.
_MANY = 20  # Fewer values that move the target, such as the varieties in a trial, are an input.
_FEW_ROWS = 10  # A value with more rows is a code that a model can learn, unless the rows are near repeats.
_MOST_MEASUREMENTS = 30
_SIGNIFICANT = 3.0
_PLACES = {"city", "town", "suburb", "neighborhood", "neighbourhood", "district", "county", "municipality"}


class Entity(NamedTuple):
    column: Column
    reason: str
    strength: float  # The share of the target's variance that grouping keeps from leaking, and a little for inputs.


def _is_label(column: Column) -> bool:
    return column.kind == "category" or named_as_id(column.name) or named_as_code(column.name)


def _is_named_code(column: Column) -> bool:
    """A place counts only if it is in words: numbers under `city` may be miles per gallon."""
    return named_as_code(column.name) or (column.kind == "category" and bool(_PLACES & set(words(column.name)[-1:])))


def _names_people(column: Column) -> bool:
    addresses = sum(re.fullmatch(r"\S+@\S+\.\w+", level) is not None for level in column.levels[:100])
    return named_as_person(column.name) or addresses > len(column.levels[:100]) / 2


def _as_entity(column: Column, target: Array, measured: Array, distinct_rows: Array) -> Entity | None:
    """target and measured: the scores of the targets, and of the other inputs of numbers."""
    is_label, is_person = _is_label(column), _names_people(column)
    own = column
    if not is_label and len(distinct_rows) < len(target):  # Among copies, any number would pass for an ID.
        own, target, measured = column.take(distinct_rows), target[distinct_rows], measured[distinct_rows]
    few_rows = own.typical_size <= _FEW_ROWS
    of_target, of_inputs = anova(own.codes, target).mean(), anova(own.codes, measured)
    # Rows with one value of a quantity are alike too, but no more so than those with the next value.
    shared = float(of_target.shared if is_label else min(of_target.shared, of_target.rough))
    shared *= float(of_target.shared_z) > _SIGNIFICANT
    inputs = of_inputs.shared if is_label else np.minimum(of_inputs.shared, of_inputs.rough)
    marked = (inputs > 0.5) & (of_inputs.shared_z > _SIGNIFICANT)
    # What never varies within a value may describe a place or a product. What varies a little was measured again.
    remeasured = marked & (of_inputs.shared < 1 - 1e-9)
    repeated = float(own.sizes[own.sizes > 1].sum() / len(own.values))
    strength = repeated * (max(0.0, float(of_target.shared)) + 0.1 * marked.sum() / max(1, len(marked)))
    strength += 0.02 * (is_label + is_person)

    if not is_label and repeated < 0.5 and marked.sum() < max(3, 0.8 * len(marked)):
        return None
    if not (is_label or column.is_whole) and min(shared, repeated) < 0.5:  # Fractions are seldom IDs.
        return None
    is_code_name = _is_named_code(column)
    fewest_marked = 2 if few_rows else 5
    if remeasured.sum() >= max(3, len(marked) / 2) or (
        marked.sum() >= max(fewest_marked, len(marked) / 2) and not is_code_name
    ):
        return Entity(column, "Rows that share it have much the same inputs", strength)
    # A few values with very many rows each, or codes, that fix the target are leaks and not units.
    many_units = column.n_distinct >= _MANY and not is_code_name
    same_target = of_target.shared > 1 - 1e-6 and shared > 0.5
    if same_target and (few_rows or many_units or named_as_id(column.name) or marked.any()):
        return Entity(column, "Rows that share it have the same target", strength)
    if few_rows and many_units and shared > (0.25 if is_label else 0.4):
        return Entity(column, "The few rows that share it have much the same target", strength)
    if is_person or (few_rows and named_as_id(column.name) and not is_code_name):
        return Entity(column, "Several rows have each ID", strength)
    return None


def is_nested(fine: Column, coarse: Column) -> bool:
    """Whether all rows with one value of `fine` have one value of `coarse`."""
    both = (fine.codes >= 0) & (coarse.codes >= 0)
    return bool(both.any() and both.sum() >= 0.9 * len(fine.filled)) and determines(
        fine.codes[both], coarse.codes[both]
    )


def find_entities(columns: Sequence[Column], targets: Sequence[Column], distinct_rows: Array) -> list[Entity]:
    """The columns that name a unit whose rows are not independent. The one to group by comes first."""
    numbers = [column for column in columns if column.kind == "number" and not _is_label(column)]
    numbers = [column for column in numbers if column.n_distinct > 2][:_MOST_MEASUREMENTS]
    target, found = standard_scores(targets), []
    measured = standard_scores(numbers) if numbers else np.zeros((len(target), 1))
    codes = [column for column in columns if _is_named_code(column) and column.typical_size >= 2]
    for column in columns:
        if not _is_label(column) and any(is_nested(code, column) for code in codes):
            continue  # It describes the code, as its population does a postcode.
        fewest = 3 if _names_people(column) else _FEWEST
        repeats = column.kind != "date" and fewest <= column.n_distinct < len(column.filled)
        if repeats and column.sizes.max() < len(target) / 2:
            others = [at for at, other in enumerate(numbers) if other is not column]
            own = measured[:, others] if others else np.zeros((len(target), 1))
            found += [entity] if (entity := _as_entity(column, target, own, distinct_rows)) else []
    found.sort(key=lambda entity: -entity.strength)
    # A family is the unit instead of its members if they too are alike. A clinic of unlike patients is not.
    for entity in sorted(found[1:], key=lambda entity: -entity.column.n_distinct):
        fine, coarse = found[0].column, entity.column
        if coarse.n_distinct < fine.n_distinct and is_nested(fine, coarse):
            rows = one_row_each(fine.codes)
            across = anova(coarse.codes[rows], target[rows]).mean()
            if across.shared_z > _SIGNIFICANT and (_is_label(coarse) or across.rough > 0.5):
                found.sort(key=lambda other: other is not entity)
    # Numbers that are constant for each unit, such as its age, describe it and name nothing.
    return found[:1] + [entity for entity in found[1:] if _is_label(entity.column)]


def is_code(column: Column, target: Array, units: Array) -> bool:
    """Whether numbers are labels that many rows share. units: equal for rows that are not independent."""
    if column.kind != "number" or column.n_distinct < 3 or column.typical_size < 2:
        return False
    if named_as_code(column.name) or named_as_id(column.name):
        return True
    if not column.is_whole or not 4 <= column.n_distinct <= len(column.filled) / 3:
        return False
    if column.filled.max() <= 5:  # A scale of grades.
        return False
    if column.filled.min() < 0 or column.sizes[0] > len(column.filled) / 2:
        return False  # An amount that is mostly 0 is not a code.
    rows = one_row_each(column.codes, units)
    found = anova(column.codes[rows], target[rows]).mean()
    may_be_grades = column.n_distinct < 10 or column.filled.max() < 30  # Or counts. They need more evidence.
    rough, trend = (0.8, 0.3) if may_be_grades else (0.6, 0.5)
    return bool(found.rough_z > 4 and found.rough > rough * found.shared and found.trend < trend)
