"""Who judges a payload, what the verdict says, and what becomes of a judge's process."""

import os
import re
import signal
import sys
import textwrap

import jax
import pytest
import torch
from corpus.features import TRITON
from corpus.small import apply
from jax.experimental import pallas as pl
from judges import HAS_PASSES, needs_passes

import torch_pallas as tp
from torch_pallas.backends import tpu
from torch_pallas.backends.tpu import layout_passes
from torch_pallas.backends.worker import Worker

doubled = tp.kernel(lambda x: apply(lambda v: v * 2, x))


@pytest.fixture
def no_libtpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "libtpu", None)
    monkeypatch.delenv("TORCH_PALLAS_REQUIRE_LIBTPU", raising=False)


def test_a_weaker_judge_is_named_and_compile_still_raises(no_libtpu, monkeypatch):
    lowered = tp.lower(doubled, (torch.ones(8, 128),))
    verdict = lowered.judge()
    assert (verdict.judge, verdict.report) == ("layout passes" if HAS_PASSES else None, None)
    assert ("VMEM" if HAS_PASSES else "was only lowered") in str(verdict) and "compiled" not in str(verdict)
    assert tp.lower(doubled, (torch.ones(8, 128),), target="v7x").judge().judge is None
    with pytest.raises(tp.MissingPackageError, match="pip install libtpu"):
        lowered.compile()
    monkeypatch.setenv("TORCH_PALLAS_REQUIRE_LIBTPU", "1")
    with pytest.raises(tp.MissingPackageError, match="pip install libtpu"):
        lowered.judge()


def test_a_compiler_is_the_first_choice():
    verdict = tp.lower(doubled, (torch.ones(8, 128),), target="cpu").judge()
    assert str(verdict) == "cpu: compiled by XLA." and verdict.report.output_bytes == 4096


@needs_passes
@pytest.mark.parametrize(("shape", "registers"), [((8, 128), 1), ((32, 256), 8)])
def test_a_laid_out_module_has_one_operation_for_each_register(shape, registers):
    lowered = tp.lower(doubled, (torch.ones(shape),))
    text = layout_passes.lay_out(lowered.payloads[0], lowered.target)
    assert len(re.findall(r"arith\.mulf.*vector<8x128xf32>", text)) == registers


@needs_passes
def test_the_passes_refuse_what_a_repair_mends(no_libtpu):
    kernel = tp.kernel(lambda x: apply(lambda v: v.reshape(20, 40), x))
    lowered = tp.lower(kernel, (torch.ones(8, 100),))
    assert lowered.rewrites and lowered.judge().judge == "layout passes"
    with pytest.raises(tp.CompileError, match="layout passes refused its `reshape` operation") as raised:
        layout_passes.check(tpu.lower(lowered.program, lowered.target), lowered.target)
    assert raised.value.location.file == __file__


def test_a_payload_has_what_a_launcher_needs():
    def body(x, out):
        out[...] = x[...] + 1

    def rows(x, params=None):
        spec = pl.BlockSpec((8, 128), lambda i: (i, 0))
        shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pl.pallas_call(
            body, shape, grid=(5,), in_specs=[spec], out_specs=spec, compiler_params=params
        )(x)

    x, params = torch.ones(40, 128), TRITON.CompilerParams(num_warps=2, num_stages=1)
    (payload,) = tp.lower(tp.kernel(lambda x: rows(x, params)), (x,), target="sm90").payloads
    assert payload.options == {"num_warps": 2, "num_stages": 1, "grid": (5, 1, 1)}
    (payload,) = tp.lower(tp.kernel(rows), (x,), target="v5e").payloads
    assert payload.options["needs_layout_passes"] and "body" not in payload.options


@pytest.fixture
def worker(tmp_path):
    script = """
        import json, os, sys, time
        for line in sys.stdin:
            request = json.loads(line)
            if "signal" in request:
                print("Check failed: layout", file=sys.stderr, flush=True)
                os.kill(os.getpid(), request["signal"])
            time.sleep(request["seconds"])
            print("{}", flush=True)
    """
    (tmp_path / "compiler.py").write_text(textwrap.dedent(script))
    worker = Worker(os.fspath(tmp_path / "compiler.py"), {})
    yield worker
    worker.stop()


def test_a_killed_compiler_has_not_refused_anything(worker):
    with pytest.raises(tp.CompilerStoppedError, match="libtpu was killed by SIGKILL.*no verdict") as raised:
        worker.request("libtpu", signal=signal.SIGKILL)
    assert not isinstance(raised.value, tp.UnsupportedError)
    with pytest.raises(tp.CompilerStoppedError, match="KeyError"):
        worker.request("libtpu")
    assert worker.request("libtpu", seconds=0) == {}


def test_an_abort_and_a_hang_are_told_apart(worker, monkeypatch):
    reply = worker.request("libtpu", signal=signal.SIGABRT)
    assert reply == {"outcome": "aborted (SIGABRT)", "error": "Check failed: layout"}
    monkeypatch.setenv("TORCH_PALLAS_COMPILE_TIMEOUT", "0.2")
    assert worker.request("libtpu", seconds=60)["outcome"] == "gave no answer in 0.2 s"
