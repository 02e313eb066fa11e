import os
import subprocess
import sys
import threading

import numba
import pytest
from filelock import FileLock
from numba.core import caching

from fa_torch.jit.decorators import jit_kernel


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    """Makes the same kernel anew, as another process would, with its cache under tmp_path."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))

    def make():
        def double(x):
            return 2 * x

        return jit_kernel(double)

    return make


def test_a_kernel_is_compiled_once(fresh):
    first, second = fresh(), fresh()
    assert first(2) == second(2) == 4 and not first.stats.cache_hits and second.stats.cache_hits


def test_the_index_is_read_and_written_under_a_lock(fresh, monkeypatch):
    double, read, held = fresh(), caching.IndexDataCacheFile._load_index, []

    def try_lock():
        with pytest.raises(TimeoutError), FileLock(f"{double.stats.cache_path}/numba.lock", timeout=0):
            pass
        held.append(True)

    def watched(file):
        (other := threading.Thread(target=try_lock)).start()
        other.join()
        return read(file)

    monkeypatch.setattr(caching.IndexDataCacheFile, "_load_index", watched)
    assert double(2) == 4 and held == [True, True]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_truncated_cache_file_is_replaced(fresh, tmp_path, suffix):
    fresh()(2)
    [file] = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(file.read_bytes()[:40])
    assert fresh()(2) == (last := fresh())(2) == 4 and last.stats.cache_hits


@pytest.mark.parametrize("step", ["_CacheLocator.ensure_cache_path", "IndexDataCacheFile._open_for_write"])
def test_a_kernel_runs_with_no_writable_folder_or_a_full_disk(fresh, monkeypatch, step):
    def refuse(*_):
        raise OSError("cannot write")

    monkeypatch.setattr(f"numba.core.caching.{step}", refuse)
    assert fresh()(2) == 4


def test_another_processor_has_cache_files_of_its_own(tmp_path):
    (tmp_path / "one.py").write_text("from fa_torch.jit.decorators import jit_kernel\njit_kernel(lambda: 1)()")
    for processor in ({}, {"NUMBA_CPU_NAME": "generic"}):
        environment = os.environ | processor | {"NUMBA_CACHE_DIR": str(tmp_path)}
        subprocess.run([sys.executable, tmp_path / "one.py"], env=environment, check=True)
    assert len(list(tmp_path.rglob("*.nbi"))) == 2
