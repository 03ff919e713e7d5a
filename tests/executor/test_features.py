"""Each of Pallas's operations, beside plain NumPy. JAX's own interpreter lacks or mistakes many of them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from corpus.case import like
from corpus.features import ANY, ATOMICS, cores, masked_load, masked_store
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import Primitive
from jax.interpreters import mlir

import torch_pallas as tp
from torch_pallas._private import refs

X = np.arange(8 * 16, dtype=np.float32).reshape(8, 16)


def run(body, *arrays, shape=None, dtype=None, **options):
    @tp.kernel
    def kernel(*arrays):
        return pl.pallas_call(body, like(arrays[0], *shape or (), dtype=dtype), **options)(*arrays)

    return kernel(*map(torch.tensor, arrays)).numpy()


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


INDEXERS = {
    "strided": (lambda n: (pl.ds(n, 3, 2), pl.ds(1, 5, 3)), np.s_[2:7:2, 1:14:3]),
    "from_the_end": (lambda n: (n - 3, slice(None)), np.s_[-1]),
    "rows": (lambda n: (jnp.arange(3) * n, slice(None)), np.s_[0:6:2]),
    "columns": (lambda n: (pl.ds(n, 4), jnp.arange(3) * 5), np.s_[2:6, 0:15:5]),
    "grid": (lambda n: (jnp.arange(3)[:, None] + n, jnp.arange(4)[None] * 2), np.s_[2:5, 0:8:2]),
    "diagonal": (lambda n: (jnp.arange(4), jnp.arange(4) + n), (np.arange(4), np.arange(4) + 2)),
}


@pytest.mark.parametrize("name", INDEXERS)
def test_loads_and_stores(name):
    traced, static = INDEXERS[name]

    def body(x, n, out):
        out[...] = x[...]
        out[traced(n[0])] = -x[traced(n[0])]

    np.testing.assert_array_equal(run(body, X, np.int32([2])), changed(X, static, -X[static]))


def test_index_arrays_apart_through_a_view():
    def body(x, out):
        out[...] = x[...]
        index = (jnp.arange(2), slice(1, 3), jnp.arange(2) + 1)
        out.at[1][index] = x.at[0][index] * 2

    x = X.reshape(2, 4, 4, 4)
    expected = x.copy()
    expected[1][[0, 1], 1:3, [1, 2]] = x[0][[0, 1], 1:3, [1, 2]] * 2
    np.testing.assert_array_equal(run(body, x), expected)


def test_views_of_views_reshapes_and_bitcasts():
    def body(x, out):
        out[...] = x[...]
        out.at[pl.ds(2, 4)].at[pl.ds(1, 2), pl.ds(8, 8)][1, :] = x.reshape(16, 8)[3]
        out.reshape(4, 32).at[3][pl.ds(14, 4)] = jnp.zeros(4)
        out.bitcast(jnp.int32)[0] = x.bitcast(jnp.int32)[0] | jnp.int32(-(2**31))
        out.bitcast(jnp.bfloat16)[3] = jnp.ones(16, jnp.bfloat16)

    expected = changed(changed(X, np.s_[4, 8:], X[1, 8:]), 0, -X[0])
    expected.reshape(-1)[110:114], expected[1] = 0, 1
    np.testing.assert_array_equal(run(body, X), expected)


@pytest.mark.parametrize("with_arrays", [False, True])
def test_masked_accesses_may_reach_past_both_ends(with_arrays):
    def body(x, out):
        start = pl.program_id(0) * 16
        at = lambda start: start + jnp.arange(16) if with_arrays else pl.ds(start, 16)
        inside = lambda start: (start + jnp.arange(16) >= 0) & (start + jnp.arange(16) < 37)
        near = [masked_load(x.at[at(start + d)], mask=inside(start + d), other=0.0) for d in (-1, 0, 1)]
        masked_store(out.at[at(start)], sum(near), mask=inside(start))

    x = X.reshape(-1)[1:38]
    np.testing.assert_array_equal(run(body, x, grid=(3,)), np.convolve(x, np.ones(3), "same"))


@pytest.mark.parametrize("swapped", [False, True])
def test_masked_tiles_picked_by_index_arrays(swapped):
    def body(x, out):
        rows, columns = (pl.program_id(axis) * size + jnp.arange(size) for axis, size in enumerate((3, 5)))
        rows, columns = (rows[None], columns[:, None]) if swapped else (rows[:, None], columns[None])
        inside = (rows < 8) & (columns < 16)
        masked_store(
            out.at[rows, columns], masked_load(x.at[1, rows, columns], mask=inside) + rows, mask=inside
        )

    found = run(body, np.stack([X * 0, X]), shape=X.shape, grid=(3, 4))
    np.testing.assert_array_equal(found, X + np.arange(8)[:, None])


def test_atomics_count_every_repeated_index():
    def body(keys, out):
        out[...] = jnp.zeros(out.shape, out.dtype)
        found = keys[...]
        ATOMICS.atomic_add(out, (0, found), jnp.ones(8, jnp.int32), mask=found != 3)
        ATOMICS.atomic_max(out, (1, found), jnp.arange(8))
        ATOMICS.atomic_or(out, (2, found), 1 << jnp.arange(8))
        out[4] = ATOMICS.atomic_add(out, (3, found), jnp.ones(8, jnp.int32))

    found = run(body, np.int32([1, 3, 1, 0, 3, 1, 7, 7]), shape=(5, 8))
    expected = [[1, 3, 0, 0, 0, 0, 0, 2], [3, 5, 0, 4, 0, 0, 0, 7], [8, 37, 0, 18, 0, 0, 0, 192]]
    np.testing.assert_array_equal(found, [*expected, [1, 3, 0, 2, 0, 0, 0, 2], [0, 0, 1, 0, 1, 2, 0, 1]])


def test_a_spin_lock():
    def body(x, lock, out):
        lax.while_loop(lambda _: ATOMICS.atomic_cas(lock, 0, 1) == 1, lambda n: n, 0)
        out[...] = jnp.where(pl.program_id(0) == 0, 0, out[...]) + x[pl.program_id(0)] * lock[...]
        ATOMICS.atomic_xchg(lock, (), 0)

    np.testing.assert_array_equal(run(body, X, np.int32(0), shape=(16,), grid=(8,)), X.sum(0))


def test_tpu_operations_on_merged_steps():
    def body(x, out):
        rolled = pltpu.roll(x[...], pl.program_id(0), 1) + pltpu.roll(x[...], 1, 1, stride=2, stride_axis=0)
        halves = pltpu.bitcast(x[...], jnp.bfloat16)
        out[...] = rolled + halves[1::2] + pl.reciprocal(jnp.full_like(rolled, 4))

    block = pl.BlockSpec((2, 16), lambda i: (i, 0))
    expected = [np.roll(row, n // 2) + np.roll(row, 1 + n % 2 * 2) + row + 0.25 for n, row in enumerate(X)]
    np.testing.assert_array_equal(run(body, X, grid=(4,), in_specs=[block], out_specs=block), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(pltpu, "repeat"), reason="newer JAX has only jnp.tile")
def test_repeat_tiles_as_the_chip_does():
    def body(x, out):
        out[...] = pltpu.repeat(x[:, :8], 2, 1)

    np.testing.assert_array_equal(run(body, X), np.tile(X[:, :8], 2))


def test_a_copy_whose_size_is_data_and_semaphores():
    def body(x, n, out, done):
        out[...] = jnp.zeros(out.shape)
        pltpu.async_copy(x.at[pl.ds(n[0] + 2, n[0])], out.at[pl.ds(1, n[0])], done).wait()

        def scoped(flags):
            pl.semaphore_signal(flags.at[1], 5)
            pl.semaphore_wait(flags.at[1], 2)
            out[7] = jnp.full(16, pl.semaphore_read(flags.at[1]), jnp.float32)

        pl.run_scoped(scoped, pltpu.SemaphoreType.REGULAR((2,)))

    expected = changed(changed(X * 0, np.s_[1:4], X[5:]), 7, 3)
    np.testing.assert_array_equal(
        run(body, X, np.int32([3]), scratch_shapes=[pltpu.SemaphoreType.DMA]), expected
    )


@pytest.mark.parametrize("rows", [32, 27])
def test_a_pipeline_inside_a_kernel(rows):
    def step(x, out):
        out[...] = x[...] * 2 + pl.program_id(1)

    def body(x, out):
        block = pl.BlockSpec((8, 128), lambda i, j: (i, j))
        pltpu.emit_pipeline(step, grid=(4, 2), in_specs=[block], out_specs=[block])(x, out)

    x = np.random.default_rng(0).integers(0, 99, (rows, 256)).astype(np.float32)
    np.testing.assert_array_equal(run(body, x, in_specs=[ANY], out_specs=ANY), x * 2 + np.arange(256) // 128)


def test_bounded_slices_in_a_pipeline():
    def step(x, out):
        out[...] = x[...] + pl.program_id(0)

    def body(x, ends, out):
        block = pl.BlockSpec((pl.BoundedSlice(16), 128), lambda i: (pl.ds(ends[i], ends[i + 1] - ends[i]), 0))
        pltpu.emit_pipeline(step, grid=(3,), in_specs=[block], out_specs=[block])(x, out)

    x, specs = np.tile(X, (4, 8)), [ANY, pl.BlockSpec(memory_space=pltpu.SMEM)]
    found = run(body, x, np.int32([0, 8, 24, 32]), in_specs=specs, out_specs=ANY)
    np.testing.assert_array_equal(found, x + np.repeat([0, 1, 2], [8, 16, 8])[:, None])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(pl, "core_map"), reason="needs pl.core_map")
def test_a_kernel_on_a_mesh_of_cores():
    @tp.kernel
    def kernel(x):
        def with_refs(refs):
            @pl.core_map(cores(2))
            def _():
                def scoped(buffer):
                    rows = pl.ds(lax.axis_index("core") * 4, 4)
                    pltpu.sync_copy(refs[0].at[rows], buffer)
                    buffer[...] += lax.axis_index("core")
                    pltpu.sync_copy(buffer, refs[1].at[rows])

                pl.run_scoped(scoped, pltpu.VMEM((4, 16), jnp.float32))

        return pl.run_state(with_refs)((x, jnp.zeros_like(x)))[1]

    np.testing.assert_array_equal(kernel(torch.tensor(X)), X + np.arange(8)[:, None] // 4)


@pytest.mark.skipif(not hasattr(pl, "kernel"), reason="needs pl.kernel")
def test_pl_kernel():
    def body(x, out):
        pltpu.sync_copy(x.at[pl.ds(0, 4)], out.at[pl.ds(4, 4)])
        pltpu.sync_copy(x.at[pl.ds(4, 4)], out.at[pl.ds(0, 4)])

    kernel = tp.kernel(lambda x: pl.kernel(body, like(x), mesh=cores(1))(x))
    np.testing.assert_array_equal(kernel(torch.tensor(X)), np.roll(X, 4, 0))


def test_the_generator_follows_its_seeds():
    def body(seeds, out):
        pltpu.prng_seed(seeds[pl.program_id(0)])
        out[0] = pltpu.prng_random_bits(out.shape[1:]).astype(out.dtype)
        out[1] = pltpu.stateful_bits(out.shape[1:], jnp.uint32).astype(out.dtype)

    block = pl.BlockSpec((None, 2, 32, 128), lambda i: (i, 0, 0, 0))
    bits = run(body, np.int32([7, 8, 7]), shape=(3, 2, 32, 128), grid=(3,), out_specs=block)
    assert (bits[0] == bits[2]).all() and (bits[0] != bits[1]).all() and (bits[0, 0] != bits[0, 1]).all()
    assert abs(np.unpackbits(bits.view(np.uint8)).mean() - 0.5) < 0.01


@pytest.mark.parametrize("on_chip", [False, True])
def test_keys(on_chip):
    @tp.kernel
    def kernel(x):
        def body(key, out):
            out[...] = jax.random.uniform(jax.random.fold_in(key[...], pl.program_id(0)), out.shape)

        key = pltpu.to_pallas_key(jax.random.key(0)) if on_chip else jax.random.key(0)
        specs = {
            "in_specs": [pl.BlockSpec(memory_space=pltpu.SMEM)],
            "out_specs": pl.BlockSpec((4, 16), lambda i: (i, 0)),
        }
        return pl.pallas_call(body, like(x), grid=(2,), **specs)(key)

    found = kernel(torch.tensor(X)).numpy()
    assert len(np.unique(found)) == found.size and abs(found.mean() - 0.5) < 0.1
    if not on_chip:
        np.testing.assert_array_equal(
            found[4:], jax.random.uniform(jax.random.fold_in(jax.random.key(0), 1), (4, 16))
        )


def test_prints_come_in_order(capfd):
    def body(x, out):
        pl.debug_print("step {}", pl.program_id(0))
        out[...] = x[...]

    block = pl.BlockSpec((4, 16), lambda i: (i, 0))
    np.testing.assert_array_equal(run(body, X, grid=(2,), in_specs=[block], out_specs=block), X)
    jax.effects_barrier()
    assert capfd.readouterr().out == "step 0\nstep 1\n"


def test_a_remote_copy_is_refused():
    def body(x, out, sent, received):
        pltpu.async_remote_copy(x, out, sent, received, 0, pl.DeviceIdType.LOGICAL).wait()

    with pytest.raises(tp.UnsupportedError, match=r"(?s)another device.*test_features.py.*tp.simulate"):
        run(body, X, in_specs=[ANY], out_specs=ANY, scratch_shapes=[pltpu.SemaphoreType.DMA] * 2)


@pytest.mark.parametrize(
    "dtype",
    [torch.bool, torch.int8, torch.int64, torch.float8_e4m3fn, torch.bfloat16, torch.float16, torch.float64],
)
def test_ragged_blocks_of_each_dtype(dtype, device):
    @tp.kernel
    def transpose(x):
        def body(x, out):
            @pl.when(pl.program_id(0) + pl.program_id(1) >= 0)
            def _():
                out[...] = x[...].T

        block = lambda order: pl.BlockSpec((4, 4), lambda *ids: ids[::order])
        return pl.pallas_call(body, like(x, 10, 7), grid=(2, 3), in_specs=[block(1)], out_specs=block(-1))(x)

    x = torch.randn(7, 10, dtype=torch.float64).mul(2**40 if dtype == torch.int64 else 3).trunc().to(dtype)
    assert torch.equal(transpose(x.to(device)).cpu().double(), x.T.double())


@pytest.mark.parametrize("steps", [0, 3])
def test_a_dynamic_grid_leaves_the_rest_of_an_aliased_output(steps):
    @tp.kernel
    def kernel(x, steps, nothing):
        def body(x, nothing, out):
            out[...] = x[...] + pl.num_programs(0) + nothing[...].sum()

        block = pl.BlockSpec((1, 16), lambda i: (i, 0))
        specs = {"in_specs": [block, pl.BlockSpec()], "out_specs": block, "input_output_aliases": {0: 0}}
        return pl.pallas_call(body, like(x), grid=(steps,), **specs)(x, nothing)

    found = kernel(torch.tensor(X), torch.tensor(steps, dtype=torch.int32), torch.zeros(0, 4))
    np.testing.assert_array_equal(found, changed(X, np.s_[:steps], X[:steps] + steps))


def test_a_block_out_of_range_inside_a_loop_is_named():
    @tp.kernel
    def kernel(x, tables):
        def body(table, page, out):
            out[...] = page[...]

        specs = [pl.BlockSpec((1, 16), place) for place in (lambda i, t: (t[i], 0), lambda i, t: (i, 0))]
        layout = pltpu.PrefetchScalarGridSpec(1, (2,), specs[:1], specs[1])
        return lax.map(lambda table: pl.pallas_call(body, like(x, 2, 16), grid_spec=layout)(table, x), tables)

    tables = torch.tensor([[1, 0], [7, 3]], dtype=torch.int32)
    for wrong in (tables + 1, tables - 9):
        with pytest.raises(tp.KernelError, match=r"(?s)`page`.*out of range.*test_features.py"):
            kernel(torch.tensor(X), wrong)
    np.testing.assert_array_equal(kernel(torch.tensor(X), tables), X[tables])


def shift_rows(ref, x):
    ref[1:, :] = ref[:-1, :] + 1


def shift_a_slice_of_the_whole(ref, x):
    ref[:, 2:6] = (x[...] - ref[...])[:, :4]


def shift_all_but_a_constant_corner(ref, x):
    ref[1:, :] = jnp.concatenate([jnp.ones((3, 1), x.dtype), ref[:-1, 1:]], axis=1)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("batch", [(), (1,)])
@pytest.mark.parametrize("store", [shift_rows, shift_a_slice_of_the_whole, shift_all_but_a_constant_corner])
def test_a_store_may_overlap_what_its_value_was_read_from(store, batch, dtype, device):
    def body(x, out):
        out[...] = x[...] * x[...]
        store(out, x)

    x = np.arange(32, dtype=dtype).reshape(4, 8)
    expected = np.empty_like(x)
    body(x, expected)
    kernel = tp.kernel(lambda x: pl.pallas_call(body, like(x))(x).reshape(*batch, 4, 8))
    np.testing.assert_array_equal(kernel(torch.tensor(x).to(device)).cpu().reshape(4, 8), expected)


def read_in_a_branch(ref, step):
    ref[1:, :] = lax.cond(step == 0, lambda: ref[:-1, :], lambda: jnp.ones((3, 8))) + 1


def read_before_a_branch(ref, step):
    rows = ref[:-1, :]
    pl.when(step > 0)(lambda: ref.__setitem__(..., jnp.zeros((4, 8))))
    ref[1:, :] = rows + 1


def read_in_a_loop(ref, step):
    ref[1:, :] = lax.fori_loop(0, step + 1, lambda _, rows: rows + ref[:-1, :], jnp.ones((3, 8)))


@pytest.mark.parametrize("store", [read_in_a_branch, read_before_a_branch, read_in_a_loop])
def test_an_overlap_is_seen_through_control_flow_that_xla_folds(store, device):
    def body(x, out):
        out[...] = x[...] * x[...]
        store(out, pl.program_id(0))

    x = torch.arange(32.0).reshape(4, 8)
    kernel = tp.kernel(lambda x: pl.pallas_call(body, like(x), grid=(1,))(x)[None])
    assert torch.equal(kernel(x.to(device)).cpu()[0], torch.cat([x[:1] ** 2, x[:-1] ** 2 + 1]))


def test_an_update_of_the_elements_that_were_read_needs_no_branch():
    def body(x, out):
        out[...] = x[...]

        @pl.loop(1, 8)
        def _(row):
            out[row, 2:9] += jnp.where(x[row, :7] > 0, out[row - 1, 2:9], 0)

    kernel = tp.kernel(lambda x: pl.pallas_call(body, like(x))(x))
    assert "stablehlo.case" not in tp.lower(kernel, (torch.tensor(X),), target="cpu").stablehlo


def test_a_strided_load_of_a_large_bfloat16_ref():
    def body(x, out):
        out[...] = x[pl.ds(0, 129, 2), :]

    x = torch.randn(257, 128).bfloat16()
    assert torch.equal(tp.kernel(lambda x: pl.pallas_call(body, like(x, 129, 128))(x))(x), x[::2])


def test_an_operation_that_only_xla_knows_runs_in_the_executor_and_is_named():
    twice = Primitive("twice")
    twice.def_abstract_eval(lambda x: x)
    mlir.register_lowering(twice, mlir.lower_fun(lambda x: x + x, multiple_results=False))

    def body(x, out):
        out[...] = twice.bind(x[...]).cumsum(0)

    rows = pl.BlockSpec((2, 16), lambda i: (i, 0))
    kernel = tp.kernel(lambda x: pl.pallas_call(body, like(x), grid=(4,), in_specs=[rows], out_specs=rows)(x))
    np.testing.assert_array_equal(kernel(torch.tensor(X)), (2 * X).reshape(4, 2, 16).cumsum(1).reshape(8, 16))
    (rewrite,) = tp.lower(kernel, (torch.tensor(X),), target="cpu").rewrites
    assert (rewrite.what, rewrite.file) == ("ran body in the executor", __file__) and "`twice`" in rewrite.why


def test_nextafter_moves_with_its_first_operand():
    def body(x, out):
        out[...] = jnp.nextafter(x[...], jnp.inf) * x[...]

    x = torch.tensor(X, requires_grad=True)
    tp.kernel(lambda x: pl.pallas_call(body, like(x))(x))(x).sum().backward()
    torch.testing.assert_close(x.grad, 2 * x)


def test_a_product_that_names_a_gpu_algorithm():
    def body(x, out):
        out[...] = jnp.dot(x[...], x[...].T, precision=lax.DotAlgorithmPreset.TF32_TF32_F32)

    x = torch.tensor(X)
    assert torch.equal(tp.kernel(lambda x: pl.pallas_call(body, like(x, 8, 8))(x))(x), x @ x.T)


def test_an_integer_index_counts_from_the_end_in_a_masked_access():
    def body(x, n, out):
        out[...] = refs.masked_load(x, (n[0], pl.ds(0, 16)), jnp.arange(16) < 9, 0.0)

    np.testing.assert_array_equal(run(body, X, np.int32([-2]), shape=(16,)), X[-2] * (np.arange(16) < 9))
