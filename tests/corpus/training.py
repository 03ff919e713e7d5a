"""Kernels that people train through. Each stands for something that a derived backward must get right."""

import functools

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from corpus.case import TPU, Case, collect, integers, like, normal
from corpus.kernels import pinned, rows

TRAINING: list[Case] = []
case = functools.partial(collect(TRAINING), grad=True)
BF16 = torch.bfloat16


def clear_at_first(axis, *refs):
    @pl.when(pl.program_id(axis) == 0)
    def _():
        for ref in refs:
            ref[...] = jnp.zeros(ref.shape, ref.dtype)


def at_last(axis):
    return pl.when(pl.program_id(axis) == pl.num_programs(axis) - 1)


def position(shape, dim, axis):
    return pl.program_id(axis) * shape[dim] + lax.broadcasted_iota(jnp.int32, shape, dim)


def times_transposed(a, b):
    return lax.dot_general(a, b, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32)


# Ragged edges, where padding holds NaN.


@case(lambda x, w, b: F.layer_norm(x, w.shape, w, b, 0.0), normal(50, 256), normal(256), normal(256))
def layer_norm_without_epsilon(x, w, b):
    """Rows of zeros would give NaN too, and the two statistics get no cotangent."""

    def body(x, w, b, out, mean, scale):
        mean[...] = x[...].mean(1, keepdims=True)
        scale[...] = lax.rsqrt(((x[...] - mean[...]) ** 2).mean(1, keepdims=True))
        out[...] = (x[...] - mean[...]) * scale[...] * w[...] + b[...]

    return pl.pallas_call(
        body,
        grid=(4,),
        in_specs=[rows(16, 256), pinned(256), pinned(256)],
        out_specs=[rows(16, 256), rows(16, 1), rows(16, 1)],
        out_shape=[like(x), like(x, 50, 1), like(x, 50, 1)],
    )(x, w, b)[0]


@case(
    lambda a, b, c: F.gelu(a @ b + c, approximate="tanh"), normal(150, 300), normal(300, 200), normal(1, 200)
)
def matmul_ragged_on_every_axis(a, b, bias):
    def body(a, b, bias, out, total):
        clear_at_first(2, total)
        left = jnp.where(position(a.shape, 1, 2) < 300, a[...], 0)
        total[...] += left @ jnp.where(position(b.shape, 0, 2) < 300, b[...], 0)

        @at_last(2)
        def _():
            out[...] = jax.nn.gelu(total[...] + bias[...])

    return pl.pallas_call(
        body,
        grid=(2, 2, 3),
        in_specs=[
            pl.BlockSpec((128, 128), lambda i, j, k: (i, k)),
            pl.BlockSpec((128, 128), lambda i, j, k: (k, j)),
            pl.BlockSpec((1, 128), lambda i, j, k: (0, j)),
        ],
        out_specs=pl.BlockSpec((128, 128), lambda i, j, k: (i, j)),
        scratch_shapes=[pltpu.VMEM((128, 128), jnp.float32)],
        out_shape=like(a, 150, 200),
    )(a, b, bias)


@case(
    lambda x, y: F.cross_entropy(x, y[:, 0].long(), reduction="none")[:, None],
    normal(20, 300),
    integers(300, 20, 1),
)
def cross_entropy_over_vocabulary_blocks(logits, labels):
    def body(logits, labels, out, peak, mass, picked):
        clear_at_first(1, mass, picked)

        @pl.when(pl.program_id(1) == 0)
        def _():
            peak[...] = jnp.full(peak.shape, -jnp.inf, peak.dtype)

        column = position(logits.shape, 1, 1)
        x = jnp.where(column < 300, logits[...], -jnp.inf)
        higher = jnp.maximum(peak[...], x.max(1, keepdims=True))
        mass[...] = mass[...] * jnp.exp(peak[...] - higher) + jnp.exp(x - higher).sum(1, keepdims=True)
        picked[...] += jnp.where(column == labels[...], x, 0).sum(1, keepdims=True)
        peak[...] = higher

        @at_last(1)
        def _():
            out[...] = peak[...] + jnp.log(mass[...]) - picked[...]

    column = pl.BlockSpec((8, 1), lambda i, j: (i, 0))
    return pl.pallas_call(
        body,
        grid=(3, 3),
        in_specs=[pl.BlockSpec((8, 128), lambda i, j: (i, j)), column],
        out_specs=column,
        scratch_shapes=[pltpu.VMEM((8, 1), logits.dtype)] * 3,
        out_shape=like(logits, 20, 1),
    )(logits, labels)


