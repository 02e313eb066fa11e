"""A fold's design matrix and its QR reduction. Folds that differ only by scaling share one pass over the table."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from fa_torch.arrays import Array
from fa_torch.data.encoding import Encoder, gather
from fa_torch.data.splits import NON_TEST
from fa_torch.solvers import qr_reduction
from fa_torch.solvers.chunks import Chunks
from fa_torch.supervised.prepared import Features, FitSpec

_MOST_SHARED_PARTS = 50


@dataclass
class ReductionCache:
    """The reductions of some sets of rows, for as long as the features stay the same."""

    device: torch.device
    penalised: bool  # No fit is plain least squares, which always goes by QR.
    features_key: Hashable = None
    by_rows: dict[Hashable, Tensor] = field(default_factory=dict)


class FoldDesign:
    """The matrix [1, features, targets - y_shift]."""

    def __init__(self, spec: FitSpec, cache: ReductionCache) -> None:
        self._spec, self._cache = spec, cache
        prepared, config, _, fold = spec
        parts = spec.splits.part[prepared.incomplete]
        imputes = spec.splits.trains_on(fold, parts) | ((parts == spec.splits.valid_part(fold)) & (fold >= 0))
        # Raw features are the table's numbers less a shift that all folds share. They are scaled after the reduction.
        self._raw = config.model.name == "linear" and config.data.transform == "none" and not imputes.any()
        if self._raw:
            shift, levels = prepared.x_centre * config.model.intercept, prepared.levels(config, fold)
            encoder = Encoder(shift, shift, np.ones_like(shift), levels)
            self._features = spec.features if spec.data.tensors else Features(encoder, None)
            self._key: Hashable = id(prepared), levels, config.model.intercept
        else:  # With an intercept, shifting a linear model's inputs changes only how many digits survive.
            self._features = prepared.features(config, fold, centred=config.model.name == "linear")
            self._key = id(self._features.encoder), id(self._features.terms)
        self.y_shift = prepared.y_centre if config.model.intercept and prepared.y_centre is not None else 0.0

    def saved_features(self, means: Array) -> Features:
        """Those of a saved model, which fill an empty cell with its column's training mean."""
        encoder = self._features.encoder
        fill = encoder.centre + means[: len(encoder.fill)] if self._raw else encoder.fill
        return Features(replace(encoder, fill=fill), self._features.terms)

    def chunks(self, rows: Array) -> Chunks:
        data, features, end = self._spec.data, self._features, 1 + self._features.width

        def make(piece: slice) -> Tensor:
            some = rows[piece]
            chunk = np.empty((len(some), end + data.y.shape[1]), order="F")
            chunk[:, 0], chunk[:, end:] = 1, data.y[some] - self.y_shift
            if self._raw and not features.encoder.levels:  # Nothing to impute, scale or encode.
                np.subtract(gather(data.inputs.numbers, some), features.encoder.centre, out=chunk[:, 1:end])
            else:
                chunk[:, 1:end] = features.of(data.inputs, some)
            return torch.from_numpy(chunk).to(self._cache.device)

        return Chunks.of(len(rows), end + data.y.shape[1], make, self._cache.device, data.n_out)

    def _reduced(self, name: Hashable, rows: Array) -> Tensor:
        cache = self._cache
        if cache.features_key != self._key:
            cache.features_key, cache.by_rows = self._key, {}
        if name not in cache.by_rows:
            # One-hot columns add up to the constant, which makes a Gram matrix singular.
            by_gram = cache.penalised and not self._features.encoder.levels
            cache.by_rows[name] = qr_reduction.reduce_rows(self.chunks(rows), by_gram)
        return cache.by_rows[name]

    def reduced_valid_rows(self) -> Tensor:
        return self._reduced(self._spec.splits.valid_part(self._spec.fold), self._spec.splits.valid(self._spec.fold))

    def system(self) -> tuple[qr_reduction.System, Tensor]:
        """The fold's training rows, standardised on themselves alone, and their reduction."""
        spec, splits, features, cache = self._spec, self._spec.splits, self._features, self._cache
        train, tall = splits.train(spec.fold), qr_reduction.is_tall(splits.longest, features.width + 2)
        if self._raw and 0 < splits.n_folds <= _MOST_SHARED_PARTS and tall:
            parts = (np.flatnonzero(np.bincount(splits.part[train] + 1)) - 1).tolist()
            reduced = qr_reduction.combine([self._reduced(part, np.flatnonzero(splits.part == part)) for part in parts])
        else:
            cache.by_rows = {name: kept for name, kept in cache.by_rows.items() if name == ("train", NON_TEST)}
            reduced = self._reduced(("train", spec.fold), train)
        scaled = torch.as_tensor(~features.one_hot & spec.config.data.scales_inputs, device=cache.device)
        shift = reduced.new_zeros(features.width)
        if self._raw:  # Otherwise the encoder has found the constant inputs already.
            shift[: len(features.encoder.centre)] = torch.from_numpy(features.encoder.centre)
        n_targets, intercept = spec.data.y.shape[1], spec.config.model.intercept
        return qr_reduction.standardise(reduced, len(train), n_targets, intercept, scaled, shift), reduced
