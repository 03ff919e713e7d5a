"""JAX must never open the TPU. Each test is a fresh process, with a stand-in that records being opened."""

import importlib.util
import multiprocessing

import jax.numpy as jnp
import pytest
import torch
from corpus.processes import run_python
from corpus.small import apply

import torch_pallas as tp

HAS_XLA = importlib.util.find_spec("torch_xla") is not None
needs_xla = pytest.mark.skipif(not HAS_XLA, reason="torch_xla is not installed")

STAND_IN = """
import jax
from jax._src import xla_bridge
opened = []
def open_tpu():
    opened.append("tpu")
    return xla_bridge.make_cpu_client()
xla_bridge.register_backend_factory("tpu", open_tpu, priority=300, fail_quietly=False)
"""
USE = """
import sys, torch, jax.numpy as jnp, torch_pallas as tp
from corpus.small import apply
assert not xla_bridge._backends and not jax.config.jax_enable_x64
if "torch_xla" in sys.modules:
    assert not sys.modules["torch_xla"]._XLAC._xla_runtime_is_initialized()
CONSTANT = jnp.ones((8, 128))
kernel = tp.kernel(lambda x: apply(jnp.add, x, CONSTANT))
x = torch.ones(8, 128, device="xla" if "torch_xla" in sys.modules else "cpu")
print(kernel(x).sum().item(), tp.lower(kernel, (x,), target="v5e").payloads[0].kind, opened)
"""
# This is how JAX behaves on a TPU VM, short of finding the chips.
TPU_VM = {"JAX_FORCE_TPU_INIT": "1", "JAX_PLATFORMS": None, "LIBTPU_INIT_ARGS": None}


def test_the_stand_in_records_being_opened():
    assert run_python(STAND_IN + "jax.devices(); print(opened)", JAX_PLATFORMS=None).strip() == "['tpu']"


@pytest.mark.parametrize(
    "order, environment",
    [
        (["torch_pallas", "jax", "torch_xla"], {"JAX_PLATFORMS": None}),
        (["jax", "torch_xla", "torch_pallas"], TPU_VM),
        (["torch_xla", "torch_pallas", "jax"], {"JAX_PLATFORMS": "tpu"}),
    ],
)
def test_any_import_order_leaves_the_tpu_alone(order, environment):
    lines = [
        STAND_IN if name == "jax" else f"import {name}\n" for name in order if HAS_XLA or name != "torch_xla"
    ]
    assert run_python("".join(lines) + USE, **environment).split() == ["2048.0", "mosaic", "[]"]


@pytest.mark.parametrize("plugin", ["xla_cuda13", pytest.param("xla_rocm7", marks=pytest.mark.slow)])
def test_beside_a_gpu_plugin_the_tpu_is_left_alone_and_the_gpu_is_not(plugin, tmp_path):
    (tmp_path / "jax_plugins" / plugin).mkdir(parents=True)
    (tmp_path / "jax_plugins" / plugin / "__init__.py").write_text(
        "from jax._src import xla_bridge\n"
        "def initialize():\n"
        "    xla_bridge.register_backend_factory('card', xla_bridge.make_cpu_client, priority=-1)\n"
    )
    script = STAND_IN + USE + "print(sorted(xla_bridge._backends))"
    printed = run_python(script, folder=tmp_path, JAX_PLATFORMS=None)
    assert printed.splitlines() == ["2048.0 mosaic []", "['card', 'cpu']"]


def test_the_import_needs_no_fork():
    script = """
        import os, jax, torch, torch._dynamo, concurrent.futures.thread, multiprocessing
        del os.register_at_fork
        import torch_pallas.cli, torch_pallas.backends.gpu
    """
    run_python(script)


@pytest.mark.skipif(
    not HAS_XLA and not importlib.util.find_spec("torch_tpu"), reason="torch has no TPU runtime"
)
def test_a_tpu_that_jax_already_holds_raises_at_once():
    script = (
        STAND_IN
        + "jax.devices()\ntry:\n import torch_pallas\nexcept Exception as e:\n print(type(e).__name__, e)"
    )
    assert run_python(script, JAX_PLATFORMS=None).startswith("KernelError JAX has already opened the TPU")


@needs_xla
@pytest.mark.parametrize(
    "given, expected", [(None, "false"), ("--xla_tpu_use_enhanced_launch_barrier=true", "true")]
)
def test_the_launch_barrier_is_torch_xlas_unless_the_user_chose(given, expected):
    script = """
        import os, jax, torch_pallas
        assert jax._src.cloud_tpu_init.running_in_cloud_tpu_vm
        print(os.environ["LIBTPU_INIT_ARGS"])
    """
    printed = run_python(script, **{**TPU_VM, "LIBTPU_INIT_ARGS": given})
    assert printed.split() == [f"--xla_tpu_use_enhanced_launch_barrier={expected}"]


LAUNCHED = """
import jax.numpy as jnp, torch, torch_pallas as tp, torch_xla
from corpus.small import apply

SCALE = jnp.full(4, 3.0)
kernel = tp.kernel(lambda x: apply(jnp.multiply, x, SCALE))

def main(index):
    print(kernel(torch.ones(4).to("xla")).sum().item(), flush=True)

if __name__ == "__main__":
    torch_xla.launch(main)
"""


@needs_xla
def test_a_kernel_at_module_level_under_torch_xla_launch(tmp_path):
    (tmp_path / "launched.py").write_text(LAUNCHED)
    assert run_python(tmp_path / "launched.py").split() == ["12.0"]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("size", [4, 5, None], ids=["warm", "cold", "lowering"])
def test_a_forked_worker_raises_where_it_would_hang(size):
    kernel = tp.kernel(lambda x: apply(jnp.sin, x))
    kernel(torch.ones(4))
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def work():
        with pytest.raises(tp.KernelError) as raised:
            kernel(torch.ones(size)) if size else tp.lower(kernel, (torch.ones(8),))
        theirs.send(str(raised.value))

    child = context.Process(target=work, daemon=True)
    child.start()
    assert ours.poll(60) and 'multiprocessing_context="spawn"' in ours.recv()
    child.join()


def test_a_bad_number_in_the_environment_is_named(monkeypatch):
    monkeypatch.setenv("TORCH_PALLAS_COMPILE_TIMEOUT", "5m")
    with pytest.raises(tp.KernelError, match="TORCH_PALLAS_COMPILE_TIMEOUT is '5m'"):
        tp.lower(tp.kernel(lambda x: apply(jnp.sin, x)), (torch.ones(8, 128),), target="sm80").compile()
