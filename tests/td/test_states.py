import numpy as np
import pytest

import fa_torch

CELLS, TURN = np.ones((2, 3)), np.zeros(2)


def test_a_loaded_agent_refuses_an_observation_with_another_layout(train, own):
    agent = fa_torch.load(train(env={"factory": own("Grid")}, agent={"lr": 1 / 7}, episodes=1))
    right = {"turn": TURN, "cells": CELLS}
    assert agent.value(right) == agent.value([right])[0] == agent.value([1] * 6 + [0] * 2) == pytest.approx(1)
    for state, message in [
        ({"cells": CELLS, "player": TURN}, r"keys \['cells', 'turn'\], and it has \['cells', 'player'\]"),
        ([right, {"a": CELLS, "b": TURN}], r"it has \['a', 'b'\]"),
        ({"cells": CELLS}, r"it has \['cells'\]"),
        ({"cells": TURN, "turn": CELLS}, r"observation\[cells\] should hold 6 numbers"),
        ({"cells": CELLS.T, "turn": TURN}, r"the shape \(2, 3\)"),
        ({"cells": CELLS, "turn": {"x": 0, "y": 0}}, "no keys"),
    ]:
        with pytest.raises(ValueError, match=message):
            agent.act(state)


def test_an_environment_whose_keys_differ_from_its_space_is_refused(train, own):
    with pytest.raises(ValueError, match=r"Grid returned a wrong observation.*\['cells', 'about'\]"):
        train(env={"factory": own("Grid"), "kwargs": {"key": "about"}})


def test_a_built_in_environments_state_is_read_by_name(train):
    agent = fa_torch.load(train(env="cart_pole", features="raw", episodes=5))
    named = {"angle": 0.1, "velocity": -1, "position": 2, "angular velocity": 0.5}
    assert agent.value(named) == agent.value([named, named])[1] == agent.value([2, -1, 0.1, 0.5])
    for state, message in [(dict(zip("abcd", range(4), strict=True)), "needs position"), (np.eye(2), "shape")]:
        with pytest.raises(ValueError, match=message):
            agent.value(state)
