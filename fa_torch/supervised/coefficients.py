"""A linear or polynomial model's coefficients in the data's own units."""

import math
from collections import defaultdict
from decimal import Decimal, localcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fa_torch.arrays import Array
from fa_torch.data.columns import Columns
from fa_torch.data.dataset import Dataset
from fa_torch.data.encoding import input_names
from fa_torch.data.tables import write_csv
from fa_torch.features.polynomial import INTERCEPT, Term, spell
from fa_torch.supervised.predictor import Predictor

_REFINED_CELLS = 5000
_SHORT = 8  # Terms in an equation that is printed.


class Coefficients(NamedTuple):
    terms: list[str]  # `intercept` first, then by rising degree.
    values: Array  # (terms, K)
    outputs: list[str]  # The K targets or classes.


def multiply_out(terms: list[Term], weights: Array, centre: Array, gain: Array) -> Array:
    """Σ w Π (x - centre) gain, as coefficients of the same products of x. The terms include (), the constant."""
    if len(terms) > _REFINED_CELLS and terms[1:] == [(i,) for i in range(len(centre))]:
        slopes = weights[1:] * gain  # A wide linear model has nothing to expand.
        return np.array([math.fsum([weights[0], *-slopes * centre]), *slopes])
    with localcontext(prec=80):  # Far from zero, the sums cancel many digits.
        found = {term: Decimal(weight) for term, weight in zip(terms, weights.tolist(), strict=True)}
        users = defaultdict(list)
        for term in terms:
            for index in set(term):
                users[index].append(term)
        for index in (index for index in users if index < len(centre)):  # One input at a time.
            scale, shift = Decimal(gain[index]), -Decimal(centre[index])
            old = {term: found[term] * scale ** term.count(index) for term in users[index]}
            found |= old
            for term, value in old.items() if shift else ():
                power, at = term.count(index), term.index(index)
                for dropped in range(1, power + 1):  # The binomial theorem.
                    value = value * shift * (power - dropped + 1) / dropped
                    found[term[:at] + term[at + dropped :]] += value
        return np.array([float(found[term]) for term in terms])


def _terms(predictor: Predictor) -> list[Term]:
    return [(), *getattr(predictor.module, "terms", [(index,) for index in range(predictor.encoder.width)])]


def term_names(predictor: Predictor, inputs: Columns) -> list[str]:
    """Columns' names are quoted only if two terms would otherwise be spelled alike."""
    encoder = predictor.encoder
    for quote in (False, True):
        names = input_names(inputs, encoder.levels, quote)
        names[: len(encoder.quantiles)] = [f"quantile({name})" for name in names[: len(encoder.quantiles)]]
        spelled = [INTERCEPT, *(spell(term, names) for term in _terms(predictor)[1:])]
        if len(set(spelled)) == len(spelled):
            break
    return spelled


def coefficients(predictor: Predictor, inputs: Columns) -> Coefficients:
    encoder, first = predictor.encoder, 0 if predictor.model.intercept else 1
    terms = _terms(predictor)
    weight, *bias = (parameter.detach().numpy() for parameter in predictor.module.parameters())
    weights = np.column_stack([*(bias or [np.zeros(len(weight))]), weight])
    values = np.column_stack([multiply_out(terms, row, encoder.centre, encoder.gain) for row in weights]) + 0.0
    outputs = list(predictor.class_names[-len(weight) :]) or [column.name for column in predictor.targets]
    return Coefficients(term_names(predictor, inputs)[first:], values[first:], outputs)


def refined(found: Coefficients, predictor: Predictor, data: Dataset) -> Coefficients:
    """A small plain least-squares fit of full rank, after one correction from residuals in exact arithmetic.

    An intercept near 1 beside targets in the millions would otherwise keep only nine digits.
    """
    encoder, x = predictor.encoder, data.inputs.numbers
    if encoder.levels or encoder.quantiles or len(x) * found.values.size > _REFINED_CELLS or np.isnan(x).any():
        return found
    terms, first = _terms(predictor), 0 if predictor.model.intercept else 1
    exact, scaled = np.vectorize(Decimal, otypes=[object]), encoder.transform(data.inputs)
    with localcontext(prec=80):
        raw = exact(x)
        fitted = np.column_stack([raw[:, list(term)].prod(axis=1) for term in terms[first:]]) @ exact(found.values)
        residuals = (exact(data.y) - fitted).astype(np.float64)
    design = np.column_stack([scaled[:, list(term)].prod(axis=1) for term in terms[first:]])
    sizes = np.abs(design).max(axis=0)
    changes = np.pad(np.linalg.lstsq(design / sizes, residuals)[0] / sizes[:, None], [(first, 0), (0, 0)])
    changes = np.column_stack([multiply_out(terms, column, encoder.centre, encoder.gain) for column in changes.T])
    return found._replace(values=found.values + changes[first:])


def write_coefficients(found: Coefficients, classes: bool, path: Path) -> None:
    """Several targets or classes follow one another, named in a third column."""
    columns = {"term": np.array(found.terms * len(found.outputs), dtype=object), "value": found.values.T.ravel()}
    if len(found.outputs) > 1:
        columns["class" if classes else "target"] = np.repeat(np.array(found.outputs, dtype=object), len(found.terms))
    write_csv(path, [(None, columns)])


def equations(found: Coefficients, classes: bool) -> list[str]:
    """Those that are short enough to read, highest degree first."""
    lines = []
    for output, values in zip(found.outputs, found.values.T, strict=True):
        pairs = [(term, value) for term, value in zip(found.terms, values, strict=True) if value != 0]
        pairs = pairs[::-1] if any("^" in term for term, _ in pairs) else sorted(pairs, key=lambda p: p[0] == INTERCEPT)
        if len(pairs) <= _SHORT and len(found.outputs) <= 3:
            parts = [f"{'-' if v < 0 else '+'} {abs(v):.6g}{'' if t == INTERCEPT else f' {t}'}" for t, v in pairs]
            left = (f"log odds of {output}" if len(found.outputs) == 1 else f"logit of {output}") if classes else output
            right = " ".join(parts).removeprefix("+ ") or "0"
            lines.append(f"{left} = {'-' + right[2:] if right.startswith('- ') else right}")
    return lines
