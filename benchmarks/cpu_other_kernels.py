"""Kernels with ragged edges, other dtypes and other operations, each beside the same mathematics in torch."""

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F
from cpu_kernels import BF16, B, Race, like, normal, product, wide
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import torch_pallas as tp
from torch_pallas._private.refs import masked_load, masked_store


def by_rows(function, height=32):
    """Apply `function` to blocks of rows. A vector is passed whole."""

    def kernel(*arrays):
        def body(*refs):
            for ref, result in zip(
                refs[len(arrays) :], jax.tree.leaves(function(*(r[...] for r in refs[: len(arrays)])))
            ):
                ref[...] = result

        spec = lambda x: (
            B(x.shape, lambda i: (0,)) if x.ndim == 1 else B((height, x.shape[1]), lambda i: (i, 0))
        )
        out, grid = jax.eval_shape(function, *arrays), (pl.cdiv(len(arrays[0]), height),)
        return pl.pallas_call(
            body, out, grid=grid, in_specs=[*map(spec, arrays)], out_specs=jax.tree.map(spec, out)
        )(*arrays)

    return tp.kernel(kernel)


def in_tiles(function, *tile):
    def kernel(*arrays):
        def body(*refs):
            refs[-1][...] = function(*(ref[...] for ref in refs[:-1]))

        spec, grid = B(tile, lambda *at: at), tuple(map(pl.cdiv, arrays[0].shape, tile))
        out = jax.eval_shape(function, *arrays)
        return pl.pallas_call(body, out, grid=grid, in_specs=[spec] * len(arrays), out_specs=spec)(*arrays)

    return tp.kernel(kernel)


def layer_norm(x, weight, bias):
    centred = (rows := x.astype(jnp.float32)) - rows.mean(1, keepdims=True)
    return (centred * lax.rsqrt((centred**2).mean(1, keepdims=True) + 1e-5) * weight + bias).astype(x.dtype)


def quantize(x):
    return jnp.round(x * (127 / jnp.abs(x).max(1, keepdims=True))).astype(jnp.int8)


def adam(weight, gradient, mean, square):
    mean, square = 0.9 * mean + 0.1 * gradient, 0.99 * square + 0.01 * gradient**2
    return weight - 1e-3 * mean / (square**0.5 + 1e-8)


def cross_entropy(logits, labels):
    return jax.nn.logsumexp(logits, 1, keepdims=True) - jnp.take_along_axis(logits, labels, 1)


@tp.kernel
def transpose(x):
    def body(x, out):
        out[...] = x[...].T

    here, there = (B((256, 256), at) for at in (lambda i, j: (i, j), lambda i, j: (j, i)))
    grid = tuple(pl.cdiv(size, 256) for size in x.shape)
    return pl.pallas_call(body, like(x, *x.shape[::-1]), grid=grid, in_specs=[here], out_specs=there)(x)


@tp.kernel
def column_sums(x):
    def body(x, out):
        pl.when(pl.program_id(0) == 0)(lambda: out.set(jnp.zeros_like(out)))
        row = pl.program_id(0) * 64 + lax.broadcasted_iota(jnp.int32, x.shape, 0)
        out[...] += jnp.where(row < rows, x[...], 0).sum(0)

    rows, columns = x.shape
    specs = {"in_specs": [B((64, columns), lambda i: (i, 0))], "out_specs": B((columns,), lambda i: (0,))}
    return pl.pallas_call(body, like(x, columns), grid=(pl.cdiv(rows, 64),), **specs)(x)


@tp.kernel
def lookup(table, ids):
    def body(ids, row, out):
        out[...] = row[...]

    row, out = (B((None, table.shape[1]), at) for at in (lambda i, ids: (ids[i], 0), lambda i, ids: (i, 0)))
    layout = pltpu.PrefetchScalarGridSpec(1, ids.shape, [row], out)
    return pl.pallas_call(body, like(table, len(ids), table.shape[1]), grid_spec=layout)(ids, table)


@tp.kernel
def masked_softmax(x):
    """As it is written for Triton: one row a step, in a power of two of lanes."""

    def body(x, out):
        row, columns = pl.program_id(0), jnp.arange(pl.next_power_of_2(x.shape[1]))
        values = masked_load(x, (row, columns), columns < x.shape[1], -jnp.inf)
        masked_store(out, (row, columns), jax.nn.softmax(values), columns < x.shape[1])

    return pl.pallas_call(body, like(x), grid=(len(x),))(x)


def matmul(dtype):
    def kernel(a, b):
        def body(a, b, out):
            out[...] = jnp.dot(a[...], b[...], preferred_element_type=dtype)

        (m, k), n = a.shape, b.shape[-1]
        specs = [B((128, k), lambda i, j: (i, 0)), B((k, 256), lambda i, j: (0, j))]
        grid, out = (pl.cdiv(m, 128), pl.cdiv(n, 256)), B((128, 256), lambda i, j: (i, j))
        return pl.pallas_call(body, like(a, m, n, dtype=dtype), grid=grid, in_specs=specs, out_specs=out)(
            a, b
        )

    return tp.kernel(kernel)


