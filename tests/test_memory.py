import sys

import psutil
import pytest

from fa_torch import memory
from fa_torch.config.section import ClusterConfig

V1 = {
    "proc/cgroup": "5:cpu:/other\n4:hugetlb,memory:/box/job/step\n0::/\n",
    "proc/mountinfo": "40 36 0:36 /box {root}/v1 rw shared:9 - cgroup cgroup rw,hugetlb,memory\n",
    "v1/job/step/memory.limit_in_bytes": "9223372036854771712\n",
    "v1/job/step/memory.usage_in_bytes": "100\n",
    "v1/job/memory.limit_in_bytes": "9000\n",
    "v1/job/memory.usage_in_bytes": "5000\n",
    "v1/job/memory.stat": "inactive_file 1\ntotal_inactive_file 300\ntotal_active_file 20\n",
}
V2 = {
    "proc/cgroup": "0::/job/step\n",
    "proc/mountinfo": "1 0 8:1 / / rw - ext4 /dev/sda rw\n42 36 0:42 / {root}/v2 rw - cgroup2 cgroup2 rw\n",
    "v2/job/step/memory.max": "max\n",
    "v2/job/step/memory.current": "100\n",
    "v2/job/memory.max": "9000\n",
    "v2/job/memory.current": "5000\n",
    "v2/job/memory.stat": "anon 4000\ninactive_file 300\nactive_file 20\n",
    "v2/memory.max": "20000\n",
    "v2/memory.current": "6000\n",
}


@pytest.mark.parametrize("files", [V1, V2])
def test_the_tightest_cgroup_above_the_process_decides_and_cached_files_count_as_free(files, tmp_path, monkeypatch):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content.format(root=tmp_path))
    monkeypatch.setattr(memory, "_PROC", tmp_path / "proc")
    assert memory.free_host_bytes() == 9000 - 5000 + 320


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits on a process")
def test_the_limit_on_data_counts():
    process = psutil.Process()
    before = process.rlimit(psutil.RLIMIT_DATA)
    process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + 2**28, before[1]))
    try:
        free = memory.free_host_bytes()
    finally:
        process.rlimit(psutil.RLIMIT_DATA, before)
    assert free == pytest.approx(2**28, rel=0.05)


@pytest.mark.parametrize(
    "keys, expected",
    [
        ({"memory": "16G"}, 16 * 2**30),
        ({"memory": "2gb"}, 2 * 2**30),
        ({"memory": 500}, 500 * 2**20),
        ({"memory": 0}, None),
        ({"cpus": 3, "options": {"mem-per-cpu": "1G"}}, 3 * 2**30),
        ({}, None),
    ],
)
def test_a_request_for_memory_is_read_as_slurm_reads_it(keys, expected):
    assert ClusterConfig(**keys).memory_bytes() == expected


def test_submit_plans_for_the_jobs_memory_and_not_the_login_nodes(cli, tmp_path, monkeypatch):
    config = tmp_path / "wide.yaml"
    config.write_text("task: classification\ndata: {name: wdbc}\nmodel: {name: mlp, hidden: [3000, 3000]}")
    code, _, error = cli("submit", config, "cluster.memory=200M", "--out", tmp_path / "run", "--dry-run")
    assert code == 2 and "cluster.memory" in error
    monkeypatch.setattr(memory, "_cgroup_room", lambda: [1000])
    assert cli("submit", config, "cluster.memory=64G", "--out", tmp_path / "run", "--dry-run")[0] == 0
