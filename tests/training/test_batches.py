"""On a GPU, members share the host's work on their orders and step sizes, and get what each would get alone."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from fa_torch.config.fit import FitConfig
from fa_torch.devices import choose_device
from fa_torch.training import batches
from fa_torch.training.batches import RowCounts, TableBatches
from fa_torch.training.engines.base import Tables


def source(fits, seeds, n_train, device="cpu"):
    counts = RowCounts(np.array(n_train), np.full(len(fits), 2), 30 - np.array(n_train))
    tables = Tables(None, None, torch.zeros(len(fits), dtype=torch.int64, device=device))
    return TableBatches(tables, counts, fits, seeds)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_shared_orders_and_step_sizes_are_each_members_own(device):
    schedules = ["constant", "cosine", "inverse"]
    members = [(lr, name, seed, n) for lr in (0.1, 0.03) for name in schedules for seed in (4, 9) for n in (16, 21)]
    fits = [FitConfig(lr=lr, schedule=name, batch_size=4, epochs=5) for lr, name, *_ in members]
    _, _, seeds, n_train = zip(*members, strict=True)
    own, shared = source(fits, seeds, n_train), source(fits, seeds, n_train, choose_device(device))
    shared._groups = shared._group_members()
    running = ~np.isin(np.arange(24), [0, 5, 17, 23])  # The whole group of 5 and 17 has stopped.
    own.step = shared.step = 4
    (rows, lr), (shared_rows, shared_lr) = (each._next_steps(running, 11) for each in (own, shared))
    assert len(shared._groups.firsts) == 12
    assert_close(shared_rows.cpu(), rows)
    assert_close(shared_lr.cpu()[running], lr[running], rtol=1e-15, atol=0)
    assert_close(shared.rows("valid", running).cpu(), own.rows("valid", running))


def test_the_host_shuffles_once_for_each_seed_and_fold_when_members_are_on_another_device(monkeypatch):
    filled = []
    monkeypatch.setattr(batches, "fill_batches", lambda start, stop, *_: filled.append(stop - start))
    fits = [FitConfig(lr=lr, batch_size=4) for lr in np.linspace(0.1, 1, 50) for _ in range(6)]
    shared = source(fits, [0, 1, 2] * 100, [16, 16, 16, 21, 21, 21] * 50, "meta")
    rows, lr = shared._next_steps(np.ones(300, dtype=bool), 7)
    assert sum(filled) == 6 and rows.shape == (300, 7, 4) and rows.is_meta and lr.is_meta


@pytest.mark.parametrize(("device", "step_seconds"), [("cpu", 0.01), ("meta", 0.01), ("meta", 1e-3)])
def test_slices_last_a_fraction_of_a_second_on_any_number_of_threads(device, step_seconds, monkeypatch):
    """The engine guesses 0.01 s for a step. On another device its time passes only once the host waits for it."""
    clock, slices = SimpleNamespace(now=0.0), []

    def wait(_=None):
        clock.now = sum(slices)

    def train(tables, rows, lr):
        slices.append(rows.shape[1] * step_seconds)
        if device == "cpu":
            wait()

    work = SimpleNamespace(data_parallel=False)
    engine = SimpleNamespace(device=torch.device(device), work=work, step_seconds=lambda _: 0.01, train=train)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 128)
    monkeypatch.setattr(torch.cuda, "synchronize", wait)
    monkeypatch.setattr(batches, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    own = source([FitConfig(batch_size=4, epochs=1000)], [0], [16], device)
    for _ in range(5):
        own.train(engine, np.ones(1, bool), 1000)
    assert max(slices) <= 0.26 and slices[-1] >= 0.2
