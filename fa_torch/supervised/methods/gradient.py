"""Members that SGD or Adam trains."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import nn

from fa_torch.arrays import Array
from fa_torch.config.fit import FitConfig
from fa_torch.devices import choose_device, free_bytes, real_type, require_memory
from fa_torch.jit.threads import n_threads
from fa_torch.models.description import Network
from fa_torch.models.layout import module_layout, module_tensors
from fa_torch.models.modes import initialising
from fa_torch.models.networks import check_sizes
from fa_torch.models.probing import require_registered
from fa_torch.supervised.fitted import FittedModel, Rescaled, custom_module, fitted_model
from fa_torch.supervised.methods.base import FitResult, Method
from fa_torch.supervised.methods.fold_tables import FoldTable, fold_table, stack_tables
from fa_torch.supervised.methods.gradient_stack import GradientStack
from fa_torch.supervised.prepared import FitSpec, one_per_setting
from fa_torch.training.engines.base import Tables, Workload
from fa_torch.training.inputs import Batch
from fa_torch.training.losses import RowLoss, cross_entropy, squared
from fa_torch.training.optimizers import OptimizerSpec

# The members of a stack agree on these keys of `fit`. The others may differ.
_SHARED_KEYS = ("method", "batch_size", "epochs", "accumulate", "shuffle", "restarts", "restart_epochs", "average")
_CPU_STACK_BYTES = 2**26
_MOST_CPU_MEMBERS = 500


def _network(spec: FitSpec, width: int) -> Network:
    """For a user's module, a network from which to estimate its time and memory."""
    model = spec.config.model
    sizes = (width, *(() if model.is_linear else model.hidden), spec.data.n_out)
    check_sizes(sizes)
    return Network(sizes, model.intercept)


def _custom_start(spec: FitSpec, width: int, start: int) -> nn.Module:
    with initialising(spec.seed, start):
        return custom_module(spec.config.model, width, spec.data.n_out, real_type(spec.config.precision))


def _table_key(spec: FitSpec) -> Hashable:
    config = spec.config
    model = repr(config.model) if config.model.is_linear else None
    patience = config.fit.patience and config.fit.patience_fraction
    return spec.encoding_key, model, config.fit.method == "sgd", patience


def _resolved_fit(spec: FitSpec, table: FoldTable) -> FitConfig:
    """With its penalties as numbers."""
    fit, linear = spec.config.fit, spec.config.model.is_linear
    l1, l2 = fit.penalties(len(table.rows.train), linear and bool(spec.data.classes))
    l1 = l1 / table.y_scale[0] if linear else l1  # The same objective, in the scaled target's units.
    return fit if (l1, l2) == (fit.l1, fit.l2 or 0) else fit.model_copy(update={"l1": l1, "l2": l2})


