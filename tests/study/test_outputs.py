from pathlib import Path

import pytest

import fa_torch

STUDY = {"task": "regression", "data": {"name": "lecture"}, "report": False}
OTHERS = {
    "table.csv": b"x,prediction,checked_by\n1,2,me\n",
    "forecasts.csv": b"region,prediction\nnorth,0.731942\n",
    "page.html": b"<!doctype html><title>Mine</title>",
    "photo.csv": b"\x89PNG\r\n\x1a\n\x00\xff",
    "study.yaml": b"task: regression\n",
}
COMMANDS = [("report", "a", "b"), ("predict", "a", "rows.csv")]


@pytest.fixture(autouse=True)
def _two_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fa_torch.train(STUDY, "a")
    fa_torch.train(STUDY | {"seed": 1}, "b")
    Path("rows.csv").write_text("x\n1\n")


@pytest.mark.parametrize("command", [*COMMANDS, ("train", "a/config.yaml"), ("examples",)])
def test_no_command_replaces_a_file_of_another_kind(cli, command):
    for name, content in OTHERS.items():
        Path(name).write_bytes(content)
    Path("link").symlink_to("table.csv")
    for name in [*OTHERS, "link", "rows.csv", "b/out_of_fold.csv", "b/model/model.json"]:
        before = Path(name).read_bytes()
        code, _, error = cli(*command, *["--out"] * (len(command) > 1), name)
        assert code == 2 and name in error and Path(name).read_bytes() == before


@pytest.mark.parametrize("own, other", [COMMANDS, COMMANDS[::-1]])
def test_an_empty_file_or_an_earlier_output_of_the_same_kind_is_replaced(cli, own, other):
    Path("out").touch()
    assert [cli(*command, "--out", "out")[0] for command in (own, own, other)] == [0, 0, 2]


def test_a_labelled_table_is_kept_even_if_the_target_is_called_prediction(cli):
    for name in ("train.csv", "more.csv"):
        Path(name).write_text("x,prediction\n" + "".join(f"{x},{x % 7}\n" for x in range(20)))
    fa_torch.train(STUDY | {"data": {"path": "train.csv", "target": "prediction"}}, "c")
    assert [cli("predict", "c", "train.csv", "--out", name)[0] for name in ("more.csv", "new", "new")] == [2, 0, 0]
