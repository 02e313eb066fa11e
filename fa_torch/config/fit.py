"""How a model is fitted: the `fit` section, and the keywords of `Trainer`."""

from typing import Any, Literal

from fa_torch.config.section import Count, Fraction, NonNegative, Positive, Section, When, key, section
from fa_torch.errors import UserError

_DESCENT: When = {"method": ("sgd", "adam")}
_ADAM: When = {"method": ("adam",)}
_NAMED: When = {"factory": "set"}
# The keys that set up the built-in optimiser, which a user's own replaces.
BUILT_IN_OPTIMIZER_KEYS = ("momentum", "beta1", "beta2", "eps", "weight_decay")
SGD_LR = 0.01


class LossConfig(Section):
    factory: str | None = key(
        None,
        "Import path of a class such as torch.nn:HuberLoss, or of a function f(outputs, targets).",
        refers="import",
    )
    kwargs: dict[str, Any] = key({}, "Its further arguments.", when=_NAMED)


class OptimizerConfig(Section):
    factory: str | None = key(
        None, "Import path such as torch.optim:RMSprop, called as f(parameters, lr=fit.lr, **kwargs).", refers="import"
    )
    kwargs: dict[str, Any] = key({}, "Its further arguments.", when=_NAMED)


class SchedulerConfig(Section):
    factory: str | None = key(
        None, "Import path such as torch.optim.lr_scheduler:StepLR, called as f(optimizer, **kwargs).", refers="import"
    )
    kwargs: dict[str, Any] = key({}, "Its further arguments.", when=_NAMED)
    every: Literal["epoch", "step"] = key("epoch", "When it is stepped.", when=_NAMED)


class FitConfig(Section):
    method: Literal["exact", "sgd", "adam"] = key(
        "adam", "How to minimise. The default is exact for linear and polynomial models, otherwise adam."
    )
    l1: NonNegative | Literal["auto"] = key(0.0, "Lasso penalty. auto tries a path built from the data.")
    l2: NonNegative | Literal["auto"] | None = key(
        None,
        "Ridge penalty. auto tries a path built from the data. null means 0, except that linear and "
        "polynomial classifiers without l1 take 1/(2N), which is scikit-learn's C = 1.",
    )
    lr: Positive = key(1e-3, f"Step size. With sgd the default is {SGD_LR}.", when=_DESCENT)
    batch_size: Count | Literal["full"] = key(32, "Rows per step: 1 is on-line, full is batch.", when=_DESCENT)
    accumulate: Count = key(1, "Batches whose gradients are averaged for one step.", when=_DESCENT)
    clip_norm: Positive | None = key(None, "Scale each step's gradient down to at most this norm.", when=_DESCENT)
    epochs: Count = key(100, "Most passes over the training rows.", when=_DESCENT)
    shuffle: bool = key(True, "Visit the rows in a new random order each epoch.", when=_DESCENT)
    schedule: Literal["constant", "cosine", "inverse", "halving"] = key(
        "constant",
        "Step size at step i: lr; a half cosine from lr to 0; lr/(i + 1); or halved after each stage.",
        when=_DESCENT,
    )
    stage_steps: Count = key(
        100, "Steps in the first stage. Each stage is twice the last.", when={"schedule": ("halving",)}
    )
    momentum: Fraction = key(0.0, "Momentum, as in torch.optim.SGD.", when={"method": ("sgd",)})
    beta1: Fraction = key(0.9, "Adam's decay of the mean gradient.", when=_ADAM)
    beta2: Fraction = key(0.999, "Adam's decay of the mean squared gradient.", when=_ADAM)
    eps: Positive = key(1e-8, "Added to Adam's denominator.", when=_ADAM, ge=1e-30)
    weight_decay: NonNegative = key(0.0, "Each step shrinks weights by lr x this, as in AdamW.", when=_DESCENT)
    average: Fraction = key(0.0, "Return the mean weights over this last share of the epochs.", when=_DESCENT)
    patience: Count | None = key(
        None, "Stop after this many epochs without a better held-out loss, and restore the best.", when=_DESCENT
    )
    patience_fraction: Fraction = key(
        0.1, "Share of a member's own training rows that patience watches.", when={"patience": "set"}, gt=0
    )
    grad_tol: Positive | None = key(None, "Stop when the objective's gradient norm is below this.", when=_DESCENT)
    restarts: Count = key(1, "Random starts, of which the best carries on.", when=_DESCENT, le=10_000)
    restart_epochs: Count = key(5, "Epochs that every start trains before the best is chosen.", when=_DESCENT)
    loss: LossConfig = section(LossConfig, "Your own loss, in place of squared error or cross-entropy.", when=_DESCENT)
    optimizer: OptimizerConfig = section(OptimizerConfig, "Your own optimiser, in place of `method`.", when=_DESCENT)
    scheduler: SchedulerConfig = section(SchedulerConfig, "Your own scheduler, in place of `schedule`.", when=_DESCENT)

    @property
    def accumulated_rows(self) -> int | None:
        """The rows of one batch, if a step takes several."""
        return self.batch_size if self.accumulate > 1 and self.batch_size != "full" else None

    def penalties(self, n_rows: int, linear_classifier: bool) -> tuple[float, float]:
        """(l1, l2) for a member with this many training rows."""
        assert not isinstance(self.l1, str) and not isinstance(self.l2, str), "paths are expanded first"
        if self.l2 is not None:
            return self.l1, self.l2
        return self.l1, 1 / (2 * n_rows) if linear_classifier and self.l1 == 0 else 0.0

    def check(self) -> None:
        if self.method != "exact" and "auto" in (self.l1, self.l2):
            raise UserError(f"a penalty of auto needs fit.method: exact, not {self.method}. Give a number.")
        if self.scheduler.factory and self.schedule != "constant":
            raise UserError(f"fit.scheduler and fit.schedule: {self.schedule} each set the step size. Keep one.")
        if self.l1 == self.l2 == "auto":
            raise UserError("fit.l1 and fit.l2 are both auto. Give one of them a number, or sweep it.")
        if self.patience is not None and self.average > 0:
            raise UserError(
                f"fit.patience: {self.patience} and fit.average: {self.average} each choose the final "
                "weights. Keep one of them."
            )
