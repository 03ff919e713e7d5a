"""Estimates of kernels that integers steer: with their values, and with none."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from corpus.features import ANY
from costs.kernels import estimate, like, meta, part
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import torch_pallas as tp

I32, PRODUCT = torch.int32, 2 * 128**3
SMEM = pl.BlockSpec(memory_space=pltpu.SMEM)


def integers(*values, dtype=I32):
    return torch.tensor(values, dtype=dtype)


def tiles_of_groups(x, weights, sizes):
    """A grouped matmul whose groups are whole tiles. XLA makes its table and the size of its grid."""
    ends = jnp.cumsum(sizes.astype(jnp.int32) // 128)
    groups = jnp.searchsorted(ends, jnp.arange(len(x) // 128), side="right").astype(jnp.int32)

    def body(groups, x, weights, out):
        out[...] = x[...] @ weights[...]

    rows = pl.BlockSpec((128, 128), lambda i, groups: (i, 0))
    chosen = pl.BlockSpec((None, 128, 128), lambda i, groups: (groups[i], 0, 0))
    grid = pltpu.PrefetchScalarGridSpec(1, (ends[-1],), [rows, chosen], rows)
    return pl.pallas_call(body, like(x), grid_spec=grid)(groups, x, weights)


@pytest.mark.parametrize(
    ("sizes", "steps", "fetched"),
    [
        (integers(256, 0, 128, 0), 3, 2),
        (integers(2048, 0, 0, 0, dtype=torch.int64), 16, 1),
        (meta(4, dtype=I32), 16, 4),
    ],
)
def test_group_sizes_are_followed_through_xlas_code_and_are_otherwise_even(sizes, steps, fetched):
    cost = part(tiles_of_groups, meta(2048, 128), meta(4, 128, 128), sizes)
    assert (cost.steps, cost.matrix_flops) == (steps, steps * PRODUCT)
    assert cost.hbm_bytes == pytest.approx((2 * steps + fetched) * 128 * 128 * 4, abs=2**10)
    assert ("full and even" in " ".join(cost.assumptions)) == sizes.is_meta


def test_values_are_those_of_the_call_to_lower():
    sizes = integers(256, 0, 128, 0)
    lowered = tp.lower(tp.kernel(tiles_of_groups), (meta(2048, 128), meta(4, 128, 128), sizes))
    sizes.fill_(512)
    assert [cost.steps for cost in lowered.estimate().kernels if cost.is_kernel] == [3]


def paged(pool, lengths, table, ahead=False):
    """Each step walks one sequence's pages with a `while`, and fetches them itself."""

    def body(lengths, table, pool, out, page, flags):
        row = pl.program_id(0)
        copy = lambda j: pltpu.make_async_copy(pool.at[table[row, j]], page.at[j % 2], flags.at[j % 2])
        is_live = lambda j: j * 128 < lengths[row]

        def turn(j):
            pl.when(is_live(j + 1))(copy(j + 1).start) if ahead else copy(j).start()
            copy(j).wait()
            out[...] += page[j % 2] @ page[j % 2]
            return j + 1

        out[...] = jnp.zeros_like(out)
        if ahead:
            pl.when(is_live(0))(copy(0).start)
        lax.while_loop(is_live, turn, 0)

    scratch = [pltpu.VMEM((2, 128, 128), pool.dtype), pltpu.SemaphoreType.DMA((2,))]
    block = pl.BlockSpec((None, 128, 128), lambda i, *_: (i, 0, 0))
    grid = pltpu.PrefetchScalarGridSpec(2, (len(lengths),), [ANY], block, scratch)
    shape = jax.ShapeDtypeStruct((len(lengths), 128, 128), pool.dtype)
    return pl.pallas_call(body, shape, grid_spec=grid)(lengths, table, pool)


POOL, TABLE = meta(512, 128, 128), meta(3, 40, dtype=I32)


def test_lengths_decide_a_while_loop_and_are_otherwise_full():
    known, unknown = (part(paged, POOL, n, TABLE) for n in (integers(129, 0, 640), meta(3, dtype=I32)))
    assert (known.matrix_flops, known.assumptions) == (7 * PRODUCT, ())
    assert unknown.matrix_flops == 3 * 40 * PRODUCT
    assert unknown.assumptions == (
        "`lengths` has no values, so the work is taken to be full and even: its entries are all 5120.",
    )


def test_a_copy_that_starts_a_turn_ahead_is_not_waited_for_in_full_nor_asked_for_again():
    serial, ahead = (part(paged, POOL, integers(*[5000] * 3), TABLE, ahead=each) for each in (False, True))
    assert serial.hbm_bytes == ahead.hbm_bytes and ahead.seconds < 0.6 * serial.seconds
    assert "Start the next copy" in " ".join(serial.advice)
    assert "Start the next copy" not in " ".join(ahead.advice)


def segments(x, offsets):
    def body(offsets, x, out):
        turn = lambda j, total: total + x[j] @ x[j]
        start, stop = offsets[pl.program_id(0)], offsets[pl.program_id(0) + 1]
        out[...] = lax.fori_loop(start, stop, turn, jnp.zeros_like(out))

    count, block = len(offsets) - 1, pl.BlockSpec((None, 128, 128), lambda i: (i, 0, 0))
    shape = jax.ShapeDtypeStruct((count, 128, 128), x.dtype)
    return pl.pallas_call(body, shape, grid=(count,), in_specs=[SMEM, pl.BlockSpec()], out_specs=block)(
        offsets, x
    )


