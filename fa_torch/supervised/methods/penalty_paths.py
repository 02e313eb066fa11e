"""Turn a penalty of `auto` into a path of settings, built from the non-test rows."""

import numpy as np

from fa_torch.arrays import Array
from fa_torch.config.study import Setting
from fa_torch.config.supervised import SupervisedConfig
from fa_torch.data.constancy import is_constant
from fa_torch.data.encoding import batches
from fa_torch.data.splits import NON_TEST
from fa_torch.supervised.prepared import PreparedData


def wants_path(config: SupervisedConfig) -> bool:
    return "auto" in (config.fit.l1, config.fit.l2)


def _moments(prepared: PreparedData, config: SupervisedConfig) -> tuple[Array, Array]:
    """In the penalty's coordinates: each feature's mean square, and the loss's gradient at w = 0."""
    data, rows, features = prepared.data, prepared.splits.train(NON_TEST), prepared.features(config, NON_TEST)
    y = data.y if not data.classes else (data.y == (np.arange(data.n_out) if data.n_out > 1 else 1)).astype(float)
    guess = y[rows].mean(axis=0) if config.model.intercept else 1 / len(data.classes) if data.classes else 0.0
    sums, squares, slopes = np.zeros(features.width), np.zeros(features.width), np.zeros((features.width, y.shape[1]))
    origin = features.of(data.inputs, rows[:1])[0]  # Shifting by this avoids cancellation in variances.
    for some in batches(rows, features.width):
        x = features.of(data.inputs, some)
        slopes += x.T @ (y[some] - guess)
        x = x - origin
        sums, squares = sums + x.sum(axis=0), squares + np.einsum("nt,nt->t", x, x)
    mean, slopes = origin + sums / len(rows), slopes / len(rows)
    variance = (squares / len(rows) - (sums / len(rows)) ** 2).clip(min=0)
    squares = variance + mean**2
    scaled = ~features.one_hot & config.data.scales_inputs & ~is_constant(np.sqrt(variance), mean)
    gain = np.where(scaled, 1 / np.sqrt(variance.clip(min=1e-300)), 1)
    sizes = variance if config.model.intercept else squares
    return sizes * gain**2, slopes * gain[:, None] * (1 if data.classes else 2)


def expand(setting: Setting[SupervisedConfig], prepared: PreparedData) -> list[Setting[SupervisedConfig]]:
    """From the strongest penalty to the weakest, so that a tie goes to the simpler model."""
    config = setting.config
    if not wants_path(config):
        return [setting]
    sizes, slopes = _moments(prepared, config)
    n_rows, name = len(prepared.splits.train(NON_TEST)), "l1" if config.fit.l1 == "auto" else "l2"
    if name == "l1":  # From the least penalty that zeroes every weight.
        top = np.abs(slopes).max(initial=0) or 1.0
        bottom = top * (1e-2 if len(sizes) >= n_rows else 1e-3 if prepared.data.classes else 1e-4)
    else:  # From far above any eigenvalue's size, to far below one row's share of the loss.
        typical = sizes.mean() if sizes.any() else 1.0
        top = 100 * typical * max(1, len(sizes) / n_rows)
        bottom = typical / n_rows * (1e-2 if prepared.data.classes else 1e-4)
    values = [float(f"{value:.4g}") for value in np.geomspace(top * 1.001, bottom, 15 if prepared.data.classes else 40)]
    fits = [config.fit.model_copy(update={name: value}) for value in values]
    configs = [config.model_copy(update={"fit": fit}) for fit in fits]
    return [Setting(setting.swept | {f"fit.{name}": value}, own) for value, own in zip(values, configs, strict=True)]
