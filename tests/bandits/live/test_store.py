import multiprocessing
import os
import random
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from fa_torch import Bandit
from fa_torch.bandits.live import worker
from fa_torch.bandits.live.model import LiveModel

MEANS = {"name": "ucb", "alpha": 0, "epsilon": 1}  # Its estimates are plain means.
RATES = {"nyt": {"a": 0.02, "b": 0.005, "c": 0.01}, "wsj": {"a": 0.005, "b": 0.02, "c": 0.01}}
FORK = multiprocessing.get_context("fork")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ads.db"


def in_forks(work, count):
    results = FORK.SimpleQueue()
    processes = [FORK.Process(target=lambda place=place: results.put(work(place))) for place in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    assert [process.exitcode for process in processes] == [0] * count
    return [results.get() for _ in processes]


def serve(bandit, rounds, seed=0):
    rng = random.Random(seed)
    for _ in range(rounds):
        bandit.reward(bandit.act({"site": rng.choice(["nyt", "wsj"]), "hour": rng.randrange(24)}).id, rng.random())


@pytest.mark.parametrize("kills", [6, pytest.param(60, marks=pytest.mark.slow)])
def test_processes_killed_at_random_moments_lose_nothing_acknowledged(path, tmp_path, monkeypatch, kills):
    monkeypatch.setattr(worker, "_SNAPSHOT_EVENTS", 40)
    Bandit(["a", "b"], MEANS).act()

    def work():
        bandit, rng = Bandit(["a", "b"], MEANS, path, reward_window=0.005), random.Random()
        notes = os.open(tmp_path / "acknowledged", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

        def note(decision, reward):  # A kill can tear a write where it crosses a page, which 128 bytes never do.
            os.write(notes, f"{decision.id} {decision.action} {reward}".ljust(127).encode() + b"\n")

        while True:
            note(decision := bandit.act(), "-")
            if (reward := rng.randrange(4)) > 0:
                bandit.reward(decision.id, reward)
                note(decision, reward)

    rng = random.Random(0)
    for _ in range(kills):
        processes = [FORK.Process(target=work) for _ in range(2)]
        for process in processes:
            process.start()
        for process in processes:
            time.sleep(rng.uniform(0.02, 0.15))
            process.kill()
            process.join()
            assert process.exitcode == -9
    time.sleep(0.01)
    bandit = Bandit(store=path)
    table = bandit.export()
    logged = dict(zip(table["decision_id"], zip(table["action"], table["reward"], strict=True), strict=True))
    notes = [line.split() for line in (tmp_path / "acknowledged").read_text().splitlines()]
    assert len(notes) > 100
    for decision_id, action, reward in notes:
        assert logged[decision_id][0] == action and (reward == "-" or logged[decision_id][1] == int(reward))
    assert bandit.estimates() == pytest.approx(table.groupby("action")["reward"].mean().to_dict(), rel=1e-12)


@pytest.mark.parametrize("agent", ["linucb", "neural"])
def test_reopening_replays_only_what_came_after_the_snapshot(path, monkeypatch, agent):
    monkeypatch.setattr(worker, "_SNAPSHOT_EVENTS", 200)
    first = Bandit(["a", "b"], agent, path)
    serve(first, 1111)
    replayed, learn_reward = [], LiveModel.learn_reward
    monkeypatch.setattr(LiveModel, "learn_reward", lambda *a: (replayed.append(a[1]), learn_reward(*a)))
    assert Bandit(store=path).estimates({"hour": 3}) == first.estimates({"hour": 3})
    assert len(replayed) < 230


def test_a_store_opened_with_another_agent_is_rebuilt_from_its_log(path):
    with Bandit(["a", "b"], "neural", path) as bandit:
        for reward in range(100):
            bandit.reward(bandit.act().id, reward)
        means = bandit.export().groupby("action")["reward"].mean().to_dict()
    assert Bandit(["a", "b"], MEANS, path).estimates() == pytest.approx(means)


def test_workers_share_decisions_rewards_defaults_and_arms(path):
    one, other = (Bandit(["a"], MEANS, path, reward_window=0.1) for _ in range(2))
    decisions = [one.act() for _ in range(4)]
    other.reward(decisions[0].id, 8)
    with pytest.raises(ValueError, match="already"):
        one.reward(decisions[0].id, 1)
    time.sleep(0.15)
    assert one.estimates() == other.estimates() == {"a": 2}
    other.close()
    one.reward(decisions[1].id, 4)
    assert one.estimates() == other.estimates() == Bandit(store=path).estimates() == {"a": 3}
    one.add_action("b")
    one.retire_action("a")
    time.sleep(worker.DELAY_SECONDS * 1.2)
    assert other.act().action == "b" and Bandit(["a"], store=path).actions == ["b"]


def test_an_action_dropped_from_the_list_is_no_longer_offered(path):
    Bandit(["a", "b"], store=path).close()
    assert Bandit(["b", "c"], store=path).actions == ["b", "c"]


@pytest.mark.parametrize("stored", [True, False])
def test_forked_processes_draw_independently(path, stored):
    bandit = Bandit(range(10), "uniform", path if stored else None, seed=0)
    bandit.act()
    draws = [*in_forks(lambda _: [bandit.act()[:2] for _ in range(50)], 3), [bandit.act()[:2] for _ in range(50)]]
    assert len({tuple(action for _, action in own) for own in draws}) == 4
    assert len({decision_id for own in draws for decision_id, _ in own}) == 200


def test_openings_with_one_seed_draw_independently(path):
    draws = [
        [bandit.act().action for _ in range(30)] for bandit in (Bandit(range(10), store=path, seed=0) for _ in "ab")
    ]
    assert draws[0] != draws[1]


def test_threads_share_one_bandit_or_one_store(path):
    shared = Bandit(["a", "b"], {"degree": 0, "l2": 1e-6}, path)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: serve(shared if seed % 2 else Bandit(store=path), 300, seed), range(4)))
    table = shared.export()
    assert len(table) == table["decision_id"].nunique() == 1200
    assert shared.estimates() == pytest.approx(table.groupby("action")["reward"].mean().to_dict(), abs=1e-5)


