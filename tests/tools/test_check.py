"""`torch-pallas check`, as a user runs it."""

import os
import select
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from corpus.kernels import CASES, ON_EVERY_CHIP
from judges import (
    needs_passes,
    require_judge,
    require_libtpu,
)
from tools.forked import Running, command

from torch_pallas import cli
from torch_pallas._private import offline

HEADER = """
import os, time
import jax, jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
import torch_pallas as tp
from corpus.small import apply
from torch_pallas.backends import tpu

def scale(x, by=2.0):
    return apply(lambda x: x * by, x)
"""
TILE = "f32[8,128]"


@pytest.fixture
def check(tmp_path):
    """Write `source` to k.py, and check its function `name`."""

    def run(name, *words, source=""):
        (tmp_path / "k.py").write_text(HEADER + textwrap.dedent(source))
        return command("check", f"k.py:{name}", *words, folder=tmp_path)

    return run


def check_case(case, folder, *words):
    shapes = [f"{tensor.dtype}{list(tensor.shape)}" for tensor in case.inputs()]
    return command("check", f"corpus.kernels:{case.name}", *shapes, *words, "--json", folder=folder)


def test_a_repaired_kernel_passes_on_a_tpu_and_a_gpu(tmp_path):
    require_judge()
    case = next(case for case in CASES if case.name == "vector_with_t128_blocks")
    done = check_case(case, tmp_path, "--target", "v3", "SM_80")
    assert done.status == 0 and done.json["ok"], done.out
    assert list(done.rows) == ["v3", "sm80"]
    assert all(row["judge"] and row["values_match"] for row in done.rows.values())
    assert done.rows["v3"]["repairs"][0]["file"].endswith("kernels.py")
    require_libtpu()
    assert done.rows["v3"]["on_chip_bytes"] > 0 and done.rows["v3"]["temp_bytes"] is not None


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if case.name in ON_EVERY_CHIP], ids=lambda c: c.name)
def test_the_basic_kernels_pass_on_every_target_of_their_families(case, tmp_path):
    require_judge()
    done = check_case(case, tmp_path, "--target", *case.families, *["--backward"] * case.grad)
    assert done.status == 0, done.out


def test_the_table_in_a_log_has_no_escapes(check):
    done = check("scale", "--target", "cpu", TILE, "by=3", "--backward")
    assert done.status == 0
    assert "cpu backward  yes       yes" in done.out and "1 of 1 target passed" in done.out
    assert "[2/2] cpu backward: ok" in done.err
    assert not {"\x1b", "\r"} & set(done.out + done.err)


def test_a_terminal_gets_a_progress_line(tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    (tmp_path / "k.py").write_text(HEADER)
    ours, theirs = os.openpty()
    os.set_blocking(ours, False)
    words = ["check", "k.py:scale", TILE, "-t", "cpu"]
    running, drawn = Running(cli.main, words, folder=tmp_path, terminal=os.ttyname(theirs)), b""
    with open(ours, "rb", buffering=0) as terminal, open(theirs):
        while running.process.is_alive():
            running.process.join(0.1)
            drawn += terminal.read() or b""
    assert running.wait().status == 0
    assert b"simulating cpu" in drawn and drawn.endswith(b"\x1b[K\r")


def test_json_is_alone_on_stdout_and_siblings_import(check, tmp_path):
    (tmp_path / "sibling.py").write_text("FACTOR = 3")
    source = """
        from sibling import FACTOR
        print("from Python")
        os.write(1, b"from C")

        @tp.kernel
        def noisy(x, *, weights):
            print("while tracing")
            return scale(x, FACTOR) * weights["w"]
    """
    done = check("noisy", TILE, "weights={'w': f32[128]=1..2}", "-t", "cpu", "--json", source=source)
    assert done.status == 0 and "from Python" in done.err
    assert done.json["inputs"][1] == {"name": "weights['w']", "type": "f32[128]", "values": "1..2"}


def test_a_file_in_a_package_can_import_relatively(tmp_path):
    package = tmp_path / "src" / "model"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "base.py").write_text(HEADER)
    (package / "ops.py").write_text("from .base import scale, tp\nonly = tp.kernel(scale)")
    assert command("check", "src/model/ops.py", TILE, "-t", "cpu", folder=tmp_path).status == 0


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["missing.py:f", TILE], "There is no file missing.py"),
        (["no_such_module:f", TILE], "No module named 'no_such_module'"),
        (["k.py:scales", TILE], "Try k.py:scale"),
        (["k.py:os", TILE], "is a module"),
        (["broken.py:f", TILE], "broken.py:1"),
        (["exits.py:f", TILE], "__main__"),
        (["aborts.py:f", TILE], "Importing aborts.py:f aborted"),
        (["k.py:scale"], "missing a required argument: 'x'"),
        (["k.py:scale", TILE, "bye=2"], "unexpected keyword argument 'bye'"),
        (["k.py:scale", "f33[8]"], "no dtype called 'f33'"),
        (["k.py:scale", "8,128"], "None of 8,128 is a tensor"),
        (["k.py:scale", TILE, "--target", "v9"], "no target called 'v9'"),
        (["k.py:scale", TILE, "--timeout", "0"], "not a number of seconds"),
        (["k.py:scale", TILE, "--fast"], "--fast"),
    ],
)
def test_a_wrong_call_exits_with_2(words, said, tmp_path):
    sources = {
        "k": HEADER,
        "broken": "def (",
        "exits": "raise SystemExit(0)",
        "aborts": "import os; os.abort()",
    }
    for name, source in sources.items():
        (tmp_path / f"{name}.py").write_text(source)
    done = command("check", *words, "--json", folder=tmp_path)
    assert done.status == 2 and said in done.err and "Traceback" not in done.err
    assert said in done.json["error"]


