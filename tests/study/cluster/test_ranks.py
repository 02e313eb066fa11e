"""Real torchrun launches, with gloo over loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest

import fa_torch
from fa_torch.config import text

pytestmark = pytest.mark.slow
COMMON = {"task": "regression", "data": {"name": "polynomial", "size": 203}, "precision": "float64", "report": False}
NETWORK = {"name": "mlp", "hidden": [8]}
STUDY = COMMON | {
    "model": NETWORK,
    "fit": {"epochs": 5},
    "sweep": {"fit.lr": [0.01, 0.02, 0.03]},
    "validation": {"folds": 3},
}
ONE = COMMON | {"model": NETWORK, "fit": {"epochs": 5, "batch_size": 101, "l2": 0.01}, "validation": {"folds": None}}
FAILING = """
import os, torch
class Net(torch.nn.Linear):
    def forward(self, x):
        if self.training and os.environ["RANK"] == "1":
            raise KeyError("rank one gives up")
        return super().forward(x)
"""


def launch(folder, config, ranks=2, nodes=1):
    (folder / "c.yaml").write_text(text.dump(config))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={nodes}", f"--nproc-per-node={ranks}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    train = ["-m", "fa_torch", "train", folder / "c.yaml", "--out", folder / "run"]
    options = {
        "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
    }
    return [subprocess.Popen([*command, f"--node-rank={node}", *train], **options) for node in range(nodes)]


def finish(launched):
    try:
        return "".join(node.communicate(timeout=240)[0] for node in launched), [node.returncode for node in launched]
    finally:
        for node in launched:
            node.terminate()


def assert_as_in_one_process(folder, config):
    alone = fa_torch.train(config, folder / "alone")
    pd.testing.assert_frame_equal(pd.read_csv(folder / "run" / "members.csv"), alone.members, rtol=1e-8)
    assert sorted(os.listdir(folder / "run" / "tensorboard")) == sorted(os.listdir(alone.path / "tensorboard"))


@pytest.mark.parametrize(
    ("config", "ranks", "nodes"),
    [(STUDY, 2, 1), (ONE, 2, 1), (STUDY, 1, 2), (ONE, 1, 2), (ONE | {"seeds": 2}, 3, 1)],
    ids=["sharded", "data-parallel", "sharded on two nodes", "data-parallel on two nodes", "more ranks than members"],
)
def test_ranks_agree_with_one_process(tmp_path, config, ranks, nodes):
    output, codes = finish(launch(tmp_path, config, ranks, nodes))
    assert codes == [0] * nodes and output.count("Results:") == 1, output
    assert ("share each minibatch" in output) == (config is ONE)
    assert_as_in_one_process(tmp_path, config)


def test_a_terminated_study_resumes_with_another_number_of_ranks(tmp_path):
    config = STUDY | {"fit": {"epochs": 40_000}, "checkpoint_seconds": 0.1}
    [node] = launched = launch(tmp_path, config)
    while len(list(tmp_path.glob("run/checkpoints/*.state"))) < 2 and node.poll() is None:
        time.sleep(0.01)
    node.send_signal(signal.SIGTERM)
    assert "with the work saved" in finish(launched)[0] and not (tmp_path / "run" / "summary.json").exists()
    output, codes = finish(launch(tmp_path, config, ranks=3))
    assert codes == [0] and "Resuming" in output
    assert_as_in_one_process(tmp_path, config)


def test_halving_and_growing_do_not_depend_on_the_number_of_ranks(tmp_path):
    config = STUDY | {"sweep": {"fit.lr": {"log": [1e-5, 0.1]}}, "fit": {"epochs": 27}}
    for samples, ranks in ((9, 2), (27, 3)):
        config["search"] = {"samples": samples, "halving": 3}
        output, codes = finish(launch(tmp_path, config, ranks))
        assert codes == [0] and "Halving stopped" in output, output
    assert_as_in_one_process(tmp_path, config)


def test_ranks_share_a_time_budget(tmp_path):
    search = {"sweep": {"fit.lr": {"log": [1e-5, 0.1]}}, "search": {"minutes": 0.25, "halving": 3}}
    output, codes = finish(launch(tmp_path, STUDY | search))
    assert codes == [0] and "search.minutes allowed" in output, output
    assert_as_in_one_process(tmp_path, tmp_path / "run" / "config.yaml")


def test_a_failed_rank_ends_every_node_with_its_error(tmp_path):
    (tmp_path / "failing.py").write_text(FAILING)
    output, codes = finish(launch(tmp_path, STUDY | {"model": {"factory": "failing:Net"}}, ranks=1, nodes=2))
    assert all(codes) and "rank one gives up" in output


@pytest.mark.parametrize("folds", [2, None], ids=["sharded", "data-parallel"])
def test_ranks_agree_with_one_process_on_images_with_buffers_and_a_weighted_loss(tmp_path, folds):
    code = Path(__file__).parents[2] / "supervised" / "code_of_a_user"
    fit = {"epochs": 3, "batch_size": 15, "optimizer": {"factory": "torch.optim:SGD", "kwargs": {"momentum": 0.5}}}
    fit["loss"] = {"factory": "torch.nn:CrossEntropyLoss", "kwargs": {"weight": [1, 2, 5]}}
    config = COMMON | {"task": "classification", "fit": fit, "validation": {"folds": folds}}
    config |= {"data": {"factory": f"{code}:load"}, "model": {"factory": f"{code}:net"}}
    output, codes = finish(launch(tmp_path, config))
    assert codes == [0] and ("share each minibatch" in output) == (folds is None), output
    assert_as_in_one_process(tmp_path, config)


def test_ranks_that_read_different_data_are_refused(tmp_path):
    source = "import os\ndef load(): return [(float(i + int(os.environ['RANK'])), 1.0 * i) for i in range(30)]"
    (tmp_path / "by_rank.py").write_text(source)
    output, codes = finish(launch(tmp_path, COMMON | {"data": {"factory": "by_rank:load"}}))
    assert codes != [0] and "the ranks have read different data" in output
