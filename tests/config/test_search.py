import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from fa_torch.config import text
from fa_torch.config.study import read_study
from fa_torch.errors import UserError

BASE = {"task": "regression", "data": {"path": "a.csv", "target": "y"}, "model": {"name": "mlp"}}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"search": {"samples": 0}}, "search.samples: 0 should be greater"),
        ({"search": {"halving": 1}}, "search.halving: 1 should be greater"),
        ({"search": {"halving": True}}, "search.halving: True should be a whole number"),
        ({"search": {"minutes": 0}}, "search.minutes: 0 should be greater"),
        ({"search": {"sample": 3}}, "Did you mean search.samples"),
        ({"sweep": {"search.halving": [2, 3]}}, "search.halving cannot be swept"),
        ({"sweep": {"seed": {"uniform": [0, 9]}}}, "seed cannot be swept"),
        ({"sweep": {"fit.lr": [0.1, 1]}, "search": {"samples": 3}}, "no range without a count"),
        ({"sweep": {"fit.lr": {"log": [0, 1]}}}, "positive ends"),
        ({"sweep": {"fit.lr": {"log": [1, 1]}}}, "fewer than two numbers"),
        ({"sweep": {"fit.lr": {"log": [1, "a"]}}}, "two finite numbers"),
        ({"sweep": {"fit.lr": {"normal": [1, 2]}}}, "should be a list, {log"),
        ({"sweep": {"fit.lr": {"log": [1, 2], "count": 0}}}, "count from 1"),
        ({"sweep": {"fit.rl": {"log": [1, 2]}}}, "fit.rl is not a setting"),
        ({"sweep": {"fit.lr": {"uniform": [-0.001, 1]}}}, "reaches too far: fit.lr should be greater than 0"),
        ({"sweep": {"fit.epochs": {"uniform": [0.1, 0.9]}}}, "fewer than two whole numbers"),
        ({"sweep": {"fit.method": {"uniform": [0, 1]}}}, "does not take a number"),
        ({"sweep": {"model": {"uniform": [0, 1]}}}, "does not take a number"),
    ],
)
def test_a_faulty_search_is_refused_with_its_cause(given, message):
    with pytest.raises(UserError, match=message):
        read_study(BASE | given)


SPACE = {"fit.lr": {"log": [1e-4, 1]}, "fit.weight_decay": {"uniform": [0, 1]}, "model.hidden": [[4], [8, 8]]}


def drawn(sweep, samples, **more):
    return [s.swept for s in read_study(BASE | {"sweep": sweep, "search": {"samples": samples}} | more).settings]


def test_sixteen_samples_put_one_in_each_sixteenth_of_a_range_and_half_on_each_of_two_choices():
    found = drawn(SPACE, 16)
    assert sorted(int(4 * (np.log10(point["fit.lr"]) + 4)) for point in found) == list(range(16))
    assert sorted(int(16 * point["fit.weight_decay"]) for point in found) == list(range(16))
    assert Counter(len(point["model.hidden"]) for point in found) == {1: 8, 2: 8}


def test_samples_follow_from_the_seed_and_stay_the_same_when_more_are_drawn():
    assert drawn(SPACE, 300)[:7] == drawn(SPACE, 7) == drawn(dict(reversed(SPACE.items())), 7)
    assert drawn(SPACE, 7) != drawn(SPACE, 7, seed=1)


def test_whole_number_keys_get_each_whole_number_once_ends_included():
    assert sorted(point["fit.epochs"] for point in drawn({"fit.epochs": {"log": [1, 6]}}, 20)) == [1, 2, 3, 4, 5, 6]
    assert {type(point["model.hidden"][0]) for point in drawn({"model.hidden": {"log": [8, 256]}}, 5)} == {int}
    assert [p["fit.epochs"] for p in drawn({"fit.epochs": {"log": [1, 10], "count": 3}}, None)] == [1, 3, 10]


def test_a_keyword_of_a_users_module_is_whole_if_its_range_is_written_so():
    sweep = {"model.kwargs.width": {"log": [8, 64]}, "model.kwargs.p": {"uniform": [0, 1]}}
    found = drawn(sweep, 4, model={"factory": "mine:Net"})
    assert {tuple(map(type, point.values())) for point in found} == {(int, float)}


def test_a_uniform_range_with_a_count_is_an_even_list():
    found = drawn({"fit.weight_decay": {"uniform": [0, 0.3], "count": 4}}, None)
    assert [point["fit.weight_decay"] for point in found] == [0, 0.1, 0.2, 0.3]


def test_grids_of_lists_come_whole_and_the_others_share_the_samples():
    grids = [{"fit.lr": {"log": [1e-3, 1]}}, {"model.name": ["linear"]}, {"fit.l2": {"log": [1e-3, 1]}}]
    assert [next(iter(point)) for point in drawn(grids, 4)] == ["model.name", "fit.lr", "fit.l2", "fit.lr", "fit.l2"]


def test_a_choice_to_which_no_range_applies_counts_as_one_sample():
    found = drawn({"model": [{"name": "linear"}, {"name": "mlp"}], "fit.lr": {"log": [1e-3, 1]}}, 9, model={})
    assert Counter(point["model"]["name"] for point in found) == {"linear": 1, "mlp": 8}


def test_the_resolved_config_gives_the_same_settings():
    study = read_study(BASE | {"sweep": SPACE})
    assert len(study.settings) == 27
    assert read_study(text.parse(text.dump(study.resolved))).settings == study.settings


def test_overriding_every_range_leaves_a_grid():
    config = BASE | {"sweep": SPACE, "search": {"samples": 9}}
    assert len(read_study(config, ["fit.lr=0.1", "fit.weight_decay=0"]).settings) == 2


def test_a_config_without_sampling_is_read_without_numpy():
    config = BASE | {"sweep": {"fit.lr": {"log": [0.1, 1], "count": 2}}}
    code = f"import sys, fa_torch.config.study as s; s.read_study({config}); print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