def test_a_mistake_fails_every_row_and_is_told_once(check):
    source = "def wrong(x): return apply(lambda x: x + x.sum(1), x)"
    done = check("wrong", TILE, "-t", "cpu,sm80", source=source)
    assert done.status == 1 and done.out.count("keepdims=True") == 1
    assert "cpu, sm80 failed" in done.out


def test_a_target_that_aborts_raises_or_differs_fails_its_own_row(check):
    source = """
        from torch_pallas.backends.family import Report
        real = tpu.simulate

        def compile(module, target):
            if target.name == "v3":
                os.write(2, b"Check failed: layout")
                os.abort()
            if target.name == "v5p":
                raise RuntimeError("unforeseen")
            return Report(target.name)

        def simulate(program, target):
            if target.name == "v4":
                os._exit(7)
            return lambda x: [x * (2 if target.name == "v6e" else 3)]

        tpu.compile, tpu.simulate, tpu.unavailable = compile, simulate, lambda target: None
    """
    done = check("scale", TILE, "-t", "v3", "v4", "v5p", "v5e", "v6e", "--json", source=source)
    assert done.status == 1
    facts = {name: (row["ok"], row["compiles"], row["values_match"]) for name, row in done.rows.items()}
    assert facts == {
        "v3": (False, False, None),
        "v4": (False, True, None),
        "v5p": (False, False, None),
        "v5e": (False, True, False),
        "v6e": (True, True, True),
    }
    for name, said in {
        "v3": "Check failed",
        "v4": "status 7",
        "v5p": "unforeseen",
        "v5e": "worst element",
    }.items():
        assert said in done.rows[name]["error"]


def test_a_killed_process_has_not_refused_anything(check):
    source = """
        def compile(module, target):
            if target.name == "v4":
                os.kill(os.getpid(), 9)
            raise tp.CompilerStoppedError("killed")

        tpu.compile, tpu.unavailable = compile, lambda target: None
    """
    done = check("scale", TILE, "-t", "v4", "v5e", "--compile-only", "--json", source=source)
    assert done.status == 1 and [row["compiles"] for row in done.rows.values()] == [None, None]
    assert all("killed" in row["error"] for row in done.rows.values())


def test_a_compiler_that_hangs_fails_its_own_row(check):
    source = "tpu.lower = lambda *args: time.sleep(1000)"
    done = check(
        "scale", TILE, "-t", "v4", "cpu", "--compile-only", "--timeout", "8", "--json", source=source
    )
    assert "gave no answer in 8 s" in done.rows["v4"]["error"]
    assert done.status == 1 and done.rows["cpu"]["ok"]


