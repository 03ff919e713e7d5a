"""No result shows memory that the kernel did not write. A simulation fills such memory with NaN."""

import jax.numpy as jnp
import pytest
import torch
from corpus.case import like
from corpus.features import ANY, masked_store
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from judges import judged
from layouts.support import repairs

import torch_pallas as tp

COUNT = torch.tensor([1], dtype=torch.int32)


def in_blocks(body, place=lambda i, count: (i, 0), **options):
    block = pl.BlockSpec((8, 128), lambda i, count: (i, 0))
    spec = pltpu.PrefetchScalarGridSpec(
        1, (2,), [block], place and pl.BlockSpec((8, 128), place) or ANY, **options
    )
    return lambda count, x: pl.pallas_call(body, like(x), grid_spec=spec)(count, x)


def skipped(count, x, out):
    pl.when(pl.program_id(0) < count[0])(lambda: out.set(x[...]))


def masked(count, x, out):
    masked_store(
        out, x[...], mask=lax.broadcasted_iota(jnp.int32, (8, 128), 0) + 8 * pl.program_id(0) < 8 * count[0]
    )


def copied(count, x, out):
    pl.when(pl.program_id(0) == 0)(lambda: pltpu.sync_copy(x, out.at[pl.ds(0, 8)]))


def from_scratch(count, x, out, kept):
    pl.when(pl.program_id(0) > 0)(lambda: out.set(jnp.zeros_like(out)))
    pl.when(pl.program_id(0) == 0)(lambda: out.set(x[...] + kept[...]))


PARTIAL = {
    "a skipped step": in_blocks(skipped),
    "a mask": in_blocks(masked),
    "a table": in_blocks(
        lambda count, x, out: out.set(jnp.ones_like(out)), lambda i, count: (count[0] - 1, 0)
    ),
    "a copy": in_blocks(copied, None),
    "scratch": in_blocks(from_scratch, scratch_shapes=[pltpu.VMEM((8, 128), jnp.float32)]),
}


@pytest.mark.filterwarnings("ignore:.*never written")
@pytest.mark.parametrize("target", ["v5e", "sm90"])
@pytest.mark.parametrize("name", PARTIAL)
def test_what_is_not_written_is_zero(name, target):
    kernel, x = tp.kernel(PARTIAL[name]), torch.ones(16, 128)
    with tp.simulate(target):
        assert torch.equal(kernel(COUNT, x), torch.cat([x[:8], 0 * x[8:]]))
    judged(tp.lower(kernel, (COUNT, x), target=target))


def by_rows(count, x, out):
    lax.fori_loop(0, 8, lambda row, _: out.at[pl.ds(row, 1)].set(x[pl.ds(row, 1)]), None)


def by_copies(count, x, out):
    pltpu.sync_copy(x, out.at[pl.ds(8 * pl.program_id(0), 8)])


@pytest.mark.parametrize("function", [in_blocks(by_rows), in_blocks(by_copies, None)])
def test_an_output_that_is_written_piece_by_piece_is_not_cleared(function):
    assert not [
        what
        for what in repairs(tp.lower(tp.kernel(function), (COUNT, torch.ones(16, 128))))
        if "zeros" in what
    ]


def test_skipped_blocks_reach_no_gradient():
    gain, x = torch.ones(128, requires_grad=True), torch.randn(16, 128)
    scaled = lambda count, x, gain: jnp.where(
        jnp.arange(16)[:, None] < 8, in_blocks(skipped)(count, x) * gain, 0
    )
    tp.kernel(scaled)(COUNT, x, gain).sum().backward()
    torch.testing.assert_close(gain.grad, x[:8].sum(0))
