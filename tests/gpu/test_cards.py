"""What differs between real cards. The stand-ins are torch's own functions for asking about them."""

import gc
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental import pallas as pl
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import torch_pallas as tp
from torch_pallas.backends.gpu import runtime
from torch_pallas.backends.host.running import runner
from torch_pallas.targets import KIB


@pytest.fixture
def card(monkeypatch):
    def plug_in(**properties):
        monkeypatch.setattr(
            torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(**properties)
        )
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        runtime._target_of.cache_clear()
        return torch.device("cpu", 0)

    yield plug_in
    runtime._target_of.cache_clear()


@pytest.mark.parametrize(("given", "expected"), [({}, 64), ({"shared_memory_per_block": 160 * KIB}, 160)])
def test_an_amd_card_whose_torch_may_not_give_its_shared_memory(given, expected, card, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    target = runtime.target_of(card(gcnArchName="gfx950:sramecc+:xnack-", warp_size=64, **given))
    assert (target.name, target.platform, target.shared_bytes) == ("gfx950", "rocm", expected * KIB)


@pytest.mark.parametrize("is_captured", [False, True])
def test_constants_outlive_their_program_only_if_a_graph_read_them(is_captured, card, monkeypatch):
    device, capturing = card(major=9, minor=0, shared_memory_per_block_optin=227 * KIB), [False]
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing[0])
    table, x = np.arange(37, dtype=np.float32), torch.ones(37)
    program = tp.lower(tp.kernel(lambda x: x + table), (x,), target="sm90").module.program
    gpu, constants = runtime.CudaCard(device), []
    keep = gpu.keep
    gpu.keep = lambda tensors: [constants.append(weakref.ref(kept)) or kept for kept in keep(tensors)]
    run = runner(program, gpu)
    capturing[0] = is_captured
    assert torch.equal(run([x])[0], torch.arange(1.0, 38))
    del run
    gc.collect()
    assert constants and any(constant() is not None for constant in constants) == is_captured


def test_an_int8_product_for_a_card_whose_tensor_cores_triton_does_not_use():
    @tp.kernel
    def product(a, b):
        def body(a, b, out):
            out[...] = jnp.dot(a[...], b[...], preferred_element_type=jnp.int32)

        return pl.pallas_call(body, jax.ShapeDtypeStruct((32, 32), jnp.int32))(a, b)

    a, b = (
        torch.randint(-128, 128, (32, 64), dtype=torch.int8),
        torch.randint(-128, 128, (64, 32), dtype=torch.int8),
    )
    with tp.simulate("sm75"):
        assert torch.equal(product(a, b), a.int() @ b.int())
    pytest.importorskip("triton")
    assert tp.lower(product, (a, b), target="sm75").compile().kernels[0].binary


def test_a_grid_stays_within_the_threads_that_hip_launches():
    row = pl.BlockSpec((1, 128), lambda i: (i, 0))
    copy = lambda x: pl.pallas_call(
        lambda x, out: out.set(x[...]), x, grid=(len(x),), in_specs=[row], out_specs=row
    )(x)
    options = (
        tp.lower(tp.kernel(copy), (torch.empty(2**24, 128, device="meta"),), target="gfx942")
        .payloads[0]
        .options
    )
    assert options["grid"][0] * options["num_warps"] * 64 < 2**32


@pytest.mark.parametrize("waits", [False, True])
def test_a_call_that_waits_on_the_host_is_unsafe_for_cuda_graphs(waits):
    double = lambda x: pl.pallas_call(lambda x, out: out.set(2 * x[...]), x)(x)
    kernel = tp.kernel(lambda x: jax.lax.cond(x[0, 0] > 0, double, lambda x: x, x) if waits else double(x))
    with FakeTensorMode():
        graph = make_fx(lambda x: kernel(x))(torch.empty(8, 128, device="cuda")).graph
    (op,) = (node.target for node in graph.nodes if "torch_pallas" in str(node.target))
    assert (torch.Tag.cudagraph_unsafe in op.tags) == waits
