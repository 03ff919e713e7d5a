"""Some of the same jobs, written in other ways."""

import functools

import jax
import jax.numpy as jnp
import torch
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from torch.nn.attention.flex_attention import create_block_mask

import torch_pallas as tp
from torch_pallas.compat import flex

from .kernels import F32, Array, B, causal_step, dot, dot_t


@tp.kernel
def swiglu_in(gate, up, block):
    def body(gate, up, out):
        out[...] = (jax.nn.silu(gate[...].astype(F32)) * up[...]).astype(out.dtype)

    if block is None:
        return pl.pallas_call(body, gate)(gate, up)
    spec, grid = B(block, lambda i, j: (i, j)), tuple(map(pl.cdiv, gate.shape, block))
    return pl.pallas_call(body, gate, grid=grid, in_specs=[spec] * 2, out_specs=spec)(gate, up)


def normed(x, weight):
    y = x.astype(F32)
    return (y * lax.rsqrt(jnp.mean(y * y, -1, keepdims=True) + 1e-6) * weight).astype(x.dtype)


@tp.kernel
def rms_norm_in_a_loop(x, weight):
    def body(x, weight, out):
        @pl.loop(0, len(x) // 8)
        def _(i):
            out[pl.ds(i * 8, 8)] = normed(x[pl.ds(i * 8, 8)], weight[...])

    return pl.pallas_call(body, x)(x, weight)


@tp.kernel
def rms_norm_by_rows(x, weight):
    def body(x, weight, out):
        out[...] = normed(x[...], weight[0])

    row = B((None, x.shape[1]), lambda i: (i, 0))
    return pl.pallas_call(body, x, grid=(len(x),), in_specs=[row, B()], out_specs=row)(x, weight)


@tp.kernel
def matmul_in(a, b, block, start):
    (m, k), n = a.shape, b.shape[1]
    bm, bk, bn = map(min, block, (m, k, n))

    def body(a, b, out, total):
        if start == "when":
            pl.when(pl.program_id(2) == 0)(lambda: total.set(jnp.zeros_like(total)))
        old = total[...] if start == "when" else jnp.where(pl.program_id(2) == 0, 0, total[...])
        total[...] = old - dot(a[...], b[...])
        out[...] = -total[...].astype(out.dtype)

    return pl.pallas_call(
        body,
        Array((m, n), a.dtype),
        grid=(m // bm, n // bn, k // bk),
        in_specs=[B((bm, bk), lambda i, j, k: (i, k)), B((bk, bn), lambda i, j, k: (k, j))],
        out_specs=B((bm, bn), lambda i, j, k: (i, j)),
        scratch_shapes=[pltpu.VMEM((bm, bn), F32)],
    )(a, b)


@tp.kernel
def matmul_at_once(a, b):
    def body(a, b, out):
        out[...] = dot(a[...], b[...]).astype(out.dtype)

    return pl.pallas_call(body, Array((len(a), b.shape[1]), a.dtype))(a, b)


@tp.kernel
def matmul_in_loops(a, b):
    def body(a, b, out):
        def tile(i, j):
            rows, columns, along = pl.ds(i * 256, 256), pl.ds(j * 256, 256), lambda k: pl.ds(k * 256, 256)
            turn = lambda k, total: total + dot(a[rows, along(k)], b[along(k), columns])
            total = lax.fori_loop(0, len(b) // 256, turn, jnp.zeros((256, 256), F32))
            out[rows, columns] = total.astype(out.dtype)

        pl.loop(0, len(a) // 256)(lambda i: pl.loop(0, b.shape[1] // 256)(functools.partial(tile, i)))

    return pl.pallas_call(body, Array((len(a), b.shape[1]), a.dtype))(a, b)


@tp.kernel
def attention_in_a_loop(q, k, v):
    batch, heads, length, depth = q.shape
    side = min(length, 512)

    def body(q, k, v, out):
        i = pl.program_id(2)

        def turn(j, state):
            keys = pl.ds(j * side, side)
            return causal_step(q[...], k[keys, :], v[keys, :], i * side, j * side, *state)

        start = jnp.full((side, 1), -jnp.inf), jnp.zeros((side, 1)), jnp.zeros((side, depth))
        _, mass, total = lax.fori_loop(0, i + 1, turn, start)
        out[...] = (total / mass).astype(out.dtype)

    mine = B((None, None, side, depth), lambda b, h, i: (b, h, i, 0))
    theirs = B((None, None, length, depth), lambda b, h, i: (b, h, 0, 0))
    grid = (batch, heads, length // side)
    return pl.pallas_call(body, q, grid=grid, in_specs=[mine, theirs, theirs], out_specs=mine)(q, k, v)


@tp.kernel
def attention_in_lanes(q, k, v):
    """The statistics are kept in all 128 lanes, and only the blocks on the diagonal are masked."""
    batch, heads, length, depth = q.shape
    side = min(length, 256)

    def body(q, k, v, out, peak, mass, total):
        i, j = pl.program_id(2), pl.program_id(3)

        @pl.when(j == 0)
        def _():
            peak[...] = jnp.full_like(peak, -jnp.inf)
            mass[...], total[...] = jnp.zeros_like(mass), jnp.zeros_like(total)

        def update(is_masked):
            scores = dot_t(q[...], k[...]) * depth**-0.5
            if is_masked:
                scores = jnp.where(jnp.tri(side, dtype=bool), scores, -jnp.inf)
            higher = jnp.maximum(peak[...], scores.max(1, keepdims=True))
            weights, fade = jnp.exp(scores - jnp.tile(higher, (1, side // 128))), jnp.exp(peak[...] - higher)
            peak[...], mass[...] = higher, fade * mass[...] + weights.sum(1, keepdims=True)
            total[...] = fade * total[...] + dot(weights.astype(v.dtype), v[...])

        pl.when(j < i)(lambda: update(False))
        pl.when(j == i)(lambda: update(True))
        pl.when(j == i)(lambda: out.set((total[...] / mass[...]).astype(out.dtype)))

    mine = B((None, None, side, depth), lambda b, h, i, j: (b, h, i, 0))
    theirs = B((None, None, side, depth), lambda b, h, i, j: (b, h, jnp.minimum(i, j), 0))
    return pl.pallas_call(
        body,
        q,
        grid=(batch, heads, length // side, length // side),
        in_specs=[mine, theirs, theirs],
        out_specs=mine,
        scratch_shapes=[pltpu.VMEM((side, 128), F32)] * 3,
    )(q, k, v)


@tp.kernel
def cross_entropy_in_a_loop(x, weight, labels):
    def body(x, weight, labels, out):
        def turn(j, state):
            peak, mass, chosen = state
            logits = dot_t(x[...], weight[pl.ds(j * 1024, 1024)])
            higher = jnp.maximum(peak, logits.max(1, keepdims=True))
            mass = mass * jnp.exp(peak - higher) + jnp.exp(logits - higher).sum(1, keepdims=True)
            is_label = j * 1024 + jnp.arange(1024) == labels[...]
            return higher, mass, chosen + jnp.where(is_label, logits, 0).sum(1, keepdims=True)

        start = jnp.full(out.shape, -jnp.inf), jnp.zeros(out.shape), jnp.zeros(out.shape)
        peak, mass, chosen = lax.fori_loop(0, len(weight) // 1024, turn, start)
        out[...] = peak + jnp.log(mass) - chosen

    rows = lambda width: B((256, width), lambda i: (i, 0))
    specs = {"in_specs": [rows(x.shape[1]), B(), rows(1)], "out_specs": rows(1)}
    return pl.pallas_call(body, Array(labels.shape, F32), grid=(len(x) // 256,), **specs)(x, weight, labels)


@tp.kernel
def recurrence_as_a_scan(a, x):
    def body(a, x, out):
        step = lambda h, row: (row[0] * h + row[1],) * 2
        out[...] = lax.scan(step, jnp.zeros(x.shape[1], F32), (a[...], x[...]))[1]

    block = B((None, *x.shape[1:]), lambda b: (b, 0, 0))
    return pl.pallas_call(body, x, grid=(len(x),), in_specs=[block] * 2, out_specs=block)(a, x)


@tp.kernel
def recurrence_on_the_grid(a, x):
    def body(a, x, out, state):
        pl.when(pl.program_id(1) == 0)(lambda: state.set(jnp.zeros_like(state)))
        out[...] = state[...] = a[...] * state[...] + x[...]

    row, state = B((None, 1, x.shape[2]), lambda b, t: (b, t, 0)), pltpu.VMEM((1, x.shape[2]), F32)
    specs = {"in_specs": [row] * 2, "out_specs": row, "scratch_shapes": [state]}
    return pl.pallas_call(body, x, grid=x.shape[:2], **specs)(a, x)


@tp.kernel
def lookup_in_a_loop(ids, table):
    def body(ids, table, out):
        first = pl.program_id(0) * 8

        @pl.loop(0, 8)
        def _(n):
            out[pl.ds(n, 1)] = table[pl.ds(ids[first + n], 1)]

    rows = B((8, table.shape[1]), lambda i, ids: (i, 0))
    spec = pltpu.PrefetchScalarGridSpec(1, grid=(len(ids) // 8,), in_specs=[B()], out_specs=rows)
    return pl.pallas_call(body, Array((len(ids), table.shape[1]), table.dtype), grid_spec=spec)(ids, table)


def causal(batch, head, query, key):
    return query >= key


def causal_tables(length):
    mask = create_block_mask(causal, None, None, length, length, "cpu")
    return mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices


CAUSAL = flex.trace(causal, torch.device("cpu"))


@tp.kernel
def flex_attention(q, k, v, *tables):
    """The mask's tables are arguments, so that the machine code can be followed through them."""
    return tp.compat.flex_attention(q, k, v, None, flex.Blocks(flex.Lists(*tables), (128, 128), CAUSAL))
