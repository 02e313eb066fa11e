"""A grown study equals the larger study trained at once, and trains only what was missing."""

import json
import os
from pathlib import Path

import pandas as pd
import pytest

import fa_torch
from fa_torch.errors import Interrupted
from fa_torch.study.status import status
from fa_torch.training.engines.numba.engine import NumbaEngine

NETWORK = {
    "task": "regression",
    "data": {"name": "polynomial", "size": 120},
    "model": {"name": "mlp", "hidden": [8]},
    "fit": {"epochs": 8},
    "validation": {"folds": 3},
    "sweep": {"fit.lr": [0.001, 0.01]},
    "report": False,
}
SINGLE = {name: value for name, value in NETWORK.items() if name != "sweep"}
SAMPLED = NETWORK | {"sweep": {"fit.lr": {"log": [1e-5, 0.1]}}, "search": {"samples": 8, "halving": 3}}
BANDIT = {"task": "bandit", "env": "ads", "rounds": 300, "seeds": 3, "sweep": {"agent.alpha": [5, 10]}, "report": False}
TD = {
    "task": "td",
    "env": "random_walk",
    "episodes": 9,
    "seeds": 3,
    "sweep": {"agent.lr": [0.01, 0.1]},
    "report": False,
}
EXACT = {"task": "regression", "data": {"name": "polynomial"}, "model": "polynomial", "report": False}
POLICIES = {"task": "offpolicy", "data": "ads", "policy": "constant", "report": False}
# The smaller study, its overrides, those of the larger one, and whether any members must train again.
CASES = {
    "seeds": (NETWORK, ["seeds=2"], ["seeds=3"], False),
    "sweep values": (NETWORK, [], ["sweep.fit.lr=[0.03, 0.001, 0.003, 0.01]"], False),
    "a further swept key": (NETWORK, [], ["sweep.model.hidden=[[3], [8]]"], False),
    "an earlier loser wins": (NETWORK, ["sweep.fit.lr=[0.03, 1]", "fit.epochs=1"], ["sweep.fit.lr=[0.03, 1]"], False),
    "epochs and seeds": (NETWORK, [], ["fit.epochs=130", "seeds=2"], False),
    "patience": (NETWORK, ["fit.patience=1", "fit.lr=0.1"], ["fit.patience=1", "fit.lr=0.1", "fit.epochs=40"], False),
    "a line": (SINGLE, ["model=linear", "fit.method=sgd"], ["model=linear", "fit.method=sgd", "fit.epochs=9"], False),
    "a cosine": (NETWORK, ["fit.schedule=cosine"], ["fit.schedule=cosine", "fit.epochs=9"], True),
    "averaging": (NETWORK, ["fit.average=0.5"], ["fit.average=0.5", "fit.epochs=9"], True),
    "samples with halving": (SAMPLED, [], ["search.samples=30"], None),
    "epochs with halving": (SAMPLED, [], ["fit.epochs=20", "seeds=2"], None),
    "a cosine with halving": (SAMPLED, ["fit.schedule=cosine"], ["fit.schedule=cosine", "fit.epochs=20"], True),
    "exact fits": (EXACT, ["sweep.model.degree=[1, 2]"], ["sweep.model.degree=[1, 2, 5]"], True),
    "bandit seeds and values": (BANDIT, [], ["seeds=5", "sweep.agent.alpha=[0.5, 5, 10]"], False),
    "rounds": (BANDIT, [], ["rounds=450"], False),
    "rounds of ucb": (BANDIT, ["sweep=null", "agent=ucb"], ["sweep=null", "agent=ucb", "rounds=450"], True),
    "bandits with halving": (BANDIT, ["search.halving=2"], ["search.halving=2", "seeds=9"], False),
    "td seeds and values": (TD, [], ["seeds=5", "sweep.agent.lr=[0.2, 0.1, 0.01]"], False),
    "td with halving": (TD, ["search.halving=2"], ["search.halving=2", "seeds=12"], False),
    "td episodes": (TD, [], ["episodes=12"], True),
    "policies": (POLICIES, ["sweep.policy.action=[ad1]"], ["sweep.policy.action=[ad0, ad1]"], False),
}


