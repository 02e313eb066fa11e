"""Reduce many rows to a few that give every least-squares problem the same answer.

The reduction of A = [1, features, targets] is a matrix R with R'R = A'A, such as the R of A's QR decomposition.
Reductions of separate rows stack into one of them all, so one pass over a table serves every fold. Centring, scaling,
fitting and scoring all read only the reduction.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fa_torch.data.constancy import is_constant
from fa_torch.solvers.chunks import Chunks, product

_GRAM_CONDITION = 1e5  # Up to here, forming A'A still leaves 11 digits.


def is_tall(n_rows: int, width: int) -> bool:
    """Whether reducing pays. If not, the rows themselves serve as the reduction."""
    return n_rows > 2 * width


def _r_factor(rows: Tensor) -> Tensor:
    return torch.geqrf(rows)[0][: rows.shape[1]].triu()


def combine(reductions: Sequence[Tensor]) -> Tensor:
    stacked = torch.cat(list(reductions))
    return _r_factor(stacked) if is_tall(*stacked.shape) else stacked


def _from_gram(chunks: Chunks) -> Tensor | None:
    """The Cholesky factor of A'A, unless forming that would lose too many digits."""

    def square(chunk: Tensor, _: slice) -> Tensor:
        with np.errstate(over="ignore", invalid="ignore"):  # An overflow sends the work to QR.
            return product(chunk.T, chunk)

    gram = chunks.sum(square)
    size = gram.diagonal().sqrt()
    if not (size.isfinite().all() and size.min() > 1e-140):
        return None
    balanced = gram / size / size[:, None]
    spectrum = torch.linalg.eigvalsh(balanced)
    if not spectrum[0] * _GRAM_CONDITION > spectrum[-1]:
        return None
    factor: Tensor = torch.linalg.cholesky(balanced, upper=True) * size
    return factor


def reduce_rows(chunks: Chunks, penalised: bool) -> Tensor:
    """By Householder QR, or for a penalised and well-conditioned problem by the faster Gram matrix."""
    if not is_tall(len(chunks), chunks.width):
        return chunks.make(slice(0, len(chunks)))
    if penalised and (factor := _from_gram(chunks)) is not None:
        return factor
    parts: list[Tensor] = []
    for part in chunks.map(lambda chunk, _: _r_factor(chunk) if is_tall(*chunk.shape) else chunk):
        parts.append(part)
        if sum(map(len, parts)) > 8 * chunks.width:
            parts = [combine(parts)]
    return combine(parts)


@dataclass(frozen=True)
class System:
    """Minimise |y - z w|² over w, where z = (features - mean) gain and y is centred: the mean loss itself."""

    z: Tensor  # (R, T)
    y: Tensor  # (R, K)
    ones: Tensor | None  # (R,) the unit vector of the intercept, to which z and y are orthogonal.
    n_rows: int
    mean: Tensor  # (T,)
    gain: Tensor  # (T,)
    y_mean: Tensor  # (K,)

    def first(self, width: int) -> "System":
        """With only the first features: a polynomial of lower degree."""
        return replace(self, z=self.z[:, :width], mean=self.mean[:width], gain=self.gain[:width])

    def on_features(self, w: Tensor, bias: Tensor) -> Tensor:
        """w: (P, T, K) and bias, both for z -> (P, 1 + T, K): the intercept and weights for the features."""
        weights = w * self.gain[:, None]
        return torch.cat([(bias - self.mean @ weights)[:, None], weights], dim=1)


def standardise(
    reduced: Tensor, n_rows: int, n_targets: int, intercept: bool, scaled: Tensor, shift: Tensor | float = 0.0
) -> System:
    """scaled: (T,) flags of the features to bring to variance 1 (divisor N). shift: (T,) what was taken from them."""
    ones, width = reduced[:, 0] / n_rows**0.5, reduced.shape[1] - 1 - n_targets
    mean = ones @ reduced[:, 1:] / n_rows**0.5
    rest = (reduced[:, 1:] / n_rows**0.5).addr_(ones, mean, alpha=-1)
    spread = torch.linalg.vector_norm(rest, dim=0)
    if (extreme := ~((spread > 1e-140) & (spread < 1e140))).any():  # Their squares vanished or overflowed.
        peak = rest[:, extreme].abs().amax(dim=0).clamp(min=1e-300)
        spread[extreme] = torch.linalg.vector_norm(rest[:, extreme] / peak, dim=0) * peak
    spread, size = spread[:width], mean[:width].abs()
    spread = torch.where(is_constant(spread, mean[:width], shift), size * (not intercept), spread)
    if not intercept:
        rest, mean = reduced[:, 1:] / n_rows**0.5, torch.zeros_like(mean)
    gain = torch.where(spread > 0, torch.where(scaled, 1 / spread, 1.0), 0.0)
    z, y = rest[:, :width].mul_(gain), rest[:, width:]
    return System(z, y, ones if intercept else None, n_rows, mean[:width], gain, mean[width:])


def squared_errors(reduced: Tensor, solutions: Tensor) -> Tensor:
    """Σ (y - prediction)² over the rows that were reduced. solutions: (P, 1 + T, K). Returns (P, K)."""
    count, width, n_targets = solutions.shape
    predicted = reduced[:, :width] @ solutions.permute(1, 0, 2).reshape(width, -1)
    return (predicted.view(len(reduced), count, n_targets) - reduced[:, None, -n_targets:]).square().sum(dim=0)
