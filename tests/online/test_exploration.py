import numpy as np
import pytest

from fa_torch.jit.streams import stream_keys
from fa_torch.online.exploration import choose

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("values", "epsilon", "expected"),
    [
        ([1, 3, 2], 0.0, [0, 1, 0]),
        ([3, 1, 3, 3], 0.0, [1 / 3, 0, 1 / 3, 1 / 3]),
        ([0, 5, 5, 1], 0.2, [0.05, 0.45, 0.45, 0.05]),
        ([NAN, -INF, NAN], 0.0, [0, 1, 0]),
        ([INF, 0, INF], 0.0, [0.5, 0, 0.5]),
        ([NAN, NAN], 0.0, [0.5, 0.5]),
    ],
)
def test_actions_are_as_frequent_as_their_stated_chances(values, epsilon, expected):
    streams, table = stream_keys(range(100), "test"), np.tile(np.array(values, float), (100, 1))
    actions, chances = np.concatenate([choose(table, np.full(100, epsilon), streams) for _ in range(200)], axis=1)
    assert np.bincount(actions.astype(int), minlength=len(values)) / 20_000 == pytest.approx(expected, abs=0.012)
    assert chances == pytest.approx(np.array(expected)[actions.astype(int)])


def test_choices_follow_the_seed_and_not_the_position():
    together = choose(np.zeros((3, 1000)), np.zeros(3), stream_keys([7, 8, 9], "test"))[0]
    assert together[2] == choose(np.zeros((1, 1000)), np.zeros(1), stream_keys([9], "test"))[0][0] != together[0]
