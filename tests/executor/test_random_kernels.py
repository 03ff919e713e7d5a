"""Seeded random kernels must give exactly what `interpret=True` gives, unwritten memory included."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cpu.support import guard_pages, to_numpy, to_torch
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import torch_pallas as tp
from torch_pallas import executor
from torch_pallas.executor.memory import storage
from torch_pallas.ir.program import Program

BLOCK = (2, 3)
FIXED_MAPS = ("follow", "pinned", "reversed", "halved", "flat")


def random_operand(rng, grid, orderly, kinds):
    """Return a shape and a BlockSpec whose ref has the shape BLOCK. An orderly one follows the grid."""
    sizes = [*([None] if rng.random() < 0.5 else []), *BLOCK]
    axes = rng.sample(range(len(grid)), len(grid)) if rng.random() < 0.3 else list(range(len(grid)))
    dims = []
    for size, a in zip(sizes, [*axes, None, None]):
        kind = "pinned" if a is None else "follow" if orderly and rng.random() < 0.9 else rng.choice(kinds)
        a, b = a or 0, rng.randrange(len(grid))
        count, place = {
            "follow": (grid[a], lambda i, t, a=a: i[a]),
            "pinned": (1, lambda i, t: 0),
            "reversed": (grid[a], lambda i, t, a=a: grid[a] - 1 - i[a]),
            "halved": ((grid[a] + 1) // 2, lambda i, t, a=a: i[a] // 2),
            "flat": (grid[a] * grid[b], lambda i, t, a=a, b=b: i[a] * grid[b] + i[b]),
            "table": (3, lambda i, t, a=a: t[i[a]]),
            "element": (grid[a], lambda i, t, a=a: i[a]),
        }[kind]
        if kind == "element" and size:
            low = rng.randrange(2)
            dims.append((count + size - 1 - low, pl.Element(size, (low, 0)), place))
        else:
            ragged = rng.randrange(size) if size and rng.random() < 0.4 else 0
            dims.append((count * (size or 1) - ragged + rng.choice([0, 0, 0, size or 1]), size, place))
    shape, block, places = zip(*dims)
    return shape, pl.BlockSpec(block, lambda *args: tuple(place(args[:-1], args[-1]) for place in places))


def random_statement(rng, rank, sources, targets, depth=0):
    """Return `statement(table, refs, ids, sizes)`."""
    a, b, c, axis = rng.choice(sources), rng.choice(sources), rng.choice(targets), rng.randrange(rank)
    if depth < 2 and rng.random() < 0.3:
        inner = random_statement(rng, rank, sources, targets, depth + 1)
        axis = rank - 1 if rng.random() < 0.8 else axis
        control = rng.choice(
            [
                lambda run, t, r, i, n: pl.when(i[axis] == 0)(run),
                lambda run, t, r, i, n: pl.when(i[axis] == n[axis] - 1)(run),
                lambda run, t, r, i, n: pl.when(i[axis] <= i[0])(run),
                lambda run, t, r, i, n: pl.when(r[a][0, 0] > 0)(run),
                lambda run, t, r, i, n: lax.fori_loop(0, 2, lambda *_: run(), None),
                lambda run, t, r, i, n: lax.fori_loop(0, t[i[axis]], lambda *_: run(), None),
            ]
        )
        return lambda *state: control(lambda: inner(*state), *state)
    place = rng.choice(
        [
            lambda t, r, i: (..., r[a][...] * 2 + i[axis]),
            lambda t, r, i: (..., r[c][...] + r[a][...] - r[b][...]),
            lambda t, r, i: (..., r[c][...] * 3 + r[a][...].sum(1, keepdims=True)),
            lambda t, r, i: (..., r[a][...] + t[i[axis]]),
            lambda t, r, i: (i[axis] % 2, r[a][1]),
            lambda t, r, i: ((slice(None), slice(0, 3, 2)), r[a][:, pl.ds(i[axis] % 2, 2)]),
        ]
    )

    def store(table, refs, ids, sizes):
        where, stored = place(table, refs, ids)
        refs[c][where] = stored.astype(refs[c].dtype)

    return store


def add_to(ref, term):
    ref[...] += term


def random_kernel(seed):
    rng = random.Random(seed)
    grid = tuple(rng.choice([1, 2, 3, 4, 5, 7]) for _ in range(rng.choice([1, 2, 2, 3, 3])))
    dtype, orderly = rng.choice([np.int32, np.int32, np.int8]), rng.random() < 0.6
    aliased = rng.random() < 0.25
    kinds = (*FIXED_MAPS, "table", *([] if aliased else ["element"]))
    inputs = [random_operand(rng, grid, rng.random() < 0.5, kinds) for _ in range(2)]
    outputs = [random_operand(rng, grid, orderly, kinds) for _ in range(rng.randint(1, 2))]
    if aliased:
        # Whole blocks at fixed places: for the others, JAX's versions disagree on what the input shows.
        shape, spec = random_operand(rng, grid, orderly, FIXED_MAPS)
        inputs[0] = outputs[0] = (
            tuple(-(-n // (b or 1)) * (b or 1) for n, b in zip(shape, spec.block_shape)),
            spec,
        )
    scratch = 2 + len(outputs)
    targets = [*range(2, scratch + 1), *([1] if rng.random() < 0.1 else [])]
    sources = [0, 1, 0, 1, scratch, *([] if orderly else targets)]
    statements = [random_statement(rng, len(grid), sources, targets) for _ in range(rng.randint(2, 4))]
    if rng.random() < 0.3:
        statements = [lambda t, r, i, n: add_to(r[scratch], r[0][...] * r[1][...] + i[-1].astype(dtype))]
        statements += [lambda t, r, i, n: r[3].set(r[1][...])] * (len(outputs) - 1)
    accumulates, dynamic = orderly or rng.random() < 0.5, rng.random() < 0.15

    def body(table, *refs):
        ids, sizes = ([ask(axis) for axis in range(len(grid))] for ask in (pl.program_id, pl.num_programs))
        if accumulates:

            @pl.when(ids[-1] == 0)
            def _():
                refs[scratch][...] = jnp.ones(BLOCK, dtype)

        for statement in statements:
            statement(table, refs, ids, sizes)
        if accumulates:

            @pl.when(ids[-1] == sizes[-1] - 1)
            def _():
                refs[2][...] = refs[scratch][...] + refs[0][...]

    def kernel(last, table, x, y, interpret=False):
        layout = pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(*grid[:-1], last if dynamic else grid[-1]),
            in_specs=[spec for _, spec in inputs],
            out_specs=[spec for _, spec in outputs],
            scratch_shapes=[pltpu.VMEM(BLOCK, dtype)],
        )
        return pl.pallas_call(
            body,
            grid_spec=layout,
            out_shape=[jax.ShapeDtypeStruct(shape, dtype) for shape, _ in outputs],
            input_output_aliases={1: 0} if aliased else {},
            interpret=interpret,
        )(table, x, y)

    values = np.random.default_rng(seed)
    arrays = [values.integers(-9, 9, shape).astype(dtype) for shape, _ in inputs]
    return kernel, [np.int32(grid[-1]), values.integers(0, 3, 7).astype(np.int32), *arrays]


def check(seed, monkeypatch):
    if seed % 3:  # treat these small arrays as large ones
        monkeypatch.setattr(storage, "SMALL_ARRAY", 0)
        monkeypatch.setattr(storage, "FEW_PARTS", 0)
    kernel, args = random_kernel(seed)
    plain = executor.run_program(Program.trace(kernel, args), for_cpu=seed % 7 > 0)
    assert not plain.calls
    found = jax.jit(plain).lower(*args).compile(executor.compiler_options(plain))(*args)
    expected = jax.jit(lambda *args: kernel(*args, interpret=True))(*args)
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_array_equal(one, other)
    with guard_pages():
        found = tp.kernel(lambda *args: kernel(*args))(*map(to_torch, args))
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_array_equal(to_numpy(one), other)


@pytest.mark.parametrize("seed", range(28))
def test_a_random_kernel_matches_the_interpreter(seed, monkeypatch):
    check(seed, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(28, 600))
def test_many_more(seed, monkeypatch):
    check(seed, monkeypatch)
