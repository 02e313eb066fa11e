"""The update rules against hand arithmetic, and against the textbook's boxes written out in NumPy."""

import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fa_torch

RAW = {"name": "raw", "scale": False}
ONCE = {"name": "table", "passes": 1, "shuffle": False}


def test_updates_by_hand(train):
    log = pd.DataFrame({"x": [2, 3, 1], "next_x": [3, 1, 5], "reward": [1, 2, 4], "terminal": [0, 0, 1]})
    run = train(log, env=ONCE, features=RAW, agent={"lr": 0.1, "discount": 0.5})
    # φ = (x, 1). δ = 1, so w = (0.2, 0.1). δ = 2 + 0.5 · 0.3 - 0.7 = 1.45, so w = (0.635, 0.245).
    # The last state is terminal: δ = 4 - 0.88 = 3.12.
    assert_allclose(fa_torch.load(run).weights, [0.947, 0.557])


def random_log(rows=60):
    """Episodes in two dimensions. Some end in a terminal state, and some are cut."""
    rng = np.random.default_rng(0)
    x, ending = rng.normal(size=(rows + 1, 2)), rng.choice(3, rows, p=[0.8, 0.1, 0.1])
    following = np.where(ending[:, None] > 0, rng.normal(size=(rows, 2)), x[1:])
    columns = {"a": x[:-1, 0], "b": x[:-1, 1], "next_a": following[:, 0], "next_b": following[:, 1]}
    log = pd.DataFrame({**columns, "reward": rng.normal(size=rows), "terminal": ending == 1})
    return log.assign(rho=rng.uniform(0, 2, rows) * (rng.random(rows) > 0.1), last=ending > 0)


def transitions(log, kind):
    """(φ, r, φ', ρ, whether the episode ends), with φ' = 0 at a terminal state."""
    both = np.concatenate([log[["a", "b"]], log[["next_a", "next_b"]]])
    if kind == "raw":
        phi = np.column_stack([both, np.ones(len(both))])
    else:
        cells = ((both + 1) / 2 * 3).clip(0, 2.5).astype(int)
        phi = np.eye(9)[cells[:, 0] + 3 * cells[:, 1]]
    now, later = np.split(phi, 2)
    return zip(now, log.reward, later * ~log.terminal.to_numpy()[:, None], log.rho, log["last"], strict=True)


BASES = {"raw": RAW, "sparse": {"name": "aggregate", "groups": 3, "low": -1, "high": 1}}


@pytest.mark.parametrize("kind", BASES)
@pytest.mark.parametrize("decay", [0, 0.7])
@pytest.mark.parametrize("name", ["td", "tdc", "lstd"])
def test_off_policy_prediction_follows_the_textbook(train, name, decay, kind):
    log, size = random_log(), 3 if kind == "raw" else 9
    (w, v, z, b), a = np.zeros((4, size)), 0.5 * np.eye(size)
    for phi, reward, later, rho, last in transitions(log, kind):
        z = rho * (0.9 * decay * z + phi)
        error = reward + 0.9 * w @ later - w @ phi
        w = w + 0.05 * (error * z - (name == "tdc") * 0.9 * (1 - decay) * (z @ v) * later)
        v = v + 0.02 * (error * z - rho * (v @ phi) * phi)
        a, b, z = a + np.outer(z, phi - 0.9 * later), b + z * reward, z * (not last)
    own = {"td": {"lr": 0.05}, "tdc": {"lr": 0.05, "second_lr": 0.02}, "lstd": {"ridge": 0.5}}[name]
    agent = {"name": name, "discount": 0.9, "trace_decay": decay, **own}
    run = train(log, env={**ONCE, "ratio": "rho"}, features=BASES[kind], agent=agent)
    assert_allclose(fa_torch.load(run).weights, np.linalg.solve(a, b) if name == "lstd" else w, atol=1e-10)


