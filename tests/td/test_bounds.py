import numpy as np
import pandas as pd
import pytest

import fa_torch

GUESS = {"name": "q", "epsilon": 1}


def dial(own, **kwargs):
    return {"factory": own("Dial"), "kwargs": kwargs}


@pytest.mark.parametrize(
    ("keys", "kwargs"),
    [
        *(({"features": name}, {"low": -60, "high": -20}) for name in ("aggregate", "fourier", "rbf", "polynomial")),
        ({}, {"high": 14}),
        ({}, {"high": 13, "dtype": "int64"}),
        ({"model": "mlp"}, {"low": 500, "high": 900}),
        ({"features": {"low": 1, "high": 2}}, {"low": 5}),
    ],
)
def test_observations_that_the_features_cannot_represent_are_refused(train, own, keys, kwargs):
    with pytest.raises(ValueError, match=r"observation\[0\] was far outside.*features.low and features.high"):
        train(env=dial(own, **kwargs), steps=1500, **keys)


@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_the_real_bounds_are_learned_within_and_a_loaded_agent_keeps_to_them(train, own, dtype):
    env, features = dial(own, low=40, high=60, dtype=dtype), {"low": 40, "high": 60}
    agent = fa_torch.load(train(env=env, features=features, agent=GUESS, steps=1500))
    assert agent.act([[42], [47], [53], [59]]).tolist() == [0, 0, 1, 1]
    with pytest.raises(ValueError, match=r"observation\[0\]: 400 .* to 60"):
        agent.act([400])


def test_rare_spikes_and_bounds_that_are_meant_to_clip_are_accepted(train, own):
    for env, features in [(dial(own, spike_every=100), {}), (dial(own), {"low": 4, "high": 6})]:
        agent = fa_torch.load(train(env=env, features=features, agent=GUESS, steps=3000))
        assert agent.act([[0], [10]]).tolist() == [0, 1]


def test_a_log_and_its_agent_keep_to_the_bounds_too(train):
    log = pd.DataFrame({"x": np.linspace(100, 200, 30), "next_x": 0, "reward": 1, "terminal": 1})
    with pytest.raises(ValueError, match="x was far outside its bounds, 0 to 1, in 30 of 30"):
        train(log, env="table", features={"name": "tiles", "low": 0, "high": 1})
    with pytest.raises(ValueError, match=r"x: 1000 is far outside 100 to 200.*features.low"):
        fa_torch.load(train(log, env="table", features="fourier")).value(1000)
