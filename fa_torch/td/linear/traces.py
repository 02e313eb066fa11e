"""Eligibility traces z over a member's flat weights, in which the features of action a start at `block` = a D.

With dense features, z is `values`. With sparse ones it is a list of `n_entries` entries, so that a step costs
what the recent states touched and not the whole table: entry k is `values[k]` at weight `places[k]`, and
`slots[i]` is 1 + the entry of weight i, or 0. Dense traces have `places[k]` = k.
Each function takes φ first, because its type says which kind of trace this is.
"""

from typing import Final, NamedTuple

from fa_torch.arrays import Array
from fa_torch.features.vectors import add, inner, or_if_sparse
from fa_torch.jit.decorators import jit_inline, jit_internal
from fa_torch.td.records import TDTraces

NEGLIGIBLE: Final = 1e-9
_PRUNE_EVERY: Final = 16


class Trace(NamedTuple):
    state: TDTraces
    values: Array
    places: Array
    slots: Array


@jit_internal
def _prune(state: TDTraces, values: Array, places: Array, slots: Array) -> None:
    kept = 0
    for k in range(state.n_entries):
        slots[places[k]] = 0
        if abs(values[k]) > NEGLIGIBLE:
            values[kept], places[kept] = values[k], places[k]
            kept += 1
            slots[places[k]] = kept
    state.n_entries = kept


@jit_inline
def _scale(z: Trace, factor: float) -> None:
    for k in range(z.state.n_entries):
        z.values[k] *= factor


def _sparse_decay_trace(phi: Array, z: Trace, factor: float, steps: int) -> None:
    _scale(z, factor)
    if factor == 0 or steps % _PRUNE_EVERY == 0:
        _prune(z.state, z.values, z.places, z.slots)


@or_if_sparse(_sparse_decay_trace)
def decay_trace(phi: Array, z: Trace, factor: float, steps: int) -> None:
    """z *= factor. Every few steps, a sparse trace drops its negligible entries."""
    _scale(z, factor)


def _sparse_add_to_trace(phi: Array, z: Trace, block: int, amount: float, replace: bool) -> None:
    for k in range(len(phi)):
        place = block + phi[k]
        if z.slots[place] == 0:
            z.values[z.state.n_entries], z.places[z.state.n_entries] = 0.0, place
            z.state.n_entries += 1
            z.slots[place] = z.state.n_entries
        entry = z.slots[place] - 1
        z.values[entry] = amount if replace else z.values[entry] + amount


@or_if_sparse(_sparse_add_to_trace)
def add_to_trace(phi: Array, z: Trace, block: int, amount: float, replace: bool) -> None:
    """z += amount φ. With `replace`, which needs sparse features, z = amount wherever φ is 1."""
    add(phi, amount, z.values[block:])


def _sparse_trace_inner(phi: Array, z: Trace, block: int) -> float:
    total = 0.0
    for k in range(len(phi)):
        slot = z.slots[block + phi[k]]
        if slot:
            total += z.values[slot - 1]
    return total


@or_if_sparse(_sparse_trace_inner)
def trace_inner(phi: Array, z: Trace, block: int) -> float:
    """z·φ"""
    return inner(phi, z.values[block:])


def _sparse_add_trace(phi: Array, z: Trace, amount: float, w: Array) -> None:
    for k in range(z.state.n_entries):
        w[z.places[k]] += amount * z.values[k]


@or_if_sparse(_sparse_add_trace)
def add_trace(phi: Array, z: Trace, amount: float, w: Array) -> None:
    """w += amount z"""
    add(z.values[: z.state.n_entries], amount, w)
