"""Whatever becomes of Numba's cache, a kernel runs, and runs its present source."""

import errno
import importlib.util
import os
import subprocess
import sys

import pytest
from numba.core.caching import IndexDataCacheFile

from scorebeam import jit

SOURCE = """
from scorebeam.jit import compiled

@compiled
def add(x):
    return x + {}
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Gives the kernel's result and whether it came from the cache, as in a new process."""
    monkeypatch.setattr("numba.config.CACHE_DIR", "")

    def run(addend=1):
        (path := tmp_path / "kernel.py").write_text(SOURCE.format(addend))
        jit._stamp.cache_clear()
        jit._digest.cache_clear()
        module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("k", path))
        monkeypatch.setitem(sys.modules, "k", module)
        exec(compile(path.read_text(), path, "exec"), vars(module))
        return module.add(10), bool(module.add.stats.cache_hits)

    return run


def test_the_cache_follows_the_sources_content_and_not_its_time(run):
    assert [run(), run(), run(2)] == [(11, False), (11, True), (12, False)]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:200] + bytes(len(b) - 300) + b[-100:]],
    ids=["emptied", "truncated", "zeroed"],
)
def test_a_damaged_file_is_replaced(run, tmp_path, suffix, damage):
    run()
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(damage(file.read_bytes()))
    assert [run(), run()] == [(11, False), (11, True)]


@pytest.mark.parametrize("step", ["_save_index", "_save_data"])
def test_a_full_disk_neither_fails_nor_leaves_old_code_in_use(run, monkeypatch, step):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run(1)
    monkeypatch.setattr(IndexDataCacheFile, step, full)
    assert [run(2), run(2)] == [(12, False), (12, False)]


def test_a_fresh_process_runs_cached_code_without_the_compiler(tmp_path):
    (tmp_path / "kernel.py").write_text("import numpy as np" + SOURCE.format("np.ones(2)[0]"))
    script = "import sys, kernel; print(kernel.add(1), 'numba.np.linalg' in sys.modules)"
    command = [sys.executable, "-c", script]
    runs = [subprocess.check_output(command, cwd=tmp_path, text=True) for _ in range(2)]
    assert runs == ["2.0 True\n", "2.0 False\n"]
