"""A supervised study: settings x seeds x folds, each member fitted exactly or by gradient descent."""

from collections.abc import Container, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Self

import numpy as np
from xxhash import xxh3_128_hexdigest

from fa_torch.arrays import Array, State
from fa_torch.config.study import Study, check_members
from fa_torch.config.supervised import SupervisedConfig
from fa_torch.data.copies import connect, find_copies
from fa_torch.data.splits import NON_TEST
from fa_torch.devices import require_memory
from fa_torch.errors import UserError
from fa_torch.study.intervals import Bounds, PairedScores, block_means
from fa_torch.study.member import Member
from fa_torch.study.results import Scores, StackResult
from fa_torch.study.task import Conclusion, Rung, Stack, StudyResults, Task
from fa_torch.supervised.methods import penalty_paths
from fa_torch.supervised.methods.base import FitResult, Method, TrainedMember, fit_results
from fa_torch.supervised.methods.exact import ExactMethod, has_closed_form
from fa_torch.supervised.prepared import FitSpec, PreparedData, one_per_setting, read_data, source_key
from fa_torch.supervised.report.conclusion import conclude
from fa_torch.supervised.report.notes import describe_data
from fa_torch.supervised.saved_module import sources_fingerprint
from fa_torch.supervised.selection import fold_scores, metric_bounds, score_setting
from fa_torch.supervised.units import check_units

if TYPE_CHECKING:
    import pandas as pd

_EARLIER_VALIDATION = {"copies": "split", "test_overlap": "score"}  # How runs without these keys were split.


def method_for(specs: list[FitSpec]) -> Method:
    if specs[0].config.fit.method == "exact":
        return ExactMethod(specs)
    from fa_torch.supervised.methods.gradient import GradientMethod  # Exact fits need not wait for Numba to load.

    return GradientMethod(specs)


def _has_several_settings(study: Study[SupervisedConfig]) -> bool:
    return len(study.settings) > 1 or penalty_paths.wants_path(study.config)


