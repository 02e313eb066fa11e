"""Binary and multinomial logistic regression, by Newton's method.

Minimises the mean cross-entropy + l2 Σw² + l1 Σ|w|. Parameters are a (K, T) matrix; with an intercept,
the first column of z is all ones and goes unpenalised.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

SOLVED, SEPARABLE, STALLED = range(3)
_DECREMENT = 1e-16  # Twice the predicted gain, below which the last step is taken unchecked.
_ITERATIONS = 300
_DENSE = 1500  # With more parameters than this, the Hessian is applied and never formed.
_CHEAP = 3e7  # A Hessian of fewer operations is renewed at every step.
_CHUNK = 2**20


class Point(NamedTuple):
    theta: Tensor
    value: float  # The whole objective.
    gradient: Tensor  # Of its smooth part.
    logits: Tensor  # (K, N)


class Logistic:
    """Solves for one pair of penalties after another, each from the last one's answer and curvature."""

    def __init__(self, z: Tensor, labels: Tensor, n_out: int, intercept: bool) -> None:
        self.z, self.labels, self.n_out, self.first = z, labels, n_out, int(intercept)
        classes = torch.arange(n_out, device=z.device)[:, None] if n_out > 1 else 1
        self.targets = (labels[None] == classes).to(z.dtype)  # (K, N)
        self.penalised = z.new_ones(n_out, z.shape[1])
        self.penalised[:, : self.first] = 0
        self.theta = torch.zeros_like(self.penalised)
        self._rows = [
            slice(at, at + step) for step in [max(256, _CHUNK // z.shape[1])] for at in range(0, len(z), step)
        ]
        self._curvature: tuple[Tensor, Tensor] | None = (
            None  # Flags of some parameters, and the loss's Hessian in them.
        )
        self._last: tuple[Tensor, float, Tensor, Tensor] | None = None

    def _chances(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.n_out == 1 else logits.softmax(dim=0)

    def _at(self, theta: Tensor, l1: float, l2: float) -> Point:
        if self._last is None or self._last[0] is not theta:
            logits, gradient = self.z.new_empty(self.targets.shape), torch.zeros_like(theta)
            for rows in self._rows:  # Each chunk is read twice while it is still in the cache.
                logits[:, rows] = own = theta @ self.z[rows].T
                gradient.addmm_(self._chances(own) - self.targets[:, rows], self.z[rows])
            if self.n_out == 1:
                losses = -torch.nn.functional.logsigmoid(logits * (2 * self.targets - 1))
            else:
                losses = -logits.log_softmax(dim=0).gather(0, self.labels[None])
            self._last = theta, float(losses.mean()), gradient / len(self.z), logits
        _, loss, gradient, logits = self._last
        w = theta * self.penalised
        return Point(theta, loss + float((l2 * w.square() + l1 * w.abs()).sum()), gradient + 2 * l2 * w, logits)

    def _hessian(self, logits: Tensor, free: Tensor) -> Tensor:
        """Of the mean loss, in the flagged parameters, class by class."""
        owner, column = free.nonzero().unbind(dim=1)
        hessian, chances = self.z.new_zeros(len(owner), len(owner)), self._chances(logits)
        edges = [0, *free.sum(dim=1).cumsum(dim=0).tolist()]
        step = max(256, _CHUNK // max(1, len(owner)))
        for at in range(0, len(self.z), step):
            rows = slice(at, at + step)
            z = self.z[rows] if self.n_out == 1 and len(owner) == self.z.shape[1] else self.z[rows][:, column]
            if self.n_out == 1:
                hessian.addmm_(z.T * (chances[:, rows] * (-logits[:, rows]).sigmoid()), z)
                continue
            weighted = z * chances[owner, rows].T
            hessian.addmm_(weighted.T, weighted, alpha=-1)
            for block in map(slice, edges, edges[1:]):
                hessian[block, block] += weighted[:, block].T @ z[:, block]
        return hessian / len(self.z)

    def _conjugate_step(self, point: Point, l2: float) -> Tensor:
        """The Newton step by preconditioned conjugate gradients."""
        p, n = self._chances(point.logits), len(self.z)
        diagonal = (
            sum((p * (1 - p))[:, r] @ self.z[r].square() for r in self._rows) / n + 2 * l2 * self.penalised + 1e-14
        )
        step, residual = torch.zeros_like(point.theta), -point.gradient
        direction = residual / diagonal
        size = start = float((residual * direction).sum())
        for _ in range(500):
            if size <= min(0.01, start**0.5) * start:
                break
            moved = direction @ self.z.T
            moved = moved * p * (1 - p) if self.n_out == 1 else p * (moved - (p * moved).sum(dim=0))
            bent = moved @ self.z / n + 2 * l2 * self.penalised * direction
            length = size / max(float((direction * bent).sum()), 1e-300)
            step, residual = step + length * direction, residual - length * bent
            size, before = float((residual.square() / diagonal).sum()), size
            direction = residual / diagonal + size / before * direction
        return step

    def _working_set(self, point: Point, l1: float) -> Tensor:
        """The intercepts, the support, and the zero weights that most want to move."""
        free = (point.theta != 0) | (self.penalised == 0)
        if l1 == 0 or free.numel() <= 200:
            return torch.ones_like(free)
        pull = point.gradient.abs().masked_fill(free, 0)
        bar = pull.flatten().topk(min(pull.numel(), max(20, int(free.sum())))).values[-1]
        return free | ((pull >= bar) & (pull > 0.9 * l1))

    def _step(self, point: Point, l1: float, l2: float, renew: bool) -> Tensor:
        """To the minimum of the quadratic model, plus the l1 penalty."""
        if l1 == 0 and point.theta.numel() > _DENSE:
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
        pull = -torch.linalg.solve_triangular(factor.T, gradient[order, None], upper=False)[:, 0]
        move = torch.zeros_like(theta)
        if l1 == 0:
            n_free = len(theta)
        elif n_free < len(theta):  # With the intercepts minimised out, the model is a lasso problem.
            from fa_torch.solvers.lasso import lasso_path

            w, corner = theta[order][n_free:], factor[n_free:, n_free:]
            arrays = [part.cpu().numpy() for part in (corner, corner @ w + pull[n_free:], w)]
            found, _ = lasso_path(arrays[0], arrays[1], np.array([2 * l1]), np.zeros(1), arrays[2])
            move[n_free:] = torch.from_numpy(found[0]).to(w) - w
        right = (pull - factor @ move)[:n_free, None]
        move[:n_free] = torch.linalg.solve_triangular(factor[:n_free, :n_free], right, upper=True)[:, 0]
        step[free] = move[order.argsort()]
        return step

    def _learn_curvature(self, old: Point, new: Point, l2: float) -> None:
        """Correct a Hessian that is costly to renew by what the last step showed (BFGS)."""
        if self._curvature is not None:
            free, hessian = self._curvature
            moved = (new.theta - old.theta)[free]
            change = (new.gradient - old.gradient)[free] - 2 * l2 * self.penalised[free] * moved
            bent = hessian @ moved
            if (gain := moved @ change) > 1e-20 and (modelled := moved @ bent) > 1e-20:
                hessian += torch.outer(change, change) / gain - torch.outer(bent, bent) / modelled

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
            step = self._step(point, l1, l2, renew or always_renew)
            shrinkage = (((point.theta + step).abs() - point.theta.abs()) * self.penalised).sum()
            decrement = -float((point.gradient * step).sum() + l1 * shrinkage)
            if unpenalised and self._margins(point.logits).min() > 0:
                return point.theta, SEPARABLE
            if unpenalised and decrement < 1e-9:  # A long step that helps some rows and harms none never ends.
                margins = self._margins(step @ self.z.T)
                if margins.max() > 0.5 and margins.min() > -1e-5 * margins.max():
                    return point.theta, SEPARABLE
            if decrement < _DECREMENT or (last <= decrement < 1e-13):
                self.theta = point.theta
                return point.theta + step, SOLVED
            length = 1.0
            while (
                not (new := self._at(point.theta + length * step, l1, l2)).value
                <= point.value + 1e-15 - 1e-4 * length * decrement
            ):
                if (length := length / 2) < 1e-12:
                    return point.theta, STALLED
            renew = length < 1 or decrement > 0.3 * last
            if not (renew or always_renew):
                self._learn_curvature(point, new, l2)
            point, last = new, decrement
        return point.theta, STALLED
