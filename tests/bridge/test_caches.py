import errno
import gc
import os
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from corpus.processes import run_python
from corpus.small import apply

import torch_pallas as tp
from torch_pallas import executor
from torch_pallas.bridge import planning
from torch_pallas.bridge.calls import calling
from torch_pallas.caches import disk
from torch_pallas.caches.memory import Memo
from torch_pallas.native import NATIVE


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_PALLAS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def builds(monkeypatch):
    """Grows each time that the code around a kernel has to be built, and not loaded."""
    built, run_program = [], executor.run_program
    monkeypatch.setattr(executor, "run_program", lambda *a, **k: built.append(1) or run_program(*a, **k))
    return built


def fresh_call(scale=2.0, table=(0, 0, 0, 0), device="cpu"):
    """A new kernel has nothing in memory, so only the disk can help it."""
    kernel = tp.kernel(lambda x: apply(lambda v: v * scale, x) + np.array(table, np.float32))
    return kernel(torch.ones(4, device=device)).tolist()


def test_the_disk_serves_the_same_content_and_no_other(folder, builds, device):
    assert fresh_call(device=device) == fresh_call(device=device) == [2] * 4
    assert len(builds) == 1
    assert fresh_call(scale=2.0000002, device=device)[0] > 2
    assert fresh_call(table=(0, 0, 0, 1), device=device) == [2, 2, 2, 3]


@pytest.mark.parametrize("damage", ["truncated", "flipped", "empty", "swapped"])
def test_a_damaged_file_is_a_miss(folder, builds, damage):
    fresh_call(scale=3.0)
    others = set(folder.iterdir())
    fresh_call()
    for path, other in zip(set(folder.iterdir()) - others, others, strict=True):
        data = path.read_bytes()
        changed = {
            "truncated": data[:-9],
            "flipped": data[:99] + bytes([data[99] ^ 1]) + data[100:],
            "empty": b"",
        }
        path.write_bytes(changed.get(damage, other.read_bytes()))
    assert fresh_call() == fresh_call() == [2] * 4
    assert len(builds) == 3


@pytest.mark.parametrize("failing, code", [("tempfile.mkstemp", errno.EROFS), ("os.replace", errno.ENOSPC)])
def test_a_read_only_or_full_disk_is_a_miss_and_leaves_nothing(folder, monkeypatch, failing, code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(failing, fail)
    assert fresh_call() == [2] * 4
    assert not list(folder.iterdir())


def test_the_disk_cache_keeps_to_its_limit_and_to_its_own_files(folder, monkeypatch):
    monkeypatch.setenv("TORCH_PALLAS_CACHE_MB", "0.1")
    folder.mkdir()
    (folder / "notes.txt").write_text("kept")
    for number in range(100):
        disk.write(str(number), bytes([number]) * 4000)
        assert sum(path.stat().st_size for path in folder.iterdir()) <= 0.1 * 2**20
    assert disk.read("99") == bytes([99]) * 4000 and disk.read("0") is None
    assert (folder / "notes.txt").read_text() == "kept"


def test_a_second_process_runs_what_the_first_compiled(folder):
    script = """
        import logging, sys, jax.numpy as jnp, torch, torch_pallas as tp
        logging.getLogger("torch_pallas").addHandler(logging.StreamHandler(sys.stdout))
        logging.getLogger("torch_pallas").setLevel("DEBUG")
        print(tp.kernel(jnp.linalg.cholesky)(4 * torch.eye(3)).sum().item())
    """
    first, second = run_python(script), run_python(script)
    assert "from the disk cache" in second and "from the disk cache" not in first
    assert first.split()[-1] == second.split()[-1] == "6.0"


def test_evicted_plans_and_dropped_kernels_are_freed(monkeypatch):
    monkeypatch.setattr(planning, "_PLANS", Memo(2))
    monkeypatch.setattr(calling, "CAPACITY", 2)
    calling._WARM.clear()
    definitions = []
    for _ in range(5):
        kernel = tp.kernel(lambda x: x + 1)
        kernel(torch.ones(2))
        definitions.append(weakref.ref(kernel.definition))
    gc.collect()
    assert [ref() is not None for ref in definitions] == [False] * 3 + [True] * 2


def test_jax_keeps_no_executable_of_ours():
    kernel, client = tp.kernel(lambda x: x + 1), jax.devices("cpu")[0].client
    gc.collect()
    before = len(client.live_executables())
    for size in (71, 72, 73):
        kernel(torch.ones(size))
    gc.collect()
    assert len(client.live_executables()) <= before


def test_a_static_that_keeps_changing_gets_one_warning_that_names_it():
    kernel = tp.kernel(lambda x, eps, step: x * step)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(24):
            kernel(torch.ones(2, device="meta"), 1e-6, step=step)
    (warning,) = caught
    assert warning.category is tp.KernelWarning and "`step`" in str(warning.message)


@pytest.mark.skipif(NATIVE is None, reason="csrc was not built")
def test_the_native_path_takes_warm_calls_and_keeps_no_tensor(monkeypatch):
    kernel, x = tp.kernel(lambda pair, scale: apply(jnp.add, *pair["xs"]) * scale), torch.ones(4)
    kernel({"xs": [x, x]}, scale=0.5)
    monkeypatch.setattr(calling, "split", lambda *args: pytest.fail("left the native path"))
    y = kernel({"xs": [x, x]}, scale=0.5)
    assert y.tolist() == [1] * 4
    dropped = weakref.ref(x), weakref.ref(y)
    del x, y
    gc.collect()
    assert [ref() for ref in dropped] == [None, None]


def test_the_python_path_passes_the_same_tests():
    script = """
        import sys, pytest, torch_pallas.native
        assert torch_pallas.native.NATIVE is None
        sys.exit(pytest.main(["-q", sys.argv[1], "--device", "cpu", "-k", "not compiled and not dtype and not xla"]))
    """
    tests = os.path.join(os.path.dirname(__file__), "test_calling.py")
    assert " passed" in run_python(script, tests, TORCH_PALLAS_NATIVE=0)
