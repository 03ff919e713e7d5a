"""Kernels that were reduced from public reports and from wrong results. Each stands for a kind of fault."""

import jax
import jax.numpy as jnp
import torch
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from corpus.case import TPU, Case, collect, like, normal
from corpus.features import SMEM, masked_store
from corpus.small import apply

REPORTED: list[Case] = []
case, WHOLE = collect(REPORTED), pl.BlockSpec()


def numbers(*values):
    return lambda g: torch.tensor(values, dtype=torch.int32)


# Index maps see a table's first values, whatever the body writes to it.


@case(lambda order, pages: 2 * pages[order.long()], numbers(2, 0, 3, 1), normal(4, 8, 128))
def pages_by_table_that_the_body_clears(order, pages):
    """Doubles pages in a table's order, and clears the next entry."""

    def body(order, page, out):
        order[lax.rem(pl.program_id(0) + 1, 4)] = 0
        out[...] = 2 * page[...]

    spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(4,),
        in_specs=[pl.BlockSpec((None, 8, 128), lambda i, order: (order[i], 0, 0))],
        out_specs=pl.BlockSpec((None, 8, 128), lambda i, order: (i, 0, 0)),
    )
    return pl.pallas_call(body, like(pages), grid_spec=spec)(order, pages)


# A `while_loop` whose state is all in refs.


@case(lambda x, n: x * 2 ** n.item(), normal(8, 128), numbers(3), on=TPU)
def doubling_until_counter_in_smem_ends(x, n):
    """Doubles a block while a counter in SMEM lasts."""

    def body(x, n, out, left):
        left[0], out[...] = n[0], x[...]

        def turn(nothing):
            out[...] *= 2
            left[0] -= 1

        lax.while_loop(lambda nothing: left[0] > 0, turn, None)

    return pl.pallas_call(
        body, like(x), in_specs=[pl.BlockSpec(), SMEM], scratch_shapes=[pltpu.SMEM((1,), jnp.int32)]
    )(x, n)


# A dynamic slice of a dynamic slice clamps to the inner one.


@case(lambda x, at: x[3:7][3:], normal(16, 128), numbers(3, 6), tol=0)
def row_past_the_end_of_a_window(x, at):
    """Takes row 6 of a window of 4, which is its last."""

    def body(x, at, out):
        window = lax.dynamic_slice_in_dim(x[...], at[0], 4)
        out[...] = lax.dynamic_slice_in_dim(window, at[1], 1)

    return pl.pallas_call(body, like(x, 1, 128), in_specs=[pl.BlockSpec(), SMEM])(x, at)


# JAX's reverse mode on a call, inside the decorated function.


@case(lambda x: -4 * x**3, normal(16, 128), grad=True)
def force_from_energy_kernel(x):
    """Differentiates a call with `jax.grad`."""

    def body(x, out):
        out[...] = x[...] ** 4

    rows = pl.BlockSpec((8, 128), lambda i: (i, 0))
    energy = pl.pallas_call(body, like(x), grid=(2,), in_specs=[rows], out_specs=rows)
    return -jax.grad(lambda x: energy(x).sum())(x)


# A semaphore that the body makes for itself.


@case(lambda x: x + 1, normal(8, 128))
def copy_with_semaphore_from_empty_ref(x):
    """Waits on a semaphore from `jax.empty_ref`."""

    def body(x, out):
        done = jax.empty_ref(
            jax.ShapeDtypeStruct((), pltpu.SemaphoreType.DMA.dtype), memory_space=pltpu.SEMAPHORE
        )
        pltpu.async_copy(x, out, done).wait()
        out[...] += 1

    return pl.pallas_call(body, like(x), in_specs=[pl.BlockSpec(memory_space=pl.ANY)])(x)


# Compiler flags.


@case(torch.exp, normal(8, 128), on=TPU)
def exp_with_scheduler_flag(x):
    """Sets one of `CompilerParams.flags`."""

    def body(x, out):
        out[...] = jnp.exp(x[...])

    options = pltpu.CompilerParams(flags={"XLA_TPU_FORCE_LP_LLO_SCHEDULER": False})
    return pl.pallas_call(body, like(x), compiler_params=options)(x)


# A store of whole tiles, under a mask that broadcasts.


@case(lambda x, old: torch.cat([x[:5], old[5:]]), normal(16, 128), normal(16, 128), tol=0)
def first_rows_stored_under_column_mask(x, old):
    """Overwrites five rows, by a mask of shape (16, 1)."""

    def body(x, old, out):
        out[...] = old[...]
        masked_store(out, x[...], mask=lax.broadcasted_iota(jnp.int32, (16, 1), 0) < 5)

    return pl.pallas_call(body, like(x))(x, old)


# A `cond` that only chooses between values.


@case(lambda x: x.view(2, 2, 8, 128).cumsum(1).view(32, 128), normal(32, 128), on=TPU)
def running_sum_reset_by_cond(x):
    """Sums blocks in pairs, and resets its state with `lax.cond`."""

    def body(x, out, state):
        before = state[...]
        start = lax.cond(pl.program_id(0) % 2 == 0, lambda: jnp.zeros_like(before), lambda: before)
        out[...] = state[...] = start + x[...]

    rows = pl.BlockSpec((8, 128), lambda i: (i, 0))
    return pl.pallas_call(
        body,
        like(x),
        grid=(4,),
        in_specs=[rows],
        out_specs=rows,
        scratch_shapes=[pltpu.VMEM((8, 128), x.dtype)],
    )(x)


