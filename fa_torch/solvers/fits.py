"""Fit many penalties to one standardised system, by whichever solver each pair needs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fa_torch.arrays import Array
from fa_torch.jit.threads import one_core, parallel_map
from fa_torch.solvers.chunks import Chunks, is_small, product
from fa_torch.solvers.logistic import SEPARABLE, SOLVED, STALLED, Logistic
from fa_torch.solvers.qr_reduction import System
from fa_torch.solvers.ridge import Spectrum

_ABSENT_LOGIT = -30.0  # Of a class that the training rows lack, whose best intercept is minus infinity.
FAILURES = {
    SEPARABLE: "The classes are separable, wholly or in part, so without a penalty the weights grow without "
    "bound. Give fit.l2 a positive value, or leave it out.",
    STALLED: "The solver did not converge. Raise fit.l1 or fit.l2, or standardise the inputs.",
}


class Fits(NamedTuple):
    solutions: Tensor  # (P, 1 + T, K): the intercept, then a weight for each feature.
    status: Array  # (P,) SOLVED, or a key of FAILURES.
    rank: Array  # (P,) of the centred features, or NaN where the solver does not find it.
    spectra: Sequence[tuple[Spectrum, Array]] = ()  # Those that were used, with the penalties that each served.


def fit_regression(system: System, l1: Array, l2: Array) -> Fits:
    w = system.z.new_zeros(len(l1), system.z.shape[1], system.y.shape[1])
    status, rank = np.full(len(l1), SOLVED), np.full(len(l1), np.nan)
    smooth = np.flatnonzero(l1 == 0)
    spectra = [(spectrum, smooth[some]) for spectrum, some in _spectra(system, l2[smooth])] if len(smooth) else []
    for spectrum, places in spectra:
        w[places], rank[places] = spectrum.ridge_path(torch.from_numpy(l2[places]).to(w)), spectrum.rank
    if len(sparse := np.flatnonzero(l1 > 0)):
        from fa_torch.solvers.lasso import lasso_path  # Only a lasso waits for Numba to load.

        z = np.ascontiguousarray(system.z.T.cpu().numpy()).T
        paths = parallel_map(lambda y: lasso_path(z, y, l1[sparse], l2[sparse]), system.y.T.cpu().numpy())
        w[sparse] = torch.from_numpy(np.stack([weights for weights, _ in paths], axis=-1)).to(w)
        status[sparse] = np.where(np.all([converged for _, converged in paths], axis=0), SOLVED, STALLED)
    return Fits(system.on_features(w, system.y_mean), status, rank, spectra)


def _spectra(system: System, l2: Array) -> Iterator[tuple[Spectrum, Array]]:
    """A decomposition with the places of the penalties that it serves. Mostly one serves all."""
    spectrum = Spectrum(system, penalised=bool(l2.all()))
    if spectrum.only_unpenalised and l2.any():
        yield spectrum, np.flatnonzero(l2 == 0)
        yield Spectrum(system, penalised=True), np.flatnonzero(l2 > 0)
    else:
        yield spectrum, np.arange(len(l2))


def _design(system: System, chunks: Chunks, spectrum: Spectrum | None) -> Chunks:
    """The training rows in the system's coordinates, or else in the spectrum's, after a column of ones."""
    first = int(system.ones is not None)
    if spectrum and len(system.z) == system.n_rows:  # The rows were not reduced.
        rotated = torch.nn.functional.pad(spectrum.u * spectrum.s * system.n_rows**0.5, (first, 0), value=1.0)
        return Chunks.of(len(rotated), rotated.shape[1], rotated.__getitem__, rotated.device)
    basis = spectrum.v if spectrum else None

    def change(chunk: Tensor) -> Tensor:
        z = chunk[:, 1 : 1 + len(system.mean)].sub_(system.mean).mul_(system.gain)
        return torch.cat([chunk[:, :first].T, (z if basis is None else product(z, basis)).T]).T

    return chunks.kept(change)


def fit_classes(system: System, chunks: Chunks, labels: Tensor, n_out: int, l1: Array, l2: Array) -> Fits:
    """chunks: the rows that the system reduces. labels: (N,) classes, of which two may share one output."""
    intercept = system.ones is not None
    w, bias = system.z.new_zeros(len(l1), system.z.shape[1], n_out), system.z.new_zeros(len(l1), n_out)
    status, rank = np.full(len(l1), SOLVED), np.full(len(l1), np.nan)
    present = torch.arange(n_out, device=labels.device)
    if intercept and n_out > 1:
        present, labels = labels.unique(return_inverse=True)
        bias += _ABSENT_LOGIT
    if intercept and (labels == labels[0]).all():
        bias[:, present] = _ABSENT_LOGIT * (1 - 2 * int(labels[0])) if n_out == 1 else 0.0
        return Fits(system.on_features(w, bias), status, rank)
    for smooth in (True, False):
        if not len(places := np.flatnonzero((l1 == 0) == smooth)):
            continue
        # Without l1 the answer lies in the span of the rows, where the problem is small and has full rank.
        spectrum = Spectrum(system, penalised=True) if smooth else None
        rotated = spectrum if spectrum and (spectrum.rank < system.z.shape[1] or n_out > 1) else None
        design, places = _design(system, chunks, rotated), places[np.lexsort((-l1[places], -l2[places]))]
        solver = Logistic(design, labels, len(present), intercept)
        with one_core(is_small(len(design), design.width, n_out)):
            solved, status[places] = zip(*(solver.solve(float(l1[p]), float(l2[p])) for p in places), strict=True)
        theta = torch.stack(solved)  # (P, K, T)
        if n_out > 1:  # Adding one number to every class changes nothing, so centre what no penalty fixes.
            unconstrained = theta[:, :, : None if smooth else int(intercept)]
            unconstrained -= unconstrained.mean(dim=1, keepdim=True)
        found = theta[:, :, int(intercept) :]
        if rotated:
            found = rotated.weights(found.flatten(0, 1).T).T.unflatten(0, found.shape[:2])
        for place, weights, first in zip(places, found, theta, strict=True):
            w[place][:, present], bias[place, present] = weights.T, first[:, 0] if intercept else 0.0
        rank[places] = spectrum.rank if spectrum else np.nan
    return Fits(system.on_features(w, bias), status, rank)
