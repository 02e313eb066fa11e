import json
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

import pandas as pd
import pytest

import fa_torch
from fa_torch.config import text
from fa_torch.imports import find
from fa_torch.study import trust

MODULE = "open('ran', 'w').close()\nfrom torch import nn\ndef make(n_in, n_out): return nn.Linear(n_in, n_out)\n"
STUDY = {"task": "regression", "data": {"name": "lecture"}, "fit": {"epochs": 1}, "report": False}
ROWS = pd.DataFrame({"x": [0.0, 1.0]})


@pytest.fixture
def stranger(tmp_path, monkeypatch):
    """Call it to carry on as a user who has trusted nothing, in a process that has imported nothing."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def become():
        monkeypatch.setattr(trust, "user_state_path", lambda _: tmp_path / "state")
        shutil.rmtree(tmp_path / "state", ignore_errors=True)
        trust._remembered.clear()
        sys.modules.pop("sent", None)
        Path("ran").unlink(missing_ok=True)

    become()
    return become


@pytest.fixture
def run(stranger):
    Path("sent.py").write_text(MODULE)
    return fa_torch.train(STUDY | {"model": {"factory": "sent:make"}}, "run").path


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def test_a_users_own_run_loads_in_a_later_process_and_from_a_copy(run):
    trust._remembered.clear()
    assert (fa_torch.load(shutil.copytree(run, "copy")).predict(ROWS) == fa_torch.load(run).predict(ROWS)).all()


def test_no_command_runs_a_strangers_module_until_it_is_trusted(run, stranger, cli):
    stranger()
    ROWS.to_csv("rows.csv", index=False)
    for command in (
        ["predict", run, "rows.csv"],
        ["train", run / "config.yaml", "--out", run],
        ["train", run / "config.yaml", "seed=3"],
        ["submit", run / "config.yaml", "--out", "other", "--dry-run"],
    ):
        code, _, error = cli(*command)
        assert code == 2 and "--trust" in error and "sent:make" in error
    assert cli("status", run)[0] == cli("report", run, run)[0] == 0
    with pytest.raises(ValueError, match="no bandit agent"):
        fa_torch.Bandit.from_run(run)
    assert not Path("ran").exists()
    assert cli("predict", run, "rows.csv", "--trust")[0] == 0 and Path("ran").exists()
    trust._remembered.clear()
    assert cli("predict", run, "rows.csv")[0] == 0


@pytest.mark.parametrize(
    "change",
    [{"factory": "run/planted:make"}, {"factory": "subprocess:run"}, {"kwargs": {"shell": True}}],
    ids=["a module in the folder", "an installed function", "other arguments"],
)
def test_an_own_run_that_comes_back_naming_other_code_is_refused(run, change):
    (run / "planted.py").write_text(MODULE)
    Path("ran").unlink()
    if "planted" in change.get("factory", ""):
        change = {"factory": str(Path(change["factory"]).absolute())}
    edit(run / "model" / "model.json", lambda saved: saved["model"].update(change))
    if "factory" in change:  # To pass for a run of version 0.1 gains nothing.
        edit(run / "study.json", lambda record: record.pop("trust_recorded"))
    with pytest.raises(ValueError, match="trust=True"):
        fa_torch.load(run)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "config",
    [
        {"task": "td", "env": {"id": "sent:Maze-v0"}, "agent": "q"},
        {"task": "td", "env": {"factory": "subprocess:run", "kwargs": {"args": ["touch", "ran"]}}, "agent": "q"},
        STUDY | {"sweep": {"model": [{"name": "mlp"}, {"factory": "sent:make"}]}},
        STUDY | {"model": "mlp", "cluster": {"setup": "touch ran"}},
    ],
)
def test_every_way_for_a_runs_config_to_name_code_needs_trust(stranger, cli, config):
    Path("run").mkdir()
    for name, content in {"config.yaml": text.dump(config), "study.json": "{}", "sent.py": MODULE}.items():
        Path("run", name).write_text(content)
    code, _, error = cli("submit", "run/config.yaml", "--out", "other", "--dry-run")
    assert code == 2 and "--trust" in error and not Path("ran").exists()


def test_a_run_that_names_no_code_needs_no_trust(stranger):
    fa_torch.train(STUDY | {"model": "mlp"}, "run")
    stranger()
    assert len(fa_torch.load(shutil.copytree("run", "copy")).predict(ROWS)) == 2
    assert fa_torch.train("copy/config.yaml", "again").summary["members"]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no time of a file's last change")
def test_a_run_with_no_record_is_the_users_own_where_it_was_written(run, stranger):
    edit(run / "study.json", lambda record: record.pop("trust_recorded"))
    Path("sent.py").write_text(MODULE + "# A later remark.")
    stranger()
    with pytest.raises(ValueError, match="--trust"):
        fa_torch.load(shutil.copytree(run, "copy"))
    assert len(fa_torch.load(run).predict(ROWS)) == 2


@pytest.mark.parametrize("place, loads", [(".", True), ("copy", False), ("link", False)])
def test_a_copy_with_no_record_may_name_only_the_users_own_unchanged_file(run, stranger, place, loads):
    copy = Path(shutil.copytree(run, "copy"))
    shutil.copy("sent.py", copy)
    Path("link").symlink_to("copy")
    edit(copy / "study.json", lambda record: record.pop("trust_recorded"))
    edit(copy / "model/model.json", lambda saved: saved["model"].update(factory=f"{Path.cwd() / place}/sent:make"))
    stranger()
    with nullcontext() if loads else pytest.raises(ValueError, match="--trust"):
        fa_torch.load(copy)
    assert Path("ran").exists() == loads


def test_two_projects_keep_their_own_modules_of_the_same_names(stranger):
    for project in ("a", "b"):
        Path(project).mkdir()
        Path(project, "sent.py").write_text("from sent_name import NAME\ndef name(): return NAME")
        Path(project, "sent_name.py").write_text(f"NAME = {project!r}")
    assert [find(f"{Path(project).absolute()}/sent:name", "key")() for project in "aba"] == ["a", "b", "a"]


def test_a_project_that_has_moved_still_holds_the_same_study(stranger):
    Path("old").mkdir()
    Path("old/sent.py").write_text(MODULE)
    Path("old/study.yaml").write_text(text.dump(STUDY | {"model": {"factory": "sent:make"}}))
    summary = fa_torch.train("old/study.yaml", "old/run").summary
    before = fa_torch.load("old/run").predict(ROWS)
    Path("old").rename("new")
    assert fa_torch.train("new/study.yaml", "new/run").summary == summary
    assert (fa_torch.load("new/run").predict(ROWS) == before).all()