def headline(run):
    return " ".join(json.loads((run.path / "report.json").read_text())["headline"])


def assert_same_results(run, other):
    for name in ("members.csv", "results.csv", "out_of_fold.csv", "config.yaml"):
        if (other.path / name).exists():
            assert (run.path / name).read_bytes() == (other.path / name).read_bytes(), name
    for path in (other.path / "model").glob("*.safetensors"):
        assert (run.path / "model" / path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("case", CASES)
def test_a_grown_study_equals_the_larger_one_trained_at_once(case, tmp_path):
    config, smaller, larger, again = CASES[case]
    fa_torch.train(config, tmp_path / "grown", overrides=smaller)
    grown, whole = (fa_torch.train(config, tmp_path / name, overrides=larger) for name in ("grown", "whole"))
    assert_same_results(grown, whole)
    assert again is None or ("train again" in headline(grown)) == again
    assert sorted(os.listdir(grown)) == sorted(os.listdir(whole))
    assert sorted(os.listdir(grown.path / "tensorboard")) == sorted(os.listdir(whole.path / "tensorboard"))
    assert fa_torch.train(config, grown.path, overrides=larger).summary == grown.summary
    if case.startswith(("td", "bandit")):
        curves = [pd.read_parquet(run.path / "curves.parquet").astype({"tag": str}) for run in (grown, whole)]
        pd.testing.assert_frame_equal(*(own.sort_values(list(own.columns[:4]), ignore_index=True) for own in curves))


def test_only_the_missing_steps_are_taken(tmp_path, monkeypatch):
    fa_torch.train(NETWORK, tmp_path)
    train, rows = NumbaEngine.train, []
    monkeypatch.setattr(NumbaEngine, "train", lambda *a: (rows.append(int((a[2] >= 0).sum())), train(*a)))
    fa_torch.train(NETWORK, tmp_path, overrides=["fit.epochs=10", "seeds=2"])
    # Each of 96 rows trains two of the three folds. The winner is refitted on 96 rows and on 120.
    assert sum(rows) == 2 * (2 * 96) * (2 + 10) + 10 * (96 + 120)


def test_one_setting_grows_into_a_sweep_on_its_own_splits(tmp_path):
    fa_torch.train(SINGLE, tmp_path / "grown")
    for more in ([], ["seeds=2"]):
        grown = fa_torch.train(NETWORK, tmp_path / "grown", overrides=more)
        whole = fa_torch.train(NETWORK, tmp_path / f"whole{len(more)}", overrides=[*more, "validation.test_fraction=0"])
        assert_same_results(grown, whole)
        assert grown.summary["test_rows"] == 0 and "train again" not in headline(grown)
        assert fa_torch.train(NETWORK, grown.path, overrides=more).summary == grown.summary


def test_a_run_grows_from_its_own_edited_config(tmp_path):
    config = fa_torch.train(NETWORK, tmp_path / "grown").path / "config.yaml"
    config.write_text(config.read_text().replace("seeds: 1", "seeds: 2"))
    assert_same_results(fa_torch.train(config, config.parent), fa_torch.train(NETWORK | {"seeds": 2}, tmp_path / "b"))


def test_the_headline_says_that_the_test_rows_have_been_scored_before(tmp_path):
    assert "untouched" in headline(fa_torch.train(NETWORK, tmp_path))
    said = headline(fa_torch.train(NETWORK | {"seeds": 2}, tmp_path))
    assert "scored before" in said and "untouched" not in said


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["seeds=1"], "seeds was 2 and is now 1"),
        (["seeds=3", "fit.batch_size=8"], "fit.batch_size was 32 and is now 8"),
        (["seeds=3", "fit.epochs=7"], "fit.epochs was 8 and is now 7"),
        (["seeds=3", "seed=1"], "seed was 0 and is now 1"),
        (["seeds=3", "validation.folds=4"], "validation.folds was 3"),
        (["seeds=3", "search.halving=3"], "search.halving was null"),
        (["search.minutes=3"], "cannot grow"),
        (["sweep.fit.lr=[0.01, 0.1, 1]"], "leaves out the setting fit.lr=0.001"),
        (["sweep.fit.lr=[0.01, 0.001]"], "sweep was"),
    ],
)
def test_any_other_change_is_refused(tmp_path, overrides, cause):
    before = fa_torch.train(config := NETWORK | {"seeds": 2}, tmp_path).summary
    with pytest.raises(ValueError, match=cause):
        fa_torch.train(config, tmp_path, overrides=overrides)
    assert fa_torch.train(config, tmp_path).summary == before


