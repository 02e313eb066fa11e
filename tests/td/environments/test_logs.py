import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fa_torch

# Sutton and Barto 2018, example 6.4: TD gives both states 3/4.
TEXT = "page;next_page;reward;terminal\nA;B;0;no\nB;;0;yes\n" + "B;end;1;YES\n" * 6 + "B;;0;yes\n"
LSTD = {"name": "lstd", "discount": 1}


@pytest.fixture
def log(tmp_path):
    def write(text):
        (tmp_path / "log.csv").write_text(text)
        return str(tmp_path / "log.csv")

    return write


def test_named_states_get_the_values_of_the_books_example(train, log):
    agent = fa_torch.load(train(env={"path": log(TEXT)}, agent=LSTD))
    assert_allclose([agent.value("A"), agent.value({"page": "B"})], 0.75, atol=1e-5)
    assert_allclose(agent.value(["A", "B", "A"]), 0.75, atol=1e-5)
    with pytest.raises(ValueError, match="'C' was not in the log"):
        agent.value("C")


@pytest.mark.parametrize("after", ["", "NA", "end", "-1"])
@pytest.mark.parametrize("flags", [("0", "1"), ("False", "True"), ("0.0", "1.0")])
def test_whatever_follows_a_terminal_row_is_ignored(train, log, after, flags):
    text = f"s,s2,r,done\n1,2,1,{flags[0]}\n2,{after},3,{flags[1]}\n"
    env = {"path": log(text), "state": "s", "next_state": "s2", "reward": "r", "terminal": "done"}
    assert_allclose(fa_torch.load(train(env=env, agent=LSTD)).weights, [4, 3], atol=1e-4)


@pytest.mark.parametrize(("features", "middle"), [("auto", 52_007), ("tabular", 4 * 10**15 + 1)])
def test_widely_spaced_ids_each_get_a_value_of_their_own(train, log, features, middle):
    text = "s,next_s,reward,terminal\n" + f"17,{middle},-5,0\n{middle},90001,8,0\n90001,,-2,1\n" * 2
    agent = fa_torch.load(train(env={"path": log(text)}, features=features, agent=LSTD))
    assert_allclose(agent.value([17, middle, 90_001]), [1, 6, -2], atol=1e-4)
    assert agent.value(float(middle)) == agent.value({"s": middle}) == pytest.approx(6, abs=1e-4)
    with pytest.raises(ValueError, match="18 was not in the log"):
        agent.value(18)


def test_whole_numbers_that_seldom_recur_are_a_measurement(train):
    price = np.random.default_rng(0).integers(10**6, size=100)
    frame = pd.DataFrame({"price": price, "next_price": 0, "reward": price / 1000, "terminal": 1})
    assert fa_torch.load(train(frame, env="table", agent=LSTD)).value(2500) == pytest.approx(2.5, abs=1e-3)


def test_a_table_of_values_refuses_a_state_beyond_its_log(train, log):
    agent = fa_torch.load(train(env={"path": log("s,next_s,reward,terminal\n1,2,0,0\n2,3,1,1\n")}))
    with pytest.raises(ValueError, match="from 1 to 2"):
        agent.value(7)


@pytest.mark.parametrize("agent", [{"name": "td"}, {"name": "lstd"}])
def test_the_units_of_a_column_do_not_change_the_values(train, agent):
    rng = np.random.default_rng(0)
    x, other = rng.normal(size=(2, 500))
    frame = pd.DataFrame({"x": x, "y": other, "next_x": x / 2, "next_y": 0.0, "reward": x, "terminal": False})
    scaled = frame.assign(x=1e6 * x + 5e7, next_x=5e5 * x + 5e7, y=1e-6 * other)
    for data in (frame, scaled):  # v(x) = x + γ v(x / 2), so v(x) = x / (1 - γ / 2).
        run = train(data, env="table", agent={**agent, "discount": 0.5})
        assert_allclose(fa_torch.load(run).value(data), x / 0.75, atol=1e-3)


@pytest.mark.parametrize("rows", [1, 2, 17, 250])
def test_each_pass_plays_every_episode_once_in_a_new_order(train, rows):
    frame = pd.DataFrame({"x": 0, "next_x": 0, "reward": np.arange(rows), "terminal": 1})
    passes = 250 // rows
    curves = pd.read_parquet(train(frame, env={"name": "table", "passes": passes}, seeds=2).path / "curves.parquet")
    played = curves[curves.tag == "return"].value.to_numpy().reshape(2 * passes, rows)
    assert (np.sort(played) == np.arange(rows)).all()
    assert len(np.unique(played, axis=0)) == min(2 * passes, rows if rows < 3 else 1000)


