"""Before a compilation of the kernel trains anything, it must take a few steps as autograd takes them."""

from dataclasses import replace

import numpy as np
import torch

from fa_torch.config.fit import FitConfig
from fa_torch.training.engines.base import StateDict, Tables, Workload
from fa_torch.training.engines.stacked import StackedNetworks
from fa_torch.training.engines.triton.engine import TritonEngine
from fa_torch.training.engines.triton.plan import ROWS, Plan
from fa_torch.training.optimizers import OptimizerSpec

# Of the error's norm, relative to the value's. tf32 keeps 10 bits, which is few enough to turn some ReLUs on or off.
_TOLERANCE = {"float64": 1e-9, "float32": 1e-3, "tf32": 0.1}
_BATCH_SIZES = [[ROWS + 5, 7], [0, 9]]  # (member, step): more than a tile, partial tiles, and empty.
_failures: dict[tuple[Plan, str, torch.device], str | None] = {}


def triton_failure(work: Workload) -> str | None:
    """Why the kernel cannot be trusted with this work on this machine, or None if it can."""
    if (key := (Plan.of(work), work.precision, work.device)) not in _failures:
        try:
            _failures[key] = _difference(work)
        except torch.OutOfMemoryError:
            raise
        except ImportError as error:
            _failures[key] = f"Triton cannot be imported ({error})"
        except Exception as error:  # Triton, its assembler and the C compiler raise different exception types.
            _failures[key] = f"its kernel cannot be compiled or launched ({str(error)[-300:]!r})"
    return _failures[key]


def _difference(work: Workload) -> str | None:
    assert work.network is not None
    # A large eps keeps Adam from magnifying the rounding of a gradient that is near zero.
    plain = (
        FitConfig(method="adam", eps=1e-3) if work.optimizer.method == "adam" else FitConfig(method="sgd", momentum=0.9)
    )
    fits = [plain.model_copy(update={"l1": 1e-4, "l2": 1e-3, "weight_decay": 0.1, "clip_norm": 0.1}), plain]
    weights = torch.tensor(np.array([work.network.initial(seed, start=1) for seed in range(len(fits))]))
    trial = Workload(work.loss, OptimizerSpec.of(fits), work.device, work.precision, work.network, weights)
    found = _outcome(TritonEngine(trial))
    expected = _outcome(StackedNetworks(replace(trial, device=torch.device("cpu"), precision="float64")))
    for name, values in expected.items():
        if not ((found[name] - values).norm(dim=1) <= _TOLERANCE[work.precision] * values.norm(dim=1)).all():
            return f"its kernel differs from autograd in {name}"
    return None


def _outcome(engine: StackedNetworks) -> StateDict:
    """Each member's state and loss after the steps, as float64 rows on the CPU."""
    plan, rng, n_rows = Plan.of(engine.work), np.random.default_rng(0), np.max(_BATCH_SIZES)
    n_in, n_out = plan.layer(0).n_in, plan.layer(-1).n_out
    x, y = rng.normal(size=(2, n_rows, n_in)), rng.random((2, n_rows, n_out))
    index = rng.integers(n_out, size=(2, n_rows, 1)).astype(float)
    if plan.chosen_output:
        y = np.concatenate([y[..., :1], index], axis=2)
    elif plan.loss == "softmax":
        y = index
    inputs, targets = (torch.tensor(values, dtype=engine.dtype, device=engine.device) for values in (x, y))
    tables = Tables(inputs, targets, torch.tensor([1, 0], device=engine.device))
    order = np.where(np.arange(n_rows) < np.array(_BATCH_SIZES)[..., None], rng.permutation(n_rows), -1)
    rows = torch.tensor(order, dtype=torch.int32, device=engine.device)

    before = engine.weights.clone()
    engine.train(tables, rows, torch.tensor([[0.01, 0.02], [0.03, 0.04]], dtype=torch.float64, device=engine.device))
    found = engine.state_dict() | {"weights": engine.weights - before, "loss": engine.evaluate(tables, rows[:, 1])}
    return {name: values.cpu().double().reshape(len(values), -1) for name, values in found.items()}
