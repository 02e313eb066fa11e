"""Members that an exact solver fits. Folds, degrees and penalties share their factorisations."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from fa_torch.arrays import Array, State
from fa_torch.compiled.threads import one_core
from fa_torch.config.supervised import SupervisedConfig
from fa_torch.data.splits import NON_TEST
from fa_torch.devices import choose_device, require_memory
from fa_torch.solvers.chunks import is_small, product
from fa_torch.solvers.fits import Fits, fit_classes, fit_regression
from fa_torch.solvers.qr_reduction import squared_errors
from fa_torch.study.intervals import margin_of
from fa_torch.study.results import Curve
from fa_torch.supervised.factors import Factors
from fa_torch.supervised.fitted import job_tally, linear_module
from fa_torch.supervised.metrics import regression_tally
from fa_torch.supervised.problem import ENCODING_KEYS, Features, Job

_OUTPUT_VALUES = 2**23
_KEPT_OUTPUTS = 2**21


def has_closed_form(config: SupervisedConfig) -> bool:
    """Whether leave-one-out follows from one fit."""
    smooth = config.task == "regression" and config.fit.method == "exact" and config.fit.l1 == 0
    return smooth and config.validation.folds == "loo" and config.validation.group is None


def _penalties(jobs: Sequence[Job], n_rows: int) -> Array:
    return np.array([job.config.fit.penalties(n_rows, bool(job.problem.data.classes)) for job in jobs]).T


class ExactMethod:
    supports_data_parallel = False

    def __init__(self, jobs: Sequence[Job]) -> None:
        """jobs: all of the study's that it will fit."""
        self._jobs = jobs

    @cached_property
    def factors(self) -> Factors:
        job, settings = self._jobs[0], {id(job.config): job for job in self._jobs}.values()
        width = max(job.problem.width(job.config, NON_TEST) for job in settings)
        passes = len(self._jobs) if job.problem.data.classes else 1
        seconds = passes * len(job.problem.data) * width * min(width, len(job.problem.data)) / 2e10
        penalised = bool(job.problem.data.classes) or all(job.config.fit.l1 or job.config.fit.l2 for job in settings)
        return Factors(choose_device(job.config.device, seconds), penalised)

    def check(self, job: Job) -> None:
        """Refuse a setting that cannot run, before any work starts."""
        width, n_rows = job.problem.width(job.config, NON_TEST), len(job.problem.data)
        held = n_rows if job.problem.data.classes else min(n_rows, 16 * width)
        need = 8 * width * (2 * held + 6 * min(n_rows, width))
        require_memory(need, f"An exact fit to {width:,} features", "Lower model.degree, or set fit.method: adam.")

    def shape(self, job: Job) -> Hashable:
        config, model = job.config, job.config.model
        encoding = [getattr(config.data, name) for name in sorted(ENCODING_KEYS)]
        return id(job.problem), *encoding, model.name, model.intercept, model.cross, str(model.terms), job.fold < 0

    def most(self, job: Job) -> int:
        return len(self._jobs)

    def build(self, jobs: Sequence[Job], keep: bool, together: bool = False) -> "ExactStack":
        data, n_settings = jobs[0].problem.data, len({id(job.config) for job in self._jobs})
        few = n_settings * data.y.size <= _KEPT_OUTPUTS  # Cheaper to keep than to fit the winner's folds again.
        return ExactStack(jobs, self.factors, keep, outputs=few, left_out=True)

    def refit(self, jobs: Sequence[Job]) -> "ExactStack":
        return ExactStack(jobs, self.factors, keep=True, outputs=False, left_out=False)

    def predictions(self, jobs: Sequence[Job]) -> "ExactStack":
        """One setting's members again, this time with their out-of-fold predictions."""
        return ExactStack(jobs, self.factors, keep=False, outputs=True, left_out=True)

    def model(self, job: Job, outcome: State, row: int) -> tuple[Features, nn.Module]:
        features, solution = self.factors.with_means(job, outcome["means"][row, :, 0]), outcome["weights"][row]
        shift = 0 if job.problem.data.classes else self.factors.y_shift(job)
        return features, linear_module(job, features, solution[1 : 1 + features.width].T, solution[0] + shift)