class SupervisedTask(Task[SupervisedConfig]):
    step_name = "epoch"
    independent = False
    length_keys, split_keys = ("fit.epochs",), ("validation.test_fraction",)

    def __init__(self, study: Study[SupervisedConfig], frame: "pd.DataFrame | None") -> None:
        super().__init__(study, frame)
        self.classify = self.config.task == "classification"
        self._by_source = self._prepare_data()
        for _, alike in groupby(self.settings, lambda own: (own.config.data, own.config.model, own.config.fit.method)):
            check_units(self._prepared(config := next(alike).config), config)
        self.settings = [new for old in self.settings for new in penalty_paths.expand(old, self._prepared(old.config))]
        self._list_members()
        groups = {
            exact: [s for s in self.specs if (s.config.fit.method == "exact") == exact] for exact in (True, False)
        }
        self._methods = {exact: method_for(specs) for exact, specs in groups.items() if specs}  # Key: is exact.
        for spec in one_per_setting(self.specs):
            self._method(spec).check(spec)
        predicting = [spec.prepared for spec in self.specs if self.classify or spec.config.fit.method != "exact"]
        kept = sum(
            8 * prepared.splits.longest * prepared.data.n_out for prepared in predicting if prepared.splits.n_folds
        )
        require_memory(kept, "Keeping every member's out-of-fold predictions", "Use fewer seeds, or a shorter sweep.")
        sources = self._by_source.values()
        count = len(self.specs[0].data.classes)
        if count > 2 and any(setting.config.threshold != 0.5 for setting in self.settings):
            raise UserError(f"threshold needs two classes, and there are {count}. Remove it.")
        tables = [data for p in sources for data in (p.data, p.test_file and p.test_file.whole) if data]
        self.fingerprint = "".join(data.fingerprint() for data in tables)
        self.fingerprint += "".join(xxh3_128_hexdigest(p.copies.data) for p in sources if p.copies is not None)
        self.fingerprint += sources_fingerprint(setting.config for setting in self.settings)
        self.notes = describe_data(self.specs[0])
        self.supports_data_parallel = all(method.supports_data_parallel for method in self._methods.values())
        self.refit_members = 2.0 if False in self._methods else 0.0
        if all(setting.config.threshold != "auto" for setting in self.settings):
            self.winner_only = ("valid_outputs",)

    def _prepare_data(self) -> dict[str, PreparedData]:
        """Settings share their splits, so rows that are copies under one setting's columns are so for all."""
        several, validation = _has_several_settings(self.study), self.config.validation
        configs = {source_key(setting.config): setting.config for setting in self.settings}
        tables = {source: read_data(config, self._frame) for source, config in configs.items()}
        copies: dict[bytes, Array] = {}
        for data in tables.values() if validation.copies == "together" else ():
            if (found := find_copies(data, validation.time)) is not None:
                rows = data.rows.tobytes()
                copies[rows] = connect(copies[rows], found) if rows in copies else found
        return {
            source: PreparedData(data, configs[source], several, copies.get(data.rows.tobytes()) if copies else None)
            for source, data in tables.items()
        }

    def as_started(self, keys: Container[str]) -> Self:
        """The task that continues a run which recorded these keys. One from before a key existed goes on as it was."""
        earlier = {name: value for name, value in _EARLIER_VALIDATION.items() if f"validation.{name}" not in keys}
        if self.config.validation.test is None:
            earlier.pop("test_overlap", None)
        return self.with_keys({f"validation.{name}": value for name, value in earlier.items()})

    def frozen_keys(self, earlier: Study[SupervisedConfig]) -> dict[str, float]:
        """By default a single setting holds out no test rows, so none are left for a sweep that it grows into."""
        if _has_several_settings(earlier) or earlier.config.validation.test_fraction is not None:
            return {}
        fraction, holds_out = self.config.validation.test_fraction, len(self.specs[0].splits.test) > 0
        return {"validation.test_fraction": 0.0} if fraction == 0 or (fraction is None and holds_out) else {}

    def has_splits_of(self, other: Self) -> bool:
        return all(
            np.array_equal(self._by_source[key].splits.part, own.splits.part) for key, own in other._by_source.items()
        )

    def only(self, members: Sequence[int]) -> Self:
        part = super().only(members)
        part.specs = [self.specs[index] for index in members]
        return part

    def rung(self, setting: int, n_members: int, share: float) -> Rung:
        """Gradient descent cuts both epochs and members. All folds are used before a second seed is."""
        config = self.settings[setting].config
        is_exact, n_folds = config.fit.method == "exact", max(1, self._prepared(config).splits.n_folds)
        chosen = super().rung(setting, n_members, share if is_exact else share**0.5).n_members
        chosen = chosen if chosen < n_folds else min(n_members, round(chosen / n_folds) * n_folds)
        stop = max(1, round(config.fit.epochs * share * n_members / chosen))
        if is_exact or stop >= config.fit.epochs:
            return Rung(chosen, None, chosen / n_members)
        return Rung(chosen, stop, chosen / n_members * stop / config.fit.epochs)

    def take(self, outcome: State, rows: list[int]) -> State:
        return {name: values if name == "width" else values[rows] for name, values in outcome.items()}

    def is_reusable(self, stack: StackResult) -> bool:
        """Exact fits share their factorisations, so their rounding depends on the other settings."""
        return stack.engine != "exact"

    def _prepared(self, config: SupervisedConfig) -> PreparedData:
        return self._by_source[source_key(config)]

    def _list_members(self) -> None:
        """An exact fit draws nothing at random, so it has one seed."""
        self.members, self.specs = [], list[FitSpec]()
        for index, setting in enumerate(self.settings):
            config, prepared = setting.config, self._prepared(setting.config)
            n_folds = 0 if has_closed_form(config) and prepared.strata.groups is None else prepared.splits.n_folds
            seeds = self.seeds[:1] if config.fit.method == "exact" else self.seeds
            check_members(len(self.members) + len(seeds) * n_folds)
            for seed in seeds:
                for fold in range(n_folds) if n_folds else [None]:
                    self.members.append(Member(index, seed, fold))
                    self.specs.append(FitSpec(prepared, config, seed, NON_TEST if fold is None else fold))

    def _method(self, spec: FitSpec) -> Method:
        return self._methods[spec.config.fit.method == "exact"]

    def plan(self, workers: int) -> list[list[int]]:
        specs = dict(zip(self.members, self.specs, strict=True))
        any_seed = {(member.setting, member.fold): spec for member, spec in specs.items()}
        keys = {pair: self._method(spec).stack_key(spec) for pair, spec in any_seed.items()}
        return self.partition(
            lambda member: keys[member.setting, member.fold],
            lambda member: self._method(specs[member]).max_stack_size(specs[member]),
            workers,
        )

    def build(self, members: list[int]) -> Stack:
        specs = [self.specs[index] for index in members]
        return self._method(specs[0]).build(specs, self.data_parallel, not self.started_in_format_1)

    def member_results(self, finished: list[StackResult]) -> dict[str, FitResult]:
        """By each member's ID."""
        return {
            self.member_ids[index]: result
            for stack in finished
            for index, result in zip(stack.members, fit_results(stack.outcome, self.classify), strict=True)
        }

    def _trained(self, finished: list[StackResult]) -> list[list[TrainedMember]]:
        """Each setting's members, by seed and then by fold."""
        results, trained = self.member_results(finished), [list[TrainedMember]() for _ in self.settings]
        for member, member_id, spec in zip(self.members, self.member_ids, self.specs, strict=True):
            trained[member.setting].append(TrainedMember(spec, self._method(spec), results[member_id]))
        return trained

    def score(self, finished: list[StackResult]) -> Scores:
        trained = self._trained(finished)
        scored = [score_setting(own) if own else ({}, {}) for own in trained]
        settings, values = [found for found, _ in scored], [own for _, own in scored if own]
        members = {name: np.concatenate([own[name] for own in values]) for name in values[0]}
        for name, column in (("epochs", "epochs"), ("rank", "matrix_rank")):
            if not np.isnan(found := self.collect(finished, name)).all():
                members[column] = found
        return Scores(members, np.array([member.result.diverged for own in trained for member in own]), settings)

    def bounds(self, setting: int) -> dict[str, Bounds]:
        config = self.settings[setting].config
        losses = () if config.fit.loss.factory else ("loss/train", "loss/valid")  # A user's loss may be negative.
        metrics = {name: metric_bounds(name.partition("_")[2]) for name in config.metrics()}
        return metrics | dict.fromkeys(losses, Bounds(0))

    def paired_scores(self, finished: list[StackResult], scores: Scores) -> PairedScores:
        if not self.config.validation.folds:
            return super().paired_scores(finished, scores)
        trained, n_folds = self._trained(finished), self.specs[0].splits.n_folds
        values = np.full((len(self.settings), len(block_means(np.zeros(n_folds)))), np.nan)
        for setting, places in enumerate(self.members_by_setting()):
            if np.isnan(scores.stopped_at[setting]):
                members = {name: column[places] for name, column in scores.members.items()}
                own = fold_scores(self.study.select, trained[setting], members, scores.settings[setting])
                values[setting, : len(own)] = own[: values.shape[1]]
        unit = "rows" if self.specs[0].splits.longest == 1 else "folds"
        return PairedScores(values, f"{n_folds:,} {unit}", cross_validated=True)

    def remedy(self, finished: list[StackResult]) -> str:
        method = self._methods.get(False) or self._methods[True]
        return method.remedy(max(result.status for result in self.member_results(finished).values()))

    def conclude(self, results: StudyResults) -> Conclusion:
        return conclude(self.settings, self._trained(results.stacks), results)
