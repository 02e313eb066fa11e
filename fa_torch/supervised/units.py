"""How large or small a setting's inputs and targets may be, as powers of ten."""

from math import log10

from fa_torch.config.supervised import SupervisedConfig
from fa_torch.data.magnitudes import require_magnitudes
from fa_torch.data.splits import NON_TEST
from fa_torch.supervised.prepared import PreparedData

_FLOAT64 = 290  # Leaves room for a sum over rows, and for a spread far below the values.
_TARGET = 45  # Squared errors must fit in a report's plots, and their intervals take fourth powers.
_SQUARED = {"float64": 140, "float32": 15}  # Of values that are squared as they are.


def check_units(prepared: PreparedData, config: SupervisedConfig) -> None:
    """Refuse columns whose fit, scores or coefficients would leave the range of floating point."""
    data, model, exact = prepared.data, config.model, config.fit.method == "exact"
    require_magnitudes(data.inputs.specs, _FLOAT64)
    require_magnitudes(data.targets, _TARGET, " for a target")
    squared = _SQUARED["float64" if exact or config.precision == "float64" else "float32"]
    if not config.data.standardize or (model.is_linear and config.fit.method == "sgd"):
        require_magnitudes(data.targets, squared, f" for {config.fit.method} in {config.precision}")
    if config.data.transform == "quantile":
        return
    degree = max(map(len, prepared.terms(config, NON_TEST) or ()), default=1)
    if not config.data.standardize:  # Under gradient descent, a power that overflows is only a member that diverges.
        require_magnitudes(data.inputs.specs, squared / degree if exact else squared, " without data.standardize")
    if model.is_linear:  # A coefficient is in the target's unit over a power of the input's.
        room = _FLOAT64 - max(abs(log10(column.peak or 1)) for column in data.targets)
        require_magnitudes(data.inputs.specs, room / degree, f" for coefficients of degree {degree}")
