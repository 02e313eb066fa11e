"""Members that SGD or Adam trains."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import nn

from fa_torch.arrays import Array, State
from fa_torch.compiled.threads import n_threads
from fa_torch.config.fit import FitConfig
from fa_torch.data.splits import NON_TEST
from fa_torch.devices import choose_device, free_bytes, real_type, require_memory
from fa_torch.models.description import Network
from fa_torch.models.layout import module_layout, module_tensors
from fa_torch.models.modes import initialising
from fa_torch.models.networks import check_sizes
from fa_torch.models.probing import require_registered
from fa_torch.supervised.fitted import Rescaled, blank_module, custom_module, linear_module
from fa_torch.supervised.gradient_stack import GradientStack
from fa_torch.supervised.problem import ENCODING_KEYS, Features, Job
from fa_torch.supervised.tables import FoldTable, fold_table, stack_tables
from fa_torch.training.engines.base import Tables, Workload
from fa_torch.training.losses import default_loss
from fa_torch.training.optimizers import OptimizerSpec

# The members of a stack agree on these keys of `fit`. The others may differ.
_SHARED_KEYS = ("method", "batch_size", "epochs", "shuffle", "restarts", "restart_epochs", "average")
_CPU_STACK_BYTES = 2**26
_MOST_CPU_MEMBERS = 500


def _network(job: Job, width: int) -> Network:
    """For a user's module, a stand-in to guess sizes by."""
    model = job.config.model
    sizes = (width, *(() if model.is_linear else model.hidden), job.problem.data.n_out)
    check_sizes(sizes)
    return Network(sizes, model.intercept)


def _custom_start(job: Job, width: int, start: int) -> nn.Module:
    with initialising(job.seed, start):
        return custom_module(job.config.model, width, job.problem.data.n_out, real_type(job.config.precision))


def _table_key(job: Job) -> Hashable:
    config = job.config
    encoding = [getattr(config.data, name) for name in sorted(ENCODING_KEYS)]
    model = repr(config.model) if config.model.is_linear else None
    patience = config.fit.patience and config.fit.patience_fraction
    return id(job.problem), *encoding, model, config.fit.method == "sgd", patience


def _resolved_fit(job: Job, table: FoldTable) -> FitConfig:
    """With its penalties as numbers."""
    fit, linear = job.config.fit, job.config.model.is_linear
    l1, l2 = fit.penalties(len(table.rows.train), linear and bool(job.problem.data.classes))
    l1 = l1 / table.y_scale[0] if linear else l1  # The same objective, in the scaled target's units.
    return fit if (l1, l2) == (fit.l1, fit.l2 or 0) else fit.model_copy(update={"l1": l1, "l2": l2})