# Attention.


def _causal(q, k, v):
    k, v = (t.repeat_interleave(len(q) // len(t), 0) for t in (k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def flash_attention(q, k, v, block=128):
    """Causal, with the key blocks along the grid, and with heads that share keys."""
    heads, length, depth = q.shape
    group, blocks = heads // len(k), pl.cdiv(length, block)

    def body(q, k, v, out, peak, mass, total):
        clear_at_first(2, mass, total)
        row, column = position((block, block), 0, 1), position((block, block), 1, 2)
        inside = position(v.shape, 0, 2) < length

        @pl.when(pl.program_id(2) == 0)
        def _():
            peak[...] = jnp.full(peak.shape, -jnp.inf, peak.dtype)

        @pl.when(pl.program_id(2) <= pl.program_id(1))
        def _():
            scores = jnp.where(column <= row, times_transposed(q[...], k[...]) * depth**-0.5, -jnp.inf)
            higher = jnp.maximum(peak[...], scores.max(1, keepdims=True))
            weights, fade = jnp.exp(scores - higher), jnp.exp(peak[...] - higher)
            values = jnp.where(inside, v[...], 0)
            mass[...] = fade * mass[...] + weights.sum(1, keepdims=True)
            total[...] = fade * total[...] + times_transposed(weights.astype(v.dtype), values.T)
            peak[...] = higher

        @at_last(2)
        def _():
            out[...] = (total[...] / mass[...]).astype(out.dtype)

    queries = pl.BlockSpec((None, block, depth), lambda h, i, j: (h, i, 0))
    keys = pl.BlockSpec((None, block, depth), lambda h, i, j: (h // group, j, 0))
    return pl.pallas_call(
        body,
        grid=(heads, blocks, blocks),
        in_specs=[queries, keys, keys],
        out_specs=queries,
        scratch_shapes=[pltpu.VMEM((block, n), jnp.float32) for n in (1, 1, depth)],
        out_shape=like(q),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
    )(q, k, v)


@case(_causal, normal(4, 300, 128), normal(2, 300, 128), normal(2, 300, 128))
def grouped_flash_attention_with_ragged_length(q, k, v):
    return flash_attention(q, k, v)


@case(_causal, *[normal(1, 200, 32)] * 3)
def flash_attention_with_many_key_blocks(q, k, v):
    return flash_attention(q, k, v, block=16)


def _attend(q, k, v, stop, mask):
    def step(j, carry):
        peak, mass, total = carry
        window = pl.ds(pl.multiple_of(j * 128, 128), 128)
        column = j * 128 + lax.broadcasted_iota(jnp.int32, (128, 128), 1)
        scores = jnp.where(mask(column), times_transposed(q[...], k[window, :]) / 128**0.5, -1e30)
        higher = jnp.maximum(peak, scores.max(1, keepdims=True))
        weights, fade = jnp.exp(scores - higher), jnp.exp(peak - higher)
        mixed = jnp.dot(weights.astype(v.dtype), v[window, :], preferred_element_type=jnp.float32)
        return higher, fade * mass + weights.sum(1, keepdims=True), fade * total + mixed

    start = (jnp.full((128, n), fill, jnp.float32) for n, fill in ((1, -1e30), (1, 0), (128, 0)))
    _, mass, total = lax.fori_loop(0, stop, step, tuple(start))
    return (total / mass).astype(q.dtype)


_TILE = pl.BlockSpec((None, 128, 128), lambda h, i, *_: (h, i, 0))
_HEAD = pl.BlockSpec((None, 384, 128), lambda h, i, *_: (h, 0, 0))


@case(_causal, *[normal(2, 384, 128, dtype=BF16)] * 3, tol=3e-2)
def causal_loop_in_bfloat16(q, k, v):
    """The trip count depends on the step."""

    def body(q, k, v, out):
        row = position((128, 128), 0, 1)
        out[...] = _attend(q, k, v, pl.program_id(1) + 1, lambda column: column <= row)

    return pl.pallas_call(
        body, grid=(2, 3), in_specs=[_TILE, _HEAD, _HEAD], out_specs=_TILE, out_shape=like(q)
    )(q, k, v)


def _up_to_length(lengths, q, k, v):
    mask = torch.arange(384, device=q.device) <= lengths[:, None, None]
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask)


@case(_up_to_length, integers(384, 2), *[normal(2, 384, 128)] * 3)
def loop_bounded_by_data(lengths, q, k, v):
    def body(lengths, q, k, v, out):
        last = lengths[pl.program_id(0)]
        out[...] = _attend(q, k, v, last // 128 + 1, lambda column: column <= last)

    spec = pltpu.PrefetchScalarGridSpec(1, (2, 3), [_TILE, _HEAD, _HEAD], _TILE)
    return pl.pallas_call(body, grid_spec=spec, out_shape=like(q))(lengths, q, k, v)


# Recurrences.


def _gated(gate, x, state):
    states = []
    for g, row in zip(gate.sigmoid(), x):
        state = torch.tanh(g * state + row)
        states.append(state)
    return torch.cat(states)


@case(_gated, normal(48, 128), normal(48, 128), normal(1, 128))
def recurrence_in_scratch(gate, x, start):
    def body(gate, x, start, out, state):
        @pl.when(pl.program_id(0) == 0)
        def _():
            state[...] = start[...]

        @pl.loop(0, 16)
        def _(t):
            row = pl.ds(t, 1)
            state[...] = jnp.tanh(jax.nn.sigmoid(gate[row, :]) * state[...] + x[row, :])
            out[row, :] = state[...]

    return pl.pallas_call(
        body,
        grid=(3,),
        in_specs=[rows(16, 128), rows(16, 128), pinned(1, 128)],
        out_specs=rows(16, 128),
        scratch_shapes=[pltpu.VMEM((1, 128), x.dtype)],
        out_shape=like(x),
    )(gate, x, start)


@case(
    lambda g, x, s: _gated(g.flip(0), x.flip(0), s).flip(0), normal(24, 128), normal(24, 128), normal(1, 128)
)
def reverse_scan(gate, x, start):
    def body(gate, x, start, out):
        def step(state, row):
            state = jnp.tanh(row[0] * state + row[1])
            return state, state

        out[...] = lax.scan(step, start[0], (jax.nn.sigmoid(gate[...]), x[...]), reverse=True)[1]

    return pl.pallas_call(body, out_shape=like(x))(gate, x, start)


@case(lambda q, k, v: (q @ k.mT).tril() @ v, *[normal(2, 96, 128)] * 3)
def chunked_linear_attention(q, k, v):
    def body(q, k, v, out, state):
        clear_at_first(1, state)
        out[...] = q[...] @ state[...] + jnp.tril(times_transposed(q[...], k[...])) @ v[...]
        state[...] += k[...].T @ v[...]

    chunk = pl.BlockSpec((None, 32, 128), lambda h, i: (h, i, 0))
    return pl.pallas_call(
        body,
        grid=(2, 3),
        in_specs=[chunk] * 3,
        out_specs=chunk,
        scratch_shapes=[pltpu.VMEM((128, 128), jnp.float32)],
        out_shape=like(q),
    )(q, k, v)


@case(lambda x: x.view(4, 8, 256).amax(0), normal(32, 256))
def running_maximum_in_output(x):
    def body(x, out):
        out[...] = jnp.where(pl.program_id(0) == 0, x[...], jnp.maximum(out[...], x[...]))

    return pl.pallas_call(
        body,
        grid=(4, 2),
        in_specs=[pl.BlockSpec((8, 128), lambda r, j: (r, j))],
        out_specs=pl.BlockSpec((8, 128), lambda r, j: (0, j)),
        out_shape=like(x, 8, 256),
    )(x)


@case(lambda a, x: (x[:8] * a[8:16] + x[8:16]) * a[16:] + x[16:], normal(24, 128), normal(24, 128))
def state_that_starts_unwritten(a, x):
    """The first step multiplies whatever the scratch holds, and drops the product."""

    def body(a, x, out, state):
        state[...] = jnp.where(pl.program_id(0) == 0, x[...], state[...] * a[...] + x[...])
        out[...] = state[...]

    specs = {"in_specs": [rows(8, 128)] * 2, "out_specs": pinned(8, 128)}
    scratch = [pltpu.VMEM((8, 128), x.dtype)]
    return pl.pallas_call(body, like(x, 8, 128), grid=(3,), scratch_shapes=scratch, **specs)(a, x)


@case(lambda x: x[16:].square() / 2, normal(24, 128))
def early_results_that_are_overwritten(x):
    """The first step divides by zero."""

    def body(x, out):
        out[...] = x[...] ** 2 / pl.program_id(0)

    return pl.pallas_call(
        body, like(x, 8, 128), grid=(3,), in_specs=[rows(8, 128)], out_specs=pinned(8, 128)
    )(x)


@case(lambda x: (x * x + 1).sqrt(), normal(8, 128))
def newton_until_converged(x):
    def body(x, out):
        square = x[...] ** 2 + 1
        far = lambda root: jnp.abs(root * root / square - 1).max() > 1e-6
        out[...] = lax.while_loop(far, lambda root: (root + square / root) / 2, square)

    return pl.pallas_call(body, out_shape=like(x))(x)


# Index maps.


@case(
    lambda groups, x, w: (x.view(6, 16, 128) @ w[groups.long()]).view(96, 128),
    integers(4, 6),
    normal(96, 128),
    normal(5, 128, 128),
)
def grouped_matmul(groups, x, w):
    """Groups come back in any order, and one never comes."""

    def body(groups, x, w, out):
        out[...] = x[...] @ w[...]

    tile = pl.BlockSpec((16, 128), lambda i, groups: (i, 0))
    weights = pl.BlockSpec((None, 128, 128), lambda i, groups: (groups[i], 0, 0))
    spec = pltpu.PrefetchScalarGridSpec(1, (6,), [tile, weights], tile)
    return pl.pallas_call(body, grid_spec=spec, out_shape=like(x))(groups, x, w)


@case(lambda ids, table: table[ids.long()], integers(10, 16), normal(12, 128))
def embedding_by_rows(ids, table):
    def body(ids, table, out):
        @pl.loop(0, 8)
        def _(t):
            out[pl.ds(t, 1), :] = table[pl.ds(ids[pl.program_id(0) * 8 + t], 1), :]

    spec = pltpu.PrefetchScalarGridSpec(
        1, (2,), [pinned(12, 128)], pl.BlockSpec((8, 128), lambda i, _: (i, 0))
    )
    return pl.pallas_call(body, grid_spec=spec, out_shape=like(table, 16, 128))(ids, table)


@case(lambda x, w: sum(x[k : k + 64] * w[k] for k in range(3)).tanh(), normal(72, 128), normal(3, 128))
def convolution_with_overlapping_blocks(x, w):
    def body(x, w, out):
        out[...] = jnp.tanh(sum(x[k : k + 16, :] * w[k : k + 1, :] for k in range(3)))

    halo = pl.BlockSpec((pl.Element(24), pl.Element(128)), lambda i: (i * 16, 0))
    return pl.pallas_call(
        body, grid=(4,), in_specs=[halo, pinned(3, 128)], out_specs=rows(16, 128), out_shape=like(x, 64, 128)
    )(x, w)


@case(lambda x: x.view(4, 2, 8, 128)[:, 1].flip(0).reshape(32, 128).sin(), normal(64, 128))
def every_other_block_backwards(x):
    def body(x, out):
        out[...] = jnp.sin(x[...])

    picked = pl.BlockSpec((8, 128), lambda i: (7 - 2 * i, 0))
    return pl.pallas_call(
        body, grid=(4,), in_specs=[picked], out_specs=rows(8, 128), out_shape=like(x, 32, 128)
    )(x)


def _scattered(ids, x, cache):
    return cache.index_add(0, ids.long(), x * x)


@case(_scattered, integers(4, 6), normal(6, 8, 128), normal(5, 8, 128))
def scatter_into_aliased_output(ids, x, cache):
    def body(ids, x, _, out):
        out[...] += x[...] ** 2

    slot = pl.BlockSpec((None, 8, 128), lambda i, ids: (ids[i], 0, 0))
    spec = pltpu.PrefetchScalarGridSpec(
        1, (6,), [pl.BlockSpec((None, 8, 128), lambda i, _: (i, 0, 0)), slot], slot
    )
    return pl.pallas_call(body, grid_spec=spec, out_shape=like(cache), input_output_aliases={2: 0})(
        ids, x, cache
    )


@case(lambda x, w: x.softmax(1) * w, normal(32, 128), normal(1, 128))
def windows_of_whole_arrays(x, w):
    """As kernels for GPUs are often written."""

    def body(x, w, out):
        window = pl.ds(pl.program_id(0) * 8, 8)
        out[window, :] = jax.nn.softmax(x[window, :], axis=1) * w[...]

    return pl.pallas_call(body, grid=(4,), out_shape=like(x))(x, w)


@case(lambda ids, x: x[ids.long()].flatten(0, 1) ** 2, integers(3, 4), normal(4, 8, 128), on=TPU)
def pages_fetched_by_dma(ids, pages):
    def body(ids, pages, out, buffer, done):
        pltpu.async_copy(pages.at[ids[pl.program_id(0)]], buffer, done).wait()
        out[...] = buffer[...] ** 2

    spec = pltpu.PrefetchScalarGridSpec(
        1,
        (4,),
        [pl.BlockSpec(memory_space=pl.ANY)],
        pl.BlockSpec((8, 128), lambda i, _: (i, 0)),
        [pltpu.VMEM((8, 128), pages.dtype), pltpu.SemaphoreType.DMA],
    )
    return pl.pallas_call(body, grid_spec=spec, out_shape=like(pages, 32, 128))(ids, pages)


# Bodies.


def _rotated(x, angle):
    low, high = x.chunk(2, -1)
    return torch.cat([low * angle.cos() - high * angle.sin(), high * angle.cos() + low * angle.sin()], -1)


@case(_rotated, normal(3, 32, 128), normal(32, 64))
def rotary_embedding(x, angle):
    def body(x, angle, out):
        (low, high), cos, sin = jnp.split(x[...], 2, -1), jnp.cos(angle[...]), jnp.sin(angle[...])
        out[...] = jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1)

    tile = pl.BlockSpec((None, 16, 128), lambda h, i: (h, i, 0))
    return pl.pallas_call(
        body,
        grid=(3, 2),
        in_specs=[tile, pl.BlockSpec((16, 64), lambda h, i: (i, 0))],
        out_specs=tile,
        out_shape=like(x),
    )(x, angle)


@case(lambda x, w: F.rms_norm(x, (128,), None, 1e-6) @ w, normal(32, 128), normal(128, 384))
def norm_cached_across_columns(x, w):
    def body(x, w, out, normed):
        @pl.when(pl.program_id(1) == 0)
        def _():
            normed[...] = x[...] * lax.rsqrt((x[...] ** 2).mean(1, keepdims=True) + 1e-6)

        out[...] = normed[...] @ w[...]

    return pl.pallas_call(
        body,
        grid=(2, 3),
        in_specs=[
            pl.BlockSpec((16, 128), lambda i, j: (i, 0)),
            pl.BlockSpec((128, 128), lambda i, j: (0, j)),
        ],
        out_specs=pl.BlockSpec((16, 128), lambda i, j: (i, j)),
        scratch_shapes=[pltpu.VMEM((16, 128), x.dtype)],
        out_shape=like(x, 32, 384),
    )(x, w)


@case(
    lambda x, w, u: (F.silu(x.float() @ w.float()) * (x.float() @ u.float())).to(BF16),
    *[normal(256, 256, dtype=BF16)] * 3,
    tol=2e-2,
)
def gated_matmul_in_bfloat16(x, w, u):
    def body(x, w, u, out, gate, up):
        clear_at_first(2, gate, up)
        gate[...] += jnp.dot(x[...], w[...], preferred_element_type=jnp.float32)
        up[...] += jnp.dot(x[...], u[...], preferred_element_type=jnp.float32)

        @at_last(2)
        def _():
            out[...] = (jax.nn.silu(gate[...]) * up[...]).astype(out.dtype)

    right = pl.BlockSpec((128, 128), lambda i, j, k: (k, j))
    return pl.pallas_call(
        body,
        grid=(2, 2, 2),
        in_specs=[pl.BlockSpec((128, 128), lambda i, j, k: (i, k)), right, right],
        out_specs=pl.BlockSpec((128, 128), lambda i, j, k: (i, j)),
        scratch_shapes=[pltpu.VMEM((128, 128), jnp.float32)] * 2,
        out_shape=like(x),
    )(x, w, u)


@case(lambda s, x: ((x * s[0] + s[1]) ** 2).sum().view(1, 1), normal(2), normal(32, 128))
def scalars_in_smem(scalars, x):
    def body(scalars, x, out):
        @pl.when(pl.program_id(0) == 0)
        def _():
            out[0, 0] = 0.0

        out[0, 0] += jnp.sum((x[...] * scalars[0] + scalars[1]) ** 2)

    smem = pl.BlockSpec(memory_space=pltpu.SMEM)
    return pl.pallas_call(
        body, grid=(4,), in_specs=[smem, rows(8, 128)], out_specs=smem, out_shape=like(x, 1, 1)
    )(scalars, x)


@case(lambda x: x.roll(3, 1) / (x * x + 1) + x.cumsum(0), normal(16, 128), on=TPU)
def tpu_operations_and_unrolled_rows(x):
    """JAX has no derivative for a roll or a reciprocal."""

    def body(x, out):
        tile, total = x[...], 0
        out[...] = pltpu.roll(tile, 3, 1) * pl.reciprocal(tile * tile + 1)
        for row in range(16):
            total += tile[row]
            out[row, :] += total

    return pl.pallas_call(body, out_shape=like(x))(x)


@jax.custom_vjp
def _rounded(x):
    return jnp.round(x)


_rounded.defvjp(lambda x: (jnp.round(x), None), lambda _, grad: (grad,))


@case(lambda x: (x + (x.round() - x).detach()) * (1 - x.tanh() ** 2) + x.relu(), normal(16, 128))
def rules_and_grad_in_the_body(x):
    def body(x, out):
        slope = jax.grad(lambda x: jnp.tanh(x).sum())(x[...])
        out[...] = _rounded(x[...]) * slope + jax.nn.relu(x[...])

    return pl.pallas_call(
        body, grid=(2,), in_specs=[rows(8, 128)], out_specs=rows(8, 128), out_shape=like(x)
    )(x)


def _twice(x, w):
    for _ in range(2):
        x = (x @ w / 8).tanh().flip(0)
    return x


@case(_twice, normal(16, 128), normal(128, 128))
def calls_in_a_scan(x, w):
    def body(x, w, out):
        out[...] = jnp.tanh(x[...] @ w[...] / 8)

    layer = pl.pallas_call(
        body, grid=(2,), in_specs=[rows(8, 128), pinned(128, 128)], out_specs=rows(8, 128), out_shape=like(x)
    )
    return lax.fori_loop(0, 2, lambda _, x: layer(x, w)[::-1], x)