def test_changed_data_is_refused_but_further_columns_are_not(houses, tmp_path):
    config = SINGLE | {"data": {"target": "price"}, "sweep": {"data.drop": [["age"], ["town"]]}}
    larger = ["sweep.data.drop=[[], [age], [town]]"]
    fa_torch.train(config, tmp_path / "grown", data=houses)
    with pytest.raises(ValueError, match="has changed since"):
        fa_torch.train(config, tmp_path / "grown", data=houses.assign(area=houses.area + 1), overrides=larger)
    assert_same_results(
        *(fa_torch.train(config, tmp_path / to, data=houses, overrides=larger) for to in ("grown", "b"))
    )


def test_an_interrupted_growth_leaves_the_finished_study_whole(tmp_path, stopper, small_slices):
    folder, larger, x = tmp_path / "run", ["seeds=2", "fit.epochs=10"], pd.DataFrame({"x": [0.5]})
    before = fa_torch.train(NETWORK, folder).summary, fa_torch.load(folder).predict(x)
    with pytest.raises(Interrupted):  # This one is given up.
        fa_torch.train(NETWORK, folder, overrides=["seeds=9"], listener=stopper(3))
    stops = 0
    while (folder / ".growing").exists():
        assert "as it grows" in status(folder)
        assert (fa_torch.train(NETWORK, folder).summary, fa_torch.load(folder).predict(x)) == before
        try:
            grown = fa_torch.train(NETWORK, folder, overrides=larger, listener=stopper(4))
        except Interrupted:
            stops += 1
    assert stops > 3
    assert_same_results(grown, fa_torch.train(NETWORK, tmp_path / "whole", overrides=larger))


@pytest.mark.parametrize("moves", [0, 1, 4, 10, 11, 15, 18])
def test_a_kill_while_the_files_are_replaced_is_made_good(tmp_path, monkeypatch, moves):
    fa_torch.train(NETWORK, folder := tmp_path / "run")
    replace, left = Path.replace, iter(range(moves))

    def dying(path, target):
        if not path.name.endswith(".part") and next(left, None) is None:
            raise SystemExit
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Path, "replace", dying)
        fa_torch.train(NETWORK | {"seeds": 2}, folder)
    assert_same_results(*(fa_torch.train(NETWORK | {"seeds": 2}, tmp_path / name) for name in ("run", "whole")))


def test_a_run_with_a_users_module_still_loads_from_its_place_after_growing(tmp_path):
    (tmp_path / "net.py").write_text("import torch\ndef Net(n_in, n_out): return torch.nn.Linear(n_in, n_out)\n")
    config = NETWORK | {"model": {"factory": f"{tmp_path}/net:Net"}, "fit": {"epochs": 2}}
    fa_torch.train(config, tmp_path / "run")
    run = fa_torch.train(config, tmp_path / "run", overrides=["seeds=2", "fit.epochs=3"])
    assert json.loads((run.path / "model" / "model.json").read_text())["model"]["factory"] == "../net:Net"
    assert_same_results(run, fa_torch.train(config, tmp_path / "whole", overrides=["seeds=2", "fit.epochs=3"]))
    assert fa_torch.load(run).predict(pd.DataFrame({"x": [0.5]})).shape == (1,)


def test_damage_to_the_kept_members_names_the_file_and_its_remedy_works(tmp_path):
    kept = fa_torch.train(NETWORK, tmp_path).path / "members.safetensors"
    kept.write_bytes(kept.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"members\.safetensors is missing or damaged.*Delete"):
        fa_torch.train(NETWORK | {"seeds": 2}, tmp_path)
    kept.unlink()
    assert "6 of them train again" in headline(fa_torch.train(NETWORK | {"seeds": 2}, tmp_path))
