"""Polynomial terms: one list of them describes a basis to every engine."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import comb

import numpy as np

from fa_torch import limits
from fa_torch.arrays import Array
from fa_torch.errors import UserError, suggest

Term = tuple[int, ...]  # The inputs that a term multiplies, in order, each as often as its power.
INTERCEPT = "intercept"


def all_terms(
    n_in: int, degree: int, cross: bool = True, key: str = "model.degree", runs: Sequence[int] = ()
) -> list[Term]:
    """Every product of 1 to `degree` inputs, or without `cross` every power, by rising degree.

    runs: the last inputs are runs of one-hot columns this long. No term takes two factors from one run.
    """
    n_numbers = n_in - sum(runs)
    # Terms are counted by how many runs they draw on: ways[k] chooses one column from each of k runs.
    ways = [1] + [0] * min(degree, len(runs))
    for size in runs:
        ways = [1, *(ways[k] + size * ways[k - 1] for k in range(1, len(ways)))]
    count = sum(n * comb(n_numbers + degree - k, degree - k) for k, n in enumerate(ways)) - 1
    count = count if cross else n_numbers * degree + sum(runs)
    if count > limits.POLYNOMIAL_TERMS or degree > limits.POLYNOMIAL_DEGREE:
        raise UserError(
            f"{key}: {degree} on {n_in} inputs gives {count:,} terms; the limits are "
            f"{limits.POLYNOMIAL_TERMS:,} terms and degree {limits.POLYNOMIAL_DEGREE}. "
            "Lower the degree, use powers only, or choose the terms."
        )
    if not cross:
        return [(i,) * power for power in range(1, degree + 1) for i in range(n_in if power == 1 else n_numbers)]
    ends = accumulate(runs, initial=n_numbers)
    follows = [*range(n_numbers), *(end for size, end in zip((0, *runs), ends, strict=True) for _ in range(size))]
    terms, last = list[Term](), list[Term]([()])
    for _ in range(degree):
        last = [(*term, i) for term in last for i in range(follows[term[-1]] if term else 0, n_in)]
        terms += last
    return terms


def factors(terms: Sequence[Term], n_in: int) -> Array:
    """The terms as a (T, degree) table, filled out with index n_in, which stands for the constant 1."""
    degree = max(map(len, terms), default=1)
    filled = [term + (n_in,) * (degree - len(term)) for term in terms]
    return np.array(filled, dtype=np.int64).reshape(len(terms), degree)


def quoted(name: str) -> str:
    """In backticks, if the name could be taken for a product, a power, a level or the intercept."""
    return f"`{name.replace('`', '``')}`" if name == INTERCEPT or re.search("[*^=`]", name) else name


def spell(term: Term, names: Sequence[str]) -> str:
    """Such as a^2*b."""
    if len(term) == 1:  # Most terms of a wide model.
        return names[term[0]]
    powers = {i: term.count(i) for i in term}
    return "*".join(names[i] if power == 1 else f"{names[i]}^{power}" for i, power in powers.items())


def _readings(text: str, places: dict[str, int]) -> Iterator[list[int]]:
    """Each way to read text as a product. A name may itself hold * or ^."""
    for end in [len(text), *(star.start() for star in re.finditer(r"\*", text))]:
        head = text[:end].strip()
        power = re.fullmatch(r"(.*?)\s*\^\s*([1-9]\d?)", head)
        if head in places:
            first = [places[head]]
        elif power and power[1] in places:
            first = [places[power[1]]] * int(power[2])
        else:
            continue
        if end == len(text):
            yield first
        else:
            yield from (first + rest for rest in _readings(text[end + 1 :], places))


def parse_terms(spelled: Sequence[str], names: Sequence[str]) -> list[Term]:
    """Read chosen terms, and order them by rising degree."""
    places = {"=".join(map(quoted, name.split("=", 1))): i for i, name in enumerate(names)}
    places |= {spelling(name): i for spelling in (quoted, str) for i, name in enumerate(names)}
    terms: list[Term] = []
    for text in spelled:
        reading = next(_readings(text, places), None)
        if reading is None:
            raise UserError(
                f"model.terms: {text!r} is not a product of inputs, such as a, a^2 or a*b. "
                + suggest(re.split(r"[*^]", text)[0], names)
            )
        if tuple(sorted(reading)) in terms:
            raise UserError(f"model.terms: {text!r} is listed twice. Keep one.")
        terms.append(tuple(sorted(reading)))
    return sorted(terms, key=len)


def has_all_factors(terms: Sequence[Term]) -> bool:
    """Whether shifting the inputs leaves the set of functions as it is, given an intercept."""
    known = {(), *terms}
    return all(term[:i] + term[i + 1 :] in known for term in terms for i in range(len(term)))
