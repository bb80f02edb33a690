"""Kernels and their cache: whatever state that is in, a kernel runs the code that was imported."""

import importlib
import os
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pytest

from corpus_cli.core.errors import CorpusError
from corpus_cli.stages.kernels import preload

PARTS = """
from corpus_cli.stages.kernels import helper
FACTOR = 3

@helper
def step(value):
    return value + 1
"""
KERNELS = """
import numpy as np
import trial_parts
from trial_parts import step
from corpus_cli.stages.kernels import U8, kernel, load8, read_at, store8, unsigned

@kernel
def pick(values: U8, i: int) -> int:
    return step(values[unsigned(i)]) * trial_parts.FACTOR

@kernel
def move(values: U8, source: int, target: int) -> None:
    store8(values, target, load8(values, source))

@kernel
def copy(descriptor: int, values: U8, stop: int):
    return read_at(descriptor, values[2:stop], 1)

@kernel
def hashed(value: int):
    return hash(("a", value)), np.zeros(value).sum()
"""
VALUES = np.arange(10, dtype=np.uint8)


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """A function that imports the kernels anew, as another process would."""
    (tmp_path / "trial_parts.py").write_text(PARTS)
    (tmp_path / "trial_kernels.py").write_text(KERNELS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CORPUS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name in ("trial_parts", "trial_kernels"):
            sys.modules.pop(name, None)

    yield lambda: forget() or importlib.import_module("trial_kernels")
    forget()


def run_python(script, folder, **variables):
    path = os.pathsep.join([str(folder), str(Path(__file__).parents[1])])
    subprocess.run([sys.executable, "-c", script], env=os.environ | variables | {"PYTHONPATH": path}, check=True)


def picked(kernels):
    """The kernel's answer, and whether it had to be compiled."""
    return kernels.pick(VALUES, 4), bool(kernels.pick.dispatcher().stats.cache_misses)


def test_a_kernel_is_compiled_once_and_writes_only_to_the_users_cache(imported, tmp_path):
    assert [picked(imported()), picked(imported())] == [(15, True), (15, False)]
    assert {path.name for path in tmp_path.iterdir()} == {"cache", "trial_parts.py", "trial_kernels.py"}


@pytest.mark.parametrize(("old", "new", "answer"), [("value + 1", "value + 2", 18), ("= 3", "= 4", 20)])
def test_an_upgrade_of_another_file_during_a_run_poisons_no_cache(imported, tmp_path, old, new, answer):
    running = imported()
    (tmp_path / "trial_parts.py").write_text(PARTS.replace(old, new))
    assert picked(running) == (15, True)
    assert picked(imported()) == (answer, True)


@pytest.mark.parametrize("fault", ["empty", "cut", "flipped"])
def test_damaged_code_is_compiled_again_and_mended(imported, tmp_path, fault):
    picked(imported())
    [path] = tmp_path.glob("cache/kernels/*/*")
    data = bytearray(path.read_bytes())
    data[len(data) // 10] ^= fault == "flipped"
    path.write_bytes(data[: {"empty": 0, "cut": -100, "flipped": None}[fault]])
    assert [picked(imported()), picked(imported())] == [(15, True), (15, False)]


@pytest.mark.parametrize("fault", ["no home", "no folder", "full"])
def test_a_kernel_runs_without_a_cache(imported, tmp_path, monkeypatch, fault):
    kernels, limits = imported(), resource.getrlimit(resource.RLIMIT_FSIZE)
    if fault == "no home":
        for name in ("CORPUS_CACHE", "XDG_CACHE_HOME", "HOME"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    elif fault == "no folder":
        (tmp_path / "cache").touch()  # Permissions would not stop root.
    else:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        assert picked(kernels) == (15, True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.glob("cache/kernels/*/*"))


def test_threads_may_race_to_compile(imported):
    kernels = imported()
    with ThreadPoolExecutor(4) as pool:
        kinds = [np.uint8, np.uint8, np.uint32, np.uint32]
        assert list(pool.map(lambda kind: kernels.pick(VALUES.astype(kind), 4), kinds)) == [15] * 4
    assert picked(imported()) == (15, False)


def test_a_preloaded_kernel_needs_nothing_more_when_it_is_called(imported):
    preload((kernels := imported()).pick)
    kernels.pick.dispatcher().disable_compile()
    assert kernels.pick(VALUES, 4) == 15


def test_a_kernel_reads_no_more_of_a_file_than_its_array_holds(imported, tmp_path):
    values = np.zeros(10, np.uint8)
    with (tmp_path / "file").open("w+b", buffering=0) as file:
        file.write(b"abcdefghijklmnop")
        assert imported().copy(file.fileno(), values[:5], 1000)
    assert values.tobytes() == b"\0\0bcd\0\0\0\0\0"


def test_with_bounds_checks_a_bad_index_raises_though_unchecked_code_is_cached(imported, tmp_path):
    script = """
import numpy as np, pytest, trial_kernels as k
values = np.zeros(10, np.uint8)
k.move(values, 2, 2)
for function, *indices in [(k.pick, 10), (k.pick, -1), (k.move, 3, 0), (k.move, 0, 3), (k.move, -1, 0)]:
    pytest.raises(IndexError, function, values, *indices)
"""
    picked(imported())
    run_python(script, tmp_path, NUMBA_BOUNDSCHECK="1")


def test_another_process_loads_only_as_much_of_numba_as_a_cached_kernel_needs(imported, tmp_path):
    script = """
import sys, numpy as np, trial_kernels as k
assert k.pick(np.arange(10, dtype=np.uint8), 4) == 15 and "numba.np.linalg" not in sys.modules
assert k.hashed(7) == (hash(("a", 7)), 0) and not k.hashed.dispatcher().stats.cache_misses
"""
    picked(kernels := imported())
    kernels.hashed(7)  # It links to a secret that only numba's compiler provides.
    run_python(script, tmp_path)


def test_kernels_refuse_to_run_as_plain_python(imported, monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    with pytest.raises(CorpusError, match="NUMBA_DISABLE_JIT"):
        picked(imported())
