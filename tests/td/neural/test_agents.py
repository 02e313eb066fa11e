"""Neural agents against the same updates by torch's autograd."""

import copy
import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import fa_torch
from fa_torch.models.description import Network
from fa_torch.online.replay import Replay

SMALL = {"name": "mlp", "hidden": [7, 6]}


def first_network(n_in, n_out):
    network, module = Network((n_in, 7, 6, n_out)), fa_torch.MLP(n_in, [7, 6], n_out).double()
    network.layout.unpack(torch.from_numpy(network.initial(0)), module.parameters())
    return module


@pytest.fixture(params=["numba", "stacked"])
def on_each_engine(request, train):
    return partial(train, engine=request.param)


def test_on_line_td_steps_along_the_semi_gradient(on_each_engine):
    rng = np.random.default_rng(0)
    columns = ["a", "b", "next_a", "next_b", "reward"]
    log = pd.DataFrame(rng.normal(size=(12, 5)), columns=columns).assign(terminal=[0, 0, 1] * 4, rho=rng.random(12) * 2)
    network = first_network(2, 1)
    for row in torch.tensor(log.to_numpy()):
        network.zero_grad()
        (value := network(row[:2])).backward()
        with torch.no_grad():
            error = row[4] + 0.9 * (1 - row[5]) * network(row[2:4]) - value
            for weight in network.parameters():
                weight += 0.05 * row[6] * error * weight.grad  # w += αρδ∇v(s)
    run = on_each_engine(
        log,
        env={"name": "table", "passes": 1, "shuffle": False, "ratio": "rho"},
        features={"scale": False},
        model=SMALL,
        agent={"lr": 0.05, "discount": 0.9, "optimizer": "sgd", "replay": {"batch_size": 1}},
        precision="float64",
    )
    assert_allclose(fa_torch.load(run).value(log), network(torch.tensor(log[["a", "b"]].to_numpy())).detach()[:, 0])


@pytest.mark.parametrize(
    "keys",
    [{"name": "q"}, {"name": "q", "double": True, "loss": "huber"}, {"name": "sarsa"}, {"name": "expected_sarsa"}],
)
def test_control_replays_against_a_target_network(on_each_engine, own, keys):
    replay = {"batch_size": 4, "start": 5, "every": 2, "size": 11}
    agent = {"lr": 0.02, "discount": 0.9, "epsilon": 0.5, "target_every": 7, "replay": replay, **keys}
    env = {"factory": own("Maze"), "kwargs": {"limit": 0}}
    run = on_each_engine(env=env, model=SMALL, agent=agent, episodes=12, greedy_episodes=0, precision="float64")
    seen = sys.modules["environments_of_a_user"].SEEN[-1]
    network, memory, eye = first_network(5, 3), Replay([0], 11, {"row": ((7,), float)}), torch.eye(5).double()
    target, optimizer = copy.deepcopy(network), torch.optim.Adam(network.parameters(), lr=0.02)
    for step, (row, following) in enumerate(zip(seen, [*seen[1:], (0, 0)], strict=True), start=1):
        memory.add({"row": np.array([[*row, following[1]]])})
        if step >= 5 and step % 2 == 0:
            batch = torch.tensor(memory.take("row", memory.sample(4))[0])
            state, action, _, next_state, terminated, _, next_action = batch.long().T
            with torch.no_grad():
                q, chooser = target(eye[next_state]), network if keys.get("double") else target
                best = q[range(4), chooser(eye[next_state]).argmax(dim=1)]
                later = {"q": best, "sarsa": q[range(4), next_action], "expected_sarsa": (best + q.mean(dim=1)) / 2}
            wanted = batch[:, 2] + 0.9 * (1 - terminated.double()) * later[keys["name"]]
            values = network(eye[state])[range(4), action]
            huber = 2 * torch.nn.functional.huber_loss(values, wanted)
            optimizer.zero_grad()
            (huber if "loss" in keys else (values - wanted).square().mean()).backward()
            optimizer.step()
        if step % 7 == 0:
            target.load_state_dict(network.state_dict())
    assert len(seen) > 30
    assert_allclose(fa_torch.load(run).action_values(np.arange(5)), network(eye).detach(), atol=1e-9)


STUDIES = {
    "dqn": {
        "env": "cart_pole",
        "keep_best": 3,
        "agent": {"double": True, "target_every": 9, "replay": {"start": 8, "batch_size": 8}},
    },
    "sarsa": {"env": "mountain_car", "features": "tiles", "agent": {"name": "sarsa", "replay": {"batch_size": 1}}},
    "td": {"env": "baird", "agent": {"replay": {"start": 8, "batch_size": 8, "every": 2}}},
}


def study(name):
    keys = {"model": SMALL, "steps": 90, "seeds": 2, "sweep": {"agent.lr": [0.01, 0.001]}, "precision": "float64"}
    return {**STUDIES[name], **keys, **({} if name == "td" else {"greedy_episodes": 1, "greedy_steps": 20})}


@pytest.mark.parametrize("name", STUDIES)
def test_the_path_of_a_gpu_agrees_with_the_compiled_loop(finish, name):
    compiled, _ = finish(study(name))
    for key, values in finish({**study(name), "engine": "stacked"})[0].items():
        assert_allclose(values, compiled[key], atol=1e-9, err_msg=key)


@pytest.mark.cuda
@pytest.mark.parametrize("name", STUDIES)
def test_cuda_agrees_with_the_cpu_and_resumes(finish, name):
    on_cpu, _ = finish({**study(name), "device": "cpu"})
    for key, values in finish({**study(name), "device": "cuda"}, seconds=1e-3, resume=10)[0].items():
        assert_allclose(values, on_cpu[key], atol=1e-7, err_msg=key)


def test_a_network_learns_the_walk(train):
    run = train(env={"states": 1000}, model={"name": "mlp", "hidden": [16]}, agent={"final_lr": 0}, seeds=2)
    assert run.results.value_rmse[0] < 0.1 and run.summary["device"] == "cpu"
