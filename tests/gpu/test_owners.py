"""An output whose blocks a table chooses is shared out among programs."""

import jax
import pytest
import torch
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import torch_pallas as tp
from torch_pallas.backends.gpu import compiler
from torch_pallas.backends.host.launches import kernels_in
from torch_pallas.targets import find_target


def lookup(ids, table, height=None):
    def body(ids, row, out):
        out[...] = row[...]

    taken, made = (pl.BlockSpec((height, 16), at) for at in (lambda i, ids: (ids[i], 0), lambda i, _: (i, 0)))
    out = jax.ShapeDtypeStruct((len(ids) * (height or 1), 16), table.dtype)
    return pl.pallas_call(body, out, grid_spec=pltpu.PrefetchScalarGridSpec(1, (len(ids),), [taken], made))(
        ids, table
    )


@pytest.mark.parametrize(("blocks", "height"), [(12, None), (67, None), (6, 4)])
def test_the_backward_of_a_lookup_adds_in_the_same_order_as_on_the_cpu(blocks, height):
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(blocks, (64,), dtype=torch.int32, generator=generator)
    table = torch.zeros(blocks * (height or 1), 16, requires_grad=True)
    grad, kernel = torch.randn(64 * (height or 1), 16, generator=generator), tp.kernel(lookup)
    with tp.simulate("sm90"):
        (found,) = torch.autograd.grad(kernel(ids, table, height), table, grad)
    assert torch.equal(found, *torch.autograd.grad(kernel(ids, table, height), table, grad))
    lowered = tp.lower(kernel, (ids, table, height), target="sm90", backward=True)
    assert [kernel.programs for kernel in kernels_in(lowered.module.program)] == [blocks]


def test_the_last_store_to_a_block_wins():
    @tp.kernel
    def scatter(ids, x, cache):
        def body(ids, row, cache, out):
            out[...] = row[...]

        given, made = (
            pl.BlockSpec((None, 16), at) for at in (lambda i, _: (i, 0), lambda i, ids: (ids[i], 0))
        )
        spec = pltpu.PrefetchScalarGridSpec(1, (len(ids),), [given, pl.BlockSpec(memory_space=pl.ANY)], made)
        out = jax.ShapeDtypeStruct(cache.shape, cache.dtype)
        return pl.pallas_call(body, out, grid_spec=spec, input_output_aliases={2: 0})(ids, x, cache)

    args = torch.arange(64, dtype=torch.int32) % 5, torch.arange(1024.0).view(64, 16), -torch.ones(8, 16)
    with tp.simulate("sm90"):
        found = scatter(*args)
    assert torch.equal(found, torch.cat([args[1][[60, 61, 62, 63, 59]], args[2][5:]]))
    assert tp.lower(scatter, args, target="sm90").payloads[0].options["grid"][0] == 8


@pytest.mark.skipif(compiler.unavailable(find_target("sm90")) is not None, reason="needs triton")
def test_the_backward_of_an_embedding_fills_the_card():
    ids, table = torch.empty(8192, dtype=torch.int32, device="meta"), torch.empty(50257, 16, device="meta")
    lowered = tp.lower(tp.kernel(lookup), (ids, table), target="sm90", backward=True)
    assert [kernel.programs for kernel in kernels_in(lowered.module.program)] == [50257]
    assert lowered.payloads[0].text.count("tt.store") == lowered.payloads[0].text.count("scf.if") == 1
    assert lowered.compile().code_bytes > 0
