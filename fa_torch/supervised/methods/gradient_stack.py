"""A stack of members that SGD or Adam trains for a study."""

import time
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from fa_torch.arrays import Array, State, nest
from fa_torch.config.fit import FitConfig
from fa_torch.models.description import Network
from fa_torch.study.results import Curve
from fa_torch.supervised.methods.base import STORED_AS, sums_on_rows
from fa_torch.supervised.methods.fold_tables import FoldTable
from fa_torch.supervised.prepared import FitSpec
from fa_torch.training import batches
from fa_torch.training.batches import RowCounts, TableBatches
from fa_torch.training.callbacks import LossCurves, WeightPath, callbacks_for, curve_epochs
from fa_torch.training.engines.base import Tables, Workload
from fa_torch.training.engines.select import make_engine
from fa_torch.training.loop import Callback, TrainingLoop
from fa_torch.training.migration import from_format_1


class _LastState(Callback):
    """The members' states as training ends, before other callbacks put the best or the mean weights in place."""

    def __init__(self, n_members: int, most_bytes: int | None) -> None:
        self._n_members, self._most_bytes, self.state = n_members, most_bytes, State()

    def next_epoch(self, epoch: int) -> int:
        return 2**62

    def on_train_end(self, loop: TrainingLoop) -> None:
        state = loop.member_state()
        fits = self._most_bytes is None or sum(values.nbytes for values in state.values()) <= self._most_bytes
        if fits and len(loop.engine) == self._n_members:  # Only once the best restart has been chosen.
            self.state = {name: values.cpu().numpy().copy() for name, values in state.items()}
            self.state["done"] = np.full(self._n_members, loop.epoch)


def _with_curve_points(state: State, epochs: Array) -> State:
    """A member's state, with its curves at these epochs. Each takes the latest value that had been logged by then."""
    logged = np.searchsorted(curve_epochs(int(state["length"])), epochs, "right") - 1
    reached, points = epochs <= state["done"], logged.clip(min=0)
    changed = {name: np.where(reached, state[name][points], np.nan) for name in LossCurves.per_member}
    if "weight_path" in state:  # It begins with the first weights.
        changed["weight_path"] = state["weight_path"][[0, *(logged + 1)]]
    return state | changed


