"""Small networks on one GPU, beside a plain PyTorch loop on the same card and, if it can use the card, JAX."""

import importlib.util
import sys

import torch
from networks import CONFIG, PENALTIES, RATES, cancer, in_new_process, plain_loop, seeded_network
from sklearn.model_selection import StratifiedKFold
from timing import main, show, study, timed
from torch import nn

ONE = {name: CONFIG[name] for name in ("task", "data", "model", "fit")} | {"device": "cuda"}


def loop_seconds(n_rows):
    x, _, y, _ = cancer()
    x, y = (torch.tensor(values[:n_rows], device="cuda").float() for values in ((x - x.mean(0)) / x.std(0), y))

    def batches():
        return ((x[rows], y[rows]) for rows in torch.randperm(len(x), device="cuda").split(32))

    return timed(
        lambda: (plain_loop(seeded_network().cuda(), nn.BCEWithLogitsLoss(), batches, 50), torch.cuda.synchronize()), 3
    )[0]


def jax_has_gpu():
    import jax

    return jax.default_backend() == "gpu"


def many():
    """4,096 networks of 30-64-64-1 (8 settings x 4 folds x 128 seeds), batch 32, 50 epochs."""
    config = CONFIG | {"device": "cuda", "seeds": 128, "validation": {"folds": 4, "test_fraction": 0.2}}
    own, summary = timed(lambda: study(config), 2)
    show("fa_torch", own, f"valid log loss {summary['best']['metrics']['valid_log_loss']:.4f}")
    show("plain PyTorch loop, one network timed x 4,096", 4096 * loop_seconds(342), "", own, 200)
    if not (importlib.util.find_spec("jax") and in_new_process(jax_has_gpu)):
        return print("  JAX cannot use this card, so it was not timed.")
    from jax_study import time_study

    torch.cuda.empty_cache()
    x, _, y, _ = cancer()
    folds = list(StratifiedKFold(4, shuffle=True, random_state=0).split(x, y))
    members = [(lr, l2, seed, fold) for lr in RATES for l2 in PENALTIES for seed in range(128) for fold in range(4)]
    _, warm, losses = in_new_process(time_study, x, y, folds, members, 1)
    show("JAX vmap+scan, warm", warm, f"valid log loss {losses.reshape(8, -1).mean(axis=1).min():.4f}", own, 2)


def one():
    """One such network on 456 rows."""
    config = ONE | {"data": {"name": "polynomial", "inputs": 30, "size": 456}, "task": "regression"}
    own, _ = timed(lambda: study(config | {"validation": {"folds": None}}), 3)
    show("fa_torch", own)
    show("plain PyTorch loop", loop_seconds(456), "", own, 5)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("No GPU: torch finds no CUDA device here.")
    print(torch.cuda.get_device_name())
    main({"many": many, "one": one})
