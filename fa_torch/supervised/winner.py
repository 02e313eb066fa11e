"""Once the winner is chosen: score it on the test rows, refit it on all rows, and save it."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from fa_torch.arrays import Array, State
from fa_torch.data.copies import count_copies
from fa_torch.data.splits import EVERY_ROW, NON_TEST
from fa_torch.data.tables import write_csv
from fa_torch.errors import UserError
from fa_torch.solvers.fits import FAILURES
from fa_torch.study.task import Conclusion, StudyResults
from fa_torch.supervised import figures, lessons, verdict
from fa_torch.supervised.coefficients import coefficients, equations, refined, write_coefficients
from fa_torch.supervised.describe import describe_missing_codes, describe_splits
from fa_torch.supervised.exact import ExactMethod
from fa_torch.supervised.metrics import decide
from fa_torch.supervised.predictor import Predictor
from fa_torch.supervised.problem import Job
from fa_torch.supervised.verdict import Scored

if TYPE_CHECKING:
    from fa_torch.supervised.task import SupervisedTask


def _refit(task: "SupervisedTask", results: StudyResults, places: Array) -> tuple[Predictor, Predictor, State, int]:
    """The winner fitted to the non-test rows and to all rows, and the latter's outcome and row in it."""
    usable = places[~results.scores.diverged[places]]
    job = task.jobs[usable[0] if len(usable) else places[0]]
    method, fitted = task.method(job), {}
    if job.fold == NON_TEST and len(usable):
        fitted[NON_TEST] = task.outcomes[usable[0]]
    folds = [NON_TEST, EVERY_ROW] if len(job.problem.splits.train(NON_TEST)) < len(job.problem.data) else [NON_TEST]
    if todo := [job._replace(fold=fold) for fold in folds if fold not in fitted]:
        # A user's module is built for one width, which the test rows' categories may change.
        groups = [[one] for one in todo] if job.config.model.name == "custom" else [todo]
        for number, group in enumerate(groups):
            outcome = results.train_stack("refit" + "-all" * number, partial(method.refit, group))
            if status := int(outcome["diverged"].max()):
                remedy = FAILURES[status] if isinstance(method, ExactMethod) else task.remedy(results.stacks)
                raise UserError(
                    f"The best setting, {task.settings[results.best].label}, diverged when refitted. {remedy}"
                )
            fitted |= {one.fold: (outcome, row) for row, one in enumerate(group)}
    threshold = task.thresholds[results.best]
    models = [Predictor.of(job, *method.model(job._replace(fold=fold), *fitted[fold]), threshold) for fold in folds]
    return models[0], models[-1], *fitted[folds[-1]]


def _out_of_fold(task: "SupervisedTask", results: StudyResults, places: Array) -> tuple[Array, Array, Array]:
    """The validated rows of the first seed with the fewest diverged folds, the fold of each, and its outputs."""
    seeds = np.array([task.members[place].seed for place in places])
    diverged = results.scores.diverged[places]
    seed = min(np.unique(seeds), key=lambda seed: diverged[seeds == seed].sum())
    places = places[(seeds == seed) & ~diverged]
    jobs = [task.jobs[place] for place in places]
    method = task.method(jobs[0])
    kept = all({"valid_outputs", "left_out"} & task.outcomes[place][0].keys() for place in places)
    if isinstance(method, ExactMethod) and not kept:
        outcome = results.train_stack("predictions", partial(method.predictions, jobs))
        task.outcomes |= {place: (outcome, row) for row, place in enumerate(places)}
    outcome, row = task.outcomes[places[0]]
    if "left_out" in outcome:
        rows = jobs[0].problem.splits.train(NON_TEST)
        return rows, np.arange(len(rows)), jobs[0].problem.data.y[rows] - outcome["left_out"][row].T
    return task.out_of_fold(places)


def _write_out_of_fold(
    job: Job, final: Predictor, rows: Array, folds: Array, outputs: Array, results: StudyResults
) -> None:
    data = job.problem.data
    columns = {"row": data.rows[rows], "fold": folds}
    if data.classes:
        columns["actual"] = np.array(final.class_names, dtype=object)[data.y[rows, 0].astype(int)]
    else:
        names = ["actual"] if len(data.targets) == 1 else [f"actual_{spec.name}" for spec in data.targets]
        columns |= dict(zip(names, data.y[rows].T, strict=True))
    write_csv(results.folder / "out_of_fold.csv", [(None, columns | final.columns(outputs))])


def _opening(task: "SupervisedTask", job: Job, best: int) -> str:
    model, count = job.config.model, len(task.settings)
    family = {
        "linear": "logistic regression" if task.classify else "linear regression",
        "polynomial": "a polynomial of " + ("chosen terms" if model.terms else f"degree {model.degree}"),
        "mlp": f"a ReLU network with layers {model.hidden}",
        "custom": f"the module {(model.factory or '').rpartition('/')[2]}",
    }[model.name]
    if count == 1:
        return f"The model is {family}."
    return f"The best of {count:,} settings by {task.study.select} is {family}: {task.settings[best].label}."