# A call under `shard_map`, on a mesh of one device.


@case(lambda x, w: x @ w, normal(16, 128), normal(128, 128))
def product_under_shard_map_of_one(x, w):
    """A tensor-parallel product, with its `psum`, on one device. sm90: the simulation raises a raw ValueError."""

    def body(x, w, out):
        out[...] = x[...] @ w[...]

    def local(x, w):
        return lax.psum(pl.pallas_call(body, like(x))(x, w), "model")

    mesh = jax.sharding.Mesh(jax.devices()[:1], ("model",))
    return jax.shard_map(
        local, mesh=mesh, in_specs=(jax.P(None, "model"), jax.P("model")), out_specs=jax.P(), check_vma=False
    )(x, w)


# A maximum whose gradient does not cancel.


def _peak(x):
    return x.max(1, keepdims=True)


def _top(x):
    return x.amax(1, keepdim=True)


@case(lambda x, y: y * (1 + _top(x) - _top(x).detach()), normal(8, 128), normal(8, 128), grad=True)
def straight_through_top_gate(x, y):
    """A router's gate is 1 with the gradient of its top score."""

    def gated(x, y):
        top = _peak(x)
        return y * (1 + top - lax.stop_gradient(top))

    return apply(gated, x, y)


def _damped(x):
    weights = (x - _top(x).detach()).exp()
    return (weights * x).sum(1, keepdim=True) / (weights.sum(1, keepdim=True) + 0.5)


@case(_damped, normal(8, 512), grad=True)
def online_softmax_with_detached_maximum(x):
    """The running maximum is under `stop_gradient`, and the epilogue adds to the mass."""

    def body(x, out):
        def step(j, carry):
            peak, mass, total = carry
            part = x[:, pl.ds(pl.multiple_of(j * 128, 128), 128)]
            new = jnp.maximum(peak, _peak(part))
            weights, fade = jnp.exp(part - lax.stop_gradient(new)), lax.stop_gradient(jnp.exp(peak - new))
            sums = (terms.sum(1, keepdims=True) for terms in (weights, weights * part))
            return new, *(fade * old + more for old, more in zip((mass, total), sums))

        zeros = jnp.zeros((8, 1), x.dtype)
        _, mass, total = lax.fori_loop(0, 4, step, (jnp.full((8, 1), -1e30, x.dtype), zeros, zeros))
        out[...] = total / (mass + 0.5)

    return pl.pallas_call(body, like(x, 8, 1))(x)


@case(lambda x: x / (_top(x.abs()) / 2**23 + 1e-12), normal(8, 128), grad=True)
def scale_to_24_bits(x):
    """The maximum enters at a rate below 1e-6."""
    return apply(lambda x: x / (_peak(abs(x)) / 2**23 + 1e-12), x)


# An index from data.


@case(lambda lengths, x: x[lengths.long() - 1], numbers(0), normal(8, 128), tol=0)
def last_token_of_an_empty_sequence(lengths, x):
    def body(lengths, x, out):
        out[0] = x[lengths[0] - 1]

    return pl.pallas_call(body, like(x, 1, 128), in_specs=[SMEM, WHOLE])(lengths, x)


@case(lambda at, x: x[[-1, 0, -3]], numbers(-1, 0, -3), normal(3, 8, 128), grad=True, tol=0)
def blocks_counted_from_the_end(at, x):
    chosen, own = (
        pl.BlockSpec((None, 8, 128), f) for f in (lambda i, at: (at[i], 0, 0), lambda i, at: (i, 0, 0))
    )
    spec = pltpu.PrefetchScalarGridSpec(1, (3,), [chosen], own)
    return pl.pallas_call(lambda at, x, out: out.set(x[...]), like(x), grid_spec=spec)(at, x)


@case(lambda at, x: x[-16:-8], numbers(-16), normal(32, 128), tol=0)
def copy_counted_from_the_end(at, x):
    def body(at, x, out):
        pltpu.sync_copy(x.at[pl.ds(pl.multiple_of(at[0], 8), 8)], out)

    return pl.pallas_call(body, like(x, 8, 128), in_specs=[SMEM, pl.BlockSpec(memory_space=pl.ANY)])(at, x)


@case(
    lambda at, x: x[[-1, 2, -8, 0, 1, 1, -2, 7]],
    numbers(-1, 2, -8, 0, 1, 1, -2, 7),
    normal(8, 128),
    on=TPU,
    tol=0,
)
def rows_at_an_array_of_negative_indices(at, x):
    return pl.pallas_call(lambda at, x, out: out.set(x[at[...], :]), like(x))(at, x)


@case(lambda at, x: torch.cat([x[:7], -x[:1]]), numbers(99), normal(8, 128), tol=0)
def store_past_the_end(at, x):
    def body(at, x, out):
        out[...] = x[...]
        out[at[0]] = -x[0]

    return pl.pallas_call(body, like(x), in_specs=[SMEM, WHOLE])(at, x)
