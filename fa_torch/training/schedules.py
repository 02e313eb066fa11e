"""Step sizes, computed ahead for a run of steps."""

from collections.abc import Sequence

import numpy as np

from fa_torch.arrays import Array
from fa_torch.config.fit import FitConfig


class Schedules:
    def __init__(self, fits: Sequence[FitConfig], horizon: Array) -> None:
        """horizon: (M,) the steps that each member would take in all."""
        self._lr = np.array([fit.lr for fit in fits])[:, None]
        self._stage = np.array([fit.stage_steps for fit in fits])[:, None]
        self._horizon = np.maximum(horizon, 1)[:, None]
        names = np.array([fit.schedule for fit in fits])
        self._users = {name: names == name for name in {fit.schedule for fit in fits} - {"constant"}}

    def at(self, step: Array) -> Array:
        """The step size at each member's own step numbers, which count from 0. (M, S) -> (M, S)."""
        lr = np.repeat(self._lr, step.shape[1], axis=1)
        for name, users in self._users.items():
            i = step[users]
            if name == "cosine":
                lr[users] *= (1 + np.cos(np.pi * i / self._horizon[users])) / 2
            elif name == "inverse":
                lr[users] /= i + 1
            else:  # Stage k has 2^k T steps, so it starts at step (2^k - 1) T.
                lr[users] /= 2.0 ** np.floor(np.log2(i // self._stage[users] + 1))
        return lr
