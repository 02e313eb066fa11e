"""Results depend on a member's seed and settings, and on nothing else."""

import pandas as pd
import psutil
import pytest
import torch
from numpy.testing import assert_array_equal

from fa_torch.api import make_task
from fa_torch.config.study import read_study

NETWORK = {"model": {"name": "mlp", "hidden": [8]}, "agent.replay": {"start": 8, "batch_size": 8, "size": 50}}
CAR = {"env": {"name": "mountain_car", "max_episode_steps": 150}, "episodes": 4, "greedy_episodes": 2}
POLE = {"env": {"id": "CartPole-v1"}, "episodes": 8, "greedy_episodes": 2, "keep_best": 4}
LOG = pd.DataFrame(
    {"x": [0, 1, 2, 1, 3, 0], "next_x": [1, 2, 3, 3, 2, 0], "reward": range(6), "terminal": [0, 1, 0] * 2}
)
STUDIES = {
    "sparse traces": {**CAR, "agent": {"name": "q", "trace_decay": 0.6, "final_epsilon": 0, "final_lr": 0}},
    "true online": {"features": "fourier", "agent": {"trace_decay": 0.9, "trace": "true_online"}, "episodes": 6},
    "tdc": {"env": "baird", "agent": "tdc", "steps": 300},
    "lstd": {"env": "boyan", "agent": "lstd", "episodes": 60},
    "log": {"env": {"name": "table", "passes": 40}, "agent": {"trace_decay": 0.5}},
    "dqn": {**POLE, **NETWORK, "env": "cart_pole", "agent.target_every": 7},
    "neural td": {**NETWORK, "steps": 200},
    "gymnasium": {**POLE, "agent": {"trace_decay": 0.5}},
    "gymnasium lstd": {"env": {"id": "FrozenLake-v1"}, "agent": "lstd", "steps": 200},
    "gymnasium dqn": {**POLE, **NETWORK},
}


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def assert_same(found, expected, rows=slice(None)):
    assert found.keys() == expected.keys()
    for name, values in found.items():
        assert_array_equal(values, expected[name][rows], err_msg=name)


@pytest.mark.parametrize("name", STUDIES)
def test_a_stack_saved_and_restored_at_every_slice_ends_as_an_unbroken_one(finish, threads, name):
    threads(1)
    config, data = {**STUDIES[name], "seeds": 3}, LOG if name == "log" else None
    resumed, slices = finish(config, data=data, seconds=1e-6 if "sparse" not in name else 1e-5, resume=70)
    assert slices > 30
    assert_same(resumed, finish(config, data=data)[0])


@pytest.mark.parametrize("name", ["sparse traces", "true online", "dqn", "gymnasium", "gymnasium dqn"])
def test_a_member_beside_a_diverging_one_on_two_cores_matches_itself_alone(finish, threads, name):
    config = {**STUDIES[name], "seeds": 3, "sweep": {"agent.lr": [1e9, 0.01]}}
    threads(2)
    together, _ = finish(config, seconds=1e-5, resume=5)
    threads(1)
    assert together["diverged"].tolist() == [True] * 3 + [False] * 3
    assert_same(finish(config, [4])[0], together, [4])


def test_environments_in_workers_serve_a_network_in_this_process(finish, threads):
    config = {**STUDIES["gymnasium dqn"], "engine": "stacked", "seeds": 3, "episodes": 3}
    threads(2)
    spread, _ = finish(config, seconds=1e-6, resume=20)
    threads(1)
    assert_same(spread, finish(config)[0])


def test_an_episode_that_cannot_be_repeated_starts_afresh(finish, own):
    config = {"env": {"factory": own("Clockwork"), "max_episode_steps": 10}, "episodes": 3}
    with pytest.warns(UserWarning, match="did not repeat"):
        outcome, _ = finish(config, seconds=1e-9, resume=4)
    assert outcome["return"].tolist() == [10]


@pytest.mark.parametrize("name", ["sparse traces", "dqn"])
def test_the_state_is_no_larger_after_ten_times_the_steps(name):
    sizes = []
    for steps in (5000, 50_000):
        stack = make_task(read_study({"task": "td", **STUDIES[name], "episodes": None, "steps": steps})).build([0])
        while stack.progress < 0.9:
            stack.seconds = 1e-4
            stack.advance()
        sizes.append(sum(array.nbytes for array in stack.state().values()))
    assert sizes[0] == sizes[1]


def test_turns_in_a_gymnasium_environment_leave_no_memory_behind():
    stack = make_task(read_study({"task": "td", "env": {"id": "MountainCar-v0"}, "steps": 10**8})).build([0])
    stack.seconds, used = 1e-9, []
    for turns in (1000, 10_000):
        for _ in range(turns):
            stack.advance()
        used.append(psutil.Process().memory_info().rss)
    assert used[1] - used[0] < 2e6


def test_a_run_resumes_with_fewer_cores(threads):
    config = {"task": "td", **STUDIES["gymnasium"], "seeds": 3}
    threads(2)
    first = make_task(read_study(config)).build([0, 1, 2])
    first.seconds = 1e-4
    first.advance()
    threads(1)
    second = make_task(read_study(config)).build([0, 1, 2])
    second.restore(first.state())
    for stack in (first, second):
        while stack.progress < 1:
            stack.advance()
    assert_same(second.outcome(), first.outcome())