class GradientMethod(Method):
    supports_data_parallel = True
    _last: tuple[Hashable, list[FoldTable], tuple[Array, Array]] | None = None  # The tables of the latest stack.

    @cached_property
    def device(self) -> torch.device:
        seconds = steps = 0.0
        counts = Counter(id(spec.config) for spec in self._specs)
        for spec in one_per_setting(self._specs):
            fit, n_rows = spec.config.fit, len(spec.data)
            row_seconds = _network(spec, spec.width).row_seconds()
            seconds += counts[id(spec.config)] * fit.epochs * n_rows * row_seconds
            steps = max(steps, fit.epochs * (1 if fit.batch_size == "full" else n_rows / fit.batch_size))
        return choose_device(self._specs[0].config.device, seconds / min(n_threads(), len(self._specs)), steps)

    def check(self, spec: FitSpec) -> None:
        width = spec.width
        if spec.config.model.name == "custom":
            first, second = (_custom_start(spec, width, start) for start in (0, 1))
            require_registered(first, second)
        require_memory(
            sum(self._bytes(spec)), f"One member with {width:,} features", "Use a smaller model, or fewer restarts."
        )

    def stack_key(self, spec: FitSpec) -> Hashable:
        config = spec.config
        width = spec.width if config.model.name == "custom" else None
        return _table_key(spec), repr(config.model), width, *(getattr(config.fit, key) for key in _SHARED_KEYS)

    def _bytes(self, spec: FitSpec) -> tuple[int, int]:
        """Of one member, and of one fold's table."""
        width, n_rows = spec.width, len(spec.data)
        size = real_type(spec.config.precision).itemsize
        member = 6 * size * _network(spec, width).layout.size + 16 * n_rows
        return member * spec.config.fit.restarts, size * n_rows * (width + spec.data.y.shape[1])

    def max_stack_size(self, spec: FitSpec) -> int:
        member, table = self._bytes(spec)
        on_gpu = spec.config.device == "cuda" or (spec.config.device == "auto" and self.device.type == "cuda")
        room = free_bytes(self.device if on_gpu and torch.cuda.is_available() else torch.device("cpu")) // 3
        if table * max(1, spec.splits.n_folds) > room:
            return room // (table + member)
        if on_gpu:
            return min(room // (3 * member), 2**15)
        return min(room // member, max(4 * n_threads(), min(_CPU_STACK_BYTES // member, _MOST_CPU_MEMBERS)))

    def build(self, specs: Sequence[FitSpec], data_parallel: bool = False) -> GradientStack:
        firsts = {spec.fold: spec for spec in sorted(specs, key=lambda spec: spec.fold)}
        key = _table_key(specs[0]), tuple(firsts)
        if self._last is None or self._last[0] != key:  # Successive stacks mostly read the same tables.
            self._last = None
            tables = [fold_table(spec) for spec in firsts.values()]
            real = np.float64 if specs[0].config.precision == "float64" else np.float32
            self._last = key, tables, stack_tables(specs[0], tables, real)
        _, tables, (x, y) = self._last
        config, data, restarts = specs[0].config, specs[0].data, specs[0].config.fit.restarts
        indices = np.searchsorted(list(firsts), [spec.fold for spec in specs])
        own_tables = [tables[index] for index in indices]
        fits = [fit for pair in zip(specs, own_tables, strict=True) for fit in [_resolved_fit(*pair)] * restarts]
        widths = {fold: spec.width for fold, spec in firsts.items()}
        starts = [(spec.seed, start, widths[spec.fold]) for spec in specs for start in range(restarts)]
        inputs, targets, source = (torch.from_numpy(a).to(self.device) for a in (x, y, indices.repeat(restarts)))
        work = Workload(
            RowLoss(cross_entropy if data.classes else squared),
            OptimizerSpec.of(fits),
            self.device,
            config.precision,
            example=Batch(inputs[0, :2], targets[0, :2], 2),
            accumulated_rows=config.fit.accumulated_rows,
            seeds=[seed for seed, _, _ in starts],
            data_parallel=data_parallel,
        )
        if config.model.name == "custom":
            modules = [_custom_start(specs[0]._replace(seed=seed), width, start) for seed, start, width in starts]
            work = replace(work, modules=modules)
        else:
            network = _network(specs[0], x.shape[2])
            drawn = {start: network.initial(*start).astype(x.dtype) for start in set(starts)}
            weights = torch.from_numpy(np.array([drawn[start] for start in starts]))
            work = replace(work, network=network, initial_weights=weights)
        return GradientStack(specs, own_tables, work, Tables(inputs, targets, source), fits)

    def model(self, spec: FitSpec, result: FitResult) -> FittedModel:
        """The scaling of terms and targets is folded into the module."""
        table, flat = fold_table(spec), torch.tensor(result.weights)
        features, centre, scale = table.features, torch.as_tensor(table.y_centre), torch.as_tensor(table.y_scale)
        if spec.config.model.name == "custom":
            module = Rescaled(_custom_start(spec, features.width, 0), spec.data.n_out).eval()
            module_layout(module.inner).unpack(flat, module_tensors(module.inner))
            module.centre, module.scale = centre, scale
            return FittedModel(features.encoder, module)
        blocks = _network(spec, int(result.width)).layout.views(flat.double())
        blocks[0] = blocks[0][:, : features.width] * torch.as_tensor(table.gain)
        if not spec.config.model.intercept:
            return fitted_model(spec, features, [blocks[0] * scale[:, None]])
        blocks[1] = blocks[1] - blocks[0] @ torch.as_tensor(table.centre)
        blocks[-2:] = blocks[-2] * scale[:, None], blocks[-1] * scale + centre
        return fitted_model(spec, features, blocks)

    def remedy(self, status: int) -> str:
        lowest = min(spec.config.fit.lr for spec in self._specs)
        scaling = "" if self._specs[0].config.data.standardize else ", or set data.standardize: true"
        return f"Lower fit.lr, for example to {lowest / 100:.2g}{scaling}."