def test_offsets_with_no_values_rise_evenly_to_the_end_of_their_array():
    assert part(segments, meta(24, 128, 128), meta(5, dtype=I32)).matrix_flops == 24 * PRODUCT
    assert part(segments, meta(24, 128, 128), integers(3, 4, 4, 9, 10)).matrix_flops == 7 * PRODUCT


def resuming(x, counts):
    """Where each step starts is kept in SMEM by the step before."""

    def body(counts, x, out, done):
        pl.when(pl.program_id(0) == 0)(lambda: done.__setitem__(0, 0))
        out[...] = lax.fori_loop(done[0], counts[0], lambda j, total: total @ total, x[...])
        done[0] = counts[0]

    own, whole = pl.BlockSpec((1,), lambda i: (i,), memory_space=pltpu.SMEM), pl.BlockSpec()
    scratch = [pltpu.SMEM((1,), jnp.int32)]
    return pl.pallas_call(body, like(x), grid=counts.shape, in_specs=[own, whole], scratch_shapes=scratch)(
        counts, x
    )


def test_blocks_of_a_table_and_state_in_smem_are_followed_from_step_to_step():
    cost = part(resuming, meta(128, 128), integers(2, 7, 7, 11))
    assert (cost.matrix_flops, cost.assumptions) == (11 * PRODUCT, ())


def inner_pipeline(count, x):
    def step(x, out):
        out[...] = 2 * x[...]

    def body(count, x, out):
        block = pl.BlockSpec((256, 128), lambda i, j: (j, i))
        pltpu.emit_pipeline(step, grid=(8, count[0]), in_specs=[block], out_specs=block)(x, out)

    return pl.pallas_call(body, like(x), in_specs=[SMEM, ANY], out_specs=ANY)(count, x)


@pytest.mark.parametrize(("count", "share"), [(integers(64), 1 / 4), (meta(1, dtype=I32), 1)])
def test_an_inner_pipeline_has_its_length_or_covers_its_operand(count, share):
    x = meta(65536, 1024)
    assert part(inner_pipeline, count, x).hbm_bytes == pytest.approx(2 * share * x.nbytes, rel=0.01)


def test_a_loop_too_long_to_follow_is_scaled_up():
    def long(x):
        def body(x, out):
            turn = lambda j, _: pl.when(j % 4 == 0)(lambda: out.set(x[...] @ x[...]))
            lax.fori_loop(0, 10**9, turn, None)

        return pl.pallas_call(body, like(x))(x)

    assert part(long, meta(128, 128)).matrix_flops == pytest.approx(10**9 / 4 * PRODUCT, rel=0.1)


def test_floats_that_decide_are_said_to():
    def converging(x):
        def body(x, out):
            out[...] = lax.while_loop(lambda y: y.sum() > 1, lambda y: y @ y, x[...])
            pl.when(x[...].sum() > 0)(lambda: out.set(x[...] @ out[...]))

        return pl.pallas_call(body, like(x))(x)

    cost = part(converging, meta(128, 128))
    assert cost.matrix_flops == 2 * PRODUCT
    for said in ("the length of the loop at test_steering.py", "the branch at test_steering.py"):
        assert said in " ".join(cost.assumptions)


def test_ragged_dot_is_a_matmul_of_the_tiles_that_its_groups_touch():
    x, weights = meta(8192, 4096, dtype=torch.bfloat16), meta(8, 4096, 4096, dtype=torch.bfloat16)
    on = functools.partial(estimate, lambda x, w, sizes: lax.ragged_dot(x, w, sizes), x, weights)
    even, odd, unknown = on(integers(*[1024] * 8)), on(integers(*[1023] * 8)), on(meta(8, dtype=I32))
    assert even.flops == 2 * 8192 * 4096**2
    assert unknown.seconds == even.seconds < 0.75 * odd.seconds
    assert "full and even" in unknown.assumptions[0] and not even.assumptions
    dense = estimate(lambda x, w: x @ w[0], x, weights, target="sm90")
    assert on(integers(*[1024] * 8), target="sm90").seconds > 7 * dense.seconds


def test_a_constant_schedule_that_jnp_finishes_keeps_both_cores():
    rows = np.tril_indices(8)[0].astype(np.int32)

    def row_sums(x):
        starts = (rows != jnp.roll(rows, 1)).astype(jnp.int32).at[0].set(1)

        def body(rows, starts, x, out, total):
            pl.when(starts[pl.program_id(1)] != 0)(lambda: total.set(jnp.zeros_like(total)))
            total[...] += x[...]
            out[...] = total[...]

        block = pl.BlockSpec((None, 128, 128), lambda h, i, rows, starts: (h, rows[i], 0))
        grid = pltpu.PrefetchScalarGridSpec(
            2, (4, len(rows)), [block], block, [pltpu.VMEM((128, 128), x.dtype)]
        )
        params = pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary"))
        return pl.pallas_call(body, like(x), grid_spec=grid, compiler_params=params)(rows, starts, x)

    assert not tp.lower(tp.kernel(row_sums), (meta(4, 1024, 128),), target="v5p").rewrites
