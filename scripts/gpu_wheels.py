"""The packages that scripts/gpu-check needs: say which are missing, or download those that GPU nodes tend to lack."""

import argparse
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[1]
# A node's image with torch has these as a rule, and most are too large to carry.
USUALLY_PRESENT = {
    *("torch", "numpy", "numba", "scipy", "scikit-learn", "pandas", "pyarrow", "matplotlib", "tensorboard", "pyyaml"),
    *("typer", "rich", "safetensors", "jinja2", "cloudpickle", "filelock", "xxhash", "psutil", "threadpoolctl"),
    *("charset-normalizer", "pytest", "hypothesis"),
}


def needed() -> list[str]:
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return [re.split(r"[^\w.-]", requirement)[0] for requirement in requirements] + ["pytest", "hypothesis"]


def missing() -> list[str]:
    return [name for name in needed() if not any(metadata.distributions(name=name))]


def download(folder: Path, names: list[str], python: str, machine: str) -> None:
    for old in folder.glob("*.whl"):  # Two versions of one package would stop the install.
        old.unlink()
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", f"--dest={folder}"]
    command += [f"--python-version={python}", *(f"--platform={tag}_{machine}" for tag in tags)]
    wanted = {*names, *set(needed()) - USUALLY_PRESENT}
    if status := subprocess.call([*command, f"--constraint={ROOT / 'scripts' / 'pins.txt'}", *sorted(wanted)]):
        sys.exit(status)
    sizes = [wheel.stat().st_size for wheel in folder.glob("*.whl")]
    print(f"{folder} has {len(sizes)} wheels for Python {python} on {machine}, of {sum(sizes) / 1e6:.1f} MB.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("scripts/gpu-check --download", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--missing", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("names", nargs="*", help="further packages that the node lacks")
    parser.add_argument("--python", default="3.12", help="the node's version")
    parser.add_argument("--machine", default="x86_64", help="what `uname -m` prints there")
    arguments = parser.parse_intermixed_args()
    if arguments.missing:
        print(*missing())
    else:
        download(arguments.folder, arguments.names, arguments.python, arguments.machine)
