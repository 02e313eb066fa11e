"""The feature maps φ(x), compiled. `bases` builds their descriptions."""

from typing import Final, NamedTuple

import numpy as np

from fa_torch.arrays import Array
from fa_torch.features.vectors import FeatureIndex, add, or_if_sparse
from fa_torch.jit.decorators import jit_inline, jit_internal, jit_kernel

GRID, RAW, POLYNOMIAL, FOURIER, RADIAL, LISTED = range(6)
# The columns of Basis.inputs. A map works on u = (x - SHIFT) SCALE. COUNT is the number of cells, frequencies,
# centres or one-hot columns of the input, and STRIDE the distance between a grid's cells along it.
SHIFT, SCALE, COUNT, STRIDE = range(4)
_ALMOST: Final = 1 - 1e-9


class Basis(NamedTuple):
    kind: int
    size: int  # D, the number of features.
    inputs: Array  # (d, 4)
    # GRID: (d + 1, tilings) offsets in cells, and a last row of where each tiling starts.
    offsets: Array = np.zeros((0, 0))
    factors: Array = np.zeros((0, 0))  # POLYNOMIAL: (D, degree), the inputs that each feature multiplies.
    rows: Array = np.zeros((0, 0))  # LISTED: (S, D), the features of states 1 ... S.
    cross: bool = False  # FOURIER: whether a feature may combine several inputs.
    width: float = 0.0  # RADIAL: σ, in gaps between centres.


class DenseEncoder(NamedTuple):
    """A basis with the buffers that `encode_dense` works in."""

    basis: Basis
    phi: Array
    scratch: Array


@jit_internal
def _clipped(u: float, top: float) -> float:
    return (u if u < top else top) if u > 0 else 0.0  # NaN gives 0, so that no index is ever out of range.


def _grid(phi: Array, basis: Basis, x: Array, scratch: Array) -> None:
    """The cell that holds x in each tiling. One tiling without an offset is a table, or state aggregation."""
    inputs, offsets = basis.inputs, basis.offsets
    for t in range(len(phi)):
        phi[t] = np.int32(offsets[len(inputs), t])
    for j in range(len(inputs)):
        cells = _clipped((x[j] - inputs[j, SHIFT]) * inputs[j, SCALE], _ALMOST) * inputs[j, COUNT]
        stride = np.int32(inputs[j, STRIDE])
        for t in range(len(phi)):
            phi[t] += np.int32(cells + offsets[j, t]) * stride


@jit_internal
def _raw(phi: Array, inputs: Array, u: Array) -> None:
    """Each input, or its one-hot columns, and then a constant 1 if there is room for it."""
    phi[len(phi) - 1], at = 1.0, 0
    for j in range(len(inputs)):
        count = int(inputs[j, COUNT])
        phi[at] = u[j]
        for k in range(count):
            phi[at + k] = u[j] == k
        at += max(count, 1)


@jit_internal
def _polynomial(phi: Array, factors: Array, u: Array) -> None:
    for i in range(len(phi)):
        product = 1.0
        for k in range(factors.shape[1]):
            product *= u[int(factors[i, k])]
        phi[i] = product


@jit_internal
def _fourier(phi: Array, inputs: Array, cross: bool, u: Array, sines: Array) -> None:
    """cos(π c·u) for each vector c of frequencies. Raising one frequency turns (cos, sin) by a fixed angle."""
    phi[0], sines[0], done = 1.0, 0.0, 1
    for j in range(len(inputs)):
        angle = np.pi * _clipped(u[j], 1.0)
        cos, sin = np.cos(angle), np.sin(angle)
        block, last = done if cross else 1, 0
        for _ in range(1, int(inputs[j, COUNT])):
            old_cos, old_sin, new_cos, new_sin = phi[last:], sines[last:], phi[done:], sines[done:]
            for i in range(block):
                new_cos[i], new_sin[i] = old_cos[i] * cos - old_sin[i] * sin, old_sin[i] * cos + old_cos[i] * sin
            last, done = done, done + block


@jit_internal
def _radial(phi: Array, inputs: Array, width: float, u: Array) -> None:
    """exp(-‖u - c‖² / 2σ²) for each centre c of a grid, as a product over the inputs."""
    phi[0], done = 1.0, 1
    for j in range(len(inputs)):
        count = int(inputs[j, COUNT])
        for k in range(count - 1, -1, -1):  # The first block is overwritten last.
            bump, block = np.exp(-0.5 * ((_clipped(u[j], 1.0) * (count - 1) - k) / width) ** 2), phi[k * done :]
            for i in range(done):
                block[i] = phi[i] * bump
        done *= count


@or_if_sparse(_grid)
def encode(phi: Array, basis: Basis, x: Array, scratch: Array) -> None:
    """Write φ(x). scratch: `scratch_size` numbers to work in."""
    inputs, d = basis.inputs, len(basis.inputs)
    for j in range(d):
        scratch[j] = (x[j] - inputs[j, SHIFT]) * inputs[j, SCALE]
    if basis.kind == RAW:
        _raw(phi, inputs, scratch)
    elif basis.kind == LISTED:
        row = basis.rows[int(x[0]) - 1]
        for i in range(len(phi)):
            phi[i] = row[i]
    elif basis.kind == POLYNOMIAL:
        scratch[d] = 1.0
        _polynomial(phi, basis.factors, scratch)
    elif basis.kind == FOURIER:
        _fourier(phi, inputs, basis.cross, scratch, scratch[d:])
    else:
        _radial(phi, inputs, basis.width, scratch)


@jit_kernel
def _encode_rows(phi: Array, basis: Basis, states: Array, scratch: Array) -> None:
    for i in range(len(states)):
        encode(phi[i], basis, states[i], scratch)


@jit_inline
def encode_dense(encoder: DenseEncoder, x: Array, into: Array) -> None:
    """Write all D numbers of φ(x), even for a sparse basis."""
    encode(encoder.phi, encoder.basis, x, encoder.scratch)
    for i in range(len(into)):
        into[i] = 0
    add(encoder.phi, 1.0, into)


@jit_kernel
def encode_dense_rows(encoder: DenseEncoder, states: Array, into: Array) -> None:
    for i in range(len(states)):
        encode_dense(encoder, states[i], into[i])


def scratch_size(basis: Basis) -> int:
    return len(basis.inputs) + (basis.size if basis.kind == FOURIER else 1)


def empty_features(basis: Basis, *lead: int) -> Array:
    """Zeros for feature vectors, of the kind that the basis writes."""
    length, kind = (basis.offsets.shape[1], FeatureIndex) if basis.kind == GRID else (basis.size, np.float64)
    return np.zeros((*lead, length), kind)


def features(basis: Basis, states: Array) -> Array:
    """φ of each state, dense or sparse. states: (N, d)."""
    phi = empty_features(basis, len(states))
    _encode_rows(phi, basis, np.array(states, dtype=np.float64, order="C"), np.zeros(scratch_size(basis)))
    return phi


def dense_encoder(basis: Basis) -> DenseEncoder:
    return DenseEncoder(basis, empty_features(basis), np.zeros(scratch_size(basis)))


def dense_features(basis: Basis, states: Array) -> Array:
    """(N, d) -> (N, D)."""
    phi = np.empty((len(states), basis.size))
    encode_dense_rows(dense_encoder(basis), np.array(states, dtype=np.float64, order="C"), phi)
    return phi
