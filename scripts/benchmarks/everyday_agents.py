"""Agents on shapes that their own benchmarks do not use. The cases are as in everyday.py."""

import random
from bisect import bisect
from itertools import accumulate
from pathlib import Path

import numpy as np
import pandas as pd
from everyday import FOLDER, case
from sklearn.linear_model import RidgeCV
from timing import study

from fa_torch import Bandit
from fa_torch.config.study import read_study

LOW, SPAN = np.array([-1.2, -0.07]), np.array([1.7, 0.14])
STEPS = 4000


def numpy_sarsa(n_seeds, features, lr, decay):
    """SARSA(λ) on mountain car, with all seeds in each NumPy operation. Returns the mean steps of an episode."""
    rng, own, episodes = np.random.default_rng(0), np.arange(n_seeds), 0

    def start():
        return np.column_stack([rng.uniform(-0.6, -0.4, n_seeds), np.zeros(n_seeds)])

    state, action = start(), rng.integers(3, size=n_seeds)
    phi = features((state - LOW) / SPAN)
    weights, trace = np.zeros((2, n_seeds, 3, phi.shape[1]))
    for _ in range(STEPS):
        speed = np.clip(state[:, 1] + 0.001 * (action - 1) - 0.0025 * np.cos(3 * state[:, 0]), -0.07, 0.07)
        place = np.maximum(state[:, 0] + speed, -1.2)
        done = place >= 0.5
        state = np.where(done[:, None], start(), np.column_stack([place, speed * (place > -1.2)]))
        later = features((state - LOW) / SPAN)
        values = (weights @ later[:, :, None])[:, :, 0]
        chosen = (values + 1e-12 * rng.random(values.shape)).argmax(axis=1)
        error = -1 + ~done * values[own, chosen] - np.einsum("md,md->m", weights[own, action], phi)
        trace *= decay
        trace[own, action] += phi
        weights += (lr * error)[:, None, None] * trace
        trace[done] = 0
        phi, action, episodes = later, chosen, episodes + done.sum()
    return n_seeds * STEPS / episodes


def sarsa(n_seeds, basis, features, lr):
    agent = {"name": "sarsa", "lr": lr, "trace_decay": 0.8, "trace": "accumulating", "discount": 1, "epsilon": 0}
    config = {"task": "td", "env": "mountain_car", "features": basis, "agent": agent, "greedy_episodes": 0}
    return (
        lambda: n_seeds * STEPS / study(config | {"seeds": n_seeds, "steps": STEPS})["episodes"],
        "NumPy, seeds batched",
        lambda: numpy_sarsa(n_seeds, features, lr, 0.8),
    )


@case(3, 300)
def td_fourier_features(n_seeds):
    waves = np.pi * np.indices((6, 6)).reshape(2, -1)
    return sarsa(n_seeds, {"name": "fourier", "order": 5}, lambda unit: np.cos(unit @ waves), 0.005)


@case(3, 300)
def td_tiles_with_traces(n_seeds):
    offsets = np.arange(6)[:, None] * [1, 3] % 6 / 6

    def tiles(unit):
        cells = (unit[:, None] * 7 + offsets).astype(int) @ [8, 1] + 64 * np.arange(6)
        np.put_along_axis(phi := np.zeros((len(unit), 384)), cells, 1, axis=1)
        return phi

    return sarsa(n_seeds, {"name": "tiles", "tilings": 6, "tiles": 7}, tiles, 0.03)


@case(300, 30_000)
def live_bandit_of_many_arms(n_rounds):
    from vowpalwabbit import Workspace

    rng, n_arms = random.Random(0), 25
    rounds = [({"page": f"p{rng.randrange(12)}", "hour": rng.randrange(24)}, rng.random()) for _ in range(n_rounds)]

    def reward(context, luck, arm):
        return float(luck < 0.1 + 0.5 * (context["page"] == f"p{arm}"))

    def ours():
        bandit, total = Bandit(range(n_arms), seed=0), 0.0
        for context, luck in rounds:
            decision = bandit.act(context)
            bandit.reward(decision.id, earned := reward(context, luck, decision.action))
            total += earned
        return total / n_rounds

    def theirs():
        workspace, total = Workspace(f"--quiet --cb_explore {n_arms}"), 0.0
        for context, luck in rounds:
            chances = workspace.predict(line := f"| {context['page']} hour:{context['hour']}")
            arm = min(n_arms - 1, bisect(list(accumulate(chances)), rng.random()))
            workspace.learn(f"{arm + 1}:{-(earned := reward(context, luck, arm))}:{chances[arm]} {line}")
            total += earned
        return total / n_rounds

    return ours, "Vowpal Wabbit", theirs


@case(3, 2000)
def bandit_tabular_ucb(n_seeds):
    n_rounds, config = 3000, {"task": "bandit", "env": "ads", "agent": {"name": "ucb", "delta": 0.05}}
    rates = np.array(read_study(config).config.env.click_rates)

    def theirs():
        rng, own, earned = np.random.default_rng(0), np.arange(n_seeds), 0
        sums, counts = np.zeros((2, n_seeds, 4, len(rates)))
        for context in rng.integers(4, size=(n_rounds, n_seeds)):
            plays = counts[own, context] + 1e-9
            arm = (sums[own, context] / plays + np.sqrt(np.log(2 * n_rounds * rates.size / 0.05) / 2 / plays)).argmax(1)
            sums[own, context, arm] += (clicks := rng.random(n_seeds) < rates[arm, context])
            counts[own, context, arm] += 1
            earned += clicks.mean()
        return earned / n_rounds

    return (
        lambda: study(config | {"seeds": n_seeds, "rounds": n_rounds})["best"]["metrics"]["reward"],
        "NumPy, seeds batched",
        theirs,
    )


@case(2000, 500_000)
def offpolicy_doubly_robust(n_rows):
    rng, path = np.random.default_rng(0), Path(FOLDER.name, "log.parquet")
    log = (
        pd.DataFrame(rng.normal(size=(n_rows, 9)))
        .add_prefix("x")
        .assign(action=rng.integers(7, size=n_rows), propensity=1 / 7)
    )
    log.assign(reward=log.x0 * (log.action - 3) + rng.normal(1, 1, n_rows)).to_parquet(path)

    def theirs():
        rows = pd.read_parquet(path)
        action, reward, propensity = (rows.pop(name).to_numpy() for name in ("action", "reward", "propensity"))
        x, fold, q = rows.to_numpy(), np.arange(n_rows) % 5, np.empty((n_rows, 7))
        for held, arm in np.ndindex(5, 7):
            fitted = (fold != held) & (action == arm)
            q[fold == held, arm] = RidgeCV().fit(x[fitted], reward[fitted]).predict(x[fold == held])
        return np.mean(q.mean(axis=1) + (reward - q[np.arange(n_rows), action]) / 7 / propensity)

    config = {"task": "offpolicy", "data": {"path": path}, "policy": "uniform"}
    return lambda: study(config)["best"]["metrics"]["dr"], "cross-fitted RidgeCV", theirs