class ExactStack:
    """A slice is one fold. keep: the outcome holds each member's weights.

    A regression's scores come from roots alone, so its rows are predicted only if `outputs` is set.
    left_out: find the leave-one-out errors of members that have them in closed form.
    """

    engine = "exact"

    def __init__(self, jobs: Sequence[Job], factors: Factors, keep: bool, outputs: bool, left_out: bool) -> None:
        self._left_out = left_out
        self._jobs, self._factors, self._keep, self._outputs, self.device = jobs, factors, keep, outputs, factors.device
        self._problem = jobs[0].problem
        self._widths = np.array([job.problem.width(job.config, job.fold) for job in jobs])
        folds = defaultdict(list)
        for place, job in enumerate(jobs):
            folds[job.fold].append(place)
        self._folds = [np.array(places) for places in folds.values()]
        self._done = 0
        self._found: State = {}

    @property
    def progress(self) -> float:
        return self._done / len(self._folds)

    def _record(self, places: Array, **parts: Array) -> None:
        for name, values in parts.items():
            if name not in self._found:
                splits = self._problem.splits
                longest = {
                    "weights": 1 + self._widths.max(),
                    "means": self._widths.max(),
                    "valid_outputs": splits.longest,
                }
                shape = (longest[name], values.shape[2]) if name in longest else values.shape[1:]
                self._found[name] = np.zeros((len(self._jobs), *shape), values.dtype)
            into = self._found[name][:, : values.shape[1]] if values.ndim > 1 else self._found[name]
            into[places] = values

    def advance(self) -> None:
        with one_core(is_small(len(self._problem.data), int(self._widths.max()), self._problem.data.n_out)):
            self._fit_fold(self._folds[self._done])
        self._done += 1

    def _fit_fold(self, places: Array) -> None:
        data, widths = self._problem.data, self._widths[places]
        top = self._jobs[places[widths.argmax()]]
        whole, train_root = self._factors.system(top)
        solutions = train_root.new_zeros(len(places), 1 + widths.max(), data.n_out)
        for width in np.unique(widths):  # A polynomial of lower degree has the first terms of a higher one.
            some = np.flatnonzero(widths == width)
            own, system = places[some], whole.first(width)
            l1, l2 = _penalties([self._jobs[place] for place in own], system.n_rows)
            if data.classes:
                train = self._problem.splits.train(top.fold)
                labels = torch.as_tensor(data.y[train, 0], device=self.device).long()
                fits = fit_classes(system, self._factors.chunks(top, train), labels, data.n_out, l1, l2)
            else:
                fits = fit_regression(system, l1, l2)
            solutions[some, : 1 + width] = fits.solutions
            self._record(own, diverged=fits.status, rank=fits.rank)
            if self._closed_form(top):
                self._leave_one_out(top, own, fits, l2)
        if data.classes:
            self._score_classes(top, places, solutions)
        elif not self._closed_form(top):
            self._score(top, places, train_root, solutions)
        if self._keep:
            means = (train_root[:, 0] @ train_root[:, 1 : solutions.shape[1]] / whole.n_rows).cpu().numpy()
            self._record(places, weights=solutions.cpu().numpy(), means=np.tile(means[:, None], (len(places), 1, 1)))

    def _closed_form(self, job: Job) -> bool:
        return self._left_out and job.fold == NON_TEST and has_closed_form(job.config)

    def _predict(self, top: Job, rows: Array, solutions: Tensor) -> Array:
        """(P, rows, K), for a regression still about its shift."""
        count, width, n_out = solutions.shape
        flat = solutions.permute(1, 0, 2).reshape(width, -1)
        parts = list(self._factors.chunks(top, rows).map(lambda chunk, _: product(flat.T, chunk[:, :width].T)))
        return torch.cat(parts, dim=1).view(count, n_out, -1).transpose(1, 2).cpu().numpy()

    def _score_classes(self, top: Job, places: Array, solutions: Tensor) -> None:
        data, splits = self._problem.data, self._problem.splits
        train, valid = splits.train(top.fold), splits.valid(top.fold)
        step = max(1, _OUTPUT_VALUES // (len(train) * data.n_out))
        for some in (slice(start, start + step) for start in range(0, len(places), step)):
            jobs = [self._jobs[place] for place in places[some]]
            self._record(places[some], train_tally=job_tally(jobs, self._predict(top, train, solutions[some]), train))
            if len(valid):
                outputs = self._predict(top, valid, solutions[some])
                self._record(places[some], valid_tally=job_tally(jobs, outputs, valid), valid_outputs=outputs)

    def _tally(self, errors: Tensor, rows: Array) -> Array:
        return regression_tally(errors.cpu().numpy(), self._problem.data.y[rows] - self._problem.y_centre)

    def _score(self, top: Job, places: Array, train_root: Tensor, solutions: Tensor) -> None:
        splits = self._problem.splits
        self._record(places, train_tally=self._tally(squared_errors(train_root, solutions), splits.train(top.fold)))
        if len(valid := splits.valid(top.fold)):
            self._record(
                places, valid_tally=self._tally(squared_errors(self._factors.valid_root(top), solutions), valid)
            )
            if self._outputs:
                self._record(places, valid_outputs=self._predict(top, valid, solutions) + self._factors.y_shift(top))

    def _leave_one_out(self, top: Job, places: Array, fits: Fits, l2: Array) -> None:
        rows = self._problem.splits.train(NON_TEST)
        n, keep = len(rows), self._outputs

        def summarise(residual: Tensor, trained: Tensor) -> tuple[Tensor, ...]:
            first = residual[:, :, : None if keep else 0].clone()
            errors = residual.square_().sum(dim=2)
            return first, errors, torch.linalg.vector_norm(residual.sum(dim=1), dim=1).square(), trained

        for spectrum, some in fits.spectra:
            penalty = torch.from_numpy(l2[some]).to(self.device)
            residuals, *sums = zip(*spectrum.left_out(penalty, self._factors.chunks(top, rows), summarise), strict=True)
            errors, squares, trained = (torch.stack(parts).sum(dim=0) for parts in sums)
            variance = (squares - errors.sum(dim=1).square() / n).clamp(min=0) / (n - 1) / errors.shape[1] ** 2
            self._record(
                places[some],
                valid_tally=self._tally(errors, rows),
                train_tally=self._tally(trained.clamp(min=0) / (n - 1), rows),
                valid_margin=margin_of(variance.cpu().numpy(), np.array(n)),
            )
            if keep:
                self._record(places[some], left_out=torch.cat(residuals, dim=2).cpu().numpy())

    def curves(self) -> dict[str, Curve]:
        return {}

    def state(self) -> State:
        return self._found | {"done": np.array([self._done])}

    def restore(self, state: State) -> None:
        self._found = {name: values.copy() for name, values in state.items()}
        self._done = int(self._found.pop("done")[0])

    def outcome(self) -> State:
        return self._found