@tp.kernel
def batched_matmul(a, b):
    def body(a, b, out):
        out[...] = product(a[...], b[...], (((2,), (1,)), ((0,), (0,))))

    spec = B((8, *a.shape[1:]), lambda i: (i, 0, 0))
    return pl.pallas_call(body, like(a), grid=(len(a) // 8,), in_specs=[spec] * 2, out_specs=spec)(a, b)


@tp.kernel
def causal_convolution(x, taps):
    def body(x, taps, out):
        rows = jnp.pad(wide(x), ((3, 0), (0, 0)))
        out[...] = jax.nn.silu(sum(rows[n : n + x.shape[0]] * taps[n] for n in range(4))).astype(out.dtype)

    tile, narrow = B((None, x.shape[1], 128), lambda n, d: (n, 0, d)), B((4, 128), lambda n, d: (0, d))
    return pl.pallas_call(
        body, like(x), grid=(len(x), x.shape[2] // 128), in_specs=[tile, narrow], out_specs=tile
    )(x, taps)


def torch_convolution(x, taps):
    rows = F.pad(x, (0, 0, 3, 0))
    return F.silu(sum(rows[:, n : n + x.shape[1]] * taps[n] for n in range(4)))


def normals(count, *shape, dtype=torch.float32):
    return lambda: [normal(*shape, dtype=dtype) for _ in range(count)]


def integers(high, *shape, low=0, dtype=torch.int32):
    return torch.randint(low, high, shape, dtype=dtype)


def races():
    norm_inputs = lambda: [normal(6001, 1000, dtype=BF16), normal(1000, dtype=BF16), normal(1000, dtype=BF16)]
    bytes_ = lambda: [integers(128, 1024, 1024, low=-128, dtype=torch.int8) for _ in range(2)]
    return [
        Race(
            "ragged a * b + 1 f32",
            in_tiles(lambda a, b: a * b + 1, 128, 128),
            lambda a, b: a * b + 1,
            normals(2, 3001, 2003),
        ),
        Race("vector add f16", in_tiles(jnp.add, 1024), torch.add, normals(2, 10**7, dtype=torch.float16)),
        Race(
            "exact gelu bf16",
            in_tiles(lambda x: jax.nn.gelu(x.astype(jnp.float32), False).astype(x.dtype), 256, 512),
            F.gelu,
            normals(1, 4000, 3000, dtype=BF16),
            trained=(0,),
        ),
        Race(
            "mish and sine f32",
            in_tiles(lambda x: jax.nn.mish(x) + jnp.sin(x), 8, 128),
            lambda x: F.mish(x) + x.sin(),
            normals(1, 2048, 2048),
        ),
        Race(
            "adam f32",
            in_tiles(adam, 256, 256),
            adam,
            lambda: [*normals(3, 2000, 2000)(), torch.rand(2000, 2000)],
        ),
        Race(
            "integer hash i32",
            in_tiles(lambda x: (x * 40503 ^ x >> 7) % 1000, 64, 512),
            lambda x: (x * 40503 ^ x >> 7) % 1000,
            lambda: [integers(2**15, 3000, 2000)],
        ),
        Race(
            "ragged layer norm bf16",
            by_rows(layer_norm),
            lambda x, w, b: F.layer_norm(x, w.shape, w, b),
            norm_inputs,
            trained=(0, 1, 2),
        ),
        Race(
            "quantize to int8",
            by_rows(quantize),
            lambda x: (x * (127 / x.abs().amax(1, keepdim=True))).round().char(),
            normals(1, 4099, 1536),
        ),
        Race(
            "cross-entropy f32",
            by_rows(cross_entropy, 8),
            lambda x, y: F.cross_entropy(x, y[:, 0].long(), reduction="none")[:, None],
            lambda: [normal(250, 32001), integers(32001, 250, 1)],
            trained=(0,),
        ),
        Race("masked softmax f32", masked_softmax, lambda x: x.softmax(1), normals(1, 6000, 781)),
        Race(
            "running sum f32", by_rows(lambda x: x.cumsum(1)), lambda x: x.cumsum(1), normals(1, 3000, 2000)
        ),
        Race(
            "argmax f32",
            by_rows(lambda x: x.argmax(1, keepdims=True)),
            lambda x: x.argmax(1, keepdim=True),
            normals(1, 4000, 2000),
        ),
        Race(
            "top 4 of 64 f32",
            by_rows(lambda x: lax.top_k(x, 4)[0], 128),
            lambda x: x.topk(4)[0],
            normals(1, 20000, 64),
        ),
        Race("sort f32", by_rows(jnp.sort), lambda x: x.sort()[0], normals(1, 1000, 1000), inductor=False),
        Race("ragged transpose f32", transpose, lambda x: x.T.contiguous(), normals(1, 3000, 2050)),
        Race("ragged column sums f32", column_sums, lambda x: x.sum(0), normals(1, 8001, 1000)),
        Race(
            "lookup bf16",
            lookup,
            lambda table, ids: F.embedding(ids, table),
            lambda: [normal(20000, 1024, dtype=BF16), integers(20000, 8192)],
        ),
        Race(
            "causal convolution f32",
            causal_convolution,
            torch_convolution,
            lambda: [normal(4, 1024, 1024), normal(4, 1024)],
        ),
        Race(
            "ragged matmul f32",
            matmul(jnp.float32),
            torch.mm,
            lambda: [normal(1000, 900), normal(900, 1100)],
            2 * 99e7,
        ),
        Race(
            "matmul int8",
            matmul(jnp.int32),
            lambda a, b: torch._int_mm(a.char(), b.char()),
            bytes_,
            2**31,
            inductor=False,
        ),
        Race("batched matmul f32", batched_matmul, torch.bmm, normals(2, 512, 64, 64), 2**28, inductor=False),
    ]
