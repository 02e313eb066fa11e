import gymnasium
import numpy as np
import pytest
from numpy.testing import assert_allclose

from fa_torch.compiled.streams import stream_keys
from fa_torch.td.environments.dynamics import CART_POLE, MOUNTAIN_CAR, REWARD, STATE, TERMINAL, World, post_all
from fa_torch.td.statistics import RECORD

COUNT = 2000


def tick(kind, states, actions, fresh=False):
    records, mail = np.zeros(COUNT, RECORD), np.column_stack([np.zeros((COUNT, STATE)), states])
    records["action"], records["fresh"] = actions, fresh
    post_all(World(kind), records, stream_keys(range(COUNT), "test")[:, None], mail, states.shape[1])
    return mail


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
    mail, expected = tick(kind, states, actions), []
    for state, action in zip(states, actions, strict=True):
        env.reset()
        env.state = state.copy()
        _, reward, terminated, _, _ = env.step(int(action))
        expected.append([reward, terminated, *env.state])
    assert 20 < mail[:, TERMINAL].sum() < COUNT / 2
    assert_allclose(mail[:, [REWARD, TERMINAL, *range(STATE, mail.shape[1])]], expected, atol=1e-12)


@pytest.mark.parametrize(
    ("kind", "low", "high"), [(MOUNTAIN_CAR, [-0.6, 0], [-0.4, 0]), (CART_POLE, [-0.05] * 4, [0.05] * 4)]
)
def test_episodes_start_where_gymnasiums_do(kind, low, high):
    starts = tick(kind, np.ones((COUNT, len(low))), 0, fresh=True)[:, STATE:]
    assert_allclose([starts.min(axis=0), starts.max(axis=0)], [low, high], atol=1e-3)


def test_cart_pole_is_cut_at_500_steps_and_mountain_car_is_not_cut(train):
    pole = train(
        env="cart_pole", features={"name": "fourier", "order": 3}, agent={"trace_decay": 0.9}, episodes=300, seeds=4
    )
    assert pole.members.greedy_return.max() == 500
    assert train(env="mountain_car", agent={"epsilon": 1}, episodes=3).results.episode_steps[0] > 2000