@pytest.mark.parametrize("workers", [1, 4])
def test_with_defaults_and_clicks_only_it_beats_uniform_choice(path, workers):
    def work(seed):
        bandit, rng, rates = Bandit(["a", "b", "c"], store=path, seed=0), random.Random(seed), []
        for _ in range(40_000 // workers):
            site = rng.choice(["nyt", "wsj"])
            decision = bandit.act({"site": site, "hour": rng.randrange(24)})
            rates.append(RATES[site][decision.action])
            if rng.random() < rates[-1]:
                bandit.reward(decision.id, 1)
        return np.mean(rates)

    Bandit(["a"]).act()
    assert np.mean(in_forks(work, workers)) > 0.015  # Uniform choice earns 0.0117, and the best policy 0.02.


def test_files_that_are_not_a_bandits_are_refused_and_left_alone(tmp_path, path):
    (tmp_path / "notes.txt").write_text("not a database, " * 20)
    with closing(sqlite3.connect(tmp_path / "shop.db")) as database:
        database.execute("CREATE TABLE orders (id)")
    for name in ("notes.txt", "shop.db"):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(ValueError, match=name):
            Bandit(["a"], store=tmp_path / name)
        assert (tmp_path / name).read_bytes() == before
    with Bandit(["a"], store=path) as bandit, pytest.raises(ValueError, match="is the bandit's store"):
        bandit.export(path)
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(ValueError, match="format 99"):
        Bandit(["a"], store=path)


@pytest.mark.parametrize("bad", [3, b"ads.db", "", ["ads.db"]])
def test_a_store_that_is_no_path_is_refused(bad):
    with pytest.raises(ValueError, match=r"store is .* should be a path"):
        Bandit(["a"], store=bad)


def test_an_export_replaces_no_other_store(tmp_path, path):
    Bandit(["a"], store=path).close()
    with pytest.raises(ValueError, match="not an earlier export"):
        Bandit(["a"]).export(path)


def overwrite(find, replacement):
    def damage(path):
        data = path.read_bytes()
        start = find(data)
        path.write_bytes(data[:start] + replacement + data[start + len(replacement) :])

    return damage


def execute(statement):
    def damage(path):
        with closing(sqlite3.connect(path, isolation_level=None)) as database:
            database.execute(statement)

    return damage


DAMAGE = {
    **{f"cut to {n}": lambda path, n=n: os.truncate(path, n % path.stat().st_size) for n in (-1, -4096, 5000, 50, 0)},
    "header": overwrite(lambda data: 0, bytes(100)),
    "schema": overwrite(lambda data: data.index(b"CREATE TABLE"), b"\xff" * 40),
    "a page": overwrite(lambda data: data.rindex(b'"site"') // 4096 * 4096, bytes(4096)),
    "a context": overwrite(lambda data: data.rindex(b'"site"'), b"\xff\xfe"),
    "a table": execute("DROP TABLE rewards"),
    "a row": execute("DELETE FROM decisions WHERE number = 7"),
    "the last reward": execute("DELETE FROM rewards WHERE number = 300"),
    "settings": execute("UPDATE settings SET value = '{'"),
    "a snapshot": execute("UPDATE snapshots SET arrays = zeroblob(length(arrays))"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_store_is_named_as_damaged(path, kind):
    with Bandit(["a", "b"], store=path) as bandit:
        serve(bandit, 300)
    DAMAGE[kind](path)
    with pytest.raises(ValueError, match=r"ads\.db.* damaged"):
        Bandit(store=path)


def test_no_other_connection_can_commit_during_a_checkpoint_and_the_log_stays_short(path, monkeypatch):
    connect, locked = sqlite3.connect, []

    def trace(statement):
        if "wal_checkpoint" in statement:
            with closing(connect(path, timeout=0)) as other:
                try:
                    other.execute("BEGIN IMMEDIATE")
                    locked.append(False)
                except sqlite3.OperationalError:
                    locked.append(True)

    def traced(*arguments, **keywords):
        connections.append(connect(*arguments, **keywords))
        connections[-1].set_trace_callback(trace)
        return connections[-1]

    connections = []
    monkeypatch.setattr(sqlite3, "connect", traced)
    serve(bandit := Bandit(["a", "b"], store=path), 3000)
    assert len(locked) > 5 and all(locked)
    assert {connection.execute("PRAGMA wal_autocheckpoint").fetchone() for connection in connections} == {(0,)}
    assert os.path.getsize(f"{path}-wal") < 6e6 and len(bandit.export()) == 3000
