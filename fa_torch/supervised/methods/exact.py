"""Members that an exact solver fits. Folds, degrees and penalties share their factorisations."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fa_torch.arrays import Array, State
from fa_torch.config.supervised import SupervisedConfig
from fa_torch.data.splits import NON_TEST
from fa_torch.devices import choose_device, exact_fit_work, require_memory
from fa_torch.errors import UserError
from fa_torch.jit.threads import one_core
from fa_torch.solvers.chunks import Chunks, is_small, product
from fa_torch.solvers.fits import FAILURES, Fits, fit_classes, fit_regression
from fa_torch.solvers.logistic import STALLED
from fa_torch.solvers.qr_reduction import squared_errors
from fa_torch.study.intervals import block_sums, margin_of
from fa_torch.study.results import Curve
from fa_torch.supervised.fitted import FittedModel, fitted_model
from fa_torch.supervised.methods.base import STORED_AS, FitResult, Method, sums_on_rows
from fa_torch.supervised.methods.design import FoldDesign, ReductionCache
from fa_torch.supervised.metrics import regression_sums
from fa_torch.supervised.prepared import FitSpec, one_per_setting

_OUTPUT_VALUES = 2**23
_KEPT_OUTPUTS = 2**21


def has_closed_form(config: SupervisedConfig) -> bool:
    """Whether leave-one-out follows from one fit."""
    smooth = config.task == "regression" and config.fit.method == "exact" and config.fit.l1 == 0
    return smooth and config.validation.folds == "loo" and config.validation.group is None


def _predict(chunks: Chunks, solutions: Tensor) -> Array:
    """(P, 1 + T, K) -> (P, rows, K), for a regression still less its shift."""
    count, width, n_out = solutions.shape
    flat = solutions.permute(1, 0, 2).reshape(width, -1)
    parts = list(chunks.map(lambda chunk, _: product(flat.T, chunk[:, :width].T)))
    return torch.cat(parts, dim=1).view(count, n_out, -1).transpose(1, 2).cpu().numpy()


class ExactMethod(Method):
    @cached_property
    def _cache(self) -> ReductionCache:
        spec, settings = self._specs[0], one_per_setting(self._specs)
        width, n_rows = max(spec.width for spec in settings), len(spec.data)
        work = exact_fit_work(n_rows, width, len(self._specs) if spec.data.classes else 1)
        penalised = bool(spec.data.classes) or all(spec.config.fit.l1 or spec.config.fit.l2 for spec in settings)
        return ReductionCache(choose_device(spec.config.device, work), penalised)

    def check(self, spec: FitSpec) -> None:
        if spec.data.tensors and spec.data.tensors.read_anew:
            raise UserError("fit.method: exact reads each item once, and these differ each time. Set fit.method: adam.")
        width, n_rows = spec.width, len(spec.data)
        held = n_rows if spec.data.classes else min(n_rows, 16 * width)
        need = 8 * width * (2 * held + 6 * min(n_rows, width))
        require_memory(need, f"An exact fit to {width:,} features", "Lower model.degree, or set fit.method: adam.")

    def stack_key(self, spec: FitSpec) -> Hashable:
        model = spec.config.model
        return spec.encoding_key, model.name, model.intercept, model.cross, str(model.terms), spec.fold < 0

    def build(self, specs: Sequence[FitSpec], data_parallel: bool = False, widest_fold: bool = True) -> "ExactStack":
        # A few outputs are cheaper to keep than to fit the best setting's folds again.
        few = len({id(spec.config) for spec in self._specs}) * specs[0].data.y.size <= _KEPT_OUTPUTS
        return ExactStack(specs, self._cache, keep_outputs=few)

    def refit(self, specs: Sequence[FitSpec]) -> "ExactStack":
        return ExactStack(specs, self._cache, keep_outputs=False, leave_one_out=False)

    def predictions(self, specs: Sequence[FitSpec]) -> "ExactStack":
        return ExactStack(specs, self._cache, keep_outputs=True)

    def model(self, spec: FitSpec, result: FitResult) -> FittedModel:
        design, solution = FoldDesign(spec, self._cache), result.weights
        features = design.saved_features(result.means[:, 0])
        return fitted_model(spec, features, [solution[1 : 1 + features.width].T, solution[0] + design.y_shift])

    def remedy(self, status: int) -> str:
        return FAILURES[status or STALLED]


class ExactStack:
    """Fits one fold in each call of `advance`."""

    engine = "exact"

    def __init__(
        self, specs: Sequence[FitSpec], cache: ReductionCache, keep_outputs: bool, leave_one_out: bool = True
    ) -> None:
        """keep_outputs: also for a regression, whose scores need none. leave_one_out: where it has a closed form."""
        self._specs, self._cache, self._keep_outputs, self.device = specs, cache, keep_outputs, cache.device
        self._prepared, self._widths = specs[0].prepared, np.array([spec.width for spec in specs])
        self._closed_form = leave_one_out and specs[0].fold == NON_TEST and has_closed_form(specs[0].config)
        folds = defaultdict(list)
        for index, spec in enumerate(specs):
            folds[spec.fold].append(index)
        self._folds = [np.array(indices) for indices in folds.values()]
        self._done = 0
        self._found: State = {}

    @property
    def progress(self) -> float:
        return self._done / len(self._folds)

    def _record(self, indices: Array, **fields: Array) -> None:
        """Store some members' fields of `FitResult`, padded to the longest that the stack has."""
        for field, values in fields.items():
            if (name := STORED_AS.get(field, field)) not in self._found:
                width = self._widths.max()
                longest = {"weights": 1 + width, "means": width, "valid_outputs": self._prepared.splits.longest}
                shape = (longest[name], values.shape[2]) if name in longest else values.shape[1:]
                self._found[name] = np.zeros((len(self._specs), *shape), values.dtype)
            into = self._found[name][:, : values.shape[1]] if values.ndim > 1 else self._found[name]
            into[indices] = values

    def advance(self) -> None:
        with one_core(is_small(len(self._prepared.data), int(self._widths.max()), self._prepared.data.n_out)):
            self._fit_fold(self._folds[self._done])
        self._done += 1

    def _fit_fold(self, indices: Array) -> None:
        data, splits, widths = self._prepared.data, self._prepared.splits, self._widths[indices]
        widest = self._specs[indices[widths.argmax()]]
        design, train, valid = FoldDesign(widest, self._cache), splits.train(widest.fold), splits.valid(widest.fold)
        whole, reduced = design.system()
        solutions = reduced.new_zeros(len(indices), 1 + widths.max(), data.n_out)
        for width in np.unique(widths):  # A polynomial of lower degree has the first terms of a higher one.
            some = np.flatnonzero(widths == width)
            own, system = indices[some], whole.first(width)
            l1, l2 = np.array([self._specs[i].config.fit.penalties(len(train), bool(data.classes)) for i in own]).T
            if data.classes:
                labels = torch.as_tensor(data.y[train, 0], device=self.device).long()
                fits = fit_classes(system, design.chunks(train), labels, data.n_out, l1, l2)
            else:
                fits = fit_regression(system, l1, l2)
            solutions[some, : 1 + width] = fits.solutions
            self._record(own, status=fits.status, rank=fits.rank)
            if self._closed_form:
                self._leave_one_out(design, train, own, fits, l2)
        if data.classes:
            self._score_classes(design, train, valid, indices, solutions)
        elif not self._closed_form:
            self._record(indices, train_sums=self._sums(squared_errors(reduced, solutions), train))
            if len(valid):
                errors = squared_errors(design.reduced_valid_rows(), solutions)
                self._record(indices, valid_sums=self._sums(errors, valid))
            if len(valid) and self._keep_outputs:
                self._record(indices, valid_outputs=_predict(design.chunks(valid), solutions) + design.y_shift)
        if widest.fold < 0:
            means = (reduced[:, 0] @ reduced[:, 1 : solutions.shape[1]] / whole.n_rows).cpu().numpy()
            self._record(indices, weights=solutions.cpu().numpy(), means=np.tile(means[:, None], (len(indices), 1, 1)))

    def _score_classes(self, design: FoldDesign, train: Array, valid: Array, indices: Array, solutions: Tensor) -> None:
        step = max(1, _OUTPUT_VALUES // (len(train) * self._prepared.data.n_out))
        for some in (slice(start, start + step) for start in range(0, len(indices), step)):
            specs = [self._specs[index] for index in indices[some]]
            outputs = _predict(design.chunks(train), solutions[some])
            self._record(indices[some], train_sums=sums_on_rows(specs, outputs, train))
            if len(valid):
                outputs = _predict(design.chunks(valid), solutions[some])
                self._record(indices[some], valid_sums=sums_on_rows(specs, outputs, valid), valid_outputs=outputs)

    def _sums(self, errors: Tensor, rows: Array) -> Array:
        return regression_sums(errors.cpu().numpy(), self._prepared.data.y[rows] - self._prepared.y_centre)

    def _leave_one_out(self, design: FoldDesign, rows: Array, indices: Array, fits: Fits, l2: Array) -> None:
        n, keep = len(rows), self._keep_outputs

        def summarise(residual: Tensor, trained: Tensor) -> tuple[Tensor, ...]:
            first = residual[:, :, : None if keep else 0].clone()
            errors = residual.square_().sum(dim=2)
            by_row = residual.sum(dim=1)
            blocks = torch.from_numpy(block_sums(by_row.cpu().numpy()))
            return first, blocks, errors, torch.linalg.vector_norm(by_row, dim=1).square(), trained

        for spectrum, some in fits.spectra:
            penalty = torch.from_numpy(l2[some]).to(self.device)
            chunks = design.chunks(rows)
            residuals, blocks, *sums = zip(*spectrum.left_out(penalty, chunks, summarise), strict=True)
            # Each chunk counted its blocks from its own first row.
            by_block = np.sum([np.roll(own, at.start, 1) for own, at in zip(blocks, chunks.pieces, strict=True)], 0)
            errors, squares, trained = (torch.stack(parts).sum(dim=0) for parts in sums)
            variance = (squares - errors.sum(dim=1).square() / n).clamp(min=0) / (n - 1) / errors.shape[1] ** 2
            self._record(
                indices[some],
                valid_sums=self._sums(errors, rows),
                train_sums=self._sums(trained.clamp(min=0) / (n - 1), rows),
                valid_margin=margin_of(variance.cpu().numpy(), np.array(n)),
                block_errors=by_block[:, :n] / block_sums(np.ones(n))[:n] / errors.shape[1],
            )
            if keep:
                self._record(indices[some], left_out=torch.cat(residuals, dim=2).cpu().numpy())

    def curves(self) -> dict[str, Curve]:
        return {}

    def state(self) -> State:
        return self._found | {"done": np.array([self._done])}

    def restore(self, state: State) -> None:
        self._found = {name: values.copy() for name, values in state.items()}
        self._done = int(self._found.pop("done")[0])

    def outcome(self) -> State:
        return self._found
