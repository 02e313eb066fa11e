"""What the benchmarks share: timing, and one way to print a comparison."""

import platform
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import fa_torch


def timed(work: Callable[[], Any], repeats: int = 1) -> tuple[float, Any]:
    """The least of the times, and the last result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return min(times), result


def study(config: dict[str, Any], frame: Any = None) -> dict[str, Any]:
    """Train from a config to a finished run folder, without the report. Returns the summary."""
    with tempfile.TemporaryDirectory() as folder:
        return fa_torch.train({"report": False, "device": "cpu", **config}, out=folder, data=frame).summary


def show(name: str, seconds: float, quality: str = "", ours: float | None = None, target: float | None = None) -> None:
    """One line. A peer's line gives its time as a multiple of ours."""
    ratio = f"{seconds / ours:7.1f}x" if ours else " " * 8
    print(f"  {name:<46}{seconds:9.3f} s {ratio} {f'(target {target:g}x)' if target else '':<14} {quality}", flush=True)


def main(cases: dict[str, Callable[[], None]]) -> None:
    """Run the cases named on the command line, or all of them."""
    if unknown := set(sys.argv[1:]) - cases.keys():
        sys.exit(f"No such case: {', '.join(unknown)}. Choose from {', '.join(cases)}.")
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    processor = names[0].partition(": ")[2] if names else platform.machine()
    print(f"{processor}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    for name in sys.argv[1:] or cases:
        print(f"\n{name}: {cases[name].__doc__}", flush=True)
        cases[name]()
