"""Simulated bandits beside MABWiser, Vowpal Wabbit and a plain PyTorch loop, on the same contexts.

    python scripts/benchmarks/bandits.py [CASE ...]

Peers run in one process per core. Their files are written and their contexts drawn before the clock starts.
The quality cases need FA_TORCH_DATA.
"""

import multiprocessing
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from timing import main, show, study, timed

from fa_torch.bandits.environments import make_environment
from fa_torch.config.bandit import BanditAgentConfig, BanditEnvConfig

CORES = torch.get_num_threads()
TABLES = {  # File, columns, the label's column, rounds.
    "mushroom": ("agaricus-lepiota.data", 23, 0, 8124),
    "shuttle": ("shuttle.trn", 10, 9, 10_000),
    "letter": ("letter-recognition.data", 17, 0, 10_000),
    "adult": ("adult.data", 15, 14, 10_000),
}
EXPLORERS = {
    "ε-greedy": "--epsilon 0.05",
    "greedy": "--epsilon 0",
    "SquareCB": "--squarecb",
    "RegCB": "--regcb",
    "cover": "--cover 3",
}


def draw(env, seeds, rounds):
    """For each seed, (contexts, expected rewards, rewards)."""
    return list(zip(*make_environment(BanditEnvConfig(**env)).rounds(list(range(seeds)), 0, rounds), strict=True))


def on_all_cores(work, jobs, warm=None):
    """The seconds that the jobs take, after one has warmed each process up, and their results."""
    with multiprocessing.get_context("spawn").Pool(min(CORES, len(jobs)), torch.set_num_threads, [1]) as pool:
        pool.map(work, [warm or jobs[0]] * CORES, chunksize=1)
        return timed(lambda: pool.map(work, jobs, chunksize=1))


def ours(env, agent, seeds, rounds, repeats=3):
    config = {"task": "bandit", "env": env, "agent": agent, "seeds": seeds, "rounds": rounds}
    study(config | {"seeds": min(seeds, 2), "rounds": 100})
    seconds, summary = timed(lambda: study(config), repeats)
    return seconds, summary["best"]["metrics"]


def vowpal_wabbit(arguments):
    """Its own C++ loop over a file. Returns the mean cost."""
    from vowpalwabbit import Workspace

    workspace = Workspace(f"--quiet {arguments}")
    cost = workspace.get_sum_loss() / workspace.get_weighted_examples()
    workspace.finish()
    return cost


def write_examples(path, labels, x):
    with open(path, "w") as file:
        for label, row in zip(labels, x.tolist(), strict=True):
            print(label, "|", *(f"x{j}:{value:.5g}" for j, value in enumerate(row) if value), file=file)


def mabwiser(rounds):
    from mabwiser.mab import MAB, LearningPolicy

    x, _, rewards = rounds
    arms = list(range(rewards.shape[1]))
    x = np.column_stack([x, np.ones(len(x))])
    bandit = MAB(arms, LearningPolicy.LinUCB(alpha=2.0, l2_lambda=1.0))
    bandit.fit(arms, rewards[arms, arms], x[arms])
    earned = rewards[arms, arms].sum()
    for t in range(len(arms), len(x)):
        arm = bandit.predict(x[t : t + 1])
        bandit.partial_fit([arm], rewards[t, [arm]], x[t : t + 1])
        earned += rewards[t, arm]
    return earned / len(x)


def linucb(features, targets=(None, None), seeds=200, rounds=5000, arms=10):
    env = {"name": "linear", "features": features, "arms": arms}
    seconds, metrics = ours(env, {"name": "linucb"}, seeds, rounds, 3 if features < 50 else 1)
    show(f"fa_torch, {seeds * rounds / seconds / 1e6:.2f} million rounds/s", seconds, f"reward {metrics['reward']:.3f}")
    drawn = draw(env, 8, rounds)
    with tempfile.TemporaryDirectory() as folder:
        jobs = []
        for seed, (x, _, rewards) in enumerate(drawn):
            labels = [" ".join(f"{arm + 1}:{-paid:.5g}" for arm, paid in enumerate(row)) for row in rewards]
            write_examples(path := f"{folder}/{seed}.txt", labels, x)
            vowpal_wabbit(f"--cbify {arms} --cbify_cs -d {path} --cache_file {path}.cache")
            jobs.append(f"--cbify {arms} --cbify_cs -d {path} --cache_file {path}.cache")
        best = np.mean([rewards.max(axis=1) for _, _, rewards in drawn])  # Its loss is the shortfall from this.
        for name, options in {
            "legacy": "--cb_force_legacy --cb_type dm",
            "ε-greedy": "",
            "SquareCB": "--cb_explore_adf --squarecb",
        }.items():
            taken, costs = on_all_cores(vowpal_wabbit, [f"{job} {options}" for job in jobs] * 2)
            label = f"Vowpal Wabbit {name}, from {len(costs)} runs"
            show(label, taken * seeds / len(costs), f"reward {best - np.mean(costs):.3f}", seconds, targets[0])
    taken, earned = on_all_cores(mabwiser, drawn[:CORES], [part[:200] for part in drawn[0]])
    show(f"MABWiser, from {CORES} runs", taken * seeds / CORES, f"reward {np.mean(earned):.3f}", seconds, targets[1])