class GradientMethod:
    def __init__(self, jobs: Sequence[Job]) -> None:
        """jobs: all of the study's that it will train."""
        self._jobs, self.supports_data_parallel = jobs, True
        self._last: tuple[Hashable, list[FoldTable], tuple[Array, Array]] | None = None

    @cached_property
    def device(self) -> torch.device:
        seconds = steps = 0.0
        counts: dict[int, int] = {}
        for job in self._jobs:
            counts[id(job.config)] = counts.get(id(job.config), 0) + 1
        for job in {id(job.config): job for job in self._jobs}.values():
            fit, n_rows = job.config.fit, len(job.problem.data)
            row_seconds = _network(job, job.problem.width(job.config, job.fold)).row_seconds()
            seconds += counts[id(job.config)] * fit.epochs * n_rows * row_seconds
            steps = max(steps, fit.epochs * (1 if fit.batch_size == "full" else n_rows / fit.batch_size))
        return choose_device(self._jobs[0].config.device, seconds / min(n_threads(), len(self._jobs)), steps)

    def check(self, job: Job) -> None:
        """Refuse a setting that cannot run, before any work starts."""
        width = job.problem.width(job.config, NON_TEST)
        if job.config.model.name == "custom":
            first, second = (_custom_start(job, width, start) for start in (0, 1))
            require_registered(first, second)
            self.supports_data_parallel &= not list(first.buffers())  # Ranks' would differ.
        require_memory(
            sum(self._bytes(job)), f"One member with {width:,} features", "Use a smaller model, or fewer restarts."
        )

    def shape(self, job: Job) -> Hashable:
        config = job.config
        width = job.problem.width(config, job.fold) if config.model.name == "custom" else None
        return _table_key(job), repr(config.model), width, *(getattr(config.fit, key) for key in _SHARED_KEYS)

    def _bytes(self, job: Job) -> tuple[int, int]:
        """Of one member, and of one fold's table."""
        width, n_rows = job.problem.width(job.config, job.fold), len(job.problem.data)
        size = real_type(job.config.precision).itemsize
        member = 6 * size * _network(job, width).layout.size + 16 * n_rows
        return member * job.config.fit.restarts, size * n_rows * (width + job.problem.data.y.shape[1])

    def most(self, job: Job) -> int:
        """How many such members one stack takes."""
        member, table = self._bytes(job)
        on_gpu = job.config.device == "cuda" or (job.config.device == "auto" and self.device.type == "cuda")
        room = free_bytes(self.device if on_gpu and torch.cuda.is_available() else torch.device("cpu")) // 3
        if table * max(1, job.problem.splits.n_folds) > room:
            return room // (table + member)
        if on_gpu:
            return min(room // (3 * member), 2**15)
        return min(room // member, max(4 * n_threads(), min(_CPU_STACK_BYTES // member, _MOST_CPU_MEMBERS)))

    def build(self, jobs: Sequence[Job], keep: bool, together: bool = False) -> "GradientStack":
        """keep: the outcome holds each member's weights."""
        firsts = {job.fold: job for job in sorted(jobs, key=lambda job: job.fold)}
        key = _table_key(jobs[0]), tuple(firsts)
        if self._last is None or self._last[0] != key:  # Successive stacks mostly read the same tables.
            self._last = None
            tables = [fold_table(job) for job in firsts.values()]
            real = np.float64 if jobs[0].config.precision == "float64" else np.float32
            self._last = key, tables, stack_tables(jobs[0], tables, real)
        _, tables, (x, y) = self._last
        config, data, restarts = jobs[0].config, jobs[0].problem.data, jobs[0].config.fit.restarts
        places = np.searchsorted(list(firsts), [job.fold for job in jobs])
        own_tables = [tables[place] for place in places]
        fits = [fit for pair in zip(jobs, own_tables, strict=True) for fit in [_resolved_fit(*pair)] * restarts]
        starts = [
            (job.seed, start, table.features.width)
            for job, table in zip(jobs, own_tables, strict=True)
            for start in range(restarts)
        ]
        stacked = Tables(*(torch.from_numpy(array).to(self.device) for array in (x, y, places.repeat(restarts))))
        work = Workload(
            default_loss(bool(data.classes), data.n_out),
            OptimizerSpec.of(fits),
            self.device,
            config.precision,
            example=stacked.x[0, :2],
            seeds=[seed for seed, _, _ in starts],
            data_parallel=together,
        )
        if config.model.name == "custom":
            modules = [_custom_start(jobs[0]._replace(seed=seed), width, start) for seed, start, width in starts]
            work = replace(work, modules=modules)
        else:
            network = _network(jobs[0], x.shape[2])
            drawn = {start: network.initial(*start).astype(x.dtype) for start in set(starts)}
            weights = torch.from_numpy(np.array([drawn[start] for start in starts]))
            work = replace(work, network=network, initial_weights=weights)
        return GradientStack(jobs, own_tables, work, stacked, fits, keep)

    def refit(self, jobs: Sequence[Job]) -> "GradientStack":
        return self.build(jobs, keep=True)

    def model(self, job: Job, outcome: State, row: int) -> tuple[Features, nn.Module]:
        """One member as a module on encoded inputs, with the scaling of terms and targets folded in."""
        table, config, n_out = fold_table(job), job.config, job.problem.data.n_out
        features, flat = table.features, torch.tensor(outcome["weights"][row])
        centre, scale = torch.as_tensor(table.y_centre), torch.as_tensor(table.y_scale)
        module = blank_module(config.model, features.encoder.width, n_out, features.terms, config.precision)
        if isinstance(module, Rescaled):
            module_layout(module.inner).unpack(flat, module_tensors(module.inner))
            module.centre, module.scale = centre, scale
            return features, module
        blocks = _network(job, int(outcome["width"][0])).layout.views(flat.double())
        blocks[0] = blocks[0][:, : features.width] * torch.as_tensor(table.gain)
        if not config.model.intercept:
            return features, linear_module(job, features, (blocks[0] * scale[:, None]).numpy(), np.zeros(n_out))
        blocks[1] = blocks[1] - blocks[0] @ torch.as_tensor(table.centre)
        blocks[-2:] = blocks[-2] * scale[:, None], blocks[-1] * scale + centre
        for parameter, block in zip(module.parameters(), blocks, strict=True):
            parameter.data.copy_(block)
        return features, module
