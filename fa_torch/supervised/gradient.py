"""Members that SGD or Adam trains."""

from collections.abc import Hashable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import nn

from fa_torch.arrays import Array, State
from fa_torch.compiled.threads import n_threads
from fa_torch.config.fit import FitConfig
from fa_torch.data.splits import NON_TEST
from fa_torch.devices import choose_device, free_bytes, real_type, require_memory
from fa_torch.models.networks import check_sizes
from fa_torch.models.probing import require_registered
from fa_torch.study.task import Curve
from fa_torch.supervised.fitted import Rescaled, blank_module, custom_module, job_tally, linear_module
from fa_torch.supervised.problem import ENCODING_KEYS, Features, Job
from fa_torch.supervised.tables import FoldTable, fold_table, stack_tables
from fa_torch.training import descent
from fa_torch.training.batches import spans
from fa_torch.training.layout import Network, module_layout, module_tensors
from fa_torch.training.modules import starting

_CPU_STACK_BYTES = 2**26
_MOST_CPU_MEMBERS = 500


def _network(job: Job, width: int) -> Network:
    """For a user's module, a stand-in to guess sizes by."""
    model = job.config.model
    sizes = (width, *(() if model.is_linear else model.hidden), job.problem.data.n_out)
    check_sizes(sizes)
    return Network(sizes, model.intercept)


def _custom_start(job: Job, width: int, start: int) -> nn.Module:
    with starting(job.seed, start):
        return custom_module(job.config.model, width, job.problem.data.n_out, real_type(job.config.precision))


def _table_key(job: Job) -> Hashable:
    config = job.config
    encoding = [getattr(config.data, name) for name in sorted(ENCODING_KEYS)]
    model = repr(config.model) if config.model.is_linear else None
    patience = config.fit.patience and config.fit.patience_fraction
    return id(job.problem), *encoding, model, config.fit.method == "sgd", patience


class GradientMethod:
    def __init__(self, jobs: Sequence[Job]) -> None:
        """jobs: all of the study's that it will train."""
        self._jobs, self.shares_batches = jobs, True
        self._last: tuple[Hashable, list[FoldTable], descent.Problem] | None = None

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
            self.shares_batches &= not list(first.buffers())  # Ranks' would differ.
        require_memory(
            sum(self._bytes(job)), f"One member with {width:,} features", "Use a smaller model, or fewer restarts."
        )

    def shape(self, job: Job) -> Hashable:
        config = job.config
        width = job.problem.width(config, job.fold) if config.model.name == "custom" else None
        return _table_key(job), repr(config.model), width, *(getattr(config.fit, key) for key in descent.SHARED_KEYS)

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
        _, tables, rows = self._last
        places = {fold: place for place, fold in enumerate(firsts)}
        return GradientStack(jobs, [places[job.fold] for job in jobs], tables, rows, self.device, keep, together)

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


