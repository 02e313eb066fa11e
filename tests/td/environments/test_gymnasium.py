import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import psutil
import pytest
import torch

import fa_torch

USERS_FILE = Path(__file__).parents[1] / "environments_of_a_user.py"
TWO_CORES = os.environ | {"OMP_NUM_THREADS": "2"}


@pytest.fixture(autouse=True)
def two_cores():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_a_sweep_of_kwargs_and_limits_spreads_over_processes_that_then_end(train, own, tmp_path):
    (notes := tmp_path / "notes").mkdir()
    sweep = {"env.kwargs.pay": [1, 3], "env.max_episode_steps": [2, 5]}
    run = train(env={"factory": own("Treadmill"), "kwargs": {"notes": str(notes)}}, sweep=sweep, episodes=3)
    assert run.results["return"].tolist() == run.results.greedy_return.tolist() == [2, 5, 6, 15]
    [worker] = {int(path.name) for path in notes.iterdir()} - {os.getpid()}
    assert not psutil.pid_exists(worker)


@pytest.mark.parametrize("env", ["{id: 'beside:OwnMaze-v0'}", "{factory: 'beside:Maze'}"])
def test_import_paths_resolve_beside_the_config(tmp_path, env):
    shutil.copy(USERS_FILE, tmp_path / "beside.py")
    (tmp_path / "maze.yaml").write_text(
        f"task: td\nenv: {env}\nseeds: 2\nsteps: 4000\nreport: false\nagent: {{discount: 0}}"
    )
    agent = fa_torch.load(fa_torch.train(tmp_path / "maze.yaml", tmp_path / "run"), seed=1)
    assert (agent.act(0), agent.act(3)) == (-1, 1)  # The reward is about action × (state - 1.5).


class InThisFile(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1", max_episode_steps=3).env)


def test_an_id_registered_in_this_process_reaches_the_workers(train):
    gymnasium.register("InThisFile-v0", InThisFile, max_episode_steps=4)
    assert train(env={"id": "InThisFile-v0"}, episodes=2, seeds=2).members["return"].tolist() == [4, 4]


def test_a_script_needs_no_main_guard(tmp_path):
    ending = """
gymnasium.register("Mine-v0", "__main__:Treadmill", max_episode_steps=7)
import fa_torch
config = {"task": "td", "env": {"id": "Mine-v0"}, "episodes": 2, "seeds": 2, "report": False}
print("returns", fa_torch.train(config).members["return"].tolist())
config["env"] = {"factory": "__main__:Treadmill", "max_episode_steps": 3}
print("returns", fa_torch.train(config).members["return"].tolist())
Treadmill.log = open("log.txt", "w")  # Now it cannot be sent to a worker.
print("returns", fa_torch.train(config).members["return"].tolist())
"""
    (tmp_path / "script.py").write_text(USERS_FILE.read_text() + ending)
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=TWO_CORES, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["returns [7, 7]", "returns [3, 3]", "returns [3, 3]"], done.stderr


def start(tmp_path, own, pause):
    """A study whose episodes never end, once its worker has taken a step."""
    (notes := tmp_path / "notes").mkdir()
    env = f"{{factory: '{own('Treadmill')}', kwargs: {{notes: '{notes}', pause: {pause}}}}}"
    (tmp_path / "endless.yaml").write_text(f"task: td\nenv: {env}\nseeds: 2")
    command = [sys.executable, "-m", "fa_torch", "train", "endless.yaml", "--out", "run"]
    process = subprocess.Popen(command, cwd=tmp_path, env=TWO_CORES, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    assert any(b"stepping" in line for line in process.stderr)
    [worker] = {int(path.name) for path in notes.iterdir()} - {process.pid}
    return process, psutil.Process(worker)


def is_gone(worker, seconds=5):
    deadline = time.monotonic() + seconds
    try:
        while worker.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            time.sleep(0.02)
        return worker.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_busy_worker_does_not_outlive_a_killed_parent(tmp_path, own):
    process, worker = start(tmp_path, own, pause=60)
    with process:
        process.kill()
    assert is_gone(worker)


def test_an_endless_episode_does_not_block_a_signal_sent_to_every_process(tmp_path, own):
    process, worker = start(tmp_path, own, pause=0.01)
    with process:
        worker.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=20)
    assert (tmp_path / "run" / "checkpoints" / "stack-0.state").is_file() and is_gone(worker)


def test_an_error_in_a_worker_arrives_with_its_traceback(train, own):
    env = {"factory": own("Treadmill"), "kwargs": {"fails_in": os.getpid()}}
    with pytest.raises(RuntimeError, match=r"(?s)environments_of_a_user.*the belt snapped"):
        train(env=env, steps=10, seeds=2)


@pytest.mark.parametrize("features", ["auto", "raw"])
def test_nested_observations_are_learned_from_and_acted_on(train, own, features):
    agent = fa_torch.load(train(env={"factory": own("Nested")}, features=features, agent={"epsilon": 1}, steps=1500))
    states = [{"side": side, "noise": ([0, 1], [1, 2])} for side in (0, 1)]
    assert [agent.act(state) for state in states] == agent.act(states).tolist() == [0, 1]


def test_a_longer_limit_replaces_the_registered_one(train):
    env = {"id": "MountainCar-v0", "max_episode_steps": 300}
    assert train(env=env, episodes=1, greedy_episodes=0).results.episode_steps[0] == 300


@pytest.mark.parametrize(("key", "name"), [("factory", "doubled_and_limited"), ("id", "OwnLimited-v0")])
def test_a_longer_limit_replaces_one_beneath_other_wrappers(train, own, key, name):
    results = train(env={key: own(name), "max_episode_steps": 9}, episodes=2).results
    assert results[["episode_steps", "greedy_return"]].iloc[0].tolist() == [9, 18]


@pytest.mark.parametrize("episodes", [1, 10**9])
def test_a_limit_above_one_that_the_environment_counts_itself_is_refused(train, own, episodes):
    with pytest.raises(ValueError, match=r"env.max_episode_steps: 9 .* after 4 steps"):
        train(env={"factory": own("Sprint"), "max_episode_steps": 9}, episodes=episodes)
    assert train(env={"factory": own("Sprint"), "max_episode_steps": 4}, episodes=30).results["return"][0] == 4


def test_workers_stay_when_a_launcher_stands_between_them_and_the_trainer(train, own, tmp_path, monkeypatch):
    (launcher := tmp_path / "python").write_text(f'#!/bin/sh\n"{sys.executable}" "$@"\nexit $?\n')
    launcher.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(launcher))
    run = train(env={"factory": own("Treadmill"), "max_episode_steps": 3}, episodes=2, seeds=2)
    assert run.members["return"].tolist() == [3, 3]