def _add_coefficients(conclusion: Conclusion, job: Job, final: Predictor, rank: float, results: StudyResults) -> None:
    data, found = job.problem.data, coefficients(final, job.problem.data.inputs)
    remarks = []
    if not np.isnan(rank):
        rank, count = int(rank) + job.config.model.intercept, len(found.terms)
        conclusion.summary |= {"rank": rank, "terms": count}
        if not data.classes and not job.config.fit.l2:
            found = refined(found, final, data) if rank == count else found
            remarks = [f"Its {count:,} terms have rank {rank:,}, so this is the fit of least norm."] * (rank < count)
    write_coefficients(found, bool(data.classes), results.folder / "coefficients.csv")
    conclusion.headline += equations(found, bool(data.classes)) + remarks
    conclusion.elements.append(figures.coefficient_sheet(found))


def conclude(task: "SupervisedTask", results: StudyResults) -> Conclusion:
    places = task.members_by_setting()[results.best]
    job = task.jobs[places[0]]
    problem, config, found = job.problem, job.config, results.scores.settings[results.best]
    tested, final, outcome, row = _refit(task, results, places)
    final.save(results.folder / "model")
    lead = verdict.leading_metrics(problem, config.threshold == "auto")
    kind = "valid" if config.validation.folds else "train"
    shown = [f"{kind}_{name}" for name in lead] + ["train_log_loss" if task.classify else "train_mse"]
    conclusion = Conclusion([_opening(task, job, results.best)], shown)
    headline, summary = conclusion.headline, conclusion.summary
    summary |= {"rows": len(problem.data), "test_rows": 0}

    scored, test = None, problem.test_rows()
    if config.validation.folds:
        rows, folds, outputs = _out_of_fold(task, results, places)
        _write_out_of_fold(job, final, rows, folds, outputs, results)
        scored, parts = Scored(problem.data.y[rows], outputs, "out-of-fold rows"), problem.splits.part[rows]
        estimates = {name.removeprefix("valid_"): value for name, value in found.items() if name.startswith("valid_")}
        where = f"In cross-validation on {len(rows):,} rows"
        if lost := int(results.scores.diverged[places].sum()):
            where += f", without {lost:,} of {len(places):,} members that diverged"
        where += " (which also chose it, and so flatter it a little)" if len(task.settings) > 1 else ""
        conclusion.elements += lessons.row_by_row(job, rows, outputs)
    if test is not None:
        scored, parts = Scored(test.y, tested.outputs(test.inputs), "test rows"), None
        estimates = verdict.score_test(test, scored.outputs, problem, final.threshold)
        where, summary["test_rows"] = f"On {len(test):,} untouched test rows", len(test)
        for name, estimate in estimates.items():
            conclusion.metrics |= dict(
                zip((f"test_{name}{end}" for end in ("", "_low", "_high")), estimate, strict=True)
            )
        if problem.test_file and problem.test_file.flaw:
            where = f"On {len(test):,} test rows, which flatter it because {problem.test_file.flaw}"
        if task.classify and np.ptp(test.y) == 0:
            where += ", all of one class"
    if scored is None:
        headline.append("No rows were held out, so these scores say nothing about new data.")
    else:
        summary["baseline"] = verdict.scores(scored.y, verdict.guesses(problem, parts, len(scored.y)), problem, 0.5)
        headline += verdict.in_words(problem, where, estimates, summary["baseline"], lead)
        headline += describe_splits(job)
        conclusion.elements += figures.quality(scored, final, decide(scored.outputs, final.threshold), "recall" in lead)

    if problem.copies is not None:
        summary["copies"] = count_copies(problem.copies)
    headline += describe_missing_codes(job)
    if task.classify:
        summary["classes"] = final.class_names
    if len(final.class_names) == 2:
        summary |= {"positive": final.class_names[1], "threshold": final.threshold}
        if final.threshold != 0.5:
            headline.append(f"It predicts {final.class_names[1]} when that probability is above {final.threshold:.3g}.")
    if config.model.is_linear:
        _add_coefficients(conclusion, job, final, outcome["rank"][row] if "rank" in outcome else np.nan, results)
    failed = {
        int(own["diverged"][at])
        for place, (own, at) in task.outcomes.items()
        if task.jobs[place].config.fit.method == "exact"
    }
    headline += [f"For some settings: {FAILURES[status]}" for status in failed if status]
    if config.report:
        conclusion.elements += figures.importance(tested, problem, test) + lessons.of_study(task, results, final)
    return conclusion
