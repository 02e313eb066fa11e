"""A supervised study: settings x seeds x folds, each member fitted exactly or by gradient descent."""

from collections.abc import Container, Hashable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from xxhash import xxh3_128_hexdigest

from fa_torch.arrays import Array, State
from fa_torch.config.study import Study, check_members, read_study
from fa_torch.config.supervised import SupervisedConfig
from fa_torch.data.copies import connect, find_copies
from fa_torch.data.splits import NON_TEST
from fa_torch.devices import require_memory
from fa_torch.errors import UserError
from fa_torch.imports import source_hash
from fa_torch.solvers.fits import FAILURES
from fa_torch.solvers.logistic import STALLED
from fa_torch.study.intervals import Estimate
from fa_torch.study.member import Member
from fa_torch.study.results import Scores, StackResult
from fa_torch.study.task import Conclusion, Stack, StudyResults, Task
from fa_torch.supervised import paths
from fa_torch.supervised.describe import describe_data
from fa_torch.supervised.exact import ExactMethod, has_closed_form
from fa_torch.supervised.metrics import best_threshold, tally
from fa_torch.supervised.problem import ENCODING_KEYS, Job, Problem, read_data
from fa_torch.supervised.scoring import DECISION_METRICS, member_scores, setting_scores
from fa_torch.supervised.units import check_units

if TYPE_CHECKING:
    import pandas as pd

    from fa_torch.supervised.gradient import GradientMethod


_THRESHOLD_FOLDS = 10  # More folds than this share their thresholds.
_EARLIER_VALIDATION = {"copies": "split", "test_overlap": "score"}  # How runs without these keys were split.


def method_for(jobs: list[Job]) -> "ExactMethod | GradientMethod":
    if jobs[0].config.fit.method == "exact":
        return ExactMethod(jobs)
    from fa_torch.supervised.gradient import GradientMethod  # Exact fits need not wait for Numba to load.

    return GradientMethod(jobs)


