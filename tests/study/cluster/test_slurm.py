import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import pytest

import fa_torch
from fa_torch.config import text
from fa_torch.study.cluster.slurm import minutes
from fa_torch.study.status import status

STUDY = {
    "task": "regression",
    "data": {"name": "polynomial"},
    "model": {"name": "mlp", "hidden": [8]},
    "fit": {"epochs": 5},
    "validation": {"folds": 3},
    "report": False,
    "cluster": {"jobs": 8, "cpus": 1, "time": "0:20:00", "partition": "main"},
}
LONG = STUDY | {"fit": {"epochs": 200_000}, "checkpoint_seconds": 0.1, "cluster": {"jobs": 2, "cpus": 1}}


@pytest.mark.parametrize(
    ("written", "count"), [("45", 45), ("1:30", 2), ("12:00:00", 720), ("2-6", 3240), ("1-0:5", 1445)]
)
def test_times_are_read_as_slurm_reads_them(written, count):
    assert minutes(written) == count


def test_a_dry_run_prints_the_script_and_without_slurm_nothing_runs(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    cluster = STUDY["cluster"] | {"gpus": 1, "setup": ["module load cuda"], "options": {"qos": "long"}}
    (tmp_path / "c.yaml").write_text(text.dump(STUDY | {"cluster": cluster, "device": "cuda"}))
    code, script, _ = cli("submit", tmp_path / "c.yaml", "--out", tmp_path / "run", "--dry-run")
    wanted = {
        "#SBATCH --array=0-2%3",
        "#SBATCH --time=20",
        "#SBATCH --gres=gpu:1",
        "#SBATCH --qos=long",
        "module load cuda",
    }
    assert code == 0 and wanted <= set(script.splitlines())
    code, _, error = cli("submit", tmp_path / "c.yaml", "--out", tmp_path / "run")
    assert code == 2 and "sbatch" in error and not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def slurm():
    """Runs a command on a real one-node Slurm, which lives in a network namespace of its own."""
    if os.geteuid() != 0 or not all(map(shutil.which, ("slurmctld", "slurmd", "munged", "unshare", "ip"))):
        pytest.skip("needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2")
    with tempfile.TemporaryDirectory() as folder:
        start = ["unshare", "--net", "bash", Path(__file__).with_name("slurm_node.sh"), folder]
        with subprocess.Popen(start, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as node:
            assert node.stdout.readline() == "ready\n", [log.read_text() for log in Path(folder).glob("*.log")]
            path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
            environment = os.environ | {"SLURM_CONF": f"{folder}/slurm.conf", "PATH": path, "GLOO_SOCKET_IFNAME": "lo"}

            def call(*command):
                inside = ["nsenter", f"--net=/proc/{node.pid}/ns/net", *map(str, command)]
                return subprocess.run(inside, env=environment, capture_output=True, text=True, timeout=120)

            yield call


def until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def submit(slurm, folder, config):
    (folder / "c.yaml").write_text(text.dump(config))
    done = slurm(sys.executable, "-m", "fa_torch", "submit", folder / "c.yaml", "--out", folder / "run")
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "run" / "cluster" / "jobs.json").read_text())["jobs"]


def drained(slurm):
    until(lambda: time.sleep(0.3) or not slurm("squeue", "--noheader").stdout)


def assert_as_trained_here(folder, config):
    assert "is finished" in status(folder / "run"), [log.read_text() for log in folder.rglob("*.out")]
    here = fa_torch.train(config, folder / "here")
    pd.testing.assert_frame_equal(pd.read_csv(folder / "run" / "members.csv"), here.members, check_exact=True)


@pytest.mark.slow
def test_a_failed_job_is_reported_and_submitting_again_runs_only_what_is_missing(slurm, tmp_path):
    setup = ['if [ "$SLURM_ARRAY_TASK_ID" = 1 ]; then exit 3; fi']
    assert len(submit(slurm, tmp_path, STUDY | {"cluster": STUDY["cluster"] | {"setup": setup}})) == 3
    drained(slurm)
    said = status(tmp_path / "run")
    assert "2 of 3 stacks done" in said and said.count("FAILED") == 1 and "_1_0_log.out" in said
    assert [job["stacks"] for job in submit(slurm, tmp_path, STUDY | {"cluster": STUDY["cluster"] | {"jobs": 2}})] == [
        ["stack-1"]
    ]
    drained(slurm)
    assert_as_trained_here(tmp_path, STUDY)


@pytest.mark.slow
def test_an_array_halves_and_grows_a_study(slurm, tmp_path):
    config = STUDY | {"sweep": {"fit.lr": {"log": [1e-5, 0.1]}}, "cluster": STUDY["cluster"] | {"jobs": 2}}
    for samples in (9, 14):
        config["search"] = {"samples": samples, "halving": 3}
        assert len(submit(slurm, tmp_path, config)) == 2
        drained(slurm)
    assert_as_trained_here(tmp_path, config)


@pytest.mark.slow
def test_the_device_is_checked_on_the_node_and_its_error_shows_in_status(slurm, tmp_path):
    cluster = {"cpus": 1, "setup": ["export CUDA_VISIBLE_DEVICES="], "options": {"comment": "no gpu"}}
    submit(slurm, tmp_path, STUDY | {"device": "cuda", "cluster": cluster})
    drained(slurm)
    assert "FAILED: device: cuda, but torch finds no GPU" in status(tmp_path / "run")


@pytest.mark.slow
def test_a_signalled_job_requeues_and_the_array_finishes_with_the_same_results(slurm, tmp_path):
    first = submit(slurm, tmp_path, LONG)[0]
    until((tmp_path / "run" / "checkpoints" / "stack-0.state").exists)
    assert slurm("scancel", "--signal=USR2", first["id"]).returncode == 0
    drained(slurm)
    assert "Requeued job" in (tmp_path / "run" / "cluster" / first["log"]).read_text()
    assert_as_trained_here(tmp_path, LONG)


@pytest.mark.slow
def test_in_the_sbatch_example_the_warning_reaches_the_workers(slurm, tmp_path):
    (tmp_path / "c.yaml").write_text(text.dump(LONG))
    script, log = Path(__file__).parents[3] / "scripts" / "cluster" / "torchrun.sbatch", tmp_path / "job.out"
    options = [
        "--parsable",
        "--nodes=1",
        "--cpus-per-task=2",
        f"--output={log}",
        "--export=ALL,PET_LOCAL_ADDR=127.0.0.1",
    ]
    job = slurm("sbatch", *options, script, tmp_path / "c.yaml", tmp_path / "run").stdout.strip()
    until(
        lambda: (
            (tmp_path / "run" / "checkpoints" / "stack-0.state").exists()
            or "Traceback" in (log.read_text() if log.exists() else "")
        )
    )
    assert slurm("scancel", "--batch", "--signal=USR1", job).returncode == 0
    drained(slurm)
    assert "with the work saved" in log.read_text() and "Resuming" in log.read_text(), log.read_text()
    assert_as_trained_here(tmp_path, LONG)


@pytest.mark.slow
def test_jobs_import_a_dataset_a_module_and_a_loss_from_where_they_were_submitted(slurm, tmp_path):
    code = Path(__file__).parents[2] / "supervised" / "code_of_a_user"
    config = STUDY | {
        "data": {"factory": f"{code}:load", "kwargs": {"n_classes": 0}},
        "model": {"factory": f"{code}:net"},
    }
    config |= {"fit": {"epochs": 3, "loss": {"factory": f"{code}:log_ratio"}}, "engine": "module"}
    submit(slurm, tmp_path, config)
    drained(slurm)
    assert_as_trained_here(tmp_path, config)
