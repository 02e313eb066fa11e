import numpy as np
import pytest

from fa_torch.config.online import ReplayConfig
from fa_torch.errors import UserError
from fa_torch.online.replay import Replay, replay_bytes

FIELDS = {"x": ((3,), np.float32), "reward": ((), np.float64)}


def filled(seeds, steps, capacity=5):
    replay = Replay(seeds, capacity, FIELDS)
    for step in range(steps):
        replay.add({"x": np.full((len(seeds), 3), step), "reward": 100.0 * np.array(seeds) + step})
    return replay


def test_a_full_buffer_forgets_its_oldest_steps():
    assert filled([1, 2], 7)["reward"].tolist() == [[105, 106, 102, 103, 104], [205, 206, 202, 203, 204]]


def test_samples_are_uniform_over_what_is_held():
    replay = filled([1], 3)
    rewards = replay.take("reward", replay.sample(30_000))
    assert [np.mean(rewards == value) for value in (100, 101, 102)] == pytest.approx([1 / 3] * 3, abs=0.01)


def test_samples_follow_the_seed_and_not_the_position():
    rows = filled([4, 9], 5).sample(20)
    assert rows[1].tolist() == filled([9], 5).sample(20)[0].tolist() != rows[0].tolist()


def test_members_that_are_left_out_stay_as_they_were():
    replay = Replay([1, 2], 5, FIELDS)
    replay.add({"x": np.ones((1, 3)), "reward": np.array([7.0])}, np.array([1]))
    assert replay.sample(2).tolist() == [[-1, -1], [0, 0]]
    assert replay.sample(2, np.array([0])).tolist() == [[-1, -1], [-1, -1]]


@pytest.mark.parametrize("steps", [0, 3, 8])
def test_a_restored_buffer_carries_on_alike(steps):
    first, second = filled([1, 2], steps), Replay([1, 2], 5, FIELDS)
    first.sample(4)
    second.restore(first.state())
    for replay in (first, second):
        replay.add({"x": np.ones((2, 3)), "reward": np.ones(2)})
    assert np.array_equal(first.take("x", first.sample(9)), second.take("x", second.sample(9)))


def test_memory_is_counted_from_the_fields():
    assert replay_bytes(10, FIELDS) == 10 * (3 * 4 + 8)


def test_updates_wait_for_the_start_and_then_keep_their_interval():
    config = ReplayConfig(start=5, every=3)
    assert [step for step in range(13) if config.due(step)] == [6, 9, 12]
    config.check(6)
    with pytest.raises(UserError, match="before the first update"):
        config.check(5)
