"""Successive halving, growing and the time budget. The tables are those of suite/ under FA_TORCH_DATA."""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from timing import main, show, study, timed

import fa_torch
from fa_torch.config import text

SUITE = Path(os.environ.get("FA_TORCH_DATA", "data")) / "suite"
LAMBDA_STUDY = Path(__file__).parents[2] / "configs" / "td" / "lambda_study.yaml"
EPOCHS = {"concrete": 300, "vehicle": 300, "churn": 60, "satimage": 50}  # About the same work for each table.
LR, DECAY, HIDDEN = [1e-4, 1e-1], [1e-3, 3.0], [[32], [64, 64], [128, 64]]
SPACE = {"fit.lr": {"log": LR}, "fit.weight_decay": {"log": DECAY}, "model.hidden": HIDDEN}


def network(name, epochs=None, **keys):
    table = pd.read_csv(SUITE / "index.csv", index_col="name").loc[name]
    data = {"path": str(SUITE / f"{name}.parquet"), "target": table.target}
    fit = {"epochs": epochs or EPOCHS[name], "schedule": "cosine"}
    return {"task": table.task, "data": data, "model": "mlp", "fit": fit, "sweep": SPACE, **keys}


def error(summary, kind="test"):
    metrics = summary["best"]["metrics"]
    return metrics.get(f"{kind}_rmse") or metrics[f"{kind}_log_loss"]


def warm_up():
    study(network("concrete", 2, search={"samples": 3, "halving": 3}))


def halving():
    """81 sampled settings x 5 folds, with and without halving."""
    warm_up()
    ratios = []
    for name in EPOCHS:
        ours, raced = timed(lambda name=name: study(network(name, search={"samples": 81, "halving": 3})))
        theirs, full = timed(lambda name=name: study(network(name, search={"samples": 81})))
        show(f"{name}: halving", ours, f"test error {error(raced):.4g}")
        show(f"{name}: every setting to the end", theirs, f"test error {error(full):.4g}", ours, 5)
        ratios.append((theirs / ours, error(raced) / error(full)))
    speed, loss = np.exp(np.log(ratios).mean(axis=0))
    print(f"  Geometric means: {speed:.2f}x as fast, and {loss:.4f}x the test error (target 1.02x).")


