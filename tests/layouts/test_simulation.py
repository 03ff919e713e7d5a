"""A simulation reports what would go wrong on a chip, and is usable afterwards."""

import jax
import jax.numpy as jnp
import pytest
import torch
from jax._src import dispatch
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from layouts.support import assert_simulates

import torch_pallas as tp
from torch_pallas._private import tpu_interpreter

X = torch.arange(32 * 128.0).view(32, 128)
TILE = jax.ShapeDtypeStruct((8, 128), jnp.float32)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@tp.kernel
def window(start, x, pace):
    def body(start, x, out):
        out[...] = x[pl.ds(start[0] * pace, 8), :]

    return pl.pallas_call(body, TILE)(start, x)


@pytest.mark.parametrize(("pace", "good", "bad"), [(8, 3, 4), (1, 24, 25), (1, 0, -1)])
def test_a_read_out_of_bounds(pace, good, bad):
    with tp.simulate("v5e"):
        with pytest.raises(tp.KernelError, match="simulated v5e: a read.* is out of bounds") as caught:
            window(ints(bad), X, pace)
        assert "pl.ds(start[0]" in caught.value.location.source
        assert window(ints(good), X, pace).equal(X[good * pace :][:8])


def test_a_repair_does_not_hide_a_read_out_of_bounds():
    @tp.kernel
    def lanes(start, x):
        def body(start, x, out):
            out[...] = x[:, pl.ds(start[0], 128)]

        return pl.pallas_call(body, TILE)(start, x)

    with tp.simulate("v5e"), pytest.raises(tp.KernelError, match="starts at 385, and only 0 to 384 fit"):
        lanes(ints(385), X.view(8, 512))


def test_a_block_that_a_table_puts_out_of_bounds():
    @tp.kernel
    def lookup(ids, x):
        def body(_, x, out):
            out[...] = x[...]

        spec = pltpu.PrefetchScalarGridSpec(1, (1,), [pl.BlockSpec((8, 128), lambda i, ids: (ids[i], 0))])
        return pl.pallas_call(body, TILE, grid_spec=spec)(ids, x)

    with tp.simulate("v5e"), pytest.raises(tp.KernelError, match="block of `x` is out of bounds"):
        lookup(ints(4), X)


@tp.kernel
def copied(x, wait):
    def body(x, out, buffer, done):
        copy = pltpu.make_async_copy(x.at[pl.ds(8, 8)], buffer, done)
        if wait != "unstarted":
            copy.start()
        if wait in ("before", "unstarted"):
            copy.wait()
        out[...] = jnp.zeros_like(out) if wait == "never" else buffer[...]
        if wait == "after":
            copy.wait()

    scratch = [pltpu.VMEM((8, 128), x.dtype), pltpu.SemaphoreType.DMA]
    return pl.pallas_call(body, TILE, in_specs=[pl.BlockSpec(memory_space=pl.ANY)], scratch_shapes=scratch)(x)


@pytest.mark.parametrize(
    ("wait", "message"),
    [("after", "accesses race"), ("never", "never waited for"), ("unstarted", "never comes")],
)
def test_a_copy_and_a_wait_that_do_not_match(wait, message, capsys):
    with tp.simulate("v5e"):
        with pytest.raises(tp.KernelError, match=message) as caught:
            copied(X, wait)
        assert copied(X, "before").equal(X[8:16])
    assert caught.value.location.file == __file__
    assert capsys.readouterr().out == ""


def test_a_wait_for_a_device_that_has_finished():
    def body(x, out, ready):
        pl.when(jax.lax.axis_index("x") == 0)(lambda: pl.semaphore_signal(ready, device_id=(1,)))
        pl.semaphore_wait(ready)
        out[...] = x[...]

    @tp.kernel
    def one_sided(x):
        call = pl.pallas_call(body, TILE, scratch_shapes=[pltpu.SemaphoreType.REGULAR])
        mesh, rows = jax.sharding.AbstractMesh((2,), ("x",)), jax.sharding.PartitionSpec("x")
        return jax.shard_map(call, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)(x)

    with tp.simulate("v5e"), pytest.raises(tp.KernelError, match="a signal that never comes"):
        one_sided(X[:16])