@pytest.mark.parametrize("kind", BASES)
@pytest.mark.parametrize("decay", [0.6, 1.0])
def test_true_online_td_equals_the_online_lambda_return_algorithm(train, decay, kind):
    log, episode = random_log(), []
    first = w = np.zeros(3 if kind == "raw" else 9)
    for phi, reward, later, _, last in transitions(log, kind):
        episode.append((phi, reward, w @ later))  # The next state's value, by the weights of that moment.
        returns = [episode[-1][2]]
        for _, paid, value in reversed(episode):
            returns.insert(0, paid + 0.9 * ((1 - decay) * value + decay * returns[0]))
        w = first  # Redo the whole episode, with returns that reach the present.
        for (x, _, _), target in zip(episode, returns, strict=False):
            w = w + 0.1 * (target - w @ x) * x
        if last:
            first, episode = w, []
    agent = {"lr": 0.1, "discount": 0.9, "trace_decay": decay, "trace": "true_online"}
    assert_allclose(fa_torch.load(train(log, env=ONCE, features=BASES[kind], agent=agent)).weights, w, atol=1e-10)


def test_sparse_traces_lose_nothing_that_matters_in_a_long_episode(train):
    rng = np.random.default_rng(1)
    states, rewards = rng.integers(300, size=3001), rng.normal(size=3000)
    states[:2] = 0, 299
    w, z = np.zeros((2, 300))
    for state, reward, following in zip(states, rewards, states[1:], strict=False):
        z *= 0.5
        z[state] += 1
        w += 0.1 * (reward + w[following] - w[state]) * z
    log = pd.DataFrame({"s": states[:-1], "next_s": states[1:], "reward": rewards, "terminal": 0})
    run = train(log, env=ONCE, features="tabular", agent={"lr": 0.1, "discount": 1, "trace_decay": 0.5})
    assert_allclose(fa_torch.load(run).weights, w, atol=1e-8)


@pytest.mark.parametrize(
    ("name", "decay", "trace"),
    [
        *((name, decay, "accumulating") for name in ("sarsa", "expected_sarsa", "q") for decay in (0, 0.8)),
        ("sarsa", 0.8, "replacing"),
        ("sarsa", 0.8, "true_online"),
    ],
)
def test_control_follows_the_textbook(train, own, name, decay, trace):
    agent = {"name": name, "lr": 0.2, "discount": 0.9, "epsilon": 0.3, "trace_decay": decay, "trace": trace}
    # With ε = 0.3, the action after a cut is never seen, so SARSA is given only episodes that terminate.
    env = {"factory": own("Maze"), "kwargs": {"limit": 0 if name == "sarsa" else 6}}
    run = train(env=env, agent=agent, episodes=40, greedy_episodes=0)
    seen = sys.modules["environments_of_a_user"].SEEN[-1]
    (q, z), old = np.zeros((2, 3, 5)), 0.0
    for t, (state, action, reward, following, terminated, truncated) in enumerate(seen):
        row = q[:, following] * (not terminated)
        expected = 0.7 * row.max() + 0.3 * row.mean()
        later = row.max() if name == "q" else expected if name != "sarsa" or terminated else row[seen[t + 1][1]]
        value, error = q[action, state], reward + 0.9 * later - q[action, state]
        z *= 0.9 * decay * (name != "q" or value == q[:, state].max())
        if trace == "true_online":
            z[action, state] += 1 - 0.2 * z[action, state]
            q += 0.2 * (error + value - old) * z
            q[action, state] -= 0.2 * (value - old)
        else:
            z[action, state] = 1 if trace == "replacing" else z[action, state] + 1
            q += 0.2 * error * z
        old, z = later, z * (not (terminated or truncated))
    assert any(step[5] for step in seen) == (name != "sarsa")
    assert_allclose(fa_torch.load(run).weights, q, atol=1e-8)


@pytest.mark.parametrize("model", ["linear", "mlp"])
@pytest.mark.parametrize("name", ["td", "sarsa", "expected_sarsa", "q"])
@pytest.mark.parametrize(("ends", "value"), [(True, 1.0), (False, 2.0)])
def test_a_terminal_state_is_worth_nothing_and_a_time_limit_bootstraps(train, own, model, name, ends, value):
    env = {"factory": own("Treadmill"), "kwargs": {"ends": ends}, "max_episode_steps": 1}
    neural = {"target_every": 5, "replay": {"batch_size": 2, "start": 1}, "optimizer": "sgd"} if model == "mlp" else {}
    run = train(env=env, model=model, agent={"name": name, "discount": 0.5, "lr": 0.1, **neural}, steps=250)
    assert fa_torch.load(run).value(0) == pytest.approx(value, abs=1e-3)  # 1, or 1 / (1 - γ).
