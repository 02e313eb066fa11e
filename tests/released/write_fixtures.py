"""Write run folders and a bandit store with release bb45e36, beside the answers that it gave for them.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python write_fixtures.py NEW_FOLDER

A folder that is committed is never written again: it stands for what users have on their disks.
"""

import json
import os
import shutil
import signal
import sqlite3
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from fa_torch.study.watcher import Watcher

import fa_torch
from fa_torch.bandits import simulation
from fa_torch.config.study import read_study
from fa_torch.td.stack import TDStack
from fa_torch.training import descent

OWN_CODE = """import gymnasium
import numpy as np
from torch import nn


def smooth(n_in, n_out):
    return nn.Sequential(nn.Linear(n_in, 4), nn.Tanh(), nn.Linear(4, n_out))


def noisy(n_in, n_out):
    return nn.Sequential(nn.Linear(n_in, 4), nn.BatchNorm1d(4), nn.Dropout(0.1), nn.Linear(4, n_out))


class Drift(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (1,), float), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-0.2, 0.2)
        return np.array([self.x]), {}

    def step(self, action):
        self.x = min(1.0, max(-1.0, self.x + 0.1 * (action - 0.5) + self.np_random.normal(0, 0.05)))
        return np.array([self.x]), -1.0, bool(abs(self.x) == 1), False, {}
"""
PRICE = "task: regression\nvalidation: {folds: 2}\ndata: {path: houses.csv, target: price, drop: [sold, band]"
SOLD = "task: classification\nvalidation: {folds: 2}\ndata: {path: houses.csv, target: sold, drop: [price, band]}\n"
BAND = "task: classification\nvalidation: {folds: 2}\ndata: {path: houses.csv, target: band, drop: [price, sold]}\n"
MLP = "model: {name: mlp, hidden: [4]}\n"
ADS = "task: bandit\nenv: {name: linear, features: 2, arms: 3}\n"
NEURAL = "agent: {name: neural, hidden: [4], replay: {size: 64, batch_size: 8, start: 8}}\n"
DQN = "task: td\nenv: {name: cart_pole}\n" + MLP + "agent: {name: q, replay: {size: 64, batch_size: 8, start: 8}}\n"
CAR = "task: td\nenv: {name: mountain_car}\nfeatures: {name: tiles, tilings: 4, tiles: 6}\nagent: {trace_decay: 0.5}\n"
DRIFT = "task: td\nenv: {factory: 'own_code:Drift'}\nfeatures: {name: fourier}\n"
JUDGE = "task: offpolicy\ndata: {name: ads, size: 300}\n"
JUDGE += "sweep: {policy: [{name: uniform}, {name: constant, action: ad1}]}\n"
FINISHED = {
    "linear": PRICE + "}\nsweep: {fit.l2: [0.01, 1]}",
    "polynomial": PRICE + ", transform: quantile}\nmodel: {name: polynomial}\nfit: {l1: 0.1}",
    "mlp": PRICE + "}\n" + MLP + "fit: {epochs: 20, lr: 0.01}",
    "custom": PRICE + "}\nmodel: {factory: 'own_code:noisy'}\nfit: {epochs: 3, batch_size: full}",
    "logistic": SOLD + "threshold: auto",
    "mlp_classes": BAND + MLP + "fit: {epochs: 20, lr: 0.01}",
    "linucb": ADS + "agent: {name: linucb}\nrounds: 100",
    "lints": ADS + "agent: {name: lints, degree: 2}\nrounds: 100",
    "ucb": "task: bandit\nagent: {name: ucb}\nrounds: 100",
    "neural_bandit": ADS + NEURAL + "rounds: 100",
    "offpolicy": JUDGE,
    "td": "task: td\nenv: {name: random_walk, states: 5}\nepisodes: 20",
    "sarsa": CAR + "episodes: 5\ngreedy_episodes: 1",
    "dqn": DQN + "steps: 200",
    "own_environment": DRIFT + "episodes: 5",
}
DOUBLE = "\nprecision: float64"  # So that another processor's rounding leaves the resumed result the same.
UNFINISHED = {
    "exact": PRICE + "}\nsweep: {model: [{name: linear}, {name: polynomial}]}",
    "restarts": PRICE + "}\n" + MLP + "fit: {epochs: 40, restarts: 2, restart_epochs: 30}" + DOUBLE,
    "average": PRICE + "}\n" + MLP + "fit: {epochs: 40, restarts: 2, average: 0.9, schedule: cosine}" + DOUBLE,
    "patience": SOLD + MLP + "fit: {epochs: 40, batch_size: 4, patience: 25, lr: 0.01}" + DOUBLE,
    "custom": PRICE + "}\nmodel: {factory: 'own_code:smooth'}\nfit: {epochs: 10, method: sgd, momentum: 0.5}" + DOUBLE,
    "dropout": PRICE + "}\nmodel: {factory: 'own_code:noisy'}\nfit: {epochs: 10, batch_size: 8}" + DOUBLE,
    "linucb": ADS + "agent: {name: linucb}\nrounds: 300",
    "ucb": "task: bandit\nagent: {name: ucb}\nrounds: 300",
    "neural_bandit": ADS + NEURAL + "rounds: 200" + DOUBLE,
    "offpolicy": JUDGE,
    "sarsa": CAR + "episodes: 30\ngreedy_episodes: 1",
    "dqn": DQN + "steps: 2000" + DOUBLE,
    "own_environment": DRIFT + "episodes: 20",
}
STATES = {
    "td": [1, 2, 3],
    "sarsa": [[-0.5, 0.0], [-0.9, 0.03], [0.1, -0.02]],
    "dqn": [[0.0, 0.1, 0.02, -0.1], [1.0, -0.5, -0.1, 0.4]],
    "own_environment": [[-0.5], [0.3]],
}
NUMBERS = [{"x0": 0.5, "x1": -1.0}, {"x0": -1.5, "x1": 0.25}]
VISITS = [{"site": "nyt", "hour": 9}, {"site": "wsj", "hour": 20}, {"site": "wsj"}]
HASHED = {}


