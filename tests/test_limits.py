"""Past a limit the refusal is quick and names the key, in a process with little memory and time."""

import subprocess
import sys

import pytest

BOMB = "a0: &a0 [x, x, x, x, x, x, x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 8}]\n" for i in range(12))
WDBC = "task: classification\ndata: {name: wdbc}\n"
CASES = {
    "bytes": "# " + "x" * 2_000_000,
    "aliases": BOMB,
    "levels deep": "task: " + "[" * 5000 + "]" * 5000,
    "holds itself": "task: &a [*a]",
    "sweep has": WDBC + "sweep: {fit.l1: &r {log: [1, 9], count: 9999}, fit.l2: *r}",
    "members": WDBC + "model: mlp\nseeds: 900000\n",
    "model.degree": WDBC + "model: {name: polynomial, degree: 12}",
    "model.hidden": WDBC + "model: {name: mlp, hidden: [100000, 100000]}",
    "GB are free": WDBC + "model: {name: mlp, hidden: [30000, 30000]}",
    "fewer seeds": "task: regression\ndata: {name: polynomial, size: 1e6}\nmodel: mlp\nseeds: 10000",
    "data.size": "task: regression\ndata: {name: polynomial, size: 1e11}",
    "data.max_categories": "task: regression\ndata: {name: lecture, max_categories: 1e9}",
    "features.tiles": "task: td\nenv: cart_pole\nagent: sarsa\nfeatures: {name: tiles, tiles: 1000}",
    "columns": "task: regression\ndata: {path: wide.csv, target: c0}",
}
CAPPED = """
import resource, sys, fa_torch, psutil, torch
resource.setrlimit(resource.RLIMIT_AS, [psutil.Process().memory_info().vms + 6 * 2**30] * 2)
resource.setrlimit(resource.RLIMIT_CPU, [60, 60])
for path in sys.argv[1:]:
    try:
        fa_torch.train(path)
    except ValueError as refusal:
        print(repr(str(refusal)))
    else:
        print("accepted")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits on a process")
def test_each_limit_is_refused_by_name(tmp_path):
    (tmp_path / "wide.csv").write_text(",".join(f"c{i}" for i in range(150_000)) + ("\n" + "1," * 149_999 + "1") * 3)
    for number, config in enumerate(CASES.values()):
        (tmp_path / f"{number}.yaml").write_text(config)
    paths = [f"{number}.yaml" for number in range(len(CASES))]
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, *paths], cwd=tmp_path, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    assert [
        (words, said) for words, said in zip(CASES, done.stdout.splitlines(), strict=True) if words not in said
    ] == []
    assert not (tmp_path / "runs").exists()
