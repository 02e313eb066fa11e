import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fa_torch.config import text
from fa_torch.config.study import read_study

BASE = {"task": "classification", "data": {"name": "wdbc"}, "model": {"name": "mlp"}}


def written(tmp_path, content, encoding="utf-8"):
    (path := tmp_path / "study.yaml").write_bytes(content.encode(encoding))
    return path


def test_scalars_are_read_as_people_mean_them():
    assert text.parse("[1e-3, 2E5, 10_000, 12:00:00, no, 007, 2024-01-02, true, null]") == [
        *(0.001, 200000.0, 10000, "12:00:00", "no", "007", "2024-01-02", True, None)
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, encoding):
    path = written(tmp_path, "# Größe\r\ntask: regression\r\ndata: {path: t.csv, target: Größe}\r\n", encoding)
    assert read_study(path).config.data.target == "Größe"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": {"name": "polynomial", "degre": 2}}, "model.degre is not a setting. Did you mean model.degree?"),
        ({"lr": 0.1}, "Did you mean fit.lr?"),
        ({"fit": {"lr": "fast"}}, "fit.lr: 'fast' should be a number"),
        ({"fit": {"lr": -1}}, "fit.lr: -1 should be greater than 0"),
        ({"fit": {"lr": float("nan")}}, "fit.lr: nan"),
        ({"fit": {"epochs": True}}, "fit.epochs: True should be a whole number"),
        ({"fit": {"batch_size": 0}}, "fit.batch_size: 0 should be greater than or equal to 1, or 'full'"),
        ({"fit": {"momentum": 0.9}}, "fit.momentum: 0.9 would not be used: it applies only when fit.method is sgd"),
        ({"fit": {"method": "exact"}}, "cannot fit model.name: mlp"),
        ({"model": {"name": "linear"}, "fit": {"lr": 0.1}}, "fit.method is sgd or adam"),
        ({"sweep": {"model.degree": [1, 2]}}, "model.degree: 1 would not be used"),
        ({"sweep": {}}, "is empty"),
        ({"sweep": {"fit.lr": []}}, "at least one value"),
        ({"sweep": {"seed": [1, 2]}}, "seeds: n"),
        ({"sweep": {"validation": [{"folds": 2}]}}, "validation.folds cannot be swept"),
        ({"sweep": {"fit.lr": {"log": [0, 1], "count": 3}}}, "positive ends"),
        ({"validation": {"folds": 1}}, "validation.folds: 1"),
        ({"validation": {"folds": "loo"}, "select": "valid_auc"}, "select: 'valid_auc' is not a metric"),
        ({"task": "regression"}, "Set task: classification"),
        ({"task": "clustering"}, "is not a task"),
        ({"seeds": 10**7}, "seeds"),
        ({"sweep": {"fit.lr": list(range(1, 201)), "fit.l2": list(range(200))}}, "40,000 settings"),
    ],
)
def test_a_mistake_is_refused_by_name(change, message):
    with pytest.raises(ValueError) as refusal:
        read_study(BASE | change)
    assert message in str(refusal.value)


def test_a_key_given_twice_is_refused_with_its_lines(tmp_path):
    with pytest.raises(ValueError, match=r"study.yaml: fit.lr is given twice, on lines 3 and 4"):
        read_study(written(tmp_path, "task: regression\nfit:\n  lr: 1\n  lr: 2\n"))


def test_a_grid_varies_its_last_key_fastest_and_spells_out_ranges():
    study = read_study(BASE | {"sweep": {"fit.epochs": [1, 2], "fit.lr": {"log": [1e-3, 0.1], "count": 3}}})
    found = [(setting.config.fit.epochs, setting.config.fit.lr) for setting in study.settings]
    assert found == [(1, 0.001), (1, 0.01), (1, 0.1), (2, 0.001), (2, 0.01), (2, 0.1)]


def test_model_families_take_their_own_defaults_and_drop_keys_that_do_not_apply():
    models = [{"name": "linear"}, {"name": "mlp", "hidden": [4]}]
    study = read_study(BASE | {"sweep": {"model": models, "fit.lr": [0.1, 0.2]}})
    assert [s.config.fit.method for s in study.settings] == ["exact", "adam", "adam"]
    assert [s.swept.get("fit.lr") for s in study.settings] == [None, 0.1, 0.2]
    assert [s.config for s in read_study(study.resolved).settings] == [s.config for s in study.settings]


def test_the_resolved_config_leaves_out_keys_that_do_not_apply():
    resolved = read_study({"task": "regression", "data": {"name": "lecture"}}).resolved
    assert resolved["fit"] == {"method": "exact", "l1": 0.0, "l2": None}
    assert resolved["model"] == {"name": "linear", "intercept": True}


def test_an_override_replaces_the_sweep_of_its_key():
    config = BASE | {"sweep": {"fit.lr": [0.1, 0.2], "fit.l2": [0, 1]}}
    assert [(s.config.fit.lr, s.config.fit.l2) for s in read_study(config, ["fit.lr=5e-1"]).settings] == [
        (0.5, 0),
        (0.5, 1),
    ]
    assert len(read_study(config, ["sweep.fit.lr=[1, 2, 3]"]).settings) == 6
    assert len(read_study(config, ["sweep=null"]).settings) == 1


def test_paths_lie_beside_the_config_but_overrides_in_the_working_folder(tmp_path, monkeypatch):
    path = written(tmp_path, "task: regression\ndata: {path: a.csv, target: y}\nsweep: {data.path: [b.csv]}")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(elsewhere)
    assert read_study(path).config.data.path == str(tmp_path / "b.csv")
    assert read_study(path, ["data.path=c.csv"]).config.data.path == str(elsewhere / "c.csv")


def test_reading_a_config_imports_no_heavy_library(configs):
    code = "import sys, fa_torch.cli, fa_torch.api as api\n"
    code += "for path in sys.argv[1:]: api.read_study(path)\n"
    code += "print(sorted({'torch', 'numpy', 'pandas'} & set(sys.modules)))"
    paths = [path for path in configs.rglob("*.yaml") if "samples:" not in path.read_text()]  # Sobol needs SciPy.
    found = subprocess.run([sys.executable, "-c", code, *paths], capture_output=True, text=True)
    assert found.stdout == "[]\n", found.stderr


values = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**15), 10**15) | st.floats(allow_nan=False) | st.text(max_size=8)
    | st.sampled_from(["1e3", "no", "010", "1:30", "null", "auto", "full", "mlp"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", "lr", "a b"]), inner),
    max_leaves=6,
)  # fmt: skip


@given(values)
def test_any_value_survives_being_written_and_read(value):
    assert text.parse(text.dump({"key": value})) == {"key": value}
    assert text.parse(f"key: {text.inline(value)}") == {"key": value}


@given(
    st.sampled_from(
        ["fit", "fit.lr", "fit.l2", "model", "model.hidden", "sweep", "sweep.fit.lr", "data.types.a", "task"]
    ),
    values,
)
def test_any_override_is_taken_or_clearly_refused(name, value):
    try:
        study = read_study(BASE, [f"{name}={text.inline(value)}"])
    except ValueError as refusal:
        assert type(refusal).__name__ == "UserError"
    else:
        again = read_study(text.parse(text.dump(study.resolved)))
        assert [s.config.fit for s in again.settings] == [s.config.fit for s in study.settings]
