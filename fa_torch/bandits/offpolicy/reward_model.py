"""The cross-fitted reward model: a ridge regression for each arm, whose penalty the held-out rows choose."""

from dataclasses import replace

import numpy as np
import torch

from fa_torch import limits
from fa_torch.arrays import Array
from fa_torch.bandits.outliers import clip_isolated
from fa_torch.data.columns import Columns
from fa_torch.data.encoding import Encoder, batches
from fa_torch.devices import require_memory
from fa_torch.errors import UserError
from fa_torch.features.polynomial import all_terms, factors
from fa_torch.solvers.chunks import Chunks
from fa_torch.solvers.qr_reduction import System, reduce_rows
from fa_torch.solvers.ridge import Spectrum

PENALTIES = np.array([0.1, 10.0, 100.0, 1e3, 1e4, 1e12])  # On summed squared error. The last ignores the context.
_INTERCEPT_PENALTY = 1e-3  # An arm without training rows gets the mean of all rewards.


def design(columns: Columns, degree: int) -> Array:
    """(N, T): a constant, and then each term, centred. Only contexts decide it, never a reward."""
    rows = np.arange(len(columns))
    if degree == 0 or not columns.specs:
        return np.ones((len(rows), 1))
    columns = replace(columns, numbers=clip_isolated(columns.numbers))
    encoder = Encoder.fit(columns, rows)
    table = factors([(), *all_terms(encoder.width, degree)], encoder.width)
    if len(table) > limits.RIDGE_TERMS:
        raise UserError(
            f"model.degree: {degree} on {encoder.width:,} inputs gives {len(table):,} terms; the limit is "
            f"{limits.RIDGE_TERMS:,}. Lower it, or list columns under data.drop."
        )
    require_memory(24 * len(rows) * len(table), "The reward model", "Lower model.degree, or use data.drop.")
    x = np.empty((len(rows), len(table)))
    for batch in batches(rows, table.size):
        x[batch] = np.column_stack([encoder.transform(columns, batch), np.ones(len(batch))])[:, table].prod(axis=2)
    x[:, 1:] -= x[:, 1:].mean(axis=0)
    return x


def _add_rows(table: Array, rows: Array, values: Array) -> None:
    """table[rows] += values, several times faster."""
    whole_row = np.dtype((np.void, table.strides[0]))
    table.view(whole_row).put(rows, (table.take(rows, axis=0) + values).view(whole_row))


def fit_arm(x: Array, rewards: Array, folds: Array, own: Array, probabilities: Array, predictions: Array) -> None:
    """Add one arm's part to predictions, (3, N, P): the fields of `Predictions`, for every penalty.

    For each fold, minimise Σ (r - r̄ - w·x)² + penalty |slopes|² over the arm's rows, `own`, in the other folds.
    probabilities: (N,) the policy's probability of this arm.
    """
    sums = np.bincount(folds, rewards)
    for fold in range(len(sums)):
        held = folds == fold
        train, test, wanted = own[~held[own]], own[held[own]], np.flatnonzero(held & (probabilities > 0))
        average = (sums.sum() - sums[fold]) / (len(held) - np.count_nonzero(held))
        # The last row pulls the intercept towards the average. Centring then leaves a plain ridge for the slopes.
        rows, total = np.zeros((len(train) + 1, x.shape[1])), len(train) + _INTERCEPT_PENALTY
        rows[:-1, :-1], rows[:-1, -1] = x.take(train, axis=0)[:, 1:], rewards[train] - average
        means = rows.sum(axis=0) / total
        rows -= means
        rows[-1] *= _INTERCEPT_PENALTY**0.5
        asked, mass = x.take(wanted, axis=0)[:, 1:], probabilities.take(wanted)
        slopes, solved = _ridge_path(torch.from_numpy(rows), mass @ asked - mass.sum() * means[:-1])
        intercepts = average + means[-1] - means[:-1] @ slopes
        predictions[0, test] = intercepts + x.take(test, axis=0)[:, 1:] @ slopes
        _add_rows(predictions[1], wanted, mass[:, None] * (intercepts + asked @ slopes))
        _add_rows(predictions[2], train, mass.sum() / total + rows[:-1, :-1] @ solved)


def _ridge_path(rows: torch.Tensor, query: Array) -> tuple[Array, Array]:
    """rows: [X, y], centred. Returns the slopes, and (X'X + penalty)⁻¹ query, with a column for each penalty."""
    reduced = reduce_rows(Chunks.of(len(rows), rows.shape[1], rows.__getitem__, rows.device), penalised=True)
    z, y, zeros = reduced[:, :-1], reduced[:, -1:], rows.new_zeros(rows.shape[1])
    spectrum = Spectrum(System(z, y, None, len(rows), mean=zeros[1:], gain=zeros[1:] + 1, y_mean=zeros[:1]), True)
    v, eigenvalues = spectrum.v.numpy(), spectrum.s.numpy()[:, None] ** 2
    slopes = spectrum.ridge_path(torch.from_numpy(PENALTIES)).numpy()[..., 0].T
    return slopes, v @ ((v.T @ query)[:, None] / (eigenvalues + PENALTIES))
