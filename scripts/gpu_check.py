"""The stages of scripts/gpu-check: the tests, several groups at once, and then each benchmark alone."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

ROOT = Path(__file__).parents[1]
TOTAL_SECONDS = 470
TEST_SECONDS = 240  # Of those, the most that the tests may take.
ENGINES = ["tests/training/test_engines.py", "tests/training/test_batches.py"]
STUDIES, TRAINER, RANKS = (f"tests/gpu/test_{name}_on_gpu.py" for name in ("studies", "trainer", "ranks"))
# By importance. Each has its files, and what it asks of their marks besides `cuda`.
TESTS = {
    "engines and CUDA graphs": (ENGINES, "not triton"),
    "precisions, users' modules, memory, resuming": ([STUDIES], "not triton"),
    "the Trainer": ([TRAINER], "not triton"),
    "the triton engine": ([*ENGINES, STUDIES, "tests/training/test_triton.py"], "triton"),
    "exact fits and other supervised studies": (["tests/supervised/test_studies.py"], "not triton"),
    "neural bandits and TD": (["tests/bandits/agents/test_base.py", "tests/td/neural/test_agents.py"], "not triton"),
    "NCCL and ranks": ([RANKS], "not triton"),
}
REHEARSED_TESTS = {"budgets of launches and syncs": (["tests/gpu/test_budgets.py"], "not triton")}
BENCHMARK_SECONDS = {"many": 70, "one": 30, "module": 40, "jax": 60, "rule": 90}


class Outcome(NamedTuple):
    status: str
    seconds: float
    output: str


def run(command: list[str], seconds: float) -> Outcome:
    if seconds < 1:
        return Outcome("FAILED: no time left", 0, "")
    began = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = psutil.Popen([sys.executable, "-u", *command], cwd=ROOT, stdout=output, stderr=subprocess.STDOUT)
        try:
            status = "FAILED" if process.wait(seconds) else "ok"
        except psutil.TimeoutExpired:
            status = "FAILED: out of time"
            for own in [*process.children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    own.kill()
        output.seek(0)
        return Outcome(status, time.monotonic() - began, output.read())


class Report:
    """The table, and beside it a log of all that the stages printed."""

    def __init__(self, path: Path) -> None:
        self.path, self.log, self.failures = path, path.with_name(f"{path.name}.log"), []
        path.parent.mkdir(parents=True, exist_ok=True)
        for file in (self.path, self.log):
            file.write_text("")

    def write(self, text: str) -> None:
        print(text, flush=True)
        with self.path.open("a") as table:
            table.write(text + "\n")

    def add(self, name: str, outcome: Outcome, details: str) -> None:
        self.failures += [name] * (outcome.status != "ok")
        with self.log.open("a") as log:
            log.write(f"===== {name}\n{outcome.output}\n")
        self.write(f"{name:<48}{outcome.status:<22}{outcome.seconds:4.0f} s  {details}")


def check(report: Report, rehearse: bool, began: float) -> None:
    slack = 10 if rehearse else 1  # The pretend GPU runs each kernel through Python.

    def test(name: str, files: list[str], marks: str) -> None:
        command = ["-m", "pytest", "-q", "--slow", "-p", "no:cacheprovider", "-m", f"cuda and {marks}", *files]
        command += ["-p", "tests.gpu.pretend_gpu"] * rehearse
        outcome = run(command, began + slack * TEST_SECONDS - time.monotonic())
        if outcome.status == "ok" and " passed" not in outcome.output:
            outcome = outcome._replace(status="ok" if rehearse else "FAILED: all skipped")
        report.add(name, outcome, outcome.output.strip().rpartition("\n")[2])

    with ThreadPoolExecutor(max(2, torch.get_num_threads() // 2)) as pool:
        groups = TESTS | (REHEARSED_TESTS if rehearse else {})
        for future in [pool.submit(test, name, *group) for name, group in groups.items()]:
            future.result()
    for name, seconds in BENCHMARK_SECONDS.items():
        left = began + slack * TOTAL_SECONDS - time.monotonic()
        outcome = run(["scripts/benchmarks/gpu.py", name, *["--rehearse"] * rehearse], min(slack * seconds, left))
        report.add(f"benchmark: {name}", outcome, "\n" + outcome.output[-3000:])


def main() -> None:
    parser = argparse.ArgumentParser("scripts/gpu-check")
    parser.add_argument("--out", type=Path, default=ROOT / "runs" / "gpu-check.txt", help="the table's file")
    parser.add_argument("--rehearse", action="store_true", help="on a pretend GPU, with tiny sizes")
    parser.add_argument("--used-seconds", type=float, default=0, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    began, report = time.monotonic() - arguments.used_seconds, Report(arguments.out)
    os.environ.pop("TRITON_INTERPRET", None)
    if arguments.rehearse:
        report.write("A rehearsal on a pretend GPU. No CUDA code runs, and the times mean nothing.")
    else:
        report.write(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, with torch {torch.__version__}")
    check(report, arguments.rehearse, began)
    if report.failures:
        report.write(f"FAILED: {'; '.join(report.failures)}. See {report.log}.")
        sys.exit(1)
    report.write(f"Passed in {time.monotonic() - began:.0f} s.")
    if not arguments.rehearse:
        report.write("If triton was the faster, set TRITON_PASSED_GPU_CHECK in fa_torch/training/engines/select.py.")


if __name__ == "__main__":
    main()