def optuna_worker(journal, rows, folds, epochs, seconds, seed):
    """TPE with Hyperband around a plain loop, in which a trial's folds advance together, an epoch at a time."""
    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalStorage

    torch.set_num_threads(1)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    tables = []
    for fold in range(folds.max() + 1):
        train = rows[folds != fold]
        scaled = torch.tensor((rows - train.mean(axis=0)) / train.std(axis=0), dtype=torch.float32)
        tables.append((scaled[folds != fold], scaled[folds == fold], train[:, -1].var()))

    def objective(trial):
        lr, decay = trial.suggest_float("lr", *LR, log=True), trial.suggest_float("decay", *DECAY, log=True)
        sizes = [rows.shape[1] - 1, *HIDDEN[trial.suggest_categorical("hidden", range(len(HIDDEN)))]]
        learners = []
        for _ in tables:
            layers = [layer for pair in pairwise(sizes) for layer in (torch.nn.Linear(*pair), torch.nn.ReLU())]
            model = torch.nn.Sequential(*layers, torch.nn.Linear(sizes[-1], 1))
            optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=decay, fused=True)
            learners.append((model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)))
        for epoch in range(1, epochs + 1):
            squares = 0.0
            for (model, optimizer, scheduler), (train, valid, variance) in zip(learners, tables, strict=True):
                for batch in train[torch.randperm(len(train))].split(32):
                    optimizer.zero_grad()
                    torch.nn.functional.mse_loss(model(batch[:, :-1]), batch[:, -1:]).backward()
                    optimizer.step()
                scheduler.step()
                with torch.no_grad():
                    squares += variance * float((model(valid[:, :-1]) - valid[:, -1:]).square().sum())
            trial.report(rmse := (squares / len(rows)) ** 0.5, epoch)
            if epoch < epochs and (trial.should_prune() or time.perf_counter() > ends_at):
                raise optuna.TrialPruned
        return rmse

    pruner = optuna.pruners.HyperbandPruner(max(1, epochs // 27), epochs, reduction_factor=3)
    storage, sampler = JournalStorage(JournalFileBackend(journal)), optuna.samplers.TPESampler(seed=seed)
    search = optuna.create_study(study_name="s", storage=storage, sampler=sampler, pruner=pruner, load_if_exists=True)
    ends_at = time.perf_counter() + seconds
    search.optimize(objective, timeout=seconds)
    began, finished = search.trials[0].datetime_start, search.get_trials(states=[optuna.trial.TrialState.COMPLETE])
    return len(search.trials), [((trial.datetime_complete - began).total_seconds(), trial.value) for trial in finished]


def optuna():
    """The same space and folds of concrete in Optuna, a process on each core, for twenty times our time."""
    warm_up()
    config = network("concrete", search={"samples": 81, "halving": 3}, report=False, device="cpu")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        ours, run = timed(lambda: fa_torch.train(config, folder))
        show("fa_torch", ours, f"cross-validated RMSE {error(run.summary, 'valid'):.4g}")
        validated, table = pd.read_csv(run.path / "out_of_fold.csv"), pd.read_parquet(config["data"]["path"])
        target = table.pop(config["data"]["target"]).to_numpy()
        places = validated.row.to_numpy() - 1
        assert np.allclose(target[places], validated.actual)
        rows = np.column_stack([table.to_numpy(float), target])[places]
        shared = f"{folder}/journal", rows, validated.fold.to_numpy(), EPOCHS["concrete"], 20 * ours
        workers = [pool.submit(optuna_worker, *shared, seed) for seed in range(torch.get_num_threads())]
        n_started, finished = max(worker.result() for worker in workers)
    scores = [value for _, value in finished]
    found = f"best RMSE {min(scores, default=np.nan):.4g} of {len(scores)} finished and {n_started} started trials"
    matched = [seconds for seconds, value in finished if value <= error(run.summary, "valid")]
    name = "Optuna, until it matches" if matched else "Optuna, which has not matched by"
    show(name, min(matched, default=20 * ours), found, ours, 20)


def td():
    """configs/td/lambda_study.yaml, with and without halving."""

    def run(*overrides):
        with tempfile.TemporaryDirectory() as folder:
            return fa_torch.train(LAMBDA_STUDY, folder, overrides=["report=false", *overrides]).results

    run("seeds=2")
    (ours, raced), (theirs, full) = timed(lambda: run("search.halving=3"), 3), timed(run, 3)
    print(f"  The full study's row of halving's winner:\n{full.loc[raced['rank'].idxmin()].to_string()}")
    show("halving", ours, f"{raced.stopped_at.fillna(1).mean():.1%} of the work")
    show("every setting to the end", theirs, "", ours, 3)


def growing():
    """From 5 seeds to 10: 8 sampled settings x 5 folds on concrete."""
    warm_up()
    config = network("concrete", 150, search={"samples": 8}, report=False, device="cpu")
    with tempfile.TemporaryDirectory() as grown, tempfile.TemporaryDirectory() as whole:
        fa_torch.train(config | {"seeds": 5}, grown)
        ours, theirs = (timed(lambda to=to: fa_torch.train(config | {"seeds": 10}, to))[0] for to in (grown, whole))
        same = Path(grown, "members.csv").read_bytes() == Path(whole, "members.csv").read_bytes()
    show("growing", ours, f"{ours / theirs:.0%} of the time (target 60%), members.csv identical: {same}")
    show("10 seeds at once", theirs, "", ours)


def budget():
    """search.minutes: 1 from the command line, with the report, on a small and on a large table."""
    warm_up()
    for name, search in (("concrete", {"minutes": 1, "halving": 3}), ("diamonds", {"minutes": 1})):
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "study.yaml")).write_text(text.dump(network(name, 100, search=search)))
            command = [sys.executable, "-m", "fa_torch", "train", path, "--out", f"{folder}/run"]
            seconds, _ = timed(lambda command=command: subprocess.run(command, check=True, capture_output=True))
            done = text.read(Path(folder, "run", "config.yaml"))
        show(
            name, seconds, f"(target 40 to 70 s) {done['search']['samples']} samples of {done['fit']['epochs']} epochs"
        )


if __name__ == "__main__":
    main({case.__name__: case for case in (halving, optuna, td, growing, budget)})
