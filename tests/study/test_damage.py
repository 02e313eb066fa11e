import shutil
import signal
import subprocess
import sys

import pytest

import fa_torch
from fa_torch.config import text
from fa_torch.errors import Interrupted, UserError
from fa_torch.study.folder import Run
from fa_torch.study.progress import ProgressListener
from fa_torch.training import batches

STUDY = {"task": "regression", "data": "lecture", "model": "mlp", "fit": {"epochs": 3, "lr": 0.01}, "report": False}
DAMAGE = {
    "halved": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "zeroed": lambda data: data[: len(data) // 2].ljust(len(data), b"\0"),
    "bare": lambda data: b'{"format": 1}',
}


class CtrlC(ProgressListener):
    def advance(self, part, done):
        signal.raise_signal(signal.SIGINT)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return fa_torch.train(STUDY, tmp_path_factory.mktemp("whole"))


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_checkpoint_is_named_and_its_remedy_works(whole, tmp_path, monkeypatch, damage):
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(batches, "SLICE_SECONDS", 1e-12)
        fa_torch.train(STUDY, tmp_path, listener=CtrlC())
    [file] = tmp_path.glob("checkpoints/*")
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(UserError, match=f"{file.name} is missing or damaged.*Delete"):
        fa_torch.train(STUDY, tmp_path)
    file.unlink()
    assert fa_torch.train(STUDY, tmp_path).members.equals(whole.members)


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
@pytest.mark.parametrize(
    "name, command",
    [
        ("summary.json", "status run"),
        ("summary.json", "predict run rows.csv"),
        ("study.json", "train study.yaml --out run"),
        ("study.json", "report run run"),
        ("report.json", "report run"),
        ("config.yaml", "train run/config.yaml --out run"),
        ("model/model.json", "predict run rows.csv"),
        ("model/weights.safetensors", "predict run rows.csv"),
    ],
)
def test_a_damaged_file_of_a_run_gets_a_remedy(whole, tmp_path, monkeypatch, cli, name, command, damage):
    monkeypatch.chdir(tmp_path)
    file = shutil.copytree(whole.path, tmp_path / "run") / name
    file.write_bytes(damage(file.read_bytes()))
    (tmp_path / "rows.csv").write_text("x\n1\n")
    (tmp_path / "study.yaml").write_text(text.dump(STUDY))
    code, _, error = cli(*command.split())
    assert code == 2 and ("damaged" in error or "holds another study" in error)


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_table_of_a_run_is_not_read_in_part(whole, tmp_path, damage):
    file = shutil.copytree(whole.path, tmp_path / "run") / "members.csv"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(UserError, match=r"members\.csv is missing or damaged"):
        len(Run(file.parent).members)


def test_a_config_cut_off_anywhere_is_read_or_refused(whole, tmp_path):
    from fa_torch.config.study import read_study

    config, refused = (whole.path / "config.yaml").read_bytes(), 0
    for end in range(0, len(config), 3):
        (tmp_path / "cut.yaml").write_bytes(config[:end])
        try:
            read_study(tmp_path / "cut.yaml")
        except UserError as error:
            refused += "cut.yaml" in str(error)
    assert refused > len(config) / 10


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize(
    "work",
    [
        "stop()",
        "try: stop()\n    except BaseException: raise ImportError",
        "ctypes.CFUNCTYPE(None)(stop)(); time.sleep(60)",
    ],
    ids=["plainly", "in an import", "in a callback from C"],
)
def test_ctrl_c_gets_a_message_wherever_it_lands(work):
    script = f"""
import ctypes, signal, time, fa_torch.cli, fa_torch.__main__
signal.signal(signal.SIGINT, signal.default_int_handler)
def stop(): signal.raise_signal(signal.SIGINT)
@fa_torch.cli.app.command()
def work():
    {work}
fa_torch.__main__.run()
"""
    done = subprocess.run([sys.executable, "-c", script, "work"], capture_output=True, text=True, timeout=30)
    assert (done.returncode, done.stderr.strip()) == (130, "Stopped. Run the same command to carry on.")
