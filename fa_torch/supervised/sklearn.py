"""scikit-learn estimators. They scale, impute and encode as a study does, and fit one model."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from datetime import date, timedelta
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from fa_torch.arrays import Array
from fa_torch.config import keys
from fa_torch.config.supervised import SupervisedConfig
from fa_torch.config.text import plain
from fa_torch.data.columns import Columns
from fa_torch.data.dataset import from_arrays, number_columns
from fa_torch.data.splits import NON_TEST
from fa_torch.data.tables import read_for_prediction, read_table
from fa_torch.data.unfamiliar import UnfamiliarCells
from fa_torch.errors import UserError
from fa_torch.supervised.coefficients import coefficients
from fa_torch.supervised.methods.base import fit_results
from fa_torch.supervised.metrics import decide, probabilities
from fa_torch.supervised.predictor import Predictor
from fa_torch.supervised.prepared import FitSpec, PreparedData
from fa_torch.supervised.task import method_for
from fa_torch.supervised.units import check_units

_SECTIONS = {
    "model": ("hidden", "degree", "cross", "intercept"),
    "data": ("standardize",),
    "fit": (
        *("method", "l1", "l2", "lr", "batch_size", "epochs", "schedule", "momentum"),
        *("weight_decay", "average", "patience", "restarts"),
    ),
}


def _has_text(x: Any) -> bool:
    """Whether x is a table with words, categories or dates, and not only numbers."""
    if isinstance(x, pd.DataFrame):
        return any(kind.kind not in "fiub" for kind in x.dtypes)
    cells = np.asarray(x, dtype=object) if isinstance(x, list | tuple) else x
    if not isinstance(cells, np.ndarray) or cells.ndim != 2:
        return False
    if cells.dtype != object:
        return cells.dtype.kind in "UTMm"
    return any(issubclass(kind, str | date | timedelta | type(pd.NA)) for kind in set(map(type, cells.flat)))


def _as_frame(x: Any, names: Sequence[str]) -> pd.DataFrame:
    """Columns count by their position, as everywhere in scikit-learn."""
    if not isinstance(x, pd.DataFrame):
        if np.ndim(x) != 2:
            raise UserError("X needs two axes: one for rows and one for columns.")
        x = pd.DataFrame(x).infer_objects()
    return x.set_axis(list(names), axis=1)


class _Estimator(BaseEstimator):  # type: ignore[misc]
    """Each parameter is the config key of that name, and None leaves its default.

    Without `model`, `hidden` implies a network and `degree` a polynomial; otherwise it is linear.
    Parameters that do not apply to the model are ignored, so that one grid can search several models.
    `quantile` stands for data.transform: quantile. X may hold NaN, and a DataFrame categories and dates.
    """

    def __init__(
        self,
        model: str | None = None,
        *,
        hidden: Sequence[int] | None = None,
        degree: int | None = None,
        cross: bool | None = None,
        intercept: bool | None = None,
        standardize: bool | None = None,
        quantile: bool = False,
        method: str | None = None,
        l1: float | None = None,
        l2: float | None = None,
        lr: float | None = None,
        batch_size: int | str | None = None,
        epochs: int | None = None,
        schedule: str | None = None,
        momentum: float | None = None,
        weight_decay: float | None = None,
        average: float | None = None,
        patience: int | None = None,
        restarts: int | None = None,
        device: str = "auto",
        random_state: Any = 0,
    ) -> None:
        self.__dict__.update({name: value for name, value in locals().items() if name != "self"})

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.target_tags.multi_output = isinstance(self, RegressorMixin)
        return tags

    def _config(self, task: str) -> SupervisedConfig:
        seed = self.random_state
        seed = seed if isinstance(seed, int | np.integer) else check_random_state(seed).randint(2**31)
        implied = "mlp" if self.hidden is not None else "polynomial" if self.degree is not None else "linear"
        given = {f"{section}.{name}": getattr(self, name) for section, names in _SECTIONS.items() for name in names}
        given |= {"task": task, "model.name": self.model or implied, "device": self.device, "seed": seed}
        given = plain({name: value for name, value in given.items() if value is not None})
        given |= {"data.target": "y", "validation.folds": None}
        given |= {"data.transform": "quantile" if self.quantile else "none"}
        config, _ = keys.apply_defaults(SupervisedConfig, given, SupervisedConfig.defaults, SupervisedConfig.unused)
        config.check()
        if "auto" in (self.l1, self.l2):
            raise UserError("A penalty of auto needs cross-validation. Use fa_torch.train, or give a number.")
        return config

    def _read(self, x: Any, y: Any, **checks: Any) -> tuple[Columns, Array]:
        if _has_text(x):
            y = validate_data(self, y=y, **checks)
            validate_data(self, x, skip_check_array=True, y=y)
            check_consistent_length(x, y)
            table = read_table(x if isinstance(x, pd.DataFrame) else _as_frame(x, self._names()))
            inputs = table.columns(table.names)
            for note in table.notes:
                print(note, file=sys.stderr)
            return inputs, y
        x, y = validate_data(self, x, y, dtype=np.float64, ensure_all_finite="allow-nan", **checks)
        return number_columns(x, self._names()), y

    def _names(self) -> list[str]:
        return list(getattr(self, "feature_names_in_", [f"x{index}" for index in range(self.n_features_in_)]))

    def _fit(self, task: str, inputs: Columns, y: Array, classes: tuple[str, ...] = ()) -> Self:
        config = self._config(task)
        data = replace(from_arrays(np.empty((len(y), 0)), y, [], "y", classes), inputs=inputs)
        spec = FitSpec(PreparedData(data, config, False), config, config.seed, NON_TEST)
        check_units(spec.prepared, config)
        method = method_for([spec])
        method.check(spec)
        stack = method.refit([spec])
        while stack.progress < 1:
            stack.advance()
        [result] = fit_results(stack.outcome(), bool(classes))
        if result.status:
            exact = config.fit.method == "exact"
            raise UserError(
                method.remedy(result.status).replace("fit.", "") if exact else "Training diverged. Lower lr."
            )
        self.predictor_ = Predictor.of(spec, method.model(spec, result))
        self.module_ = self.predictor_.module
        for name in ("coef_", "intercept_", "terms_"):
            self.__dict__.pop(name, None)
        if config.model.is_linear:  # In the data's units, and in scikit-learn's shapes.
            found, first = coefficients(self.predictor_, inputs), int(config.model.intercept)
            values = found.values[:, 0] if not classes and np.ndim(y) == 1 else found.values
            self.coef_, self.intercept_, self.terms_ = values[first:].T, values[0] * first, found.terms[first:]
        return self

    def _outputs(self, x: Any) -> Array:
        check_is_fitted(self)
        model = self.predictor_
        if _has_text(x) or any(column.kind != "number" or column.empty for column in model.inputs):
            validate_data(self, x, reset=False, skip_check_array=True)
            frame = _as_frame(x, [column.name for column in model.inputs])
            columns = read_for_prediction(frame, model.inputs).read_as(model.inputs)
        else:
            x = validate_data(self, x, reset=False, dtype=np.float64, ensure_all_finite="allow-nan")
            columns = Columns(model.inputs, x, np.empty((len(x), 0), np.int32), ())
        unfamiliar = UnfamiliarCells()
        unfamiliar.add(columns)
        unfamiliar.report()
        return model.outputs(columns)


class Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """Regression by a linear, polynomial or ReLU model: Regressor("mlp", hidden=[64, 64], lr=3e-3)."""

    def fit(self, X: Any, y: Any) -> Self:
        inputs, y = self._read(X, y, multi_output=True, y_numeric=True)
        self._flat = y.ndim == 1
        return self._fit("regression", inputs, y)

    def predict(self, X: Any) -> Array:
        outputs = self._outputs(X)
        return outputs[:, 0] if self._flat else outputs


class Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """Classification by a linear, polynomial or ReLU model: Classifier("linear", l2=1e-3)."""

    def fit(self, X: Any, y: Any) -> Self:
        inputs, y = self._read(X, y)
        check_classification_targets(y)
        self.classes_, indices = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise UserError("y has only one class, so there is nothing to tell apart.")
        return self._fit("classification", inputs, indices, tuple(map(str, self.classes_)))

    def decision_function(self, X: Any) -> Array:
        logits = self._outputs(X)
        return logits[:, 0] if logits.shape[1] == 1 else logits

    def predict_proba(self, X: Any) -> Array:
        return probabilities(self._outputs(X))

    def predict(self, X: Any) -> Array:
        decided = decide(self._outputs(X), 0.5)
        return self.classes_.take(decided)
