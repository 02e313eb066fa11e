"""Members that gradient descent trains."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import nn

from fa_torch.arrays import Array
from fa_torch.config.fit import FitConfig
from fa_torch.devices import Work, choose_device, free_bytes, real_type, require_memory
from fa_torch.jit.threads import n_threads
from fa_torch.models.description import Network
from fa_torch.models.layout import module_layout, module_tensors
from fa_torch.models.modes import initialising
from fa_torch.models.networks import check_sizes
from fa_torch.models.probing import require_logits, require_registered
from fa_torch.supervised.fitted import FittedModel, Rescaled, as_input, custom_module, fitted_model
from fa_torch.supervised.methods.base import FitResult, Method
from fa_torch.supervised.methods.fold_tables import FoldTable, fold_table, read_anew, stack_tables
from fa_torch.supervised.methods.gradient_stack import GradientStack
from fa_torch.supervised.methods.user_training import user_loss, user_optimizer
from fa_torch.supervised.prepared import FitSpec, one_per_setting
from fa_torch.training.engines.base import Tables, Workload
from fa_torch.training.engines.learner import Learner
from fa_torch.training.inputs import Batch
from fa_torch.training.losses import Loss, RowLoss, cross_entropy, squared
from fa_torch.training.optimizers import OptimizerSpec
from fa_torch.training.size import TrainingSize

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


def _custom_start(spec: FitSpec, start: int) -> nn.Module:
    with initialising(spec.seed, start):
        return custom_module(
            spec.config.model, spec.features.encoder, spec.data.n_out, real_type(spec.config.precision)
        )


def _work(spec: FitSpec, n_members: int) -> Work | None:
    """None for a module that cannot go to a GPU."""
    config = spec.config
    size = TrainingSize(config.fit, len(spec.data), n_members, config.precision)
    if config.model.name != "custom":
        return size.of_network(_network(spec, spec.width))
    examples = as_input(spec.features.encoder.examples, real_type(config.precision))
    return size.of_module(_custom_start(spec, 0), examples) if torch.cuda.is_available() else None


def _table_key(spec: FitSpec) -> Hashable:
    config = spec.config
    model = repr(config.model) if config.model.is_linear else bool(spec.data.tensors and config.model.factory)
    patience = config.fit.patience and config.fit.patience_fraction
    return spec.encoding_key, model, config.fit.method == "sgd", patience, bool(config.fit.loss.factory)


def _loss(spec: FitSpec, device: torch.device) -> Loss:
    if spec.config.fit.loss.factory:
        return user_loss(spec.config.fit.loss, spec.data, real_type(spec.config.precision), device)
    return RowLoss(cross_entropy if spec.data.classes else squared)


def _resolved_fit(spec: FitSpec, table: FoldTable) -> FitConfig:
    """With its penalties as numbers."""
    fit, linear = spec.config.fit, spec.config.model.is_linear
    l1, l2 = fit.penalties(len(table.rows.train), linear and bool(spec.data.classes))
    if linear:  # The same objective, for weights in the scaled target's units. A user's loss is in the data's own.
        scale = table.y_scale[0]
        l1, l2 = (l1 * scale, l2 * scale**2) if fit.loss.factory else (l1 / scale, l2)
    return fit if (l1, l2) == (fit.l1, fit.l2 or 0) else fit.model_copy(update={"l1": l1, "l2": l2})


class GradientMethod(Method):
    supports_data_parallel = True

    def __init__(self, specs: Sequence[FitSpec]) -> None:
        super().__init__(specs)
        self._module_sizes: dict[int, int] = {}  # Of users' modules, by the id of a setting's config.
        self._last: tuple[Hashable, list[FoldTable], tuple[Array, Array]] | None = None  # The latest stack's tables.

    @cached_property
    def device(self) -> torch.device:
        wanted = self._specs[0].config.device
        if wanted != "auto":
            return choose_device(wanted)
        settings, counts = one_per_setting(self._specs), Counter(id(spec.config) for spec in self._specs)
        stacks: dict[Hashable, list[FitSpec]] = {}
        for spec in settings:
            stacks.setdefault(self.stack_key(spec), []).append(spec)
        work = [_work(own[0], sum(counts[id(spec.config)] for spec in own)) for own in stacks.values()]
        return choose_device("auto", *filter(None, work)) if all(work) else torch.device("cpu")

    def check(self, spec: FitSpec) -> None:
        config, cpu, module = spec.config, torch.device("cpu"), None
        if config.model.name == "custom":
            require_registered(module := _custom_start(spec, 0), _custom_start(spec, 1))
            self._module_sizes[id(config)] = module_layout(module).size
            if spec.data.classes:
                require_logits(
                    module, partial(module, as_input(spec.features.encoder.examples, real_type(config.precision)))
                )
        what = f"One member with {spec.width:,} features"
        require_memory(sum(self._bytes(spec)), what, "Use a smaller model, or fewer restarts.")
        loss = _loss(spec, cpu)
        if own := user_optimizer(config.fit):  # A mistake in its arguments shows as it is built.
            network = _network(spec, spec.width)
            module = network.module(torch.zeros(network.layout.size)) if module is None else module
            optimizer = OptimizerSpec.of([config.fit], own)
            Learner(module, Workload(loss, optimizer, cpu, config.precision, modules=[module]), 0)

    def stack_key(self, spec: FitSpec) -> Hashable:
        config, fit = spec.config, spec.config.fit
        width = spec.width if config.model.name == "custom" else None
        named = [repr(section) if section.factory else None for section in (fit.loss, fit.optimizer, fit.scheduler)]
        return _table_key(spec), repr(config.model), width, *named, *(getattr(fit, key) for key in _SHARED_KEYS)

    def _n_weights(self, spec: FitSpec) -> int:
        return self._module_sizes.get(id(spec.config)) or _network(spec, spec.width).layout.size

    def _bytes(self, spec: FitSpec) -> tuple[int, int]:
        """Of one member, and of one fold's table."""
        n_rows, size = len(spec.data), real_type(spec.config.precision).itemsize
        member = 6 * size * self._n_weights(spec) + 16 * n_rows
        is_integer = spec.config.model.factory and (stored := spec.data.inputs.numbers.dtype).kind != "f"
        row = spec.width * (stored.itemsize if is_integer else size) + spec.data.y.shape[1] * size
        return member * spec.config.fit.restarts, n_rows * row

    def max_stack_size(self, spec: FitSpec) -> int:
        member, table = self._bytes(spec)
        on_gpu = spec.config.device == "cuda" or (spec.config.device == "auto" and self.device.type != "cpu")
        room = free_bytes(self.device if on_gpu and torch.cuda.is_available() else torch.device("cpu")) // 3
        if table * max(1, spec.splits.n_folds) > room:
            return room // (table + member)
        if on_gpu:
            return min(room // (3 * member), 2**15)
        return min(room // member, max(4 * n_threads(), min(_CPU_STACK_BYTES // member, _MOST_CPU_MEMBERS)))

    def build(self, specs: Sequence[FitSpec], data_parallel: bool = False, widest_fold: bool = True) -> GradientStack:
        firsts = {spec.fold: spec for spec in sorted(specs, key=lambda spec: spec.fold)}
        pads = widest_fold and specs[0].fold >= 0 and specs[0].config.model.name != "custom"
        key = _table_key(specs[0]), tuple(firsts), pads
        if self._last is None or self._last[0] != key:  # Successive stacks mostly read the same tables.
            self._last = None
            tables = [fold_table(spec) for spec in firsts.values()]
            real = np.float64 if specs[0].config.precision == "float64" else np.float32
            folds = range(specs[0].splits.n_folds) if pads else firsts
            width = max(specs[0]._replace(fold=fold).width for fold in folds)
            self._last = key, tables, stack_tables(specs[0], tables, real, width)
        _, tables, (x, y) = self._last
        config, data, restarts = specs[0].config, specs[0].data, specs[0].config.fit.restarts
        indices = np.searchsorted(list(firsts), [spec.fold for spec in specs])
        own_tables = [tables[index] for index in indices]
        fits = [fit for pair in zip(specs, own_tables, strict=True) for fit in [_resolved_fit(*pair)] * restarts]
        widths = {fold: spec.width for fold, spec in firsts.items()}
        starts = [(spec.seed, start, widths[spec.fold]) for spec in specs for start in range(restarts)]
        inputs, targets, source = (torch.from_numpy(a).to(self.device) for a in (x, y, indices.repeat(restarts)))
        read_inputs = read_anew(data, tables, inputs)
        work = Workload(
            _loss(specs[0], self.device),
            OptimizerSpec.of(fits, user_optimizer(config.fit)),
            self.device,
            config.precision,
            example=Batch(inputs[0, :2], targets[0, :2], 2),
            accumulated_rows=config.fit.accumulated_rows,
            seeds=[seed for seed, _, _ in starts],
            data_parallel=data_parallel,
            module_only=read_inputs and "the Dataset's items differ each time, so batches must be read anew",
        )
        if config.model.name == "custom":
            modules = [_custom_start(spec, start) for spec in specs for start in range(restarts)]
            work = replace(work, modules=modules)
        else:
            network = _network(specs[0], x.shape[2])
            drawn = {start: network.initial(*start).astype(x.dtype) for start in set(starts)}
            weights = torch.from_numpy(np.array([drawn[start] for start in starts]))
            work = replace(work, network=network, initial_weights=weights)
        return GradientStack(specs, own_tables, work, Tables(inputs, targets, source, read_inputs=read_inputs), fits)

    def model(self, spec: FitSpec, result: FitResult) -> FittedModel:
        """The scaling of terms and targets is folded into the module."""
        table, flat = fold_table(spec), torch.tensor(result.weights)
        features, centre, scale = table.features, torch.as_tensor(table.y_centre), torch.as_tensor(table.y_scale)
        if spec.config.model.name == "custom":
            module = Rescaled(_custom_start(spec, 0), spec.data.n_out).eval()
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
