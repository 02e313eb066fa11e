"""Lasso and elastic net: coordinate descent on a working set, finished by Newton steps on the support."""

import numpy as np

from fa_torch.arrays import Array
from fa_torch.jit.decorators import jit_internal, jit_kernel
from fa_torch.jit.simd import dot, multiply, transpose

GAP = 1e-13  # Stop when the duality gap is this share of |y|².
_ROUNDS = 500
_SWEEPS = 8


@jit_internal
def _subtract(column: Array, step: float, residual: Array) -> None:
    for i in range(len(residual)):
        residual[i] -= step * column[i]


@jit_internal
def _sweep(z: Array, sizes: Array, working: Array, l1: float, l2: float, w: Array, residual: Array) -> bool:
    """Minimise over each working weight in turn, by soft thresholding. Returns whether any sign changed."""
    changed = False
    for j in working:
        correlation = dot(z[j], residual, len(residual)) + sizes[j] * w[j]
        excess = abs(correlation) - l1 / 2
        new = (excess if correlation > 0 else -excess) / (sizes[j] + l2) if excess > 0 else 0.0
        if new != w[j]:
            changed |= not new * w[j] > 0
            _subtract(z[j], new - w[j], residual)
            w[j] = new
    return changed


@jit_internal
def _solve(matrix: Array, size: int, b: Array) -> None:
    """b <- matrix⁻¹ b by Cholesky, in place. A singular direction gets a tiny pivot, and so a long step."""
    for i in range(size):
        row = matrix[i * size :]
        for j in range(i):
            row[j] = (row[j] - dot(row, matrix[j * size :], j)) / matrix[j * size + j]
        row[i] = np.sqrt(max(row[i] - dot(row, row, i), 1e-14 * row[i]))
        b[i] = (b[i] - dot(row, b, i)) / row[i]
    for i in range(size - 1, -1, -1):
        b[i] /= matrix[i * size + i]
        _subtract(matrix[i * size :], b[i], b[:i])