class GradientStack:
    _last: _LastState | None = None

    def __init__(
        self,
        specs: Sequence[FitSpec],
        fold_tables: Sequence[FoldTable],
        work: Workload,
        tables: Tables,
        fits: Sequence[FitConfig],
    ) -> None:
        """fold_tables: each spec's. fits: one for each start of each spec."""
        self._specs, self._fold_tables, config = specs, fold_tables, specs[0].config
        engine = make_engine(work, config.engine)
        self.device, self.engine = work.device, engine.name
        counts = np.array([list(map(len, table.rows)) for table in fold_tables]).repeat(config.fit.restarts, axis=0)
        source = TableBatches(tables, RowCounts(*counts.T), fits, work.seeds, work.fewest_rows)
        self._loop = loop = TrainingLoop(engine, source, config.fit.epochs)
        self._curves = LossCurves(len(work), config.fit.epochs)
        is_line = work.network == Network((1, 1)) and config.model.name == "linear" and not config.fit.loss.factory
        has_number = len(fold_tables[0].features.encoder.fill) > 0
        self._path = WeightPath(engine, self._curves) if is_line and has_number else None
        loop.callbacks = [self._curves, *([self._path] if self._path else []), *callbacks_for(fits, loop)]

    def continue_from(self, states: Sequence[State]) -> None:
        states = [_with_curve_points(state, self._curves.epochs) for state in states]
        stacked = {
            name: pad_sequence(rows, batch_first=True) if rows[0].ndim else torch.stack(rows)
            for name in set.intersection(*map(set, states))
            for rows in [[torch.tensor(state[name]) for state in states]]
        }
        self._loop.load_member_state(stacked)
        self._loop.table_batches.go_to_epoch(int(states[0]["done"]))

    def end_at(self, stop: int | None, most_bytes: int | None) -> None:
        self._loop.epochs, self._last = stop or self._loop.epochs, _LastState(len(self._specs), most_bytes)
        self._loop.callbacks = [self._last, *self._loop.callbacks]

    def _last_state(self) -> State:
        if not (state := self._last and self._last.state):
            return {}
        fits = [spec.config.fit for spec in self._specs]
        depends_on_end = np.array([fit.schedule == "cosine" or fit.average > 0 for fit in fits])
        # Divergence is noticed at a point of the curves, and those move with the number of epochs.
        extendable = ~depends_on_end & ~state["diverged"]
        return state | {"length": np.array([fit.epochs for fit in fits]), "extendable": extendable}

    @property
    def progress(self) -> float:
        return self._loop.progress

    def advance(self) -> None:
        deadline = time.monotonic() + batches.SLICE_SECONDS
        self._loop.advance()
        # Ranks that share batches must pause together, which their clocks cannot ensure.
        while not (self._loop.finished or self._loop.engine.work.data_parallel) and time.monotonic() < deadline:
            self._loop.advance()

    def state(self) -> State:
        return {name: values.cpu().numpy() for name, values in self._loop.state_dict().items()}

    def restore(self, state: State) -> None:
        self._loop.load_state_dict({name: torch.tensor(values) for name, values in from_format_1(state).items()})

    def curves(self) -> dict[str, Curve]:
        loop, curves = self._loop, self._curves
        count = curves.points_reached(loop.epochs if loop.finished else loop.epoch)
        if count == 0 or len(loop.engine) > len(self._specs):  # No point is final until the best start is known.
            return {}
        # One target's squared error is logged in its own units. Several have no common unit.
        is_scaled = self._specs[0].data.n_out == 1 and not self._specs[0].config.fit.loss.factory
        units = np.array([[table.y_scale[0] ** 2 if is_scaled else 1.0] for table in self._fold_tables])
        losses = {"loss/train": curves.train_loss}
        if loop.table_batches.counts.valid.any():
            losses["loss/valid"] = curves.valid_loss
        return {tag: Curve(curves.epochs[:count], values[:, :count] * units) for tag, values in losses.items()}

    def _outputs(self, members: Array, start: int, count: int) -> Array:
        """What some members, who share a table, give for a run of its rows, in the data's units."""
        loop, table = self._loop, self._fold_tables[members[0]]
        counts = np.zeros(len(self._specs), dtype=np.int64)
        counts[members] = count
        rows = loop.table_batches.row_ranges(np.full(len(counts), start), counts)
        outputs: Array = loop.engine.predict(loop.table_batches.tables, rows).cpu().numpy()[members]
        with np.errstate(all="ignore"):
            return outputs if self._specs[0].data.classes else outputs * table.y_scale + table.y_centre

    @staticmethod
    def _in_data_units(table: FoldTable, path: Array) -> Array:
        """(T, 2) slopes and intercepts."""
        encoder = table.features.encoder
        with np.errstate(all="ignore"):
            slope = path[:, 0] * encoder.gain * table.y_scale
            return np.column_stack([slope, path[:, 1] * table.y_scale + table.y_centre - slope * encoder.centre])

    def outcome(self) -> State:
        loop, folds = self._loop, np.array([spec.fold for spec in self._specs])
        width = np.array([loop.table_batches.tables.x.shape[2]])
        found: State = {"diverged": loop.diverged, "epochs": loop.epochs_trained, "width": width}
        for members in (np.flatnonzero(folds == fold) for fold in np.unique(folds)):
            specs, rows = [self._specs[m] for m in members.tolist()], self._fold_tables[members[0]].rows
            train = np.concatenate([rows.train, rows.held_out])
            parts = {STORED_AS["train_sums"]: sums_on_rows(specs, self._outputs(members, 0, len(train)), train)}
            if len(rows.valid):
                outputs = self._outputs(members, len(train), len(rows.valid))
                padding = loop.table_batches.counts.valid.max() - len(rows.valid)
                parts[STORED_AS["valid_sums"]] = sums_on_rows(specs, outputs, rows.valid)
                parts["valid_outputs"] = np.pad(outputs, [(0, 0), (0, padding), (0, 0)])
            for name, values in parts.items():
                found.setdefault(name, np.zeros((len(self._specs), *values.shape[1:]), values.dtype))[members] = values
        if folds[0] < 0:
            found["weights"] = loop.engine.get_weights().cpu().numpy().copy()
        if self._path:
            found["path"] = np.array(list(map(self._in_data_units, self._fold_tables, self._path.weight_path)))
        return found | nest("state", self._last_state())
