"""Time every feature through every interface, small and large, and rank the ratios, worst first.

Name parts of cases to run only those. The targets' own benchmarks are the other scripts in this folder.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import everyday_agents  # noqa: F401  (Importing it adds its cases.)
import pandas as pd
from everyday import CASES, FOLDER, case, rows, trained
from timing import timed

from fa_torch.report.elements import TextTable, read_page
from fa_torch.report.html import write_report

CONFIGS = Path(__file__).parents[2] / "configs"


def python(*arguments, **environment):
    def run():
        fresh = {name: tempfile.mkdtemp(dir=FOLDER.name) for name in environment}
        subprocess.run([sys.executable, *arguments], cwd=FOLDER.name, env=os.environ | fresh, capture_output=True)

    return run


@case(1)
def command_help(_):
    return python("-m", "fa_torch", "--help"), "import torch", python("-c", "import torch")


@case(1)
def command_config_error(_):
    return (
        python("-m", "fa_torch", "train", CONFIGS / "wdbc_mlp.yaml", "fit.rl=1"),
        "import torch",
        python("-c", "import torch"),
    )


@case(10)
def command_lecture_study(_):
    ours = python("-m", "fa_torch", "train", CONFIGS / "lecture" / "degrees.yaml", "report=false")
    return ours, "import torch", python("-c", "import torch")


def table_and_run(n):
    x, y = rows(n)
    pd.DataFrame(x).add_prefix("x").assign(y=y).round(5).to_csv(Path(FOLDER.name, "table.csv"), index=False)
    return trained(x, y).path


@case(300, 300_000)
def command_init(n):
    table_and_run(n)
    baseline = python("-c", "import torch, pandas; pandas.read_csv('table.csv').describe()")
    return python("-m", "fa_torch", "init", "table.csv", "--target", "y"), "import torch, read and describe", baseline


@case(300, 300_000)
def command_predict(n):
    ours = python("-m", "fa_torch", "predict", table_and_run(n), "table.csv", "--out", "out.csv")
    script = "import pandas, sklearn.linear_model; t = pandas.read_csv('table.csv')\n"
    return ours, "a pandas script", python("-c", script + "t.assign(p=t.sum(axis=1)).to_csv('out.csv', index=False)")


@case(569)
def command_with_empty_numba_cache(_):
    command = "-m", "fa_torch", "train", CONFIGS / "wdbc_mlp.yaml"
    return python(*command, NUMBA_CACHE_DIR=True), "the same, cache filled", python(*command)


@case(300, 50_000)
def report(n):
    from matplotlib.figure import Figure

    run = trained(*rows(n), sweep={"fit.l2": [1e-3, 1e-2, 0.1]}, report=True)
    page = read_page(run.path)

    def bare():
        for _ in (exhibit for exhibit in page.exhibits if not isinstance(exhibit, TextTable)):
            (figure := Figure((6, 3.8), layout="tight")).subplots().plot([0, 1])
            figure.savefig(run.path / "bare.png", dpi=130)

    return lambda: write_report(page, run.path) and None, "as many empty plots", bare


def settled(work):
    """The best of a few runs, after one that fills caches."""
    first, _ = timed(work)
    return timed(work, 5 if first < 0.1 else 2 if first < 1 else 1)


if __name__ == "__main__":
    lines = []
    for name, (make, sizes) in CASES.items():
        for size in sizes if not sys.argv[1:] or any(part in name for part in sys.argv[1:]) else ():
            ours, peer, theirs = make(size)
            (own, quality), (other, peers) = settled(ours), settled(theirs)
            scores = "" if quality is None else f"{quality:.4g} / {peers:.4g}"
            cells = (
                name.replace("_", " "),
                f"{size:,}",
                f"{own:.3g}",
                peer,
                f"{other:.3g}",
                f"{other / own:.1f}×",
                scores,
            )
            lines.append((other / own, f"| {' | '.join(cells)} |"))
            print(".", end="", file=sys.stderr, flush=True)
    print(
        "\n| Case | Size | Seconds | Peer | Its seconds | Ratio | Quality, ours / its |\n|---|---|---|---|---|---|---|"
    )
    print(*(line for _, line in sorted(lines)), sep="\n")
