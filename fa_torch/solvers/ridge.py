"""Least squares and ridge, for any number of penalties from one singular value decomposition."""

from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from fa_torch.solvers.chunks import Chunks, R, eigh, product
from fa_torch.solvers.qr_reduction import System

_KERNEL_CONDITION = 1e5


def _wide_svd(system: System) -> tuple[Tensor, Tensor] | None:
    """u and s from the small matrix z z', if that is well conditioned."""
    kernel = product(system.z, system.z.T)
    if system.ones is not None:  # Centring leaves one null direction. Make its eigenvalue the largest, and drop that.
        kernel.addr_(system.ones, system.ones, alpha=2 * float(torch.linalg.matrix_norm(kernel)))
    squares, u = eigh(kernel)
    if system.ones is not None:
        squares, u = squares[:-1], u[:, :-1]
    if len(squares) == 0 or not squares[0] * _KERNEL_CONDITION > squares[-1]:
        return None
    return u, squares.sqrt()


class Spectrum:
    """z = u diag(s) v', without the directions that are zero to rounding."""

    def __init__(self, system: System, penalised: bool) -> None:
        self.system, z = system, system.z
        self.only_unpenalised = False  # The columns were rescaled, which only plain least squares ignores.
        if z.shape[1] > 2 * len(z) and (found := _wide_svd(system)):
            self.u, self.s = found
            return
        # Columns of very different sizes must not hide one another, so judge the rank with all at size 1.
        size = torch.linalg.vector_norm(z, dim=0)
        uneven = len(size[size > 0]) > 0 and size.max() > 1e3 * size[size > 0].min()
        balance = 1 / size.masked_fill(size == 0, 1) if uneven else None
        u, s, vh = torch.linalg.svd(z if balance is None else z * balance, full_matrices=False)
        rank = int((s > s[:1] * max(system.n_rows, z.shape[1], 16) * torch.finfo(z.dtype).eps).sum())
        rank = min(rank, system.n_rows - (system.ones is not None))
        if balance is not None and (penalised or rank < int((size > 0).sum())):
            order = size.argsort(descending=True)  # Large columns first keeps the small ones' digits.
            q, r = torch.linalg.qr(z[:, order])
            vh, s, u = (part.mT if part.ndim == 2 else part for part in torch.linalg.svd(r.T, full_matrices=False))
            u, vh, balance = q @ u, vh[:, order.argsort()], None
        self.u, self.s, self.only_unpenalised = u[:, :rank], s[:rank], balance is not None
        self.__dict__["v"] = vh[:rank].T if balance is None else vh[:rank].T * balance[:, None]

    @property
    def rank(self) -> int:
        return len(self.s)

    @cached_property
    def v(self) -> Tensor:
        """(T, rank), with z v = u diag(s)."""
        return product(self.system.z.T, self.u / self.s)

    def ridge_path(self, penalty: Tensor) -> Tensor:
        """Minimise |y - z w|² + penalty |w|² for each penalty, with least norm at 0. (P,) -> (P, T, K)."""
        gain = self.s / (self.s.square() + penalty[:, None])
        scores = gain.T[:, :, None] * (self.u.T @ self.system.y)[:, None]  # (rank, P, K)
        return self.weights(scores.flatten(1)).reshape(self.system.z.shape[1], *scores.shape[1:]).transpose(0, 1)

    def weights(self, scores: Tensor) -> Tensor:
        """v @ scores, without forming the v of a wide problem. (rank, n) -> (T, n)."""
        return self.v @ scores if "v" in self.__dict__ else product(self.system.z.T, product(self.u / self.s, scores))

    def left_out(self, penalty: Tensor, chunks: Chunks, use: Callable[[Tensor, Tensor], R]) -> Iterator[R]:
        """Leave-one-out without refitting. chunks: the rows that the system reduces.

        For each chunk, `use` gets the residual of each row under the fit to all the others, (P, K, n),
        and over the chunk's rows the sum of those fits' squared errors on their own N - 1 rows, (P, K).
        """
        system, n, intercept = self.system, self.system.n_rows, self.system.ones is not None
        squares = self.s.square()[:, None]
        ridge = penalty * (n - 1) / n  # Each refit averages its loss over N - 1 rows.
        rest = ridge / (squares + ridge)  # (rank, P): the share of each direction that is not fitted.
        scores = self.u.T @ system.y * n**0.5  # (rank, K)
        total = n * (system.y - self.u @ scores / n**0.5).square().sum(dim=0) + rest.square().T @ scores.square()
        count, n_out = len(penalty), scores.shape[1]
        # With H the hat matrix and e the residuals, u maps these to the fit, e and He; u² to 1 - diag H and H².
        by_u = torch.cat([scores[:, None], *(r[:, :, None] * scores[:, None] for r in (rest, (1 - rest) * rest))], 1)
        by_share = torch.cat([torch.ones_like(squares), rest, rest * (2 - rest)], dim=1)
        basis, noise = None, 50 * torch.finfo(scores.dtype).eps
        if len(system.z) < n:
            basis = self.v * system.gain[:, None] / (self.s * n**0.5)
            basis = torch.cat([-system.mean[None] @ basis, basis])
            noise *= float(self.s.max() / self.s.min()) if self.rank else 1

        def work(chunk: Tensor, rows: slice) -> R:
            u = self.u[rows] if basis is None else product(chunk[:, : len(basis)], basis)
            shares = u.square()
            mapped = product(by_u.flatten(1).T, u.T).view(-1, n_out, len(u))  # Rows run along the last axis.
            spread = product(by_share.T, shares.T)[:, None]
            # What the intercept and all directions together leave of each row: 0 at leverage 1.
            outside = 1 - intercept / n - spread[0]
            alone = (outside <= noise) | (self.rank + intercept == n)
            base = (chunk[:, -n_out:].T - system.y_mean[:, None] - mapped[0]).masked_fill(alone, 0)
            free, unfitted = spread[1:].add_(outside.masked_fill(alone, 0)).split(count)
            residual = mapped[1 : 1 + count].add_(base).div_(free)
            if alone.any():  # At penalty 0 that is 0/0, whose limit is the refit of least norm.
                residual = torch.where(free == 0, (u @ (scores / squares) / (shares @ (1 / squares))).T, residual)
            change = mapped[1 + count :].addcmul_(residual, unfitted, value=-0.5).mul_(residual)
            return use(residual, len(u) * total + 2 * change.sum(dim=2))

        return chunks.map(work)