class StopEarly(Watcher):
    """Asks for a stop as Ctrl-C does, once a third of the work is done."""

    def begin(self, stage, total):
        self.stop_at = total / 3 if stage == "training" else np.inf
        self.done = {}

    def advance(self, part, done):
        self.done[part] = done
        if sum(self.done.values()) >= self.stop_at:
            self.stop_at = np.inf
            signal.raise_signal(signal.SIGINT)


def shorten_slices():
    """Where a slice ends has no effect on results. Short ones let a tiny run stop half way."""
    simulation._SLICE_SECONDS = descent._SLICE_SECONDS = TDStack.seconds = 1e-5


def write_table(rng):
    frame = pd.DataFrame({"area": rng.uniform(40, 200, 60).round(1), "town": rng.choice(["Ayr", "Bath", "Cork"], 60)})
    frame["built"] = (pd.Timestamp("2000-01-01") + pd.to_timedelta(rng.integers(0, 7000, 60), "D")).astype(str)
    frame["garden"] = rng.random(60) < 0.5
    frame["price"] = (2 * frame.area + 30 * (frame.town == "Bath") + rng.normal(0, 20, 60)).round(1)
    frame["sold"] = np.where(frame.area + rng.normal(0, 40, 60) > 130, "yes", "no")
    frame["band"] = pd.qcut(frame.price, 3, labels=["low", "middle", "high"])
    frame.loc[[3, 40], "area"] = np.nan
    frame.to_csv("houses.csv", index=False)


def write_config(name, text):
    Path(f"{name}.yaml").write_text(text + "\nreport: false\n")
    settings = [list(setting.values().values()) for setting in read_study(f"{name}.yaml").settings]
    if "own_code" in text:  # study.json has a hash of this, so a test that moves the folder must hash it again.
        HASHED[name] = repr(settings)
    return f"{name}.yaml"


def bandit_answers(bandit, contexts):
    return {"contexts": contexts, "estimates": [bandit.estimates(context) for context in contexts]}


def answers(name, task, folder):
    if task == "offpolicy":
        return {}
    model = fa_torch.load(folder)
    if task == "bandit":
        return bandit_answers(model, [{"newspaper": "NYT", "topic": "sports"}] if name == "ucb" else NUMBERS)
    if task == "td":
        values = model.value if name == "td" else model.action_values
        return {"states": STATES[name], "values": values(np.array(STATES[name])).tolist()}
    found = {"predictions": model.predict("houses.csv")[:8].tolist()}
    return found | ({"probabilities": model.predict_proba("houses.csv")[:8].tolist()} if model.class_names else {})


def write_store(rng):
    """One opening that ends with a snapshot, and a second whose events lie beyond it."""
    for opening in range(2):
        bandit = fa_torch.Bandit(["a", "b", 3], store="ads.db", seed=opening)
        for step in range(40):
            decision = bandit.act(VISITS[step % 3])
            bandit.reward(decision.id, float(rng.random() < (0.7 if decision.action == "a" else 0.2)))
        if opening == 0:
            bandit.add_action("c")
            bandit.retire_action("b")
            bandit.close()
    bandit.export("ads_log.csv")
    return bandit, bandit_answers(bandit, VISITS) | {"probabilities": [bandit.probabilities(c) for c in VISITS]}


def main(root):
    root.mkdir()
    os.chdir(root)
    sys.dont_write_bytecode = True
    rng = np.random.default_rng(0)
    write_table(rng)
    Path("own_code.py").write_text(OWN_CODE)
    expected = {"finished": {}, "unfinished": {}, "hashed": HASHED}
    for name, text in FINISHED.items():
        run = fa_torch.train(write_config(f"finished_{name}", text), f"finished/{name}")
        expected["finished"][name] = answers(name, yaml.safe_load(text)["task"], run.path)
        shutil.rmtree(run.path / "tensorboard")
    for name, text in UNFINISHED.items():
        config = write_config(f"unfinished_{name}", text)
        expected["unfinished"][name] = fa_torch.train(config, "whole").summary["best"]["metrics"]
        shutil.rmtree("whole")
    shorten_slices()
    for name in UNFINISHED:
        try:
            fa_torch.train(f"unfinished_{name}.yaml", f"unfinished/{name}", watcher=StopEarly())
        except KeyboardInterrupt:
            shutil.rmtree(f"unfinished/{name}/tensorboard", ignore_errors=True)
    bandit, expected["store"] = write_store(rng)

    with sqlite3.connect("ads.db") as source, sqlite3.connect("copy.db") as copy:
        source.backup(copy)
    copy.close()
    source.close()
    bandit.close()
    Path("copy.db").replace("ads.db")
    Path("expected.json").write_text(json.dumps(expected))
    for locks in list(Path().rglob(".locks")):
        shutil.rmtree(locks)
    for path in Path().rglob("*"):
        if path.suffix in (".json", ".yaml"):
            path.write_text(path.read_text().replace(str(root), "."))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