@jit_kernel
def _newton_on_support(z: Array, gram: Array, support: Array, l1: float, l2: float, w: Array, residual: Array) -> None:
    """With the signs fixed the objective is quadratic: go to its minimum, dropping weights that reach zero."""
    size, depth = len(support), len(residual)
    products = np.empty(size * size)
    if len(gram):
        for i in range(size):
            for j in range(size):
                products[i * size + j] = gram[support[i], support[j]]
    else:
        rows, flipped = np.empty(size * depth), np.empty(size * depth)
        for i in range(size):
            for k in range(depth):
                rows[i * depth + k] = z[support[i], k]
        transpose(rows, flipped, size, depth)
        multiply(rows, depth, 1, flipped, products, size, depth, size, False)
    matrix, step, active = np.empty(size * size), np.empty(size), np.empty(size, np.int64)
    for _ in range(3 + 2000 // (size + 1)):
        count = 0
        for i in range(size):
            if w[support[i]] != 0:
                active[count], count = i, count + 1
        for i in range(count):
            j = support[active[i]]
            step[i] = dot(z[j], residual, depth) - l2 * w[j] - (l1 if w[j] > 0 else -l1) / 2
            for k in range(i + 1):
                matrix[i * count + k] = products[active[i] * size + active[k]]
            matrix[i * count + i] += l2
        _solve(matrix, count, step)
        share, first, slope = 1.0, -1, 0.0
        for i in range(count):
            old = w[support[active[i]]]
            slope += abs(step[i])
            if old * (old + share * step[i]) < 0:
                share, first = -old / step[i], i
        if not slope < np.inf:
            return
        for i in range(count):
            j = support[active[i]]
            change = -w[j] if i == first else share * step[i]
            _subtract(z[j], change, residual)
            w[j] += change
        if first < 0:
            return


@jit_kernel
def _path(z: Array, gram: Array, y: Array, l1s: Array, l2s: Array, w: Array, out: Array, gaps: Array) -> None:
    n_terms, depth = z.shape
    sizes, correlations, residual = np.empty(n_terms), np.empty(n_terms), np.empty(depth)
    working, support = np.empty(n_terms, np.int64), np.empty(n_terms, np.int64)
    for j in range(n_terms):
        sizes[j] = dot(z[j], z[j], depth)
    scale, fresh = dot(y, y, depth) + 1e-300, False
    for p in range(len(l1s)):
        l1, l2 = l1s[p], l2s[p]
        for attempt in range(_ROUNDS):
            if not fresh:
                for i in range(depth):
                    residual[i] = y[i]
                for j in range(n_terms):
                    if w[j] != 0:
                        _subtract(z[j], w[j], residual)
                for j in range(n_terms):
                    correlations[j] = dot(z[j], residual, depth)
            fresh = True
            # The residual, shrunk until no correlation exceeds l1/2, is a feasible point of the dual.
            strongest, outside, used, absolute, along = 0.0, 0.0, 0, 0.0, 0.0
            for j in range(n_terms):
                strongest = max(strongest, abs(correlations[j] - l2 * w[j]))
                outside = max(outside, abs(correlations[j])) if w[j] == 0 else outside
                used, absolute = used + (w[j] != 0), absolute + abs(w[j])
                along += w[j] * (correlations[j] - l2 * w[j])
            shrink = l1 / 2 / strongest if strongest > l1 / 2 else 1.0
            smooth = dot(residual, residual, depth) + l2 * dot(w, w, n_terms)
            gaps[p] = ((1 - shrink) ** 2 * smooth + l1 * absolute - 2 * shrink * along) / scale
            if gaps[p] <= GAP * 10.0 ** (attempt // 10 if attempt < 40 else 4):  # Rounding may set a floor.
                break
            # Work on the support and on the weights nearest to joining it, but not on thousands at once.
            cutoff, count = 0.9 * l1 / 2, n_terms + 1
            while True:
                count = 0
                for j in range(n_terms):
                    if sizes[j] > 0 and (w[j] != 0 or abs(correlations[j]) > cutoff):
                        working[count], count = j, count + 1
                if count <= 2 * used + 100 or cutoff > 0.999 * outside:
                    break
                cutoff += (outside - cutoff) / 8
            for _ in range(_SWEEPS):
                if not _sweep(z, sizes, working[:count], l1, l2, w, residual):
                    break
            used = 0
            for j in working[:count]:
                if w[j] != 0:
                    support[used], used = j, used + 1
            if used <= 4000:
                _newton_on_support(z, gram, support[:used], l1, l2, w, residual)
            fresh = False
        for j in range(n_terms):
            out[p, j] = w[j]


def lasso_path(z: Array, y: Array, l1: Array, l2: Array, start: Array | None = None) -> tuple[Array, Array]:
    """Minimise |y - z w|² + l1 Σ|w| + l2 Σw² for each pair of penalties, each from the last one's answer.

    z: (R, T), y: (R,), and l1 > 0 and l2: (P,). Returns the (P, T) weights, and (P,) flags of convergence.
    """
    columns, y = np.ascontiguousarray(z.T), np.array(y)
    gram = np.einsum("ir,jr->ij", columns, columns) if len(columns) <= 300 else np.empty((0, 0))
    order = np.lexsort((-l1, -l2))
    lead = np.empty(0)
    if start is None and l1[order[0]] < (top := 2 * np.abs(np.einsum("tr,r->t", columns, y)).max(initial=0)) / 4:
        # From zero, a small penalty is reached fastest by way of larger ones.
        lead = np.geomspace(top, l1[order[0]], 2 + min(20, int(np.log2(top / l1[order[0]]))))[1:-1]
    l1s, l2s = np.concatenate([lead, l1[order]]), np.concatenate([np.full(len(lead), l2[order[0]]), l2[order]])
    out, gaps = np.empty((len(l1s), len(columns))), np.empty(len(l1s))
    _path(columns, gram, y, l1s, l2s, np.zeros(len(columns)) if start is None else start.copy(), out, gaps)
    back = len(lead) + np.argsort(order)
    return out[back], gaps[back] <= 1e-7