def test_a_pipeline_may_copy_the_padding_of_its_last_tile():
    def double(x, out):
        out[...] = 2 * x[...]

    def body(x, out):
        rows = pl.BlockSpec((8, 128), lambda i: (i, 0))
        pltpu.emit_pipeline(double, grid=(3,), in_specs=[rows], out_specs=rows)(x, out)

    anywhere = pl.BlockSpec(memory_space=pl.ANY)
    kernel = tp.kernel(lambda x: pl.pallas_call(body, x, in_specs=[anywhere], out_specs=anywhere)(x))
    assert_simulates(kernel, [X[:20]], 2 * X[:20], "v5e", 0)


def test_an_output_that_is_read_first_starts_as_zeros():
    def body(x, out):
        out[...] += x[...]

    with tp.simulate("v5e"):
        assert torch.equal(tp.kernel(lambda x: pl.pallas_call(body, x)(x))(X), X)


@tp.kernel
def scheduled(counts, shift, x, in_place):
    """Written as a grouped matmul is, so that its table is trusted to be in sequence."""
    ids = jnp.roll(jnp.repeat(jnp.arange(2), counts, total_repeat_length=3), shift[0])

    def body(ids, x, _, out):
        out[...] = x[...]

    specs = [pl.BlockSpec((8, 128), lambda i, ids: (i, 0)), pl.BlockSpec(memory_space=pl.ANY)]
    out = pl.BlockSpec((8, 128), lambda i, ids: (ids[i], 0))
    return pl.pallas_call(
        body,
        jax.ShapeDtypeStruct((16, 128), x.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(1, (counts.sum(),), specs, out),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",)),
        input_output_aliases={2: 0} if in_place else {},
    )(ids, x, x[:16])


@pytest.mark.parametrize("in_place", [False, True])
def test_a_trusted_table_that_is_not_sorted(in_place):
    with tp.simulate("v5e"):
        with pytest.raises(tp.KernelError, match="comes back to"):
            scheduled(ints(2, 1), ints(-1), X, in_place)
        assert scheduled(ints(2, 1), ints(0), X, in_place).equal(X[8:24])


def test_two_cores_share_a_parallel_axis():
    def body(x, out):
        out[...] = x[...] + pl.program_id(0)

    rows, params = pl.BlockSpec((8, 128), lambda i: (i, 0)), pltpu.CompilerParams(("parallel",))
    options = {"grid": (4,), "in_specs": [rows], "out_specs": rows, "compiler_params": params}
    kernel = tp.kernel(lambda x: pl.pallas_call(body, x, **options)(x))
    assert_simulates(kernel, [X], X + torch.arange(32)[:, None] // 8, "v5p", 0)


@tp.kernel
def delayed(x, first):
    """Adds to each block a row of the one before, which it keeps in part of its scratch."""

    def body(x, out, kept):
        out[...] = x[...] + jnp.where(pl.program_id(0) == 0 if first == "by id" else x[0, 0] == 0, 0, kept[0])
        kept[0] = x[7]

    rows, params = pl.BlockSpec((8, 128), lambda i: (i, 0)), pltpu.CompilerParams(("parallel",))
    options = {"in_specs": [rows], "out_specs": rows, "scratch_shapes": [pltpu.VMEM((8, 128), x.dtype)]}
    return pl.pallas_call(body, x, grid=(4,), compiler_params=params, **options)(x)


@pytest.mark.parametrize("first", ["by id", "by data"])
def test_scratch_that_a_parallel_axis_carries_keeps_its_order_on_two_cores(first):
    assert_simulates(delayed, [X, first], delayed(X, first), "v4", 0)


def test_random_bits_are_those_of_the_cpu():
    def body(x, out):
        pltpu.prng_seed(7)
        out[...] = pltpu.prng_random_bits(out.shape).astype(jnp.int32)

    kernel = tp.kernel(lambda x: pl.pallas_call(body, jax.ShapeDtypeStruct((8, 128), jnp.int32))(x))
    expected = kernel(X)
    assert len(expected.unique()) > 1000
    assert_simulates(kernel, [X], expected, "v5e", 0)


def test_a_failure_of_the_users_own_interpreter_leaves_nothing_behind():
    def body(x, out):
        out[...] = x[pl.ds(pl.program_id(0) + 30, 8), :]

    two_cores = tpu_interpreter.parameters(2, detect_races=False)
    with pytest.raises(RuntimeError, match="Out-of-bounds"):
        jax.block_until_ready(pl.pallas_call(body, TILE, grid=(1,), interpret=two_cores)(X.numpy()))
    dispatch.runtime_tokens.clear()
    with tp.simulate("v5e"):
        assert torch.equal(window(ints(1), X, 8), X[8:16])
