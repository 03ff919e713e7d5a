"""Kernels that are right under Pallas's interpreter and need a layout repair on some TPU."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from corpus.features import ATOMICS, TRITON, masked_load, masked_store
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

f32, bf16, i32, i8 = jnp.float32, jnp.bfloat16, jnp.int32, jnp.int8
like, Spec = jax.ShapeDtypeStruct, pl.BlockSpec
ANY, SMEM = Spec(memory_space=pl.ANY), Spec(memory_space=pltpu.SMEM)


@dataclass(frozen=True)
class Kernel:
    fn: Callable
    repair: str  # part of what some rewrite must say on a v5e; empty where that depends on the libtpu release
    makers: tuple

    def inputs(self):
        generator = np.random.default_rng(0)
        return [jnp.asarray(make(generator)) for make in self.makers]


KERNELS: dict[str, Kernel] = {}


def kernel(repair, *makers):
    return lambda fn: KERNELS.setdefault(fn.__name__, Kernel(fn, repair, makers))


def normal(*shape, dtype=f32):
    return lambda generator: (4 * generator.normal(size=shape)).astype(dtype)


def given(*values, dtype=i32):
    return lambda generator: np.asarray(values, dtype)


def below(high, *shape):
    return lambda generator: generator.integers(high, size=shape, dtype=np.int32)


def prefetching(body, out_shape, count, aliases=None, **layout):
    spec = pltpu.PrefetchScalarGridSpec(count, **layout)
    return pl.pallas_call(body, out_shape, grid_spec=spec, input_output_aliases=aliases or {})


def semantics(*kinds):
    return pltpu.CompilerParams(dimension_semantics=kinds)


# Blocks.


@kernel("fetched blocks of (8, 300)", normal(20, 300))
def softmax_a_row_at_a_time(x):
    def body(x, out):
        out[...] = jax.nn.softmax(x[...])

    row = Spec((None, 300), lambda i: (i, 0))
    return pl.pallas_call(body, like(x.shape, f32), grid=(20,), in_specs=[row], out_specs=row)(x)


@kernel("SMEM", normal(12, 200, dtype=bf16))
def one_scalar_for_each_row(x):
    def body(x, out):
        out[...] = jnp.sum(x[...].astype(f32))

    specs = {"in_specs": [Spec((None, 200), lambda i: (i, 0))], "out_specs": Spec((None,), lambda i: (i,))}
    return pl.pallas_call(body, like((12,), f32), grid=(12,), **specs)(x)


@kernel("fetched blocks of (40, 6)", normal(40, 6))
def a_column_at_a_time(x):
    def body(x, out):
        out[...] = x[...] - jnp.max(x[...])

    column = Spec((40, None), lambda j: (0, j))
    return pl.pallas_call(body, like(x.shape, f32), grid=(6,), in_specs=[column], out_specs=column)(x)


@kernel("laid the array out", normal(1, 256, 3, 64, dtype=bf16))
def heads_between_length_and_depth(q):
    def body(q, out, peak):
        scores = lax.dot_general(q[...], q[...], (((1,), (1,)), ((), ())), preferred_element_type=f32)
        peak[...] = scores.max(axis=1)
        out[...] = (q[...].astype(f32) * 2).astype(out.dtype)

    tile = Spec((None, 128, None, 64), lambda h, i: (0, i, h, 0))
    outputs = [tile, Spec((None, None, 128), lambda h, i: (0, h, i))]
    shapes = like(q.shape, bf16), like((1, 3, 256), f32)
    return pl.pallas_call(body, shapes, grid=(3, 2), in_specs=[tile], out_specs=outputs)(q)


@kernel("fetched blocks", normal(96, 96), normal(96, 96))
def matmul_in_blocks_of_32(a, b):
    def body(a, b, out):
        @pl.when(pl.program_id(2) == 0)
        def _():
            out[...] = jnp.zeros_like(out)

        out[...] += a[...] @ b[...]

    specs = [Spec((32, 32), lambda i, j, k: (i, k)), Spec((32, 32), lambda i, j, k: (k, j))]
    out = Spec((32, 32), lambda i, j, k: (i, j))
    params = semantics("parallel", "parallel", "arbitrary")
    return pl.pallas_call(
        body, like(a.shape, f32), grid=(3, 3, 3), in_specs=specs, out_specs=out, compiler_params=params
    )(a, b)


@kernel("fetched blocks of (8, 128)", below(1000, 10), normal(1000, 128))
def embedding_lookup(ids, table):
    def body(ids, row, out):
        out[...] = row[...]

    rows = [Spec((1, 128), lambda i, ids: (ids[i], 0))]
    out = Spec((1, 128), lambda i, ids: (i, 0))
    return prefetching(body, like((10, 128), f32), 1, grid=(10,), in_specs=rows, out_specs=out)(ids, table)


@kernel("fetched blocks", normal(5, 7, 100), normal(5))
def batched_by_vmap(x, scales):
    def body(x, scale, out):
        out[...] = x[...] * scale[...]

    return jax.vmap(jax.vmap(pl.pallas_call(body, like((100,), f32)), (0, None)))(x, scales)


@kernel("tiles around each block", normal(34, 200))
def stencil_with_a_halo(x):
    def body(x, out):
        out[...] = x[:-2, :] + x[2:, :] - 2 * x[1:-1, :]

    halo = Spec((pl.Element(10), 200), lambda i: (8 * i, 0))
    out = Spec((8, 200), lambda i: (i, 0))
    return pl.pallas_call(body, like((32, 200), f32), grid=(4,), in_specs=[halo], out_specs=out)(x)


# Scalars.


@kernel("SMEM", normal(), normal(8, 128), normal(dtype=bf16))
def operands_of_rank_zero(alpha, x, beta):
    def body(alpha, x, beta, out, total, held):
        held[...] = alpha[...] + beta[...].astype(f32)
        out[...] = held[...] * x[...]
        total[...] = jnp.sum(x[...])

    shapes = like(x.shape, f32), like((), f32)
    return pl.pallas_call(body, shapes, scratch_shapes=[pltpu.VMEM((), f32)])(alpha, x, beta)


@kernel("one scalar at a time", below(9, 20), given(2, -3, dtype=i8), normal(8, 20))
def vectors_in_smem(counts, signs, x):
    def body(counts, signs, x, out, firsts):
        out[...] = x[...] * counts[...].astype(f32) + signs[1].astype(f32)
        firsts[...] = x[0, :12]

    shapes = like(x.shape, f32), like((12,), f32)
    return prefetching(body, shapes, 2, in_specs=[Spec()], out_specs=[Spec(), SMEM])(counts, signs, x)


@kernel("through the tiles", normal(6, 6), normal(6, 6))
def matmul_by_scalars(a, b):
    def body(a, b, out):
        i, j = pl.program_id(0), pl.program_id(1)
        out[i, j] = lax.fori_loop(0, 6, lambda k, total: total + a[i, k] * b[k, j], 0.0)

    return pl.pallas_call(body, like(a.shape, f32), grid=(6, 6))(a, b)


@kernel("a scalar through the tiles", below(300, 40), lambda generator: np.zeros(300, np.int32))
def histogram(ids, counts):
    def body(ids, _, out):
        @pl.loop(0, 40)
        def _(n):
            out[ids[n]] += 1

    return pl.pallas_call(body, like((300,), i32), input_output_aliases={1: 0})(ids, counts)


@kernel("", given(0, 1, 2), normal(32, 100))
def last_entry_of_a_table(table, x):
    def body(table, x, out):
        out[...] = x[...] * table[-1] + x[-1]

    rows = [Spec((8, 100), lambda i, table: (table[-1], 0))]
    return prefetching(body, like((8, 100), f32), 1, grid=(1,), in_specs=rows)(table, x)


# Windows.


@kernel("through the tiles", normal(40, 200, dtype=bf16))
def recurrence_over_packed_rows(x):
    def body(x, out):
        def step(t, state):
            state = 0.5 * state + x[t].astype(f32)
            out[t] = state.astype(bf16)
            return state

        lax.fori_loop(0, 40, step, jnp.zeros(200))

    return pl.pallas_call(body, like(x.shape, bf16))(x)


@kernel("through the tiles", normal(8, 256))
def interleaved_rotation(x):
    def body(x, out):
        out[:, ::2], out[:, 1::2] = -x[:, 1::2], x[:, ::2]

    return pl.pallas_call(body, like(x.shape, f32))(x)


@kernel("through the tiles", normal(8, 300), normal(5))
def convolution_along_lanes(x, taps):
    def body(x, taps, out):
        step = lambda k, total: total + taps[k] * x[:, pl.ds(k, 296)]
        out[...] = lax.fori_loop(0, 5, step, jnp.zeros((8, 296)))

    return pl.pallas_call(body, like((8, 296), f32))(x, taps)


@kernel("", normal(3, 5, 100), normal(100, dtype=bf16))
def views_and_packed_scratch(x, bias):
    def body(x, bias, out, held):
        held[...] = bias[...]
        for n in range(3):
            part = out.at[n].at[1:4]
            out[n] = x[n]
            part[pl.program_id(0)] = held[...].astype(f32)[:] + x.at[n][-1]

    return pl.pallas_call(body, like(x.shape, f32), grid=(2,), scratch_shapes=[pltpu.VMEM((100,), bf16)])(
        x, bias
    )


@kernel("kept an operand in VMEM", normal(16, 100))
def loads_from_any_memory(x):
    def body(x, out):
        out[...] = x[pl.ds(4 * pl.program_id(0), 4)] + 1

    out = Spec((4, 100), lambda i: (i, 0))
    return pl.pallas_call(body, like(x.shape, f32), grid=(4,), in_specs=[ANY], out_specs=out)(x)


@kernel("to or from HBM", below(3000, 8), normal(3000, 100))
def rows_of_a_table_in_hbm(ids, table):
    def body(ids, table, out):
        @pl.loop(0, 8)
        def _(n):
            out[n] = table[ids[n]]

    return pl.pallas_call(body, like((8, 100), f32), in_specs=[SMEM, ANY])(ids, table)


@kernel("kept an index in range", normal(10, 128))
def difference_from_the_row_before(x):
    def body(x, out):
        @pl.loop(0, 10)
        def _(t):
            out[t] = x[t] - x[t - 1]

    return pl.pallas_call(body, like(x.shape, f32))(x)


@kernel("through the tiles", normal(16, 100, dtype=bf16))
def window_of_a_bitcast_ref(x):
    def body(x, out):
        out[...] = x.bitcast(i32)[pl.ds(2 * pl.program_id(0) + 1, 2), :]

    out = Spec((2, 100), lambda i: (i, 0))
    return pl.pallas_call(body, like((6, 100), i32), grid=(3,), out_specs=out)(x)


# The kernel's own copies.


@kernel("made a copy a load and a store", normal(30, 200))
def double_buffered_rows_of_ten(x):
    def body(x, out, buffers, done):
        copy = lambda n: pltpu.make_async_copy(x.at[pl.ds(10 * n, 10)], buffers.at[n % 2], done.at[n % 2])

        def step(n, total):
            pl.when(n < 2)(lambda: copy(n + 1).start())
            copy(n).wait()
            return total + buffers[n % 2]

        copy(0).start()
        out[...] = lax.fori_loop(0, 3, step, jnp.zeros(out.shape))

    scratch = [pltpu.VMEM((2, 10, 200), f32), pltpu.SemaphoreType.DMA((2,))]
    return pl.pallas_call(body, like((10, 200), f32), in_specs=[ANY], scratch_shapes=scratch)(x)


@kernel("to or from HBM", given(3, 2500), normal(2, 5, 128, dtype=bf16), normal(2, 3000, 128, dtype=bf16))
def copy_rows_into_a_cache(positions, new, cache):
    def body(positions, new, _, out):
        batch = pl.program_id(0)
        pltpu.sync_copy(new, out.at[batch, pl.ds(positions[batch], 5)])

    specs = {"in_specs": [Spec((None, 5, 128), lambda b, _: (b, 0, 0)), ANY], "out_specs": ANY}
    return prefetching(body, like(cache.shape, bf16), 1, {2: 0}, grid=(2,), **specs)(positions, new, cache)


@kernel("kept an index in range", given(5), normal(64, 256))
def copy_from_a_clamped_start(tile, x):
    def body(tile, x, out):
        pltpu.sync_copy(x.at[pl.ds(jnp.minimum(tile[0] * 16, 48), 16)], out)

    return prefetching(body, like((16, 256), f32), 1, grid=(1,), in_specs=[ANY])(tile, x)


# Revisits, aliases and order.


@kernel("kept blocks", normal(32, 128), normal(24, 128))
def two_outputs_that_no_order_suits(q, k):
    def body(q, k, dq, dk):
        @pl.when(pl.program_id(1) == 0)
        def _():
            dq[...] = jnp.zeros_like(dq)

        @pl.when(pl.program_id(0) == 0)
        def _():
            dk[...] = jnp.zeros_like(dk)

        dq[...] = 0.5 * dq[...] + k[...]
        dk[...] = 0.5 * dk[...] + q[...]

    specs = [Spec((8, 128), lambda i, j: (i, 0)), Spec((8, 128), lambda i, j: (j, 0))]
    shapes = like(q.shape, f32), like(k.shape, f32)
    return pl.pallas_call(body, shapes, grid=(4, 3), in_specs=specs, out_specs=specs)(q, k)


@kernel("order (1, 0)", normal(24, 256))
def written_at_one_visit_only(x):
    def body(x, out):
        @pl.when(pl.program_id(0) == 1)
        def _():
            out[...] = x[...]

    specs = {
        "in_specs": [Spec((8, 128), lambda r, j: (r, j))],
        "out_specs": Spec((8, 128), lambda r, j: (0, j)),
    }
    return pl.pallas_call(body, like((8, 256), f32), grid=(3, 2), **specs)(x)


@kernel("to and from HBM", given(5, 2999, 5, 6, 900, 2999), normal(6, 128), normal(3000, 128))
def scatter_add_of_rows(ids, x, table):
    def body(ids, x, _, out):
        out[...] += x[...]

    row = Spec((None, 128), lambda i, ids: (ids[i], 0))
    specs = {"in_specs": [Spec((None, 128), lambda i, ids: (i, 0)), row], "out_specs": row}
    return prefetching(body, like(table.shape, f32), 1, {2: 0}, grid=(6,), **specs)(ids, x, table)


@kernel("filled each", given(3, 37), normal(2, 128, dtype=bf16), normal(2, 40, 128, dtype=bf16))
def append_to_a_cache(positions, new, cache):
    def body(positions, new, _, out):
        out[...] = new[...]

    slot = Spec((None, None, 128), lambda b, positions: (b, positions[b], 0))
    specs = {"in_specs": [Spec((None, 128), lambda b, _: (b, 0)), slot], "out_specs": slot}
    return prefetching(body, like(cache.shape, bf16), 1, {2: 0}, grid=(2,), **specs)(positions, new, cache)


@kernel("an aliased input", normal(32, 128))
def reversed_in_place(x):
    def body(x, out):
        out[...] = x[...]

    specs = {
        "in_specs": [Spec((8, 128), lambda i: (3 - i, 0))],
        "out_specs": Spec((8, 128), lambda i: (i, 0)),
    }
    return pl.pallas_call(body, like(x.shape, f32), grid=(4,), input_output_aliases={0: 0}, **specs)(x)


@kernel("", normal(16, 100))
def aliased_and_updated_twice(x):
    def body(x, out):
        out[...] = x[...] * 2
        out[...] += x[...]

    rows = Spec((8, 100), lambda r, i: (i, 0))
    options = {"in_specs": [rows], "out_specs": rows, "input_output_aliases": {0: 0}}
    return pl.pallas_call(body, like(x.shape, f32), grid=(2, 2), **options)(x)


@kernel("", normal(16, 128))
def updated_through_the_aliased_input(x):
    def body(x, out):
        x[pl.program_id(0)] += 1

    return pl.pallas_call(body, like(x.shape, f32), grid=(3,), input_output_aliases={0: 0})(x)


@kernel("filled each block", normal(32, 256))
def half_of_each_aliased_block(x):
    def body(x, out):
        @pl.when(pl.program_id(0) != 2)
        def _():
            out[:, :128] = -x[:, :128]

    rows = Spec((8, 256), lambda i: (i, 0))
    options = {"in_specs": [rows], "out_specs": rows, "input_output_aliases": {0: 0}}
    return pl.pallas_call(body, like(x.shape, f32), grid=(4,), **options)(x)


@kernel("copy of an input", normal(24, 256), normal(8, 256))
def state_in_an_input_that_is_left(x, state):
    def body(x, state, out, count):
        count[0] = jnp.where((pl.program_id(0) == 0) & (pl.program_id(1) == 0), 0, count[0]) + 1
        state[...] += x[...] * count[0]
        out[...] = state[...]

    tile = Spec((8, 128), lambda i, j: (i, j))
    specs = {"in_specs": [tile, Spec((8, 128), lambda i, j: (0, j))], "out_specs": tile}
    scratch = [pltpu.SMEM((1,), f32)]
    return pl.pallas_call(body, like(x.shape, f32), grid=(3, 2), scratch_shapes=scratch, **specs)(x, state)


@kernel("axis 0 of the grid in order", normal(32, 128))
def parallel_axis_that_carries(x):
    def body(x, out, total):
        @pl.when(pl.program_id(0) == 0)
        def _():
            total[...] = jnp.zeros_like(total)

        total[...] += x[...]
        out[...] = total[...]

    rows = Spec((8, 128), lambda i: (i, 0))
    options = {"scratch_shapes": [pltpu.VMEM((8, 128), f32)], "compiler_params": semantics("parallel")}
    return pl.pallas_call(body, like(x.shape, f32), grid=(4,), in_specs=[rows], out_specs=rows, **options)(x)


@kernel("order (1, 0)", given(3), normal(4, 8, 256))
def sum_over_a_dynamic_grid(count, x):
    def body(x, out):
        out[...] = jnp.where(pl.program_id(0) == 0, 0, out[...]) + x[...]

    specs = {
        "in_specs": [Spec((None, 8, 128), lambda r, j: (r, 0, j))],
        "out_specs": Spec((8, 128), lambda r, j: (0, j)),
    }
    return pl.pallas_call(body, like((8, 256), f32), grid=(count[0], 2), **specs)(x)


@kernel("kept blocks", given(3), given(0, 1, 0), normal(24, 128), normal(16, 128))
def unsorted_table_over_a_dynamic_grid(count, ids, x, totals):
    def body(ids, x, _, out):
        out[...] += x[...]

    chosen = Spec((8, 128), lambda i, ids: (ids[i], 0))
    spec = pltpu.PrefetchScalarGridSpec(1, (count[0],), [Spec((8, 128), lambda i, _: (i, 0)), chosen], chosen)
    options = {"input_output_aliases": {2: 0}, "compiler_params": semantics("arbitrary")}
    return pl.pallas_call(body, like(totals.shape, f32), grid_spec=spec, **options)(ids, x, totals)


@kernel("copy of a table", given(1, 0), normal(16, 128))
def table_that_the_body_clears(order, x):
    def body(order, x, out):
        order[0], order[1] = 0, 0
        out[...] = x[...]

    rows = Spec((8, 128), lambda i, order: (order[1 - i], 0))
    out = Spec((8, 128), lambda i, _: (i, 0))
    return prefetching(body, like(x.shape, f32), 1, grid=(2,), in_specs=[rows], out_specs=out)(order, x)


# Kernels written for Triton.


def triton_call(*args, **options):
    return pl.pallas_call(*args, compiler_params=TRITON.CompilerParams(num_warps=4), **options)


@kernel("array of indices", normal(1000), normal(1000))
def masked_vector_add(a, b):
    def body(a, b, out):
        offsets = pl.program_id(0) * 256 + jnp.arange(256)
        mask = offsets < 1000
        total = masked_load(a.at[offsets], mask=mask, other=0.0) + masked_load(b.at[offsets], mask=mask)
        masked_store(out.at[pl.ds(pl.program_id(0) * 256, 256)], total, mask=mask)

    return triton_call(body, like(a.shape, f32), grid=(4,))(a, b)


@kernel("array of indices", normal(20, 50, dtype=bf16))
def masked_tiles(x):
    def body(x, out):
        rows, columns = (pl.program_id(axis) * size + jnp.arange(size) for axis, size in enumerate((16, 32)))
        mask = (rows[:, None] < 20) & (columns[None] < 50)
        tile = masked_load(x.at[rows[:, None], columns[None]], mask=mask, other=1.0).astype(f32)
        window = out.at[pl.ds(pl.program_id(0) * 16, 16), pl.ds(pl.program_id(1) * 32, 32)]
        masked_store(window, tile + tile.sum(), mask=mask)

    return triton_call(body, like(x.shape, f32), grid=(2, 2))(x)


@kernel("atomic", normal(32, 100), lambda generator: np.zeros(100, np.float32))
def atomic_column_sums(x, zeros):
    def body(x, _, out):
        ATOMICS.atomic_add(out, (slice(None),), x[...].sum(0))

    specs = [Spec((8, 100), lambda i: (i, 0)), Spec()]
    return triton_call(body, like((100,), f32), grid=(4,), in_specs=specs, input_output_aliases={1: 0})(
        x, zeros
    )


@kernel("array of indices", given(*range(15, -1, -1)), normal(16, 128))
def gather_and_scatter_rows(order, x):
    def body(order, x, gathered, scattered):
        gathered[...] = x[order[...], :]
        scattered[order[...], :] = 2 * x[...]

    return pl.pallas_call(body, (like(x.shape, f32),) * 2)(order, x)
