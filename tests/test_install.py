"""A built wheel runs the main job away from the checkout, from a folder that it cannot write to."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_a_wheel_runs_the_main_job_from_a_read_only_place(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("fa_torch", "configs"):
        shutil.copytree(ROOT / folder, source / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    build = f"from setuptools.build_meta import build_wheel; build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    assert all((site / "fa_torch" / name).is_file() for name in ("py.typed", "config.schema.json"))
    for package in site.rglob("__init__.py"):  # Permissions do not bind root, but a file in the cache's place does.
        package.with_name("__pycache__").touch()
    environment = os.environ | {"PYTHONPATH": str(site), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    environment.pop("NUMBA_CACHE_DIR", None)
    for arguments in (["examples"], ["train", "configs/wdbc_mlp.yaml", "--out", "run"]):
        subprocess.run([sys.executable, "-m", "fa_torch", *arguments], cwd=tmp_path, env=environment, check=True)
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["best"]["metrics"]["test_accuracy"] > 0.9
    assert (tmp_path / "configs" / "custom" / "gated.py").is_file()
    assert sys.platform != "linux" or list((tmp_path / "cache").rglob("kernel.run*.nbi"))