def test_given_bounds_fill_in_only_the_missing_ones(train):
    features = {"name": "rbf", "centers": 3, "low": [None, -3, None, -3], "high": [None, 3, None, 3]}
    assert fa_torch.load(train(env={"id": "CartPole-v1"}, features=features, episodes=2)).weights.shape == (2, 81)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"env": {"id": "Pendulum-v1"}}, "action space Box.*discrete actions"),
        ({"env": {"id": "CartPole-v1"}, "features": "tiles"}, r"observation\[1\], observation\[3\].*features.low"),
        ({"env": {"id": "CartPole-v1"}, "features": "tabular"}, "not a bounded whole number"),
        ({"env": {"id": "CartPol-v1"}}, "env.id: cannot make CartPol-v1.*CartPole"),
        ({"env": {"id": "nowhere:Thing-v0"}}, r"env.id: cannot import nowhere \("),
        ({"env": {"id": "CartPole-v1", "kwargs": {"gravty": 1}}}, "env.kwargs.*gravty"),
        ({"env": {"factory": "Wordy"}}, "observation space Text.* not supported"),
        ({"env": {"factory": "not_an_environment"}}, "should return a gymnasium.Env"),
        ({"env": {"factory": "Treadmill", "kwargs": {"pay": "nan"}}}, "returned the reward nan"),
        ({"env": {"factory": "Unseeded"}}, r"reset\(\) should take a seed"),
    ],
)
def test_what_cannot_be_used_is_refused_by_name(train, own, keys, message):
    env = {name: own(value) if name == "factory" else value for name, value in keys["env"].items()}
    with pytest.raises(ValueError, match=message):
        train(**{**keys, "env": env})


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"first": [3, {}]}, "outside its observation_space: 3 should be from 0 to 2"),
        ({"then": [-1, 0, False, False, {}]}, "-1 should be from 0 to 2"),
        ({"then": [0, 1, True, {}]}, r"step\(\) should return \(observation, reward, terminated, truncated, info"),
        ({"then": [0, None, True, False, {}]}, "one number as the reward"),
        ({"box": True, "first": [0.5, 0.5]}, r"reset\(\) should return \(observation, info\)"),
        ({"box": True, "first": [0.5, {}]}, "observation_space holds 2 numbers"),
        ({"box": True, "first": [[0, 0], {}], "then": [[0, 0, 0], 1, False, False, {}]}, "holds 2 numbers"),
    ],
)
def test_an_environment_that_breaks_its_interface_is_told_how(train, own, kwargs, message):
    with pytest.raises(ValueError, match=message):
        train(env={"factory": own("Scripted"), "kwargs": kwargs}, steps=5)


@pytest.mark.parametrize("then", [[3, 2.5, True, False, {}], ["end", [2.5], True, False, {}]])
def test_a_terminal_observation_may_be_anything_and_a_reward_may_be_an_array_of_one(train, own, then):
    run = train(env={"factory": own("Scripted"), "kwargs": {"then": then}}, agent={"lr": 1}, episodes=3)
    assert fa_torch.load(run).value(0) == 2.5


def test_a_missing_gymnasium_names_the_install_command(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with pytest.raises(ValueError, match=r'pip install "\.\[gymnasium\]".*pip install gymnasium'):
        train(env={"id": "CartPole-v1"})


def test_an_edited_environment_is_refused_unless_no_hash_of_it_was_recorded(tmp_path):
    (module := tmp_path / "pole.py").write_text("import gymnasium\ndef make(): return gymnasium.make('CartPole-v1')\n")
    env = {"name": "gymnasium", "factory": f"{tmp_path}/pole:make"}
    config = {"task": "td", "env": env, "features": {"name": "raw"}, "episodes": 2, "seeds": 1, "report": False}
    run = fa_torch.train(config, tmp_path / "run")
    module.write_text(module.read_text().replace("v1", "v0"))
    with pytest.raises(ValueError, match="your own module has changed"):
        fa_torch.train(config, run.path)
    record = run.path / "study.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"data": ""}))
    assert fa_torch.train(config, run.path).summary == run.summary
