import gymnasium
import numpy as np
import pytest
from numpy.testing import assert_allclose

from fa_torch.jit.streams import stream_keys
from fa_torch.td.environments.dynamics import CART_POLE, MOUNTAIN_CAR, CompiledEnv, step_all
from fa_torch.td.records import MEMBER, REWARD, STATE, TERMINAL, TDArrays

COUNT = 2000


def step(kind, states, actions, needs_reset=False):
    members, rows = np.zeros(COUNT, MEMBER), np.column_stack([np.zeros((COUNT, STATE)), states])
    members["progress"]["action"], members["progress"]["needs_reset"] = actions, needs_reset
    streams, curves, history = stream_keys(range(COUNT), "test")[:, None], np.zeros((0, 0, 0)), np.zeros((0, 0))
    step_all(CompiledEnv(kind), TDArrays(members, rows, streams, curves, history, states.shape[1], 3))
    return rows


@pytest.mark.parametrize(
    ("kind", "name", "low", "high"),
    [
        (MOUNTAIN_CAR, "MountainCar-v0", [-1.2, -0.07], [0.6, 0.07]),
        (CART_POLE, "CartPole-v1", [-2.4, -3, -0.21, -3.5], [2.4, 3, 0.21, 3.5]),
    ],
)
def test_transitions_match_gymnasium(kind, name, low, high):
    env, rng = gymnasium.make(name).unwrapped, np.random.default_rng(0)
    states, actions = rng.uniform(low, high, (COUNT, len(low))), rng.integers(env.action_space.n, size=COUNT)
    rows, expected = step(kind, states, actions), []
    for state, action in zip(states, actions, strict=True):
        env.reset()
        env.state = state.copy()
        _, reward, terminated, _, _ = env.step(int(action))
        expected.append([reward, terminated, *env.state])
    assert 20 < rows[:, TERMINAL].sum() < COUNT / 2
    assert_allclose(rows[:, [REWARD, TERMINAL, *range(STATE, rows.shape[1])]], expected, atol=1e-12)


@pytest.mark.parametrize(
    ("kind", "low", "high"), [(MOUNTAIN_CAR, [-0.6, 0], [-0.4, 0]), (CART_POLE, [-0.05] * 4, [0.05] * 4)]
)
def test_episodes_start_where_gymnasiums_do(kind, low, high):
    starts = step(kind, np.ones((COUNT, len(low))), 0, needs_reset=True)[:, STATE:]
    assert_allclose([starts.min(axis=0), starts.max(axis=0)], [low, high], atol=1e-3)


def test_cart_pole_is_cut_at_500_steps_and_mountain_car_is_not_cut(train):
    pole = train(
        env="cart_pole", features={"name": "fourier", "order": 3}, agent={"trace_decay": 0.9}, episodes=300, seeds=4
    )
    assert pole.members.greedy_return.max() == 500
    assert train(env="mountain_car", agent={"epsilon": 1}, episodes=3).results.episode_steps[0] > 2000
