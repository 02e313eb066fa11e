"""The roots of each fold's rows, from one pass over the table where folds differ only by scaling."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fa_torch.arrays import Array
from fa_torch.data.encoding import Encoder, gather
from fa_torch.data.splits import NON_TEST
from fa_torch.solvers import qr_reduction
from fa_torch.solvers.chunks import Chunks
from fa_torch.supervised.problem import Features, Job

_MOST_SHARED_PARTS = 50


class Factors:
    def __init__(self, device: torch.device, penalised: bool) -> None:
        """penalised: no fit is plain least squares, which always goes by QR."""
        self.device, self._penalised = device, penalised
        self._shifts: dict[int, Array] = {}
        self._key: Hashable = None
        self._roots: dict[Hashable, Tensor] = {}

    def _shares(self, job: Job) -> bool:
        """Whether this fold's features are the raw numbers, give or take a shift and a scale."""
        splits, config = job.problem.splits, job.config
        if config.model.name != "linear" or config.data.transform != "none":
            return False
        gaps = splits.part[job.problem.incomplete]
        read = splits.trains_on(job.fold, gaps) | ((gaps == splits.valid_part(job.fold)) & (job.fold >= 0))
        return not read.any()

    def features(self, job: Job) -> Features:
        problem, config = job.problem, job.config
        if not self._shares(job):
            # With an intercept, shifting a linear model's inputs changes only how many digits survive.
            return problem.features(config, job.fold, centred=config.model.name == "linear")
        if id(problem) not in self._shifts:
            sample = gather(
                problem.data.inputs.numbers, problem.splits.train(NON_TEST)[:: max(1, len(problem.data) // 31)]
            )
            self._shifts[id(problem)] = np.nan_to_num(np.sort(sample, axis=0)[(len(sample) - 1) // 2])
        shift = self._shifts[id(problem)] * config.model.intercept
        return Features(Encoder(shift, shift, np.ones_like(shift), problem.levels(config, job.fold)), None)

    def with_means(self, job: Job, means: Array) -> Features:
        """The features of a saved model, which fill an empty cell with its column's training mean."""
        features = self.features(job)
        if not self._shares(job):
            return features
        encoder = features.encoder
        return Features(replace(encoder, fill=encoder.centre + means[: len(encoder.fill)]), None)

    def y_shift(self, job: Job) -> Array:
        return np.where(job.config.model.intercept, job.problem.y_centre, 0.0)

    def chunks(self, job: Job, rows: Array) -> Chunks:
        """[1, features, targets - shift], on the device."""
        data, features, shift = job.problem.data, self.features(job), self.y_shift(job)
        width = 1 + features.width + data.y.shape[1]
        plain = self._shares(job) and not features.encoder.levels  # Nothing to impute, scale or encode.

        def make(piece: slice) -> Tensor:
            some = rows[piece]
            chunk = np.empty((len(some), width), order="F")
            chunk[:, 0], chunk[:, 1 + features.width :] = 1, data.y[some] - shift
            if plain:
                np.subtract(
                    gather(data.inputs.numbers, some), features.encoder.centre, out=chunk[:, 1 : 1 + features.width]
                )
            else:
                chunk[:, 1 : 1 + features.width] = features.of(data.inputs, some)
            return torch.from_numpy(chunk).to(self.device)

        return Chunks.of(len(rows), width, make, self.device, data.n_out)

    def _root(self, job: Job, name: Hashable, rows: Array) -> Tensor:
        """Remembered for as long as the features stay the same."""
        features = self.features(job)
        if self._shares(job):
            key: Hashable = id(job.problem), features.encoder.levels, job.config.model.intercept
        else:
            key = id(features.encoder), id(features.terms)
        if key != self._key:
            self._key, self._roots = key, {}
        if name not in self._roots:
            # One-hot columns add up to the constant, which makes a Gram matrix singular.
            by_gram = self._penalised and not features.encoder.levels
            self._roots[name] = qr_reduction.reduce_rows(self.chunks(job, rows), by_gram)
        return self._roots[name]

    def _by_parts(self, job: Job) -> bool:
        splits = job.problem.splits
        tall = qr_reduction.is_tall(splits.longest, job.problem.width(job.config, job.fold) + 2)
        return self._shares(job) and 0 < splits.n_folds <= _MOST_SHARED_PARTS and tall

    def valid_root(self, job: Job) -> Tensor:
        return self._root(job, job.problem.splits.valid_part(job.fold), job.problem.splits.valid(job.fold))

    def system(self, job: Job) -> tuple[qr_reduction.System, Tensor]:
        """The fold's training rows, standardised on themselves alone, and their root."""
        splits, config = job.problem.splits, job.config
        train = splits.train(job.fold)
        if self._by_parts(job):
            parts = np.flatnonzero(np.bincount(splits.part[train] + 1)) - 1
            root = qr_reduction.combine(
                [self._root(job, int(part), np.flatnonzero(splits.part == part)) for part in parts]
            )
        else:
            self._roots = {name: root for name, root in self._roots.items() if name == ("train", NON_TEST)}
            root = self._root(job, ("train", job.fold), train)
        features, n_targets = self.features(job), job.problem.data.y.shape[1]
        scaled = torch.as_tensor(~features.one_hot & config.data.standardize, device=self.device)
        shift = root.new_zeros(features.width)
        if self._shares(job):  # Otherwise the encoder has found the constant inputs already.
            shift[: len(features.encoder.centre)] = torch.from_numpy(features.encoder.centre)
        return qr_reduction.standardise(root, len(train), n_targets, config.model.intercept, scaled, shift), root