class SupervisedTask(Task[SupervisedConfig]):
    step_name = "epoch"
    independent = False

    def __init__(self, study: Study[SupervisedConfig], frame: "pd.DataFrame | None") -> None:
        super().__init__(study)
        self.classify = self.config.task == "classification"
        self._frame = frame
        self._problems = self._read_problems()
        for setting in self.settings:
            check_units(self._problem(setting.config), setting.config)
        self.settings = [new for old in self.settings for new in paths.expand(old, self._problem(old.config))]
        self._enlist()
        groups = {exact: [j for j in self.jobs if (j.config.fit.method == "exact") == exact] for exact in (True, False)}
        self._methods = {exact: method_for(jobs) for exact, jobs in groups.items() if jobs}
        for job in {id(job.config): job for job in self.jobs}.values():
            self.method(job).check(job)
        predicting = [job.problem for job in self.jobs if self.classify or job.config.fit.method != "exact"]
        kept = sum(8 * problem.splits.longest * problem.data.n_out for problem in predicting if problem.splits.n_folds)
        require_memory(kept, "Keeping every member's out-of-fold predictions", "Use fewer seeds, or a shorter sweep.")
        problems = self._problems.values()
        count = len(self.jobs[0].problem.data.classes)
        if count > 2 and any(setting.config.threshold != 0.5 for setting in self.settings):
            raise UserError(f"threshold needs two classes, and there are {count}. Remove it.")
        tables = [data for p in problems for data in (p.data, p.test_file and p.test_file.whole) if data]
        self.fingerprint = "".join(data.fingerprint() for data in tables)
        self.fingerprint += "".join(xxh3_128_hexdigest(p.copies.data) for p in problems if p.copies is not None)
        self.fingerprint += "".join(sorted({source_hash(s.config.model.factory) for s in self.settings}))
        self.notes = describe_data(self.jobs[0])
        self.supports_data_parallel = all(method.supports_data_parallel for method in self._methods.values())
        self.thresholds = [0.5 if s.config.threshold == "auto" else s.config.threshold for s in self.settings]
        self.outcomes: dict[int, tuple[State, int]] = {}  # For each member, its stack's outcome and its row in that.

    def _read_problems(self) -> dict[str, Problem]:
        """Settings share their splits, so rows that are copies under one setting's columns are so for all."""
        several, validation = len(self.settings) > 1 or paths.wants_path(self.config), self.config.validation
        configs = {self._source(setting.config): setting.config for setting in self.settings}
        tables = {source: read_data(config, self._frame) for source, config in configs.items()}
        copies: dict[bytes, Array] = {}
        for data in tables.values() if validation.copies == "together" else ():
            if (found := find_copies(data, validation.time)) is not None:
                rows = data.rows.tobytes()
                copies[rows] = connect(copies[rows], found) if rows in copies else found
        return {
            source: Problem(data, configs[source], several, copies.get(data.rows.tobytes()) if copies else None)
            for source, data in tables.items()
        }

    def as_started(self, keys: Container[str]) -> "SupervisedTask":
        """The task that continues a run which recorded these keys. One from before a key existed goes on as it was."""
        earlier = {name: value for name, value in _EARLIER_VALIDATION.items() if f"validation.{name}" not in keys}
        if self.config.validation.test is None:
            earlier.pop("test_overlap", None)
        if not earlier:
            return self
        study = read_study(self.study.resolved, [f"validation.{name}={value}" for name, value in earlier.items()])
        return SupervisedTask(replace(study, name=self.study.name), self._frame)

    @staticmethod
    def _source(config: SupervisedConfig) -> str:
        return repr([value for name, value in vars(config.data).items() if name not in ENCODING_KEYS])

    def _problem(self, config: SupervisedConfig) -> Problem:
        return self._problems[self._source(config)]

    def _enlist(self) -> None:
        """An exact fit draws nothing at random, so it has one seed."""
        self.members, self.jobs = [], list[Job]()
        for index, setting in enumerate(self.settings):
            config, problem = setting.config, self._problem(setting.config)
            n_folds = 0 if has_closed_form(config) and problem.strata.groups is None else problem.splits.n_folds
            seeds = self.seeds[:1] if config.fit.method == "exact" else self.seeds
            check_members(len(self.members) + len(seeds) * n_folds)
            for seed in seeds:
                for fold in range(n_folds) if n_folds else [None]:
                    self.members.append(Member(index, seed, fold))
                    self.jobs.append(Job(problem, config, seed, NON_TEST if fold is None else fold))

    def method(self, job: Job) -> "ExactMethod | GradientMethod":
        return self._methods[job.config.fit.method == "exact"]

    def plan(self, workers: int) -> list[list[int]]:
        jobs = dict(zip(self.members, self.jobs, strict=True))
        shapes: dict[tuple[int, int | None], Hashable] = {}

        def shape(member: Member) -> Hashable:
            if (key := (member.setting, member.fold)) not in shapes:
                shapes[key] = self.method(jobs[member]).shape(jobs[member])
            return shapes[key]

        return self.partition(shape, lambda member: self.method(jobs[member]).most(jobs[member]), workers)

    def build(self, members: list[int]) -> Stack:
        jobs = [self.jobs[place] for place in members]
        # A model fitted to all non-test rows is kept, because the winner's need not be fitted again.
        return self.method(jobs[0]).build(jobs, keep=jobs[0].fold == NON_TEST, together=self.data_parallel)

    def remedy(self, finished: list[StackResult]) -> str:
        if False not in self._methods:
            return FAILURES[max(int(outcome["diverged"][row]) for outcome, row in self.outcomes.values()) or STALLED]
        lowest = min(job.config.fit.lr for job in self.jobs if job.config.fit.method != "exact")
        scaling = "" if self.config.data.standardize else ", or set data.standardize: true"
        return f"Lower fit.lr, for example to {lowest / 100:.2g}{scaling}."

    def out_of_fold(self, places: Array) -> tuple[Array, Array, Array]:
        """For members of one seed: each validated row, its fold, and the outputs for it, in the rows' order."""
        jobs = [self.jobs[place] for place in places]
        rows = [job.problem.splits.valid(job.fold) for job in jobs]
        found = (self.outcomes[place] for place in places)
        outputs = np.concatenate(
            [part["valid_outputs"][row, : len(own)] for (part, row), own in zip(found, rows, strict=True)]
        )
        order = np.argsort(all_rows := np.concatenate(rows), kind="stable")
        return all_rows[order], np.repeat([job.fold for job in jobs], list(map(len, rows)))[order], outputs[order]

    def _choose_threshold(self, index: int, places: Array, valid: Array) -> None:
        """Choose a setting's threshold, and tally each fold again at the one that the other folds would choose."""
        chosen = []
        for own in places:
            rows, folds, outputs = self.out_of_fold(own)
            y = self.jobs[own[0]].problem.data.y[rows]
            chosen.append(best_threshold(outputs[:, 0], y[:, 0]))
            others = [folds % _THRESHOLD_FOLDS != fold for fold in range(min(len(own), _THRESHOLD_FOLDS))]
            thresholds = np.array([best_threshold(outputs[some, 0], y[some, 0]) for some in others])
            for place in own[np.isfinite(valid[own, 0])]:
                fold = self.jobs[place].fold
                valid[place] = tally(
                    outputs[None, folds == fold], y[folds == fold], None, thresholds[[fold % _THRESHOLD_FOLDS]]
                )
        self.thresholds[index] = float(np.median(chosen))

    def score(self, finished: list[StackResult]) -> Scores:
        self.outcomes = {place: (stack.outcome, row) for stack in finished for row, place in enumerate(stack.members)}
        found = [self.outcomes[place] for place in range(len(self.members))]
        kinds = ["valid", "train"] if self.config.validation.folds else ["train"]
        tallies = {kind: np.array([outcome[f"{kind}_tally"][row] for outcome, row in found]) for kind in kinds}
        diverged = self.collect(finished, "diverged") > 0
        for table in tallies.values():
            diverged |= ~np.isfinite(table[:, 1])
        for table in tallies.values():
            table[diverged] = np.nan
        margins, known = self.collect(finished, "valid_margin"), self.config.metrics()
        centres = None if self.classify else np.array([job.problem.y_centre for job in self.jobs])
        settings, automatic = [], np.zeros(len(found), dtype=bool)
        for index, places in enumerate(self.members_by_setting()):
            places = places.reshape(len({self.members[place].seed for place in places}), -1)
            scores: dict[str, Estimate] = {}
            if self.settings[index].config.threshold == "auto":
                self._choose_threshold(index, places, tallies["valid"])
                automatic[places] = True
            for kind, table in tallies.items():
                margin = margins[places[0, 0]] if kind == "valid" else np.nan
                scores |= setting_scores(
                    kind, table[places], None if centres is None else centres[places[0, 0]], margin
                )
            # Training rows were tallied before the threshold was known.
            unknown = [f"train_{name}" for name in DECISION_METRICS if automatic[places[0, 0]]]
            settings.append({name: value for name, value in scores.items() if name in known and name not in unknown})
        members = {n: v for kind in kinds for n, v in member_scores(kind, tallies[kind], centres).items() if n in known}
        for name in DECISION_METRICS if self.classify else ():
            members[f"train_{name}"] = np.where(automatic, np.nan, members[f"train_{name}"])
        for name, column in (("epochs", "epochs"), ("rank", "matrix_rank")):
            if not np.isnan(values := self.collect(finished, name)).all():
                members[column] = values
        return Scores(members, diverged, settings)

    def conclude(self, results: StudyResults) -> Conclusion:
        from fa_torch.supervised.winner import conclude

        return conclude(self, results)
