"""Binary and multinomial logistic regression, by Newton's method.

Minimises the mean cross-entropy + l2 Σw² + l1 Σ|w|. Parameters are a (K, T) matrix; with an intercept,
the first column of z is all ones and goes unpenalised.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fa_torch.solvers.chunks import Chunks, product

SOLVED, SEPARABLE, STALLED = range(3)
_DECREMENT = 1e-15  # Twice the predicted gain, below which the last step is taken unchecked.
_ITERATIONS = 300
_DENSE = 1500  # With more parameters than this, the Hessian is applied and never formed.
_FEW = 150  # With fewer, it is always formed.
_CHEAP = 3e7  # A Hessian of fewer operations is renewed at every step.


class Iterate(NamedTuple):
    theta: Tensor
    value: float  # The whole objective.
    gradient: Tensor  # Of its smooth part.
    parts: tuple[Tensor, ...]  # Each chunk's logits.

    @property
    def logits(self) -> Tensor:
        """(K, N)."""
        return torch.cat(self.parts, dim=1)


class Logistic:
    """Solves for one pair of penalties after another, each from the last one's answer and curvature."""

    def __init__(self, z: Chunks, labels: Tensor, n_out: int, intercept: bool) -> None:
        self.z, self.labels, self.n_out = z, labels, n_out
        classes = torch.arange(n_out, device=z.device)[:, None] if n_out > 1 else 1
        self.targets = (labels[None] == classes).double()  # (K, N)
        self.penalised = self.targets.new_ones(n_out, z.width)
        self.penalised[:, : int(intercept)] = 0
        self.theta = torch.zeros_like(self.penalised)
        self._conjugate = self.theta.numel() > _DENSE or (self.theta.numel() > _FEW and n_out > 1)
        self._curvature: tuple[Tensor, Tensor] | None = None  # Flags of parameters, and the loss's Hessian in them.
        self._last: tuple[Tensor, float, Tensor, tuple[Tensor, ...]] | None = None

    def _probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.n_out == 1 else logits.softmax(dim=0)

    def _logits(self, theta: Tensor) -> Tensor:
        return torch.cat(list(self.z.map(lambda z, _: product(theta, z.T))), dim=1)

    def _at(self, theta: Tensor, l1: float, l2: float) -> Iterate:
        def work(z: Tensor, rows: slice) -> tuple[Tensor, Tensor, Tensor]:  # Reads z twice while it is cached.
            logits, targets = product(theta, z.T), self.targets[:, rows]
            if self.n_out == 1:
                loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
            else:
                loss = -logits.log_softmax(dim=0).gather(0, self.labels[None, rows]).sum()
            return logits, loss, product(self._probabilities(logits).sub_(targets), z)

        if self._last is None or self._last[0] is not theta:
            parts, losses, gradients = zip(*self.z.map(work), strict=True)
            mean = torch.stack(gradients).sum(dim=0) / len(self.z)
            self._last = theta, float(sum(losses)) / len(self.z), mean, parts
        _, loss, gradient, logits = self._last
        w = theta * self.penalised
        return Iterate(theta, loss + float((l2 * w.square() + l1 * w.abs()).sum()), gradient + 2 * l2 * w, logits)

    def _hessian(self, logits: Tensor, free: Tensor) -> Tensor:
        """Of the mean loss, in the flagged parameters, class by class."""
        owner, column = free.nonzero().unbind(dim=1)
        probabilities, edges = self._probabilities(logits), [0, *free.sum(dim=1).cumsum(dim=0).tolist()]

        def work(z: Tensor, rows: slice) -> Tensor:
            columns = z.T if self.n_out == 1 and len(owner) == z.shape[1] else z.T[column]
            if self.n_out == 1:
                weighted = columns * (probabilities[:, rows] * (-logits[:, rows]).sigmoid()).sqrt()
                return product(weighted, weighted.T)
            weighted = columns * probabilities[owner, rows]
            hessian = product(weighted, weighted.T).neg_()
            for block in map(slice, edges, edges[1:]):
                hessian[block, block] += product(weighted[block], columns[block].T)
            return hessian

        return replace(self.z, width=max(1, len(owner))).sum(work) / len(self.z)

    def _conjugate_step(self, point: Iterate, l2: float) -> Tensor:
        """The Newton step by preconditioned conjugate gradients."""
        probabilities, ridge = self._probabilities(point.logits), 2 * l2 * self.penalised

        def hessian_times(direction: Tensor, z: Tensor, rows: slice) -> Tensor:
            p, moved = probabilities[:, rows], product(direction, z.T)
            return product(moved * p * (1 - p) if self.n_out == 1 else p * (moved - (p * moved).sum(dim=0)), z)

        spread = probabilities * (1 - probabilities)
        diagonal = self.z.sum(lambda z, rows: product(spread[:, rows], z.square())) / len(self.z) + ridge + 1e-14
        step, residual = torch.zeros_like(point.theta), -point.gradient
        direction = residual / diagonal
        size = start = float((residual * direction).sum())
        for count in range(500):
            if count > step.numel() / 10 and step.numel() <= _DENSE:
                self._conjugate = False  # A Hessian would have cost less, and can be used again.
                break
            if size <= max(min(0.03, start**0.5) * start, _DECREMENT / 10 * (count > 0)):
                break
            curved = self.z.sum(partial(hessian_times, direction)) / len(self.z) + ridge * direction
            length = size / max(float((direction * curved).sum()), 1e-300)
            step, residual = step + length * direction, residual - length * curved
            size, before = float((residual.square() / diagonal).sum()), size
            direction = residual / diagonal + size / before * direction
        return step

    def _working_set(self, point: Iterate, l1: float) -> Tensor:
        """The intercepts, the support, and the zero weights with the largest gradients."""
        free = (point.theta != 0) | (self.penalised == 0)
        if l1 == 0 or free.numel() <= 200:
            return torch.ones_like(free)
        descent = point.gradient.abs().masked_fill(free, 0)
        cutoff = descent.flatten().topk(min(descent.numel(), max(20, int(free.sum())))).values[-1]
        return free | ((descent >= cutoff) & (descent > 0.9 * l1))

    def _step(self, point: Iterate, l1: float, l2: float, renew: bool) -> Tensor:
        """To the minimum of the quadratic model, plus the l1 penalty."""
        if l1 == 0 and self._conjugate:
            return self._conjugate_step(point, l2)
        free, step = self._working_set(point, l1), torch.zeros_like(point.theta)
        if renew or self._curvature is None or (free & ~self._curvature[0]).any():
            self._curvature = free, self._hessian(point.logits, free)
        free, hessian = self._curvature
        if not free.any():
            return step
        penalised, theta, gradient = self.penalised[free], point.theta[free], point.gradient[free]
        order, n_free = penalised.argsort(stable=True), int((penalised == 0).sum())  # Intercepts first.
        matrix = (hessian + torch.diag(2 * l2 * penalised))[order][:, order]
        for jitter in (1e-12, 1e-8, 1e-4, 1.0):  # Softmax leaves one direction flat for each feature.
            factor, failed = torch.linalg.cholesky_ex(
                matrix + torch.diag(jitter * (matrix.diagonal() + 1e-6)), upper=True
            )
            if not failed:
                break
        descent = -torch.linalg.solve_triangular(factor.T, gradient[order, None], upper=False)[:, 0]
        move = torch.zeros_like(theta)
        if l1 == 0:
            n_free = len(theta)
        elif n_free < len(theta):  # With the intercepts minimised out, the model is a lasso problem.
            from fa_torch.solvers.lasso import lasso_path

            w, corner = theta[order][n_free:], factor[n_free:, n_free:]
            arrays = [part.cpu().numpy() for part in (corner, corner @ w + descent[n_free:], w)]
            found, _ = lasso_path(arrays[0], arrays[1], np.array([2 * l1]), np.zeros(1), arrays[2])
            move[n_free:] = torch.from_numpy(found[0]).to(w) - w
        right = (descent - factor @ move)[:n_free, None]
        move[:n_free] = torch.linalg.solve_triangular(factor[:n_free, :n_free], right, upper=True)[:, 0]
        step[free] = move[order.argsort()]
        return step

    def _bfgs_update(self, old: Iterate, new: Iterate, l2: float) -> None:
        """Correct a Hessian that is costly to renew by what the last step showed (BFGS)."""
        if self._curvature is not None:
            free, hessian = self._curvature
            moved = (new.theta - old.theta)[free]
            change = (new.gradient - old.gradient)[free] - 2 * l2 * self.penalised[free] * moved
            curved = hessian @ moved
            if (gain := moved @ change) > 1e-20 and (modelled := moved @ curved) > 1e-20:
                hessian += torch.outer(change, change) / gain - torch.outer(curved, curved) / modelled

    def _margins(self, logits: Tensor) -> Tensor:
        """How far each row's own class leads each other class."""
        if self.n_out == 1:
            return logits * (2 * self.targets - 1)
        return (logits.gather(0, self.labels[None]) - logits)[self.targets == 0]

    def solve(self, l1: float, l2: float) -> tuple[Tensor, int]:
        """The parameters, and SOLVED, SEPARABLE or STALLED."""
        unpenalised = l1 == l2 == 0
        always_renew = unpenalised or len(self.z) * self.theta.numel() ** 2 < _CHEAP
        point, last, renew = self._at(self.theta, l1, l2), np.inf, False
        for _ in range(_ITERATIONS):
            self._conjugate &= not unpenalised or self.theta.numel() > _DENSE  # Its tests need true Newton steps.
            step = self._step(point, l1, l2, renew or always_renew)
            shrinkage = (((point.theta + step).abs() - point.theta.abs()) * self.penalised).sum()
            decrement = -float((point.gradient * step).sum() + l1 * shrinkage)
            if unpenalised and self._margins(point.logits).min() > 0:
                return point.theta, SEPARABLE
            if unpenalised and decrement < 1e-9:  # Along a step that lowers no margin, the loss falls forever.
                margins = self._margins(self._logits(step))
                if margins.max() > 0.5 and margins.min() > -1e-5 * margins.max():
                    return point.theta, SEPARABLE
            if decrement < _DECREMENT or (last <= decrement < 1e-13):
                self.theta = point.theta
                return point.theta + step, SOLVED
            length = 1.0
            while (
                not (new := self._at(point.theta + length * step, l1, l2)).value
                <= point.value + 1e-14 - 1e-4 * length * decrement
            ):
                if (length := length / 2) < 1e-12:
                    return point.theta, STALLED
            renew = length < 1 or decrement > 0.3 * last
            if not (renew or always_renew):
                self._bfgs_update(point, new, l2)
            point, last = new, decrement
        return point.theta, STALLED
