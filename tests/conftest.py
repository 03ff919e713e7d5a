import collections
import gc
import importlib.util
import os
import tempfile

import pytest

# Set before anything loads libtpu, so that nothing asks a cloud metadata server about the machine.
OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "PJRT_DEVICE": "CPU",
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
}


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the wide sweeps")
    parser.addoption(
        "--device",
        choices=["cpu", "xla", "cuda", "tpu"],
        help="run the tests that take a device on this one alone, with the machine's own accelerator settings",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: the wider draws of a sweep, run only with --slow")
    if config.getoption("--device") not in ("xla", "tpu"):
        for name, value in OFFLINE.items():
            os.environ.setdefault(name, value)
    # No run may be helped or misled by what an earlier one cached.
    caches = tempfile.TemporaryDirectory(prefix="torch-pallas-tests-")
    config.add_cleanup(caches.cleanup)
    os.environ["TORCH_PALLAS_CACHE_DIR"] = os.path.join(caches.name, "kernels")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(caches.name, "inductor")
    os.environ["TORCH_PALLAS_VERIFY"] = "1"  # checks the record after each pass
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    importlib.import_module("torch").manual_seed(0)  # for tensors that are made when tests are collected
    if importlib.util.find_spec("torch_xla"):
        # torch's autograd engine counts the devices at its first backward, and never again.
        importlib.import_module("torch_xla").device()


def pytest_collection_finish():
    # Tracing makes millions of objects, and by default each few hundred start a search of the whole heap.
    gc.freeze()
    gc.set_threshold(100_000, 20, 100)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        slow = [item for item in items if item.get_closest_marker("slow")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
        for item in items:  # xdist passes on a test's properties, but not what was deselected
            item.user_properties.append(("slow cases left out", len(slow)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    stand_ins = importlib.import_module("judges").stand_ins
    stand_ins.clear()
    try:
        return (yield)
    finally:
        item.user_properties += [("in place of libtpu", judge) for judge in stand_ins]


def pytest_terminal_summary(terminalreporter):
    reports, reason = terminalreporter.stats, importlib.import_module("judges").REASON
    counts = (
        dict(report.user_properties).get("slow cases left out", 0) for report in reports.get("passed", ())
    )
    if slow := max(counts, default=0):
        terminalreporter.write_line(f"{slow} slow cases were deselected. --slow runs them too.")
    skipped = sum(reason in str(report.longrepr) for report in reports.get("skipped", ()))
    passed = collections.Counter(
        dict(report.user_properties).get("in place of libtpu") for report in reports.get("passed", ())
    )
    if skipped or passed["layout passes"] or passed["no judge"]:
        terminalreporter.write_line(
            f"libtpu is not installed: {skipped} tests were skipped for that, {passed['layout passes']} passed "
            f"with Mosaic's layout passes in its place, and {passed['no judge']} with no judge of their payloads. "
            "TORCH_PALLAS_REQUIRE_LIBTPU=1 makes them all fail.",
            yellow=True,
        )


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames and not any(
        "device" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")
    ):
        installed = ["cpu", "xla"] if importlib.util.find_spec("torch_xla") else ["cpu"]
        chosen = metafunc.config.getoption("--device")
        metafunc.parametrize("device", [chosen] if chosen else installed, indirect=True)


@pytest.fixture(autouse=True)
def seeded():
    """A test gets the same random tensors whichever tests ran before it."""
    importlib.import_module("torch").manual_seed(0)


@pytest.fixture
def device(request):
    """The name of a device that is ready for tensors: cpu and, where torch_xla is installed, xla."""
    package = {"xla": "torch_xla", "tpu": "torch_tpu"}.get(request.param)
    if package:
        importlib.import_module(package)
    return request.param


@pytest.fixture
def libtpu():
    importlib.import_module("judges").require_libtpu()


@pytest.fixture
def xla():
    return pytest.importorskip("torch_xla")


@pytest.fixture
def compiled():
    """`compiled(function, device, ...)` is `torch.compile` with fullgraph and the device's usual back end."""
    import torch

    def compile_for(function, device="cpu", **options):
        backend = {"xla": "openxla", "cuda": "inductor", "tpu": "tpu"}.get(device, "aot_eager")
        return torch.compile(function, **{"fullgraph": True, "backend": backend, **options})

    torch.compiler.reset()
    return compile_for
