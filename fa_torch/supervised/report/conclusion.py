"""Once the best setting is chosen: score it on the test rows, refit it on all rows, and save it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fa_torch.config.study import Setting
from fa_torch.config.supervised import SupervisedConfig
from fa_torch.data.copies import count_copies
from fa_torch.data.splits import EVERY_ROW, NON_TEST
from fa_torch.data.tables import write_csv
from fa_torch.errors import UserError
from fa_torch.study.intervals import with_interval
from fa_torch.study.task import Conclusion, StudyResults
from fa_torch.supervised.coefficients import coefficients, equations, refined, write_coefficients
from fa_torch.supervised.methods.base import TrainedMember, train_extra
from fa_torch.supervised.methods.exact import ExactMethod
from fa_torch.supervised.predictor import Predictor
from fa_torch.supervised.prepared import FitSpec
from fa_torch.supervised.report import model_plots, test_scores
from fa_torch.supervised.report.notes import describe_missing_codes, describe_splits
from fa_torch.supervised.report.sweep_plots import sweep_plots
from fa_torch.supervised.selection import OutOfFold, by_seed, out_of_fold, threshold_of


def _refit(members: Sequence[TrainedMember], label: str, results: StudyResults) -> list[TrainedMember]:
    """The best setting fitted to the non-test rows, and then to all rows if there are more."""
    spec, method, result = member = min(members, key=lambda member: member.result.diverged)
    fitted = [member] if spec.fold == NON_TEST and not result.diverged else []
    folds = [NON_TEST, EVERY_ROW] if len(spec.splits.train(NON_TEST)) < len(spec.data) else [NON_TEST]
    todo = [spec._replace(fold=fold) for fold in folds[len(fitted) :]]
    # A user's module is built for one width, which the test rows' categories may change.
    groups = [[one] for one in todo] if spec.config.model.name == "custom" else [todo]
    for number, group in enumerate(filter(None, groups)):
        fitted += train_extra(results, "refit" + "-all" * number, method, method.refit, group)
        if status := max(member.result.status for member in fitted):
            raise UserError(f"The best setting, {label}, diverged when refitted. {method.remedy(status)}")
    return fitted


def _out_of_fold(members: Sequence[TrainedMember], results: StudyResults) -> OutOfFold:
    """Of the first seed with the fewest diverged folds."""
    members = min(by_seed(members), key=lambda own: sum(member.result.diverged for member in own))
    members, method = [member for member in members if not member.result.diverged], members[0].method
    kept = all(member.result.valid_outputs.size or member.result.left_out.size for member in members)
    if not kept:
        members = train_extra(results, "predictions", method, method.predictions, [member.spec for member in members])
    return out_of_fold(members)


def _write_out_of_fold(spec: FitSpec, final: Predictor, found: OutOfFold, folder: Path) -> None:
    data = spec.data
    columns = {"row": data.rows[found.rows], "fold": found.folds}
    if data.classes:
        columns["actual"] = np.array(final.class_names, dtype=object)[found.y[:, 0].astype(int)]
    else:
        names = ["actual"] if len(data.targets) == 1 else [f"actual_{column.name}" for column in data.targets]
        columns |= dict(zip(names, found.y.T, strict=True))
    write_csv(folder / "out_of_fold.csv", [(None, columns | final.columns(found.outputs))])


def _opening(config: SupervisedConfig, label: str, count: int) -> str:
    model = config.model
    family = {
        "linear": "logistic regression" if config.task == "classification" else "linear regression",
        "polynomial": "a polynomial of " + ("chosen terms" if model.terms else f"degree {model.degree}"),
        "mlp": f"a ReLU network with layers {model.hidden}",
        "custom": f"the module {(model.factory or '').rpartition('/')[2]}",
    }[model.name]
    if count == 1:
        return f"The model is {family}."
    return f"The best of {count:,} settings by {config.select} is {family}: {label}."


def _add_coefficients(conclusion: Conclusion, spec: FitSpec, final: Predictor, rank: float, folder: Path) -> None:
    data, found = spec.data, coefficients(final, spec.data.inputs)
    remarks = []
    if not np.isnan(rank):
        rank, count = int(rank) + spec.config.model.intercept, len(found.terms)
        conclusion.summary |= {"rank": rank, "terms": count}
        if not data.classes and not spec.config.fit.l2:
            found = refined(found, final, data) if rank == count else found
            remarks = [f"Its {count:,} terms have rank {rank:,}, so this is the fit of least norm."] * (rank < count)
    write_coefficients(found, bool(data.classes), folder / "coefficients.csv")
    conclusion.headline += equations(found, bool(data.classes)) + remarks
    conclusion.elements += [model_plots.coefficient_table(found)] if data.has_columns else []


def conclude(
    settings: list[Setting[SupervisedConfig]], trained: list[list[TrainedMember]], results: StudyResults
) -> Conclusion:
    """trained: each setting's members."""
    members, label, found = trained[results.best], settings[results.best].label, results.scores.settings[results.best]
    spec = members[0].spec
    prepared, config, classify = spec.prepared, spec.config, bool(spec.data.classes)
    refitted, threshold = _refit(members, label, results), threshold_of(members)
    predictors = [Predictor.of(spec, method.model(own, result), threshold) for own, method, result in refitted]
    tested, final = predictors[0], predictors[-1]
    final.save(results.folder / "model", config.factories())
    lead = test_scores.leading_metrics(spec.data, config.threshold == "auto")
    kind = "valid" if config.validation.folds else "train"
    shown = [f"{kind}_{name}" for name in lead] + ["train_log_loss" if classify else "train_mse"]
    conclusion = Conclusion([_opening(config, label, len(settings))], shown)
    headline, summary = conclusion.headline, conclusion.summary
    summary |= {"rows": len(spec.data), "test_rows": 0}

    scored, parts, test = None, None, prepared.test_rows()
    if config.validation.folds:
        rows, _, y, outputs = validated = _out_of_fold(members, results)
        _write_out_of_fold(spec, final, validated, results.folder)
        scored, parts = model_plots.HeldOutPredictions(y, outputs, "out-of-fold rows"), spec.splits.part[rows]
        estimates = {name.removeprefix("valid_"): value for name, value in found.items() if name.startswith("valid_")}
        where = f"In cross-validation on {len(rows):,} rows"
        if lost := sum(member.result.diverged for member in members):
            where += f", without {lost:,} of {len(members):,} members that diverged"
        where += " (which also chose it, and so flatter it a little)" if len(settings) > 1 else ""
        conclusion.elements += model_plots.leave_one_out_table(spec, validated)
    if test is not None:
        scored, parts = model_plots.HeldOutPredictions(test.y, tested.outputs(test.inputs), "test rows"), None
        estimates = test_scores.score_test(test, scored.outputs, prepared, threshold)
        where, summary["test_rows"] = f"On {len(test):,} untouched test rows", len(test)
        if results.grown:
            where = f"On {len(test):,} test rows, which have been scored before, when the study was smaller"
        for name, estimate in estimates.items():
            conclusion.metrics |= with_interval(f"test_{name}", estimate)
        if prepared.test_file and prepared.test_file.scored_overlap:
            where = f"On {len(test):,} test rows, which flatter it because {prepared.test_file.scored_overlap}"
        if classify and np.ptp(test.y) == 0:
            where += ", all of one class"
    if scored is None:
        headline.append("No rows were held out, so these scores say nothing about new data.")
    else:
        summary["baseline"] = test_scores.baseline_scores(prepared, scored.y, parts)
        headline += test_scores.in_words(prepared, where, estimates, summary["baseline"], lead)
        headline += describe_splits(spec)
        conclusion.elements += model_plots.prediction_plots(scored, final, rare="recall" in lead)

    if prepared.copies is not None:
        summary["copies"] = count_copies(prepared.copies)
    headline += describe_missing_codes(spec)
    if classify:
        summary["classes"] = final.class_names
    if len(final.class_names) == 2:
        summary |= {"positive": final.class_names[1], "threshold": threshold}
        if threshold != 0.5:
            headline.append(f"It predicts {final.class_names[1]} when that probability is above {threshold:.3g}.")
    if config.model.is_linear:
        _add_coefficients(conclusion, spec, final, refitted[-1].result.rank, results.folder)
    failed = {(own.method, own.result.status) for members in trained for own in members if own.result.status}
    headline += sorted(f"For some settings: {m.remedy(status)}" for m, status in failed if isinstance(m, ExactMethod))
    if config.report:
        conclusion.elements += model_plots.importance(tested, prepared, test)
        conclusion.elements += sweep_plots([setting.label for setting in settings], trained, results, final)
    return conclusion
