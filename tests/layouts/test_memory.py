"""Blocks that are too big for VMEM are split, given more room, left in HBM, or refused."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
import torch
from jax import lax
from jax.experimental import pallas as pl
from judges import judged, libtpu_report
from layouts.support import assert_simulates, meta, repairs

import torch_pallas as tp
from torch_pallas.targets import KIB, TARGETS

# A chip with so little VMEM that small arrays, which simulate quickly, must be split.
TINY = dataclasses.replace(TARGETS["v5e"], default_vmem_limit=256 * KIB)


def unblocked(function):
    def body(*refs):
        refs[-1][...] = function(*(ref[...] for ref in refs[:-1]))

    return tp.kernel(lambda *xs: pl.pallas_call(body, jax.eval_shape(function, *xs))(*xs))


def lower_triangle(x):
    return jnp.where(lax.broadcasted_iota(int, x.shape, 0) >= lax.broadcasted_iota(int, x.shape, 1), x, 0)


@pytest.mark.parametrize(
    ("function", "reference", "shapes"),
    [
        (jax.nn.softmax, lambda x: x.softmax(-1), [(301, 500)]),
        (lambda x: x - x.mean(0), lambda x: x - x.mean(0), [(40, 3000)]),
        (jnp.dot, torch.matmul, [(512, 64), (64, 512)]),
        (lower_triangle, torch.tril, [(300, 512)]),
        (jnp.exp, torch.exp, [(100_001,)]),
    ],
)
def test_split_blocks_keep_the_result(function, reference, shapes):
    kernel, tensors = unblocked(function), [torch.randn(shape) for shape in shapes]
    lowered = tp.lower(kernel, tensors, target=TINY)
    assert repairs(lowered)[0].startswith("split blocks")
    report = judged(lowered)
    assert report is None or report.on_chip_bytes <= TINY.default_vmem_limit
    assert_simulates(kernel, tensors, reference(*tensors), TINY, 1e-5)


def test_split_blocks_keep_what_steps_carry():
    @tp.kernel
    def running_sum(x):
        def body(x, out, total):
            total[...] = jnp.where(pl.program_id(0) == 0, 0, total[...]) + x[...]
            out[...] = total[...]

        rows = pl.BlockSpec((256, 128), lambda i: (i, 0))
        outputs = [rows, pl.BlockSpec((256, 128), lambda i: (0, 0))]
        shapes = x, jax.ShapeDtypeStruct((256, 128), x.dtype)
        return pl.pallas_call(body, shapes, grid=(3,), in_specs=[rows], out_specs=outputs)(x)[0]

    x = torch.randn(600, 128)
    expected = torch.nn.functional.pad(x, (0, 0, 0, 168)).view(3, 256, 128).cumsum(0).view(-1, 128)[:600]
    assert any(what.startswith("split blocks") for what in repairs(tp.lower(running_sum, (x,), target=TINY)))
    assert_simulates(running_sum, [x], expected, TINY, 1e-5)


@pytest.mark.parametrize("function", [lambda x: x - x.mean(), lambda x: x + x.T, lambda x: x @ x.T])
def test_what_cannot_be_split_gets_a_higher_limit(function):
    lowered = tp.lower(unblocked(function), (meta(256, 256),), target=TINY)
    assert [what.partition(" to ")[0] for what in repairs(lowered)] == ["raised the VMEM limit"]


def test_a_higher_limit_satisfies_the_compiler():
    lowered = tp.lower(unblocked(lambda x: x - x[:8, :128].max()), (meta(2560, 1024),), target="v5e")
    assert libtpu_report(lowered).on_chip_bytes > TARGETS["v5e"].default_vmem_limit


def test_a_refusal_lists_the_buffers_and_a_block_that_fits():
    def centred(x, height):
        def body(x, out):
            out[...] = x[...] - x[...].mean()

        rows = pl.BlockSpec((height, 768), lambda i: (i, 0))
        return pl.pallas_call(body, x, grid=(len(x) // height,), in_specs=[rows], out_specs=rows)(x)

    with pytest.raises(tp.KernelError, match="centred cannot run on v4: its blocks need 48.0 MiB") as caught:
        tp.lower(tp.kernel(centred), (meta(8192, 768), 4096), target="v4")
    assert "pl.pallas_call(body" in caught.value.location.source
    assert caught.value.details[0] == "x    f32[8192, 768]  block (4096, 768)  24.0 MiB double-buffered"
    assert caught.value.remedy.startswith("Blocks of (1024, 768)")
    assert "the result changes unless the body does too" in caught.value.remedy  # it takes a block's mean
    judged(tp.lower(tp.kernel(centred), (meta(8192, 768), 1024), target="v4"))


def test_windows_of_an_array_that_cannot_fit_come_from_hbm():
    @tp.kernel
    def shifted(x):
        def body(x, out):
            start = pl.program_id(0) * 50_000
            out[pl.ds(start, 50_000)] = x[pl.ds(start + 3, 50_000)]

        return pl.pallas_call(body, jax.ShapeDtypeStruct((len(x) - 3,), x.dtype), grid=(len(x) // 50_000,))(x)

    chip, x = dataclasses.replace(TINY, vmem_bytes=2048 * KIB), torch.randn(300_003)
    assert "HBM" in repairs(tp.lower(shifted, (x,), target=chip))[0]
    assert_simulates(shifted, [x], x[3:], chip, 0)
    judged(tp.lower(shifted, (meta(10**8 + 3),), target="v5e"))
