"""Seeded random kernels that stress one family of layout rules each. Each returns a function and its inputs."""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

DTYPES = (jnp.float32, jnp.float32, jnp.int32, jnp.bfloat16, jnp.bfloat16, jnp.int8)


def values(rng, shape, dtype):
    """Small whole numbers, which every dtype holds exactly."""
    return jnp.asarray(np.random.default_rng(rng.getrandbits(32)).integers(-20, 20, shape), dtype)


def marked(tile, *ids):
    """Mix in the program ids and each element's place in its block, so that a misplaced block shows."""
    result = tile.astype(jnp.float32)
    for weight, index in enumerate(ids, 1):
        result += (index % 3 * weight).astype(jnp.float32)
    for axis in range(tile.ndim):
        result += (lax.broadcasted_iota(jnp.int32, tile.shape, axis) & 7).astype(jnp.float32)
    return result


def narrowed(tile, dtype):
    return tile.astype(dtype if jnp.issubdtype(dtype, jnp.floating) else jnp.int32).astype(dtype)


def _blockwise(x, block, order, alias=False):
    grid = [pl.cdiv(x.shape[axis], block[axis] or 1) for axis in order]

    def body(x, out):
        out[...] = narrowed(marked(x[...], *map(pl.program_id, range(len(grid)))), out.dtype)

    spec = pl.BlockSpec(block, lambda *ids: tuple(ids[order.index(axis)] for axis in range(len(block))))
    options = {"in_specs": [spec], "out_specs": spec, "input_output_aliases": {0: 0} if alias else {}}
    return lambda x: pl.pallas_call(
        body, jax.ShapeDtypeStruct(x.shape, x.dtype), grid=tuple(grid), **options
    )(x)


def vector(rng):
    block = rng.choice([None, 1, 7, 64, 100, 128, 128, 256, 384, 512, 1024, 1536, 2048])
    length = max((block or 1) * rng.choice([1, 1, 2, 3, 5, 9]) - rng.choice([0, 0, 1, 28, 64]), 1)
    x = values(rng, (length,), rng.choice(DTYPES))
    return f"{x.dtype}[{length}] in {block}", _blockwise(x, (block,), [0], rng.random() < 0.2), [x]


def blocks(rng):
    choices = [None, 1, 2, 3], [None, 1, 3, 5, 8, 12, 16, 32, 100], [None, 1, 16, 64, 100, 128, 200, 256]
    block = tuple(rng.choice(sizes) for sizes in choices[rng.randrange(2) :])
    shape = tuple(max((size or 1) * rng.choice([1, 2, 3]) - rng.choice([0, 0, 1]), 1) for size in block)
    x, order = values(rng, shape, rng.choice(DTYPES)), rng.sample(range(len(shape)), len(shape))
    return f"{x.dtype}{list(shape)} in {block} {order}", _blockwise(x, block, order, rng.random() < 0.2), [x]


