"""`optimize=True` merges steps where that keeps the result, and says what it gained."""

import itertools

import jax
import jax.numpy as jnp
import pytest
import torch
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from judges import judged
from layouts.merged_kernels import BATCH, BLOCK, CASES, LOOP, REDUCTION, like
from layouts.support import CHIPS, assert_simulates, interpreted, meta, repairs, to_torch

import torch_pallas as tp
from torch_pallas.layouts.tpu import vmem
from torch_pallas.layouts.tpu.tiling import Tiling

# These meet one chip by default. The slow run has every case on every chip.
QUICK = {"ragged_vector", "masked_rows", "row_at_a_time", "sum", "sum_of_maxima", "decayed_sum", "matmul"}
PAIRS = [
    pytest.param(name, chip, marks=[] if chip == usual and name in QUICK else pytest.mark.slow)
    for name, usual in zip(CASES, itertools.cycle(CHIPS))
    for chip in CHIPS
]
# For these the estimate of a loop is a little below that of the case's own way.
LOOPED = {
    *itertools.product(("masked_rows", "step_and_position"), ("v3", "v4")),
    *itertools.product(("step_and_position",), ("v5p", "v6e")),
    *itertools.product(("masked_rows",) if jax.__version_info__ < (0, 8) else (), ("v5p", "v6e")),
    ("a_slab_for_each_step", "v4"),
}


@pytest.mark.parametrize(("name", "chip"), PAIRS)
def test_merged_steps_give_the_same_result(name, chip):
    case = CASES[name]
    kernel, tensors = tp.kernel(case.function, optimize=True), tuple(map(to_torch, case.arrays))
    lowered = tp.lower(kernel, tensors, target=chip)
    said = " ".join(repairs(lowered))
    assert "passed over" not in said
    ways = {LOOP} if (name, chip) in LOOPED else set(case.ways)
    assert {way for way in (BLOCK, REDUCTION, BATCH, LOOP) if way in said} == ways
    judged(lowered)
    tolerance = 2e-2 if tensors[0].dtype == torch.bfloat16 else 1e-4
    assert_simulates(kernel, tensors, interpreted(case.function, case.arrays), chip, tolerance)


def doubled(x, height=8, **options):
    def body(x, out):
        out[...] = 2 * x[...]

    rows = pl.BlockSpec((height, x.shape[1]), lambda i: (i, 0))
    return pl.pallas_call(
        body, like(x), grid=(len(x) // height,), in_specs=[rows], out_specs=rows, **options
    )(x)


def test_without_the_option_the_kernel_stays_as_written():
    assert not tp.lower(tp.kernel(doubled), (meta(65536, 128),)).rewrites


def test_a_kernel_at_the_chips_limit_stays_as_written():
    assert not tp.lower(tp.kernel(doubled, optimize=True), (meta(65536, 1024),), {"height": 256}).rewrites


def test_the_report_gives_the_estimate_before_and_after():
    plain, fast = (tp.lower(tp.kernel(doubled, optimize=on), (meta(65536, 128),)) for on in (False, True))
    assert fast.estimate().seconds < plain.estimate().seconds / 20
    assert "merged steps of the grid (8192,)" in repr(fast) and "the estimate falls from" in repr(fast)


def test_merged_blocks_keep_to_the_users_limit():
    limit = 2**17
    function = lambda x: doubled(x, compiler_params=pltpu.CompilerParams(vmem_limit_bytes=limit))
    [call] = tp.lower(tp.kernel(function, optimize=True), (meta(65536, 128),)).module.program.calls
    assert call.grid[0] < 8192 and call.compiler_params.vmem_limit_bytes == limit
    assert vmem.needs(call, Tiling(5, False))[1] <= limit


def test_steps_that_draw_random_numbers_are_not_merged():
    def noise(x):
        def body(x, out):
            pltpu.prng_seed(pl.program_id(0))
            out[...] = x[...] + pltpu.prng_random_bits(x.shape).astype(jnp.float32)

        rows = pl.BlockSpec((8, 128), lambda i: (i, 0))
        return pl.pallas_call(body, like(x), grid=(len(x) // 8,), in_specs=[rows], out_specs=rows)(x)

    assert not tp.lower(tp.kernel(noise, optimize=True), (meta(4096, 128),)).rewrites


@pytest.mark.slow
def test_the_derived_backward_is_merged_too():
    case = CASES["matmul"]
    kernel = tp.kernel(case.function, optimize=True)
    tensors = tuple(to_torch(array).requires_grad_() for array in case.arrays)
    assert any("merged steps" in what for what in repairs(tp.lower(kernel, tensors, backward=True)))
    with tp.simulate("v5e"):
        found = torch.autograd.grad(kernel(*tensors).square().sum(), tensors)
    expected = torch.autograd.grad((tensors[0] @ tensors[1]).square().sum(), tensors)
    torch.testing.assert_close(jax.tree.leaves(found), list(expected), rtol=1e-4, atol=1e-2)
