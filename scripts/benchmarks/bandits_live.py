"""The live bandit beside Vowpal Wabbit called from Python, and beside bare SQLite commits.

python scripts/benchmarks/bandits_live.py [CASE ...]
"""

import json
import random
import sqlite3
import tempfile
import time
from bisect import bisect
from itertools import accumulate

import numpy as np
import psutil
from timing import main, show

from fa_torch import Bandit

ARMS = [f"ad{arm}" for arm in range(5)]
SITES, TOPICS = ["nyt", "wsj", "bbc", "ft"], ["politics", "sports", "arts", "science", "travel"]


def traffic(count):
    """Contexts of three categories and three numbers, each with what every arm would earn."""
    rng = random.Random(0)
    for _ in range(count):
        site, topic, luck = rng.randrange(4), rng.randrange(5), rng.random()
        context = {"site": SITES[site], "topic": TOPICS[topic], "device": rng.choice(["phone", "desk"])}
        context |= {"hour": rng.randrange(24), "age": rng.uniform(18, 80), "visits": rng.randrange(50)}
        yield context, [float(luck < 0.1 + 0.3 * (arm == topic) + 0.2 * (arm == site)) for arm in range(5)]


def serve(make, rounds, repeats=3):
    """The least seconds that a fresh `make()` takes for all rounds, and a line on its reward and latency."""
    runs = []
    for _ in range(repeats):
        step, times, earned = make(), [time.perf_counter()], 0.0
        for context, rewards in rounds:
            earned += step(context, rewards)
            times.append(time.perf_counter())
        median, tail = np.percentile(np.diff(times), [50, 99]) * 1e6
        reward = f"reward {earned / len(rounds):.3f}, " if earned else ""
        runs.append((times[-1] - times[0], f"{reward}median {median:.1f} µs, 99th percentile {tail:.1f} µs"))
    return min(runs)


def ours(**keywords):
    bandit = Bandit(range(len(ARMS)), seed=0, **keywords)

    def step(context, rewards):
        decision = bandit.act(context)
        bandit.reward(decision.id, rewards[decision.action])
        return rewards[decision.action]

    return step


def vowpal_wabbit(adf):
    from vowpalwabbit import Workspace

    workspace = Workspace("--quiet " + ("--cb_explore_adf --squarecb -q ca" if adf else f"--cb_explore {len(ARMS)}"))
    lines, rng = [f"|a {arm}" for arm in ARMS], random.Random(0)

    def step(context, rewards):
        text = "|c " + " ".join([f"{k}={v}" if type(v) is str else f"{k}:{v}" for k, v in context.items()])
        chances = workspace.predict([f"shared {text}", *lines] if adf else text)
        arm = min(len(ARMS) - 1, bisect(list(accumulate(chances)), rng.random()))
        label = f"{arm + 1}:{-rewards[arm]}:{chances[arm]} "
        if adf:
            workspace.learn([f"shared {text}", *lines[:arm], label + lines[arm], *lines[arm + 1 :]])
        else:
            workspace.learn(label + text)
        return rewards[arm]

    return step


def bare_commits(path, synchronous):
    database = sqlite3.connect(path, isolation_level=None)
    database.execute("PRAGMA journal_mode = WAL")
    database.execute(f"PRAGMA synchronous = {synchronous}")
    database.execute("CREATE TABLE log (number INTEGER PRIMARY KEY, entry)")
    text = json.dumps(next(traffic(1))[0])

    def step(context, rewards):
        database.execute("INSERT INTO log VALUES (NULL, ?)", (text,))
        database.execute("INSERT INTO log VALUES (NULL, ?)", (1.0,))
        return 0.0

    return step


def memory():
    """50,000 rounds of act and reward, 5 arms, no store"""
    rounds = list(traffic(50_000))
    seconds, line = serve(ours, rounds)
    show("fa_torch linucb", seconds, line)
    show("Vowpal Wabbit, --cb_explore", *serve(lambda: vowpal_wabbit(False), rounds), seconds, 2)
    show("Vowpal Wabbit, SquareCB on action features", *serve(lambda: vowpal_wabbit(True), rounds, 1), seconds, 2)
    for agent in ("lints", "neural"):
        show(f"fa_torch {agent}", *serve(lambda agent=agent: ours(agent=agent), rounds, 1))


def store():
    """The same with a store, beside two bare commits to one table with the same journal and syncing"""
    for fsync, count in ((False, 50_000), (True, 2000)):
        rounds = list(traffic(count))
        with tempfile.TemporaryDirectory() as folder:
            paths = (f"{folder}/{number}.db" for number in range(100))
            seconds, line = serve(lambda: ours(store=next(paths), fsync=fsync), rounds)  # noqa: B023
            show(f"fa_torch, fsync={fsync}, {count:,} rounds", seconds, line)
            bare = serve(lambda: bare_commits(next(paths), "FULL" if fsync else "NORMAL"), rounds)  # noqa: B023
            show("two bare commits", *bare, seconds, 0.5)


def urls():
    """A million rounds in memory, each with a URL never seen before"""
    step, source = ours(), traffic(1_000_000)
    for done in range(0, 1_000_000, 200_000):
        rounds = [
            (c | {"url": f"https://example.org/{done + i}"}, r)
            for i, (c, r) in zip(range(200_000), source, strict=False)
        ]
        seconds, line = serve(lambda: step, rounds, 1)
        del rounds
        show(f"up to {done + 200_000:,}", seconds, f"{line}, {psutil.Process().memory_info().rss / 1e6:.0f} MB")


if __name__ == "__main__":
    main({"memory": memory, "store": store, "urls": urls})
