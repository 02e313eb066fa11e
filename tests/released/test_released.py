"""What a released version stored opens whole. write_fixtures.py made the folders, and recorded the answers."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open
from xxhash import xxh3_128_hexdigest

import fa_torch

STORED = Path(__file__).with_name("format_1")
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    """The release recorded absolute paths, which are committed as "./". Make them this copy's."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))

    def absolute(text):
        return re.sub(r"\./(?=own_code|houses)", f"{Path.cwd()}/", text)

    for path in (*Path().glob("*/**/*.json"), *Path().glob("*/*/config.yaml")):
        path.write_text(absolute(path.read_text(encoding="utf-8")), encoding="utf-8")
    for name, settings in EXPECTED["hashed"].items():
        path = Path(*name.split("_", 1), "study.json")
        record = json.loads(path.read_text()) | {"settings": xxh3_128_hexdigest(absolute(settings).encode())}
        path.write_text(json.dumps(record))


def assert_same_estimates(bandit, expected):
    for context, estimates in zip(expected["contexts"], expected["estimates"], strict=True):
        found = {str(action): value for action, value in bandit.estimates(context).items()}
        assert found == pytest.approx(estimates, rel=1e-5)


@pytest.mark.parametrize("name", [name for name, answers in EXPECTED["finished"].items() if answers])
def test_a_finished_run_gives_the_same_answers(name):
    model, expected = fa_torch.load(f"finished/{name}"), EXPECTED["finished"][name]
    if "estimates" in expected:
        assert_same_estimates(model, expected)
    elif "values" in expected:
        values = model.value if name == "td" else model.action_values
        np.testing.assert_allclose(values(np.array(expected["states"])), expected["values"], rtol=1e-5)
    elif "probabilities" in expected:
        assert model.predict("houses.csv")[:8].tolist() == expected["predictions"]
        np.testing.assert_allclose(model.predict_proba("houses.csv")[:8], expected["probabilities"], rtol=1e-6)
    else:
        np.testing.assert_allclose(model.predict("houses.csv")[:8], expected["predictions"], rtol=1e-6)


@pytest.mark.parametrize("name", EXPECTED["finished"])
def test_a_finished_run_is_known_as_finished_and_is_left_as_it_is(name):
    run = fa_torch.train(f"finished_{name}.yaml", f"finished/{name}")
    assert run.summary == json.loads((STORED / "finished" / name / "summary.json").read_text())
    assert len(run.members) == run.summary["members"] and len(run.results) == run.summary["settings"]


@pytest.mark.parametrize("name", ["linear", "mlp_classes", "linucb", "offpolicy", "sarsa"])
def test_a_report_is_rebuilt(name, cli):
    assert cli("report", f"finished/{name}")[0] == 0
    assert "Ranked settings" in Path("finished", name, "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", EXPECTED["unfinished"])
def test_an_unfinished_run_resumes_to_the_result_of_an_unbroken_one(name):
    found = fa_torch.train(f"unfinished_{name}.yaml", f"unfinished/{name}").summary["best"]["metrics"]
    expected = EXPECTED["unfinished"][name]
    assert {metric: found[metric] for metric in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", sorted(EXPECTED["unfinished"].keys() - {"exact", "offpolicy"}))
def test_the_unfinished_runs_stopped_within_a_stack(name):
    [path] = Path("unfinished", name, "checkpoints").glob("*.state")
    with safe_open(path, "numpy") as file:
        assert 0 < json.loads(file.metadata()["header"])["progress"] < 1


def test_a_store_opens_with_its_whole_log_and_the_same_decisions():
    expected = EXPECTED["store"]
    with fa_torch.Bandit(store="ads.db") as bandit:
        assert_same_estimates(bandit, expected)
        for context, probabilities in zip(expected["contexts"], expected["probabilities"], strict=True):
            found = {str(action): value for action, value in bandit.probabilities(context).items()}
            assert found == pytest.approx(probabilities)
        bandit.export("again.csv")
        log = pd.read_csv("ads_log.csv")
        pd.testing.assert_frame_equal(pd.read_csv("again.csv")[log.columns], log)
        bandit.reward(bandit.act({"site": "nyt"}).id, 1.0)
        assert len(bandit.export()) == len(log) + 1


@pytest.mark.parametrize("name", ["mlp", "custom", "linucb", "td"])
def test_a_finished_run_grows_by_training_its_members_again(name):
    grown = fa_torch.train(f"finished_{name}.yaml", f"finished/{name}", overrides=["seeds=4"])
    assert "train again" in (grown.path / "report.json").read_text()
    assert grown.members.equals(fa_torch.train(grown.path / "config.yaml", "whole").members)
    assert fa_torch.train(f"finished_{name}.yaml", grown.path, overrides=["seeds=4"]).summary == grown.summary
    before = pd.read_csv(STORED / "finished" / name / "members.csv")
    same = grown.members[grown.members.seed.isin(before.seed)]
    np.testing.assert_allclose(same[grown.summary["select"]], before[grown.summary["select"]], rtol=1e-3)