class GradientStack:
    def __init__(
        self,
        jobs: Sequence[Job],
        places: list[int],
        tables: list[FoldTable],
        rows: descent.Problem,
        device: torch.device,
        keep: bool,
        together: bool,
    ) -> None:
        self._jobs, self._places, self._tables, self._keep, self.device = jobs, np.array(places), tables, keep, device
        config, self._width = jobs[0].config, rows.x.shape[2]
        wanted = [
            (job.seed, start, tables[place].features.width)
            for job, place in zip(jobs, places, strict=True)
            for start in range(config.fit.restarts)
        ]
        dtype = real_type(config.precision)
        model: Network | nn.Module
        if config.model.name == "custom":
            made = {key: _custom_start(jobs[0]._replace(seed=key[0]), key[2], key[1]) for key in dict.fromkeys(wanted)}
            model = made[wanted[0]]
            starts = {key: module_layout(model).pack(module_tensors(one), dtype).numpy() for key, one in made.items()}
        else:
            model = _network(jobs[0], self._width)
            starts = {key: model.initial(*key).astype(rows.x.dtype) for key in set(wanted)}
        weights = torch.from_numpy(np.array([starts[key] for key in wanted]))
        members = [descent.Member(self._fit(job, tables[p]), job.seed, p) for job, p in zip(jobs, places, strict=True)]
        self._descent = descent.Descent(model, weights, rows, members, device, config.precision, together)
        self.advance, self.state, self.restore = self._descent.advance, self._descent.state, self._descent.restore

    @staticmethod
    def _fit(job: Job, table: FoldTable) -> FitConfig:
        fit, linear = job.config.fit, job.config.model.is_linear
        l1, l2 = fit.penalties(len(table.rows[0]), linear and bool(job.problem.data.classes))
        l1 = l1 / table.y_scale[0] if linear else l1  # The same objective, in the scaled target's units.
        return fit if (l1, l2) == (fit.l1, fit.l2 or 0) else fit.model_copy(update={"l1": l1, "l2": l2})

    @property
    def progress(self) -> float:
        return self._descent.progress

    def curves(self) -> dict[str, Curve]:
        count, book = self._descent.points_reached, self._descent.book
        if count == 0:
            return {}
        # One target's squared error is logged in its own units. Several have no common unit.
        units = np.array([t.y_scale[0] ** 2 if len(t.y_scale) == 1 else 1.0 for t in self._tables])[self._places, None]
        kinds = ["train", "valid"] if self._descent.counts[:, 2].any() else ["train"]
        return {f"loss/{kind}": Curve(self._descent.points[:count], book[kind][:, :count] * units) for kind in kinds}

    def _outputs(self, members: Array, start: int, count: int) -> Array:
        """What some members, who share a table, give for a run of its rows, in the data's units."""
        run, table = self._descent, self._tables[self._places[members[0]]]
        counts = np.zeros(len(self._jobs), dtype=np.int64)
        counts[members] = count
        outputs = run.learner.predict(run.tables, spans(np.full(len(counts), start), counts))[members]
        with np.errstate(all="ignore"):
            return outputs if self._jobs[0].problem.data.classes else outputs * table.y_scale + table.y_centre

    @staticmethod
    def _line(table: FoldTable, path: Array) -> Array:
        """(T, 2) slopes and intercepts, in the data's units."""
        encoder = table.features.encoder
        with np.errstate(all="ignore"):
            slope = path[:, 0] * encoder.gain * table.y_scale
            return np.column_stack([slope, path[:, 1] * table.y_scale + table.y_centre - slope * encoder.centre])

    def outcome(self) -> State:
        run = self._descent
        found: State = {
            "diverged": run.book["diverged"],
            "epochs": run.book["epochs"],
            "width": np.array([self._width]),
        }
        for place, table in enumerate(self._tables):
            members = np.flatnonzero(self._places == place)
            jobs, train = [self._jobs[m] for m in members.tolist()], np.concatenate(table.rows[:2])
            parts = {"train_tally": job_tally(jobs, self._outputs(members, 0, len(train)), train)}
            if len(valid := table.rows[2]):
                outputs = self._outputs(members, len(train), len(valid))
                parts["valid_tally"] = job_tally(jobs, outputs, valid)
                parts["valid_outputs"] = np.pad(outputs, [(0, 0), (0, run.counts[:, 2].max() - len(valid)), (0, 0)])
            for name, values in parts.items():
                found.setdefault(name, np.zeros((len(self._jobs), *values.shape[1:]), values.dtype))[members] = values
        if self._keep:
            found["weights"] = run.learner.weights.cpu().numpy().copy()
        if (
            "path" in run.book
            and self._jobs[0].config.model.name == "linear"
            and len(self._tables[0].features.encoder.fill)
        ):
            found["path"] = np.array(
                [self._line(self._tables[p], path) for p, path in zip(self._places, run.book["path"], strict=True)]
            )
        return found
