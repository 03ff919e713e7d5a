"""Pallas kernels, as their users write them."""

import functools
import importlib.util

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import torch_pallas as tp

# jax 0.12 has no Triton back end, and so no way to name warps and stages.
_TRITON = "jax.experimental.pallas.triton"
TUNED = importlib.util.find_spec(_TRITON) and importlib.import_module(_TRITON).CompilerParams(
    num_warps=8, num_stages=3
)
B, Array, F32 = pl.BlockSpec, jax.ShapeDtypeStruct, jnp.float32
dot = functools.partial(jnp.dot, preferred_element_type=F32)
dot_t = functools.partial(
    lax.dot_general, dimension_numbers=(((1,), (1,)), ((), ())), preferred_element_type=F32
)


def by_rows(f, height, *arrays, whole=0):
    """`f` on blocks of rows. Each step sees all of the last `whole` arrays."""

    def body(*refs):
        for ref, value in zip(
            refs[len(arrays) :], jax.tree.leaves(f(*(r[...] for r in refs[: len(arrays)])))
        ):
            ref[...] = value

    rows, out = lambda x: B((height, x.shape[1]), lambda i: (i, 0)), jax.eval_shape(f, *arrays)
    specs = [*map(rows, arrays[: len(arrays) - whole]), *[B()] * whole]
    grid = (len(arrays[0]) // height,)
    return pl.pallas_call(body, out, grid=grid, in_specs=specs, out_specs=jax.tree.map(rows, out))(*arrays)


@tp.kernel
def swiglu(gate, up):
    return by_rows(lambda g, u: (jax.nn.silu(g.astype(F32)) * u).astype(g.dtype), 64, gate, up)


@tp.kernel
def rms_norm(x, weight):
    def f(x, weight):
        y = x.astype(F32)
        return (y * lax.rsqrt(jnp.mean(y * y, 1, keepdims=True) + 1e-6) * weight).astype(x.dtype)

    return by_rows(f, 128, x, weight, whole=1)


@tp.kernel
def softmax(x):
    return by_rows(lambda x: jax.nn.softmax(x.astype(F32)).astype(x.dtype), 8, x)


@tp.kernel
def top_8(x):
    return by_rows(lambda x: tuple(lax.top_k(x, 8)), 128, x)


@tp.kernel
def sort_rows(x):
    return by_rows(lambda x: jnp.sort(x, 1), 8, x)


@tp.kernel
def matmul_for_tpu(a, b):
    (m, k), n = a.shape, b.shape[1]
    bm, bk, bn = min(m, 512), min(k, 1024), min(n, 1024)

    def body(a, b, out, total):
        @pl.when(pl.program_id(2) == 0)
        def _():
            total[...] = jnp.zeros_like(total)

        total[...] += dot(a[...], b[...])

        @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
        def _():
            out[...] = total[...].astype(out.dtype)

    return pl.pallas_call(
        body,
        Array((m, n), a.dtype),
        grid=(m // bm, n // bn, k // bk),
        in_specs=[B((bm, bk), lambda i, j, k: (i, k)), B((bk, bn), lambda i, j, k: (k, j))],
        out_specs=B((bm, bn), lambda i, j, k: (i, j)),
        scratch_shapes=[pltpu.VMEM((bm, bn), F32)],
    )(a, b)


@tp.kernel
def matmul_for_gpu(a, b):
    (m, k), n = a.shape, b.shape[1]

    def body(a, b, out):
        turn = lambda i, total: total + dot(a[:, pl.ds(i * 64, 64)], b[pl.ds(i * 64, 64), :])
        out[...] = lax.fori_loop(0, k // 64, turn, jnp.zeros(out.shape, F32)).astype(out.dtype)

    return pl.pallas_call(
        body,
        Array((m, n), a.dtype),
        grid=(m // 128, n // 256),
        in_specs=[B((128, k), lambda i, j: (i, 0)), B((k, 256), lambda i, j: (0, j))],
        out_specs=B((128, 256), lambda i, j: (i, j)),
        compiler_params=TUNED,
    )(a, b)


def causal_step(q, k, v, first_row, first_key, peak, mass, total):
    scores = dot_t(q, k) * q.shape[1] ** -0.5
    rows, keys = (lax.broadcasted_iota(jnp.int32, scores.shape, axis) for axis in (0, 1))
    scores = jnp.where(first_key + keys <= first_row + rows, scores, -1e30)
    higher = jnp.maximum(peak, scores.max(1, keepdims=True))
    weights, fade = jnp.exp(scores - higher), jnp.exp(peak - higher)
    return higher, fade * mass + weights.sum(1, keepdims=True), fade * total + dot(weights.astype(v.dtype), v)


@tp.kernel
def attention_for_tpu(q, k, v):
    batch, heads, length, depth = q.shape
    side = min(length, 512)

    def body(q, k, v, out, peak, mass, total):
        i, j = pl.program_id(2), pl.program_id(3)

        @pl.when(j == 0)
        def _():
            peak[...] = jnp.full_like(peak, -1e30)
            mass[...], total[...] = jnp.zeros_like(mass), jnp.zeros_like(total)

        @pl.when(j <= i)
        def _():
            state = peak[...], mass[...], total[...]
            peak[...], mass[...], total[...] = causal_step(q[...], k[...], v[...], i * side, j * side, *state)

        @pl.when(j == pl.num_programs(3) - 1)
        def _():
            out[...] = (total[...] / mass[...]).astype(out.dtype)

    mine = B((None, None, side, depth), lambda b, h, i, j: (b, h, i, 0))
    theirs = B((None, None, side, depth), lambda b, h, i, j: (b, h, j, 0))
    return pl.pallas_call(
        body,
        Array(q.shape, q.dtype),
        grid=(batch, heads, length // side, length // side),
        in_specs=[mine, theirs, theirs],
        out_specs=mine,
        scratch_shapes=[pltpu.VMEM((side, width), F32) for width in (1, 1, depth)],
    )(q, k, v)


@tp.kernel
def attention_for_gpu(q, k, v):
    batch, heads, length, depth = q.shape

    def body(q, k, v, out):
        i, queries = pl.program_id(0), q[...]

        def turn(j, state):
            keys = pl.ds(j * 64, 64)
            return causal_step(queries, k[keys, :], v[keys, :], i * 128, j * 64, *state)

        start = jnp.full((128, 1), -1e30, F32), jnp.zeros((128, 1), F32), jnp.zeros((128, depth), F32)
        _, mass, total = lax.fori_loop(0, 2 * i + 2, turn, start)
        out[...] = (total / mass).astype(out.dtype)

    mine = B((None, None, 128, depth), lambda i, h, b: (b, h, i, 0))
    theirs = B((None, None, length, depth), lambda i, h, b: (b, h, 0, 0))
    return pl.pallas_call(
        body,
        Array(q.shape, q.dtype),
        grid=(length // 128, heads, batch),
        in_specs=[mine, theirs, theirs],
        out_specs=mine,
        compiler_params=TUNED,
    )(q, k, v)


@tp.kernel
def linear_cross_entropy(x, weight, labels):
    """Each token's loss, with no array of logits. `weight` is [vocabulary, hidden]."""
    (tokens, hidden), rows, words = x.shape, 256, 512

    def body(x, weight, labels, out, peak, mass, chosen):
        j = pl.program_id(1)

        @pl.when(j == 0)
        def _():
            peak[...] = jnp.full_like(peak, -1e30)
            mass[...], chosen[...] = jnp.zeros_like(mass), jnp.zeros_like(chosen)

        logits = dot_t(x[...], weight[...])
        higher = jnp.maximum(peak[...], logits.max(1, keepdims=True))
        mass[...] = mass[...] * jnp.exp(peak[...] - higher) + jnp.exp(logits - higher).sum(1, keepdims=True)
        peak[...] = higher
        is_label = j * words + lax.broadcasted_iota(jnp.int32, logits.shape, 1) == labels[...]
        chosen[...] += jnp.where(is_label, logits, 0).sum(1, keepdims=True)

        @pl.when(j == pl.num_programs(1) - 1)
        def _():
            out[...] = peak[...] + jnp.log(mass[...]) - chosen[...]

    column = B((rows, 1), lambda i, j: (i, 0))
    return pl.pallas_call(
        body,
        Array((tokens, 1), F32),
        grid=(tokens // rows, len(weight) // words),
        in_specs=[B((rows, hidden), lambda i, j: (i, 0)), B((words, hidden), lambda i, j: (j, 0)), column],
        out_specs=column,
        scratch_shapes=[pltpu.VMEM((rows, 1), F32)] * 3,
    )(x, weight, labels)


@tp.kernel
def recurrence(a, x):
    """h[t] = a[t] * h[t - 1] + x[t], as in Griffin's RG-LRU."""
    batch, length, width = x.shape
    steps, lanes = min(length, 256), min(width, 512)

    def body(a, x, out, state):
        @pl.when(pl.program_id(2) == 0)
        def _():
            state[...] = jnp.zeros_like(state)

        def turn(t, h):
            out[pl.ds(t, 1), :] = h = a[pl.ds(t, 1), :] * h + x[pl.ds(t, 1), :]
            return h

        state[...] = lax.fori_loop(0, steps, turn, state[...])

    block = B((None, steps, lanes), lambda b, d, t: (b, t, d))
    return pl.pallas_call(
        body,
        Array(x.shape, x.dtype),
        grid=(batch, width // lanes, length // steps),
        in_specs=[block, block],
        out_specs=block,
        scratch_shapes=[pltpu.VMEM((1, lanes), F32)],
    )(a, x)


@tp.kernel
def lookup(ids, table):
    def body(ids, row, out):
        out[...] = row[...]

    block = (1, table.shape[1])
    specs = {"in_specs": [B(block, lambda i, ids: (ids[i], 0))], "out_specs": B(block, lambda i, ids: (i, 0))}
    spec = pltpu.PrefetchScalarGridSpec(1, grid=ids.shape, **specs)
    return pl.pallas_call(body, Array((len(ids), table.shape[1]), table.dtype), grid_spec=spec)(ids, table)
