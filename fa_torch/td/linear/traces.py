"""Eligibility traces z over a member's flat weights, whose block for action a starts at `at` = a D.

With dense features, z is `values`. With sparse ones it is a list of `me.traced` entries, so that a step costs
what the recent states touched and not the whole table: entry k is `values[k]` at weight `places[k]`, and
`slots[i]` is 1 + the entry of weight i, or 0. Dense traces have `places[k]` = k.
"""

from typing import Any, Final, NamedTuple

from fa_torch.arrays import Array
from fa_torch.compiled.jit import inlined, part
from fa_torch.features.vectors import add, inner, or_if_sparse

NEGLIGIBLE: Final = 1e-9
_PRUNE_EVERY: Final = 16


class Trace(NamedTuple):
    values: Array
    places: Array
    slots: Array


@part
def _prune(me: Any, values: Array, places: Array, slots: Array) -> None:
    kept = 0
    for k in range(me.traced):
        slots[places[k]] = 0
        if abs(values[k]) > NEGLIGIBLE:
            values[kept], places[kept] = values[k], places[k]
            kept += 1
            slots[places[k]] = kept
    me.traced = kept


@inlined
def _scale(values: Array, count: int, factor: float) -> None:
    for k in range(count):
        values[k] *= factor


def _sparse_fade(phi: Array, me: Any, z: Trace, factor: float) -> None:
    _scale(z.values, me.traced, factor)
    if factor == 0 or me.steps % _PRUNE_EVERY == 0:
        _prune(me, z.values, z.places, z.slots)


@or_if_sparse(_sparse_fade)
def fade(phi: Array, me: Any, z: Trace, factor: float) -> None:
    """z *= factor. φ only says which kind of trace this is."""
    _scale(z.values, me.traced, factor)


def _sparse_mark(phi: Array, me: Any, z: Trace, at: int, amount: float, replace: bool) -> None:
    for k in range(len(phi)):
        place = at + phi[k]
        if z.slots[place] == 0:
            z.values[me.traced], z.places[me.traced] = 0.0, place
            me.traced += 1
            z.slots[place] = me.traced
        entry = z.slots[place] - 1
        z.values[entry] = amount if replace else z.values[entry] + amount


@or_if_sparse(_sparse_mark)
def mark(phi: Array, me: Any, z: Trace, at: int, amount: float, replace: bool) -> None:
    """z += amount φ. With `replace`, which needs sparse features, z = amount wherever φ is 1."""
    add(phi, amount, z.values[at:])


def _sparse_overlap(phi: Array, z: Trace, at: int) -> float:
    total = 0.0
    for k in range(len(phi)):
        slot = z.slots[at + phi[k]]
        if slot:
            total += z.values[slot - 1]
    return total


@or_if_sparse(_sparse_overlap)
def overlap(phi: Array, z: Trace, at: int) -> float:
    """z·φ"""
    return inner(phi, z.values[at:])


def _sparse_follow(phi: Array, me: Any, z: Trace, amount: float, w: Array) -> None:
    for k in range(me.traced):
        w[z.places[k]] += amount * z.values[k]


@or_if_sparse(_sparse_follow)
def follow(phi: Array, me: Any, z: Trace, amount: float, w: Array) -> None:
    """w += amount z"""
    add(z.values[: me.traced], amount, w)