def test_a_target_with_no_judge_fails_only_when_named(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_PALLAS_REQUIRE_LIBTPU", "1")
    done = Running(check_without_compilers, ["--json"], folder=tmp_path).wait()
    assert done.status == 0 and list(done.rows) == ["cpu"] and "v5e" in done.json["skipped"]
    done = Running(check_without_compilers, ["-t", "v5e", "--json"], folder=tmp_path).wait()
    row = done.rows["v5e"]
    assert done.status == 1 and "was only lowered" in row["error"] and "pip install libtpu" in row["error"]
    assert (row["compiles"], row["judge"], row["values_match"]) == (None, None, True)


@needs_passes
def test_the_layout_passes_are_named_and_are_not_called_a_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_PALLAS_REQUIRE_LIBTPU", "0")
    done = Running(check_without_compilers, ["-t", "v5e", "--json"], folder=tmp_path).wait()
    row = done.rows["v5e"]
    assert done.status == 0 and (row["compiles"], row["judge"]) == (None, "layout passes")
    text = Running(check_without_compilers, ["-t", "v5e"], folder=tmp_path).wait().out
    assert "Not compiled for v5e" in text and "VMEM" in text and "passed, v5e without libtpu" in text


def check_without_compilers(words):
    sys.modules.update(libtpu=None, triton=None)
    return cli.main(["check", "torch_pallas.cli.doctor:trial", TILE, *words])


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_process_behind(sent, tmp_path):
    os.mkfifo(tmp_path / "alive")
    (tmp_path / "k.py").write_text("import time\nheld = open('alive', 'w')\ntime.sleep(1000)")
    running = Running(interruptible, ["check", "k.py:f", TILE], folder=tmp_path)
    with open(tmp_path / "alive") as alive:
        os.kill(running.process.pid, sent)
        done = running.wait()
        # A pipe that nothing was written to becomes readable when its last writer ends.
        assert select.select([alive], [], [], 60)[0]
    assert done.status == {signal.SIGINT: 130, signal.SIGTERM: -sent}[sent] and "Traceback" not in done.err


def interruptible(words):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return cli.main(words)


def test_a_wrong_backward_fails_the_backward_row(check):
    source = """
        doubled = tp.kernel(scale)
        doubled.backward(lambda grad, out, x: 3 * grad)
    """
    done = check("doubled", TILE, "-t", "cpu", "--backward", "--json", source=source)
    row = done.rows["cpu"]
    assert done.status == 1 and row["values_match"] and not row["ok"]
    assert row["backward"]["values_match"] is False and "`x`" in row["backward"]["error"]


@pytest.mark.parametrize("dtype", ["f32", "i32"])
def test_results_from_unwritten_memory_fail(check, dtype):
    source = """
        def total(x):
            def body(x, out):
                out[0, :] = x[0, :]
                out[1, :] += x[1, :]
            return pl.pallas_call(body, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)
    """
    done = check("total", f"{dtype}[2,128]", "-t", "cpu", source=source)
    assert done.status == 1 and "128 of 256 elements, from (1, 0) on" in done.out
    assert ("The values of `x` were random" in done.out) == (dtype == "i32")
    assert check("total", f"{dtype}[2,128]", "-t", "cpu", "--allow-unwritten", source=source).status == 0


def test_inputs_are_chosen_inside_the_kernels_domain(check):
    source = "def log(x): return apply(jnp.log, x)"
    assert check("log", TILE, "-t", "cpu", "--json", source=source).json["inputs"][0]["values"] == "0.1..0.9"
    done = check("log", f"{TILE}=-2..-1", "-t", "cpu", source=source)
    assert done.status == 1 and "nothing to compare" in done.out


def test_shapes_too_large_to_simulate_can_still_be_compiled(check):
    words = ["f32[1000000,1000000]", "-t", "cpu"]
    done = check("scale", *words)
    assert done.status == 1 and "too much to simulate" in done.out and "--compile-only" in done.out
    assert check("scale", *words, "--compile-only").status == 0


def test_random_indices_are_in_range_and_given_ones_are_checked(tmp_path):
    words = ["check", "corpus.kernels:scalar_prefetch_lookup", "pages=f32[6,8,128]", "-t", "cpu", "--json"]
    done = command(*words, "ids=i32[10]", folder=tmp_path)
    assert done.status == 0 and done.json["inputs"][1]["values"] == "0..5"
    done = command(*words, "ids=i32[3]=0,6,1", folder=tmp_path)
    assert done.status == 1 and "`page`" in done.rows["cpu"]["error"]


def test_the_environment_is_offline_before_torch_is_imported(tmp_path):
    """Python runs sitecustomize first, and this one stops the process as it is about to import torch or JAX."""
    (tmp_path / "sitecustomize.py").write_text(
        textwrap.dedent("""
        import os, sys

        def watch(event, args):
            if event == "import" and args[0] in ("torch", "jax"):
                print(os.environ.get("TPU_SKIP_MDS_QUERY"), os.environ.get("PJRT_DEVICE"), flush=True)
                os._exit(0)

        sys.addaudithook(watch)
        """)
    )
    for script in ("torch-pallas", "train.py"):
        (tmp_path / script).write_text("from torch_pallas.cli import main")
    environment = {name: value for name, value in os.environ.items() if name not in offline.ENVIRONMENT}
    environment["PYTHONPATH"] = os.pathsep.join([str(tmp_path), str(Path(cli.__file__).parents[2])])

    def seen(*words):
        return subprocess.check_output(
            [sys.executable, *words], cwd=tmp_path, env=environment, text=True
        ).strip()

    assert seen("-m", "torch_pallas", "doctor", "--json") == seen("torch-pallas", "doctor") == "1 CPU"
    assert seen("train.py") == seen("-m", "train", "torch_pallas") == "None None"