def plain_loop(job):
    """The neural agent's defaults, as one would write them with nn.Sequential and fused AdamW. Returns the regret."""
    seed, (x, expected, rewards) = job
    config, rng = BanditAgentConfig(), np.random.default_rng(seed)
    torch.manual_seed(seed)
    (count, width), n_arms = x.shape, rewards.shape[1]
    net = torch.nn.Sequential(torch.nn.Linear(width, 100), torch.nn.ReLU(), torch.nn.Linear(100, n_arms))
    optimiser = torch.optim.AdamW(net.parameters(), lr=config.lr, weight_decay=config.weight_decay, fused=True)
    inputs = torch.tensor((x - x.mean(axis=0)) / x.std(axis=0), dtype=torch.float32)
    arms, paid, plays = torch.zeros(count, 1, dtype=torch.int64), torch.zeros(count, 1), np.ones(n_arms)
    regret = 0.0
    for t in range(count):
        with torch.no_grad():
            scores = net(inputs[t]).sigmoid().numpy() + config.alpha * 0.4 / np.sqrt(plays)
        best = scores.argmax()
        probabilities = 1 / (n_arms + config.gamma * np.sqrt(n_arms * t) / 0.4 * (scores[best] - scores))
        probabilities[best] += 1 - probabilities.sum()
        arm = min(n_arms - 1, int(probabilities.cumsum().searchsorted(rng.random())))
        arms[t], paid[t], plays[arm] = arm, rewards[t, arm], plays[arm] + 1
        regret += expected[t].max() - expected[t, arm]
        rows = torch.randint(t + 1, (config.replay.batch_size,))
        loss = torch.nn.functional.binary_cross_entropy_with_logits(net(inputs[rows]).gather(1, arms[rows]), paid[rows])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return regret


def table(name):
    file, n_columns, label, rounds = TABLES[name]
    path = Path(os.environ["FA_TORCH_DATA"], "bandit", file)
    return {
        "name": "table",
        "path": str(path),
        "columns": [f"c{i}" for i in range(n_columns)],
        "target": f"c{label}",
    }, rounds


def neural(name):
    env, rounds = table(name)
    jobs = list(enumerate(draw(env, CORES, rounds)))
    for seeds, target in ((1, 4), (32, 15)):
        seconds, metrics = ours(env, {"name": "neural"}, seeds, rounds, 2)
        show(f"fa_torch, {seeds} seeds", seconds, f"{metrics['regret']:.0f} mistakes")
        taken, regrets = on_all_cores(plain_loop, jobs[:seeds], (0, [part[:1000] for part in jobs[0][1]]))
        label = f"plain PyTorch, from {len(regrets)} runs"
        show(label, taken * seeds / len(regrets), f"{np.mean(regrets):.0f} mistakes", seconds, target)


def quality(name, seeds=10):
    env, rounds = table(name)
    for agent in ("neural", "linucb"):
        seconds, found = ours(env, {"name": agent}, seeds, rounds, 1)
        show(
            agent, seconds, f"{found['regret']:.0f} mistakes ({found['regret_low']:.0f} to {found['regret_high']:.0f})"
        )
    numeric = [entry.is_number for entry in make_environment(BanditEnvConfig(**env)).inputs]
    with tempfile.TemporaryDirectory() as folder:
        for seed, (x, _, rewards) in enumerate(draw(env, seeds, rounds)):
            x = np.where(numeric, (x - x.mean(axis=0)) / x.std(axis=0).clip(min=1e-12), x)
            write_examples(f"{folder}/{seed}.txt", rewards.argmax(axis=1) + 1, x)
        with multiprocessing.get_context("spawn").Pool(CORES) as pool:
            for explorer, options in EXPLORERS.items():
                start, shared = time.perf_counter(), f"--cbify {rewards.shape[1]} --cb_explore_adf {options}"
                costs = pool.map(vowpal_wabbit, [f"{shared} -d {folder}/{seed}.txt" for seed in range(seeds)])
                show(
                    f"Vowpal Wabbit {explorer}", time.perf_counter() - start, f"{np.mean(costs) * rounds:.0f} mistakes"
                )


def case(doc, work, *args):
    found = partial(work, *args)
    found.__doc__ = doc
    return found


if __name__ == "__main__":
    cases = {
        f"linucb{n}": case(
            f"{n} features, 10 arms, 200 seeds of 5,000 rounds", linucb, n, (3, 100) if n <= 20 else (None,) * 2
        )
        for n in (10, 20, 50, 120)
    }
    cases |= {
        f"neural_{name}": case("100 ReLUs, an update on 64 rows each round", neural, name)
        for name in ("shuttle", "letter")
    }
    cases |= {name: case("mistakes with default settings, mean of 10 seeds", quality, name) for name in TABLES}
    main(cases)