def _window(rng, extent, steps):
    """Return a description, and a function from the step and a scalar of data to an index."""
    kind = rng.choice(["all", "all", "fixed", "one", "step", "step", "data", "row"])
    size = 1 if kind in ("one", "row") else min(rng.choice([1, 2, 3, 8, 16, 50, 128]), extent)
    stride = rng.choice([1] * 8 + [2, 3]) if 3 * size <= extent and size > 1 else 1
    room = extent - (size - 1) * stride - 1
    start, pace = rng.randint(0, room), min(rng.choice([size, size, 1, 8]), room // (steps - 1))
    indices = {
        "all": lambda i, data: slice(None),
        "fixed": lambda i, data: pl.ds(start, size, stride),
        "one": lambda i, data: start,
        "step": lambda i, data: pl.ds(i * pace, size, stride),
        "data": lambda i, data: pl.ds(lax.rem(data, room + 1), size, stride),
        "row": lambda i, data: lax.rem(data, room + 1),
    }
    return f"{kind}({start},{size},{stride},{pace})", indices[kind]


def windows(rng):
    extents = [2, 5], [1, 4, 8, 30, 64, 75], [1, 20, 128, 200, 512, 700]
    rank = rng.choice([1, 2, 2, 2, 3])
    shape = (rng.choice([5, 200, 512, 2048, 5000]),) if rank == 1 else tuple(map(rng.choice, extents[-rank:]))
    names, indices = zip(*(_window(rng, extent, 3) for extent in shape))
    x = values(rng, shape, rng.choice(DTYPES))

    def body(data, x, _, out):
        i = pl.program_id(0)
        window = tuple(index(i, data[i]) for index in indices)
        if any(getattr(index, "stride", 1) > 1 for index in window):
            # The interpreter of jax 0.7.1 takes no Python int beside a stride.
            window = tuple(0 * i + index if isinstance(index, int) else index for index in window)
        out[window] = narrowed(marked(x[window], i), out.dtype)

    def fn(data, x, old):
        spec = pltpu.PrefetchScalarGridSpec(1, grid=(3,), in_specs=[pl.BlockSpec()] * 2)
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pl.pallas_call(body, like, grid_spec=spec, input_output_aliases={2: 0})(data, x, old)

    data = jnp.asarray([rng.randrange(10**4) for _ in range(3)], jnp.int32)
    return f"{x.dtype}{list(shape)} at {' '.join(names)}", fn, [data, x, values(rng, shape, x.dtype)]


def revisits(rng):
    """Sum blocks into an output, whose block a grid axis or a table chooses."""
    block = rng.choice([(8, 128), (16, 256), (1, 128), (5, 100), (None, 64), (None, 8, 128), (128,), (100,)])
    count, tabled = rng.choice([3, 4, 600]), rng.random() < 0.6
    shape = (max((block[0] or 1) * count - rng.choice([0, 0, 1]), 2), *block[1:])
    count, dtype = pl.cdiv(shape[0], block[0] or 1), rng.choice(DTYPES[:4])
    rest, inner = (0,) * (len(block) - 1), tuple(size for size in block if size)
    table = jnp.asarray([rng.choice([0, 1, count - 1]) for _ in range(6)], jnp.int32)
    carries = rng.random() < 0.5

    def body(table, x, _, out, total):
        @pl.when((pl.program_id(0) == 0) & (pl.program_id(1) == 0) | (not carries))
        def _():
            total[0] = 0.0

        total[0] += 1
        out[...] = narrowed(out[...].astype(jnp.float32) + x[0].astype(jnp.float32) + total[0], dtype)

    def fn(table, x, old):
        out = pl.BlockSpec(block, lambda r, i, table: (table[2 * r + i] if tabled else i, *rest))
        spec = pltpu.PrefetchScalarGridSpec(
            1,
            grid=(3, 2),
            in_specs=[
                pl.BlockSpec((1, *inner), lambda r, i, table: (2 * r + i, *[0] * len(inner))),
                pl.BlockSpec(memory_space=pl.ANY) if shape[0] % (block[0] or 1) == 0 else out,
            ],
            out_specs=out,
            scratch_shapes=[pltpu.SMEM((1,), jnp.float32)],
        )
        like = jax.ShapeDtypeStruct(shape, dtype)
        return pl.pallas_call(body, like, grid_spec=spec, input_output_aliases={2: 0})(table, x, old)

    name = f"{jnp.dtype(dtype)}{list(shape)} in {block}, table {tabled}, carry {carries}"
    return name, fn, [table, values(rng, (6, *inner), dtype), values(rng, shape, dtype)]


def elements(rng):
    """Overlapping blocks, as a stencil has, in an input and sometimes in the output."""
    sizes = [rng.choice(s) for s in ([3, 8, 10, 18], [16, 128, 130])[rng.choice([0, 0, 1]) :]]
    paces = [rng.choice([size, max(size - 2, 1), 1]) for size in sizes]
    grid, low = (3, 2)[: len(sizes)], rng.choice([0, 0, 1])
    shape = tuple(pace * (n - 1) + size for pace, n, size in zip(paces, grid, sizes))
    x, overlapped = values(rng, tuple(n - low for n in shape), rng.choice(DTYPES)), rng.random() < 0.4

    def body(x, out):
        tile = x[...].astype(jnp.float32)
        for axis in range(tile.ndim):
            place = lax.broadcasted_iota(jnp.int32, tile.shape, axis) + pl.program_id(axis) * paces[axis]
            tile = jnp.where(place >= low, tile, 0)
        out[...] = narrowed(marked(tile, pl.program_id(0)), out.dtype)

    def starts(*ids):
        return tuple(i * pace for i, pace in zip(ids, paces))

    tiled = tuple(map(math.prod, zip(sizes, grid)))
    call = pl.pallas_call(
        body,
        jax.ShapeDtypeStruct(shape if overlapped else tiled, x.dtype),
        grid=grid,
        in_specs=[pl.BlockSpec(tuple(pl.Element(size, (low, 0)) for size in sizes), starts)],
        out_specs=pl.BlockSpec(tuple(map(pl.Element, sizes)), starts)
        if overlapped
        else pl.BlockSpec(tuple(sizes), lambda *ids: ids),
    )
    return f"{x.dtype} in {sizes} by {paces}, padding {low}, overlapped {overlapped}", lambda x: call(x), [x]


FAMILIES = {family.__name__: family for family in (vector, blocks, windows, revisits, elements)}


def draw(family, seed):
    return FAMILIES[family](random.Random(f"{family} {seed}"))
