"""The keys of regression and classification."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from fa_torch import limits
from fa_torch.config.fit import BUILT_IN_OPTIMIZER_KEYS, SGD_LR, FitConfig
from fa_torch.config.section import (
    Count,
    Counts,
    Fraction,
    Name,
    Names,
    NonNegative,
    Section,
    TaskConfig,
    When,
    Whole,
    key,
    section,
)
from fa_torch.config.table import TableConfig
from fa_torch.errors import UserError

_SYNTHETIC: When = {"name": ("polynomial",)}
_POLYNOMIAL: When = {"name": ("polynomial",)}
REGRESSION_METRICS = ("mse", "rmse", "r2")
CLASS_METRICS = ("log_loss", "accuracy", "auc", "balanced_accuracy", "precision", "recall", "average_precision")
RANKING_METRICS = ("auc", "average_precision")  # Means over folds: pooling mixes different models' scores.


class DataConfig(TableConfig):
    name: Literal["table", "wdbc", "wpbc", "lecture", "polynomial", "custom"] = key(
        "table", "A built-in data set, the table at `path`, or the Dataset from `factory`."
    )
    factory: str | None = key(
        None,
        "Import path, module:name, of a class or function that returns a torch Dataset of (input, target).",
        when={"name": ("custom",)},
        refers="import",
    )
    kwargs: dict[str, Any] = key({}, "Arguments of the factory.", when={"name": ("custom",)})
    target: Name | list[Name] | None = key(
        None,
        "The column to predict, or for regression several. wpbc has outcome and time.",
        when={"name": ("table", "wpbc")},
    )
    positive: Name | None = key(None, "The positive one of two classes. The default is the rarer.")
    standardize: bool = key(
        True, "Centre and scale the inputs, and then each polynomial term. Of a Dataset, only the target."
    )
    transform: Literal["none", "quantile"] = key("none", "quantile maps each numeric input to a normal shape.")
    min_category_rows: Count = key(5, "Categories with fewer training rows, and under 1% of them, are pooled.")
    max_categories: Count = key(100, "Most one-hot columns per column; rarer ones are pooled.", le=limits.CATEGORIES)
    clinical: bool = key(False, "Add tumour size and lymph nodes to the inputs.", when={"name": ("wpbc",)})
    coefficients: list[float] = key(
        [0.0, -1.0, 0.0, 2.0], "One for each term: the intercept, then by rising degree.", when=_SYNTHETIC
    )
    inputs: Count = key(1, "How many inputs, each uniform on [-1, 1].", when=_SYNTHETIC, le=limits.COLUMNS)
    noise: NonNegative = key(0.1, "Standard deviation of the normal noise.", when=_SYNTHETIC)
    size: Count = key(100, "How many rows.", when=_SYNTHETIC)

    @property
    def scales_inputs(self) -> bool:
        return self.standardize and self.name != "custom"


class ModelConfig(Section):
    name: Literal["linear", "polynomial", "mlp", "custom"] = key("linear", "The family of functions.")
    intercept: bool = key(
        True, "Fit a constant. Without one nothing is centred.", when={"name": ("linear", "polynomial")}
    )
    degree: Whole = key(2, "Highest total power.", when=_POLYNOMIAL, ge=0, le=limits.POLYNOMIAL_DEGREE)
    cross: bool = key(True, "Include products of different inputs. false keeps powers only.", when=_POLYNOMIAL)
    terms: Names | None = key(None, "Chosen terms, such as [a, a^2, a*b].", when=_POLYNOMIAL, min_length=1)
    hidden: Counts = key([64, 64], "Widths of the ReLU layers.", when={"name": ("mlp",)}, max_length=1000)
    factory: str | None = key(
        None,
        "Import path, module:name, of a class or function called as f(n_in, n_out, **kwargs). n_in is the "
        "input's shape where that is not a vector.",
        when={"name": ("custom",)},
        refers="import",
    )
    kwargs: dict[str, Any] = key({}, "Further arguments of the factory.", when={"name": ("custom",)})

    @property
    def is_linear(self) -> bool:
        """In its weights."""
        return self.name in ("linear", "polynomial")


class ValidationConfig(Section):
    folds: Annotated[Count, Field(ge=2)] | Literal["loo"] | None = key(5, "A count, loo for leave-one-out, or null.")
    test_fraction: Fraction | None = key(
        None, "Share of rows set aside to score the winner: 0.2 with several settings and 100 rows, else 0."
    )
    test: str | None = key(None, "A table of fixed test rows.", refers="file")
    group: Name | None = key(None, "Rows that share this column's value stay together. It is not an input.")
    time: Name | None = key(
        None,
        "Validate and test only on rows later in this column than those trained on. With `group`, only on later "
        "rows of groups that were not trained on.",
    )
    copies: Literal["together", "split"] = key(
        "together", "Whether rows that repeat more often than chance explains stay on one side of every split."
    )
    test_overlap: Literal["omit", "score"] = key(
        "omit",
        "What to do with rows of `test` that share a group with training rows, copy them, or are not later than them.",
        when={"test": "set"},
    )


class SupervisedConfig(TaskConfig):
    unsweepable: ClassVar[tuple[str, ...]] = (*TaskConfig.unsweepable, "validation", "data.target", "data.positive")

    task: Literal["regression", "classification"]
    data: DataConfig = section(DataConfig, "The rows to learn from.")
    model: ModelConfig = section(ModelConfig, "The function to fit.")
    fit: FitConfig = section(FitConfig, "How to fit it.")
    validation: ValidationConfig = section(ValidationConfig, "How to score it.")
    threshold: Annotated[float, Field(gt=0, lt=1)] | Literal["auto"] = key(
        0.5,
        "Predict the positive one of two classes above this probability. auto maximises balanced accuracy "
        "on out-of-fold predictions.",
        when={"task": ("classification",)},
    )

    def defaults(self) -> dict[str, Any]:
        needs_steps = self.fit.loss.factory or self.fit.optimizer.factory or self.fit.scheduler.factory
        found: dict[str, Any] = {"fit.method": "exact" if self.model.is_linear and not needs_steps else "adam"}
        if self.fit.method == "sgd":
            found["fit.lr"] = SGD_LR
        if self.model.factory is not None:
            found["model.name"] = "custom"
        if self.data.factory is not None:
            found["data.name"] = "custom"
        if self.data.name == "wpbc":
            found["data.target"] = "time" if self.task == "regression" else "outcome"
        return found

    def unused(self) -> dict[str, str]:
        idle: dict[str, str] = {}
        if self.fit.method == "exact" and (self.fit.loss.factory or self.fit.optimizer.factory):
            # A sweep would otherwise drop them from this setting, and compare fits to different objectives.
            raise UserError("fit.method: exact cannot use fit.loss or fit.optimizer. Remove fit.method, or those.")
        if self.fit.optimizer.factory:
            reason = "fit.optimizer takes its own options under fit.optimizer.kwargs"
            idle |= {f"fit.{name}": reason for name in BUILT_IN_OPTIMIZER_KEYS}
        if self.data.name != "table":
            reading = [f"data.{name}" for name in TableConfig.model_fields if name != "drop"]
            names = [*reading, "validation.group", "validation.time"]
            idle |= dict.fromkeys(names, f"data.name is {self.data.name}, which is built in")
            if self.data.name == "custom":
                encoding = ["data.drop", "data.transform", "data.min_category_rows", "data.max_categories"]
                idle |= dict.fromkeys([*names, *encoding, "validation.test"], "the Dataset of data.factory is no table")
        if self.fit.method == "exact" and self.engine != "auto":
            idle["engine"] = "fit.method is exact, which takes no gradient steps"
        if self.task == "regression":
            idle["data.positive"] = "the task is regression"
        if self.model.terms is not None:
            idle |= dict.fromkeys(["model.degree", "model.cross"], "model.terms chooses the terms")
        if self.model.is_linear:
            idle["fit.restarts"] = "a linear or polynomial model has only one minimum"
        if self.model.is_linear or self.fit.restarts == 1:
            idle["fit.restart_epochs"] = "it applies only when fit.restarts is above 1"
        if self.validation.test is not None and "validation.test" not in idle:
            idle["validation.test_fraction"] = "validation.test gives the test rows"
        return idle

    def factories(self) -> dict[str, str]:
        """The import paths that it names, by their sections, with the model's first."""
        paths = {"model": self.model.factory, "data": self.data.factory}
        paths |= {f"fit.{name}": getattr(self.fit, name).factory for name in ("loss", "optimizer", "scheduler")}
        return {name: path for name, path in paths.items() if path}

    def metrics(self) -> dict[str, Literal["min", "max"]]:
        names = REGRESSION_METRICS if self.task == "regression" else CLASS_METRICS
        single = self.validation.folds == "loo" and self.validation.group is None  # One row cannot be ranked.
        valid = [name for name in names if self.validation.folds and not (single and name in RANKING_METRICS)]
        return {
            f"{kind}_{name}": "min" if name in ("mse", "rmse", "log_loss") else "max"
            for kind, chosen in (("valid", valid), ("train", names))
            for name in chosen
        }

    def check(self) -> None:
        self.fit.check()
        data, model, validation = self.data, self.model, self.validation
        if data.name == "table" and not data.target:
            raise UserError("data.target is required: name the column to predict, or choose a data.name.")
        if isinstance(data.target, list) and len(data.target) > 1 and self.task == "classification":
            raise UserError(f"data.target: {data.target} names several columns, which only regression allows.")
        if data.name == "wpbc" and data.target not in ("outcome", "time"):
            raise UserError(f"data.target: {data.target!r} should be outcome or time for wpbc.")
        classes = data.name == "wdbc" or (data.name == "wpbc" and data.target == "outcome")
        if data.name == "custom" and data.factory is None:
            raise UserError("data.name: custom needs data.factory, an import path such as my_data:load.")
        if data.name not in ("table", "custom") and classes != (self.task == "classification"):
            wanted = "classification" if classes else "regression"
            raise UserError(f"task: {self.task} does not suit this target of {data.name}. Set task: {wanted}.")
        if self.fit.method == "exact" and not model.is_linear:
            raise UserError(f"fit.method: exact cannot fit model.name: {model.name}. Use adam or sgd.")
        if self.fit.method == "sgd" and self.fit.optimizer.factory:
            raise UserError("fit.method: sgd and fit.optimizer each choose the optimiser. Keep one.")
        if model.name == "custom" and model.factory is None:
            raise UserError("model.name: custom needs model.factory, an import path such as my_models:Net.")
        if model.name == "polynomial" and model.degree == 0 and not model.intercept:
            raise UserError("model.degree: 0 with model.intercept: false leaves nothing to fit. Change one.")
        if validation.time is not None and validation.folds == "loo":
            raise UserError(
                "validation.folds: loo would train on later rows than validation.time allows. Give a count."
            )
        if self.threshold == "auto" and validation.folds is None:
            raise UserError("threshold: auto needs out-of-fold predictions. Set validation.folds, or give a number.")