@pytest.mark.parametrize("ratio", [None, "rho"])
def test_the_return_error_compares_predictions_with_what_followed(train, ratio):
    rng = np.random.default_rng(0)
    x, reward, rho = rng.normal(size=101), rng.normal(size=100), rng.uniform(0.5, 1.5, 100) if ratio else np.ones(100)
    frame = pd.DataFrame({"x": x[:-1], "next_x": x[1:], "reward": reward, "terminal": np.arange(100) == 94, "rho": rho})
    w, values = np.zeros(2), []
    for t in range(100):
        phi, later = np.array([x[t], 1]), 0.9 * w @ [x[t + 1], 1] * (t != 94)
        values.append(w @ phi)
        w = w + 0.1 * rho[t] * (reward[t] + later - w @ phi) * phi
    misses = []
    for t in range(99, 89, -1):  # The log is cut after its last row, so its last value stands for the rest.
        outcome = rho[t] * (reward[t] + later * (t != 94))
        misses, later = [*misses, outcome - values[t]], 0.9 * outcome
    env = {"name": "table", "passes": 1, "shuffle": False, "ratio": ratio}
    run = train(frame, env=env, features={"name": "raw", "scale": False}, agent={"lr": 0.1, "discount": 0.9})
    assert run.summary["select"] == "return_error"
    assert run.results.return_error[0] == pytest.approx(np.sqrt(np.mean(np.square(misses))))


@pytest.mark.parametrize("terminal", [1, 0])
def test_a_basis_that_memorises_noise_is_not_selected(train, terminal):
    x, reward = np.random.default_rng(0).normal(size=(2, 401))
    frame = pd.DataFrame({"x": x[:-1], "next_x": x[1:], "reward": reward[1:], "terminal": terminal})
    sweep = {"features": ["raw", {"name": "tiles", "tiles": 2000}]}
    results = train(frame, env="table", agent={"discount": 0}, sweep=sweep).results
    assert results.return_error.min() < 0.5 and results.validation_error.min() > 0.75  # No one can beat σ = 1.


def test_the_validation_error_is_that_of_an_agent_that_never_saw_the_last_rows(train):
    frame = pd.DataFrame({"s": 0, "next_s": 0, "reward": [3] * 18 + [1, 5], "terminal": [0] * 19 + [1]})
    run = train(frame, env={"name": "table", "passes": 2}, agent={"name": "lstd", "discount": 0.5})
    # The first 18 rows give v = 3 / (1 - γ) = 6, and the returns that follow are 3.5 and 5.
    assert run.summary["select"] == "validation_error"
    assert run.results.validation_error[0] == pytest.approx(np.sqrt((2.5**2 + 1) / 2), abs=1e-5)
    assert fa_torch.load(run).value(0) == pytest.approx(60 / (20 - 19 / 2), abs=1e-5)


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("x,next_x,reward,done\n1,2,0,1\n", {}, "env.terminal: .* no column terminal"),
        ("x,next_x,reward,terminal\n1,2,0,0\n2,,1,0\n", {}, "row 3, column next_x: the next state is missing"),
        ("x,next_x,reward,terminal\n1,2,0,0\n,3,1,0\n", {}, "row 3, column x: the state is missing"),
        ("x,next_x,reward,terminal\n1,2,0,0\n2,3,,0\n", {}, "row 3, column reward"),
        ("x,next_x,reward,terminal\n1,2,0,0\n2,3,1,2\n", {}, "row 3, column terminal: the flag"),
        ("x,y,reward,terminal\n1,2,0,0\n", {}, "env.state"),
        ("x,y,reward,terminal\n1,2,0,0\n", {"state": ["x"], "next_state": ["y", "x"]}, "one column for each"),
        ("x,next_x,reward,terminal,w\n1,2,0,0,-1\n", {"ratio": "w"}, "cannot be negative"),
    ],
)
def test_a_faulty_log_is_refused_at_its_cell(train, log, text, keys, message):
    with pytest.raises(ValueError, match=message):
        train(env={"path": log(text), **keys})


def test_a_changed_log_is_not_taken_for_the_old_one(log, tmp_path):
    config = {"task": "td", "env": {"path": log(TEXT)}, "report": False}
    fa_torch.train(config, tmp_path / "run")
    log(TEXT.replace("A;B;0", "A;B;1"))
    with pytest.raises(ValueError, match="has changed since"):
        fa_torch.train(config, tmp_path / "run")


@pytest.mark.parametrize(("rows", "message"), [(0, "has no rows"), (2, "no row of the log is terminal")])
def test_a_log_that_defines_no_values_is_refused(train, rows, message):
    log = pd.DataFrame({"s": [0, 1], "next_s": [1, 0], "reward": [1, 2], "terminal": [0, 0]})
    with pytest.raises(ValueError, match=message):
        train(log[:rows], env="table", agent={"name": "lstd", "discount": 1})
