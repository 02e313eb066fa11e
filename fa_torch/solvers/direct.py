"""An exact fit of one linear layer to arrays, which scales nothing."""

import numpy as np
import torch
from torch import Tensor, nn

from fa_torch.arrays import Array
from fa_torch.config.fit import FitConfig
from fa_torch.data.dataset import number_columns
from fa_torch.data.magnitudes import require_magnitudes
from fa_torch.devices import choose_device, exact_fit_work
from fa_torch.errors import UserError
from fa_torch.solvers import qr_reduction
from fa_torch.solvers.chunks import Chunks
from fa_torch.solvers.fits import FAILURES, fit_classes, fit_regression


@torch.no_grad()
def fit_layer(
    layer: nn.Linear,
    x: Array,
    y: Array,
    classify: bool,
    fit: FitConfig,
    wanted: str | torch.device,
    weights: Array | None = None,
) -> None:
    """x: (N, D) and y: (N, K), both float64. Classes are 0, 1, ... weights: (N,) with mean 1, for regression."""
    (n_rows, n_in), intercept = x.shape, layer.bias is not None
    inputs = number_columns(x, [f"column {place} of x" for place in range(n_in)])
    targets = number_columns(y, ["y"] * y.shape[1])
    # Their squares must be float64 numbers, and under a lasso those of their ratios too.
    require_magnitudes([*inputs.specs, *targets.specs], 70 if fit.l1 else 140)
    x, y = inputs.numbers, targets.numbers
    device = choose_device(wanted, exact_fit_work(n_rows, n_in))
    l1, l2 = (np.array([value]) for value in fit.penalties(n_rows, classify))
    shift, y_shift = (np.median(values[:: max(1, n_rows // 31)], axis=0) * intercept for values in (x, y))

    def make(rows: slice) -> Tensor:
        chunk = np.column_stack([np.ones(len(x[rows])), x[rows] - shift, y[rows] - y_shift])
        if weights is not None:
            chunk *= np.sqrt(weights[rows, None])
        return torch.from_numpy(chunk).to(device)

    chunks = Chunks.of(n_rows, 1 + n_in + y.shape[1], make, device, layer.out_features)
    reduced = qr_reduction.reduce_rows(chunks, penalised=classify or bool(l1[0] or l2[0]))
    scaled = torch.zeros(n_in, dtype=torch.bool, device=device)
    system = qr_reduction.standardise(
        reduced, n_rows, y.shape[1], intercept, scaled, torch.from_numpy(shift).to(reduced)
    )
    if classify:
        labels = torch.tensor(y[:, 0], device=device).long()
        n_out, y_shift = layer.out_features, np.zeros(1)
        fits = fit_classes(system, chunks, labels, n_out, l1, l2)
    else:
        fits = fit_regression(system, l1, l2)
    if fits.status[0]:
        raise UserError(FAILURES[fits.status[0]].replace("fit.", ""))
    solution = fits.solutions[0].cpu().numpy()
    layer.weight.copy_(torch.as_tensor(solution[1:].T))
    if intercept:
        layer.bias.copy_(torch.as_tensor(solution[0] + y_shift - shift @ solution[1:]))
