"""Seeded random kernels: bodies with branches, loops and state, on random grids and index maps."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

ROWS, COLUMNS = 4, 8

UNARY = [
    jnp.tanh,
    jnp.sin,
    lambda x: x * 0.5 + 0.25,
    lambda x: lax.rsqrt(x * x + 1),
    lambda x: jax.nn.softmax(x, axis=1),
    lambda x: x - x.max(1, keepdims=True) / 2,
    lambda x: jnp.cumsum(x, axis=1) / 4,
    lambda x: jnp.concatenate([x[:, 3:], x[:, :3]], 1),
    jax.nn.softplus,
]
BINARY = [jnp.add, jnp.subtract, lambda a, b: a * jnp.tanh(b), lambda a, b: jnp.maximum(a, b + 0.37)]
# These mix rows, so they would carry the padding of a ragged block into its other rows.
MIXING = [lambda a, b: jnp.tanh(a @ b.T / 4) @ b / 2, lambda a, b: a + b.mean(0, keepdims=True)]


@dataclass(frozen=True)
class RandomKernel:
    fn: Callable
    args: list[np.ndarray]


def random_kernel(seed: int) -> RandomKernel:
    """In a ragged kernel every block follows one grid axis down the rows, and no operation mixes rows."""
    rng, data = random.Random(seed), np.random.default_rng(seed)
    grid = tuple(rng.choice([1, 2, 2, 3, 3]) for _ in range(rng.choice([0, 1, 2, 2, 3])))
    ragged = rng.randrange(len(grid)) if grid and rng.random() < 0.3 else None
    table = data.integers(0, 3, 3).astype(np.int32)
    inputs = [_operand(rng, grid, ragged, output=False) for _ in range(rng.randint(1, 3))]
    outputs = [_operand(rng, grid, ragged, output=True) for _ in range(rng.randint(1, 2))]
    # An output that is not written whole at its first visit starts as an input.
    aliased = [n for n, (*_, whole) in enumerate(outputs) if whole is None or rng.random() < 0.15]
    scratch = rng.randint(0, 2)
    stateful = [axis for axis in range(len(grid)) if ragged is None or axis > ragged]
    reset = stateful[rng.randint(0, len(stateful)) :]

    def body(table, *refs):
        read, made = refs[: len(inputs)], refs[len(inputs) + len(aliased) :]
        writer = _Writer(random.Random(seed), grid, table, read, made, ragged is not None)
        cleared = [(ref, outputs[n][2]) for n, ref in enumerate(made[: len(outputs)]) if n not in aliased]
        for ref, axes in [*cleared, *((ref, reset) for ref in made[len(outputs) :])]:
            start = writer.input() if writer.rng.random() < 0.4 else jnp.zeros(ref.shape, ref.dtype)
            first = sum(pl.program_id(axis) for axis in axes) == 0
            pl.when(first)(lambda ref=ref, start=start: ref.__setitem__(..., start))
        values = writer.statements([writer.input()], depth=0)
        for ref in made[: len(outputs)]:
            writer.write(ref, writer.expression(values), values)

    operands = [*inputs, *(outputs[n] for n in aliased)]

    def fn(*args):
        spec = pltpu.PrefetchScalarGridSpec(
            1,
            grid,
            [spec for _, spec, _ in operands],
            [spec for _, spec, _ in outputs],
            [pltpu.VMEM((ROWS, COLUMNS), args[1].dtype)] * scratch,
        )
        return pl.pallas_call(
            body,
            grid_spec=spec,
            out_shape=[jax.ShapeDtypeStruct(shape, args[1].dtype) for shape, *_ in outputs],
            input_output_aliases={1 + len(inputs) + k: n for k, n in enumerate(aliased)},
        )(*args)

    return RandomKernel(fn, [table, *(data.normal(size=shape) for shape, *_ in operands)])


def _operand(rng, grid, ragged, output):
    """Return a shape, a spec, and the axes that revisit a block (None where the tiling is not regular)."""
    free = [axis for axis in range(len(grid)) if axis != ragged]
    rng.shuffle(free)
    regular, used = True, []

    def index(size):
        """Return the extent of one dimension, its block, and its index as a function of the step."""
        nonlocal regular
        kind = rng.choice(
            ["axis"] * 5 + ["still", "still", "flipped", "halved", "table", "sparse", "overlap"]
        )
        if kind == "still" or not free:
            return size, size, lambda ids, table: 0
        axis = free.pop()
        used.append(axis)
        count = grid[axis]
        regular &= kind in ("axis", "flipped")
        if kind == "overlap" and not output and size == COLUMNS and ragged is None:
            return 3 * count + size, pl.Element(size), lambda ids, table: 3 * ids[axis]
        blocks, where = {
            "flipped": (count, lambda ids, table: count - 1 - ids[axis]),
            "halved": (2, lambda ids, table: ids[axis] // 2),
            "table": (3, lambda ids, table: table[ids[axis]]),
            "sparse": (2 * count, lambda ids, table: 2 * ids[axis]),
        }.get(kind, (count, lambda ids, table: ids[axis]))
        return blocks * size, size, where

    if ragged is not None and (output or rng.random() < 0.7):
        used.append(ragged)
        down = (grid[ragged] * ROWS - 1, ROWS, lambda ids, table: ids[ragged])
    else:
        down = index(ROWS)
    across, layers = index(COLUMNS), index(1)
    dims = [(layers[0], None, layers[2]), down, across]
    spec = pl.BlockSpec([d[1] for d in dims], lambda *ids: [d[2](ids[:-1], ids[-1]) for d in dims])
    return (
        tuple(d[0] for d in dims),
        spec,
        [a for a in range(len(grid)) if a not in used] if regular else None,
    )


class _Writer:
    """Traces random statements."""

    def __init__(self, rng, grid, table, inputs, state, ragged):
        self.rng, self.table, self.inputs, self.state = rng, table, inputs, state
        self.scalars = [*(pl.program_id(axis) for axis in range(len(grid))), table[0]]
        self.binary = BINARY if ragged else BINARY + MIXING

    def input(self):
        return self.rng.choice(self.inputs)[...]

    def expression(self, values):
        pick = lambda: self.rng.choice(
            [self.input, lambda: self.rng.choice(self.state)[...]]
            + [lambda: self.rng.choice(values[-3:])] * 2
        )()
        if self.rng.random() < 0.4:
            return self.rng.choice(UNARY)(pick())
        return self.rng.choice(self.binary)(pick(), pick())

    def condition(self):
        scalar, number = self.rng.choice(self.scalars), self.rng.randrange(3)
        return scalar == number if self.rng.random() < 0.5 else scalar != number

    def write(self, ref, value, values):
        kind = self.rng.choice(["set", "add", "add", "fade", "row", "half", "when"])
        if kind == "set":
            ref[...] = value
        elif kind == "add":
            ref[...] += value
        elif kind == "fade":
            ref[...] = jnp.sin(ref[...]) * jnp.tanh(value) + self.expression(values)
        elif kind == "row":
            row = pl.ds(self.rng.choice(self.scalars), 1)
            ref[row, :] = jnp.tanh(ref[row, :] + self.rng.choice(self.inputs)[row, :])
        elif kind == "half":
            ref[:, 2:6] = value[:, :4]
        else:
            pl.when(self.condition())(lambda: self.write(ref, self.expression([value]), values))

    def statements(self, values, depth):
        values = list(values)
        for _ in range(self.rng.randint(1, 4 - depth)):
            kind = self.rng.choice(
                ["value", "write", "write"] + ["cond", "loop", "scan", "scoped"] * (depth < 2)
            )
            values.append(getattr(self, f"_{kind}")(values, depth + 1))
        return values

    def _value(self, values, depth):
        return self.expression(values)

    def _write(self, values, depth):
        self.write(self.rng.choice(self.state), self.expression(values), values)
        return values[-1]

    def _cond(self, values, depth):
        return lax.cond(
            self.condition(), lambda: self.statements(values, depth)[-1], lambda: self.expression(values)
        )

    def _loop(self, values, depth):
        def step(index, carry):
            self.scalars.append(index)
            result = self.statements([*values, carry], depth)[-1]
            self.scalars.pop()
            return jnp.tanh(result) + carry / 2

        return lax.fori_loop(0, self.rng.choice([3, *self.scalars]), step, values[-1])

    def _scan(self, values, depth):
        def step(carry, column):
            return jnp.tanh(carry + column), carry * column

        start, columns = values[-1][:, 0], self.expression(values).T
        return lax.scan(step, start, columns, reverse=self.rng.random() < 0.5)[1].T

    def _scoped(self, values, depth):
        def inside(ref):
            ref[...] = values[-1]
            self.write(ref, self.expression(values), values)
            return jnp.sin(ref[...])

        return pl.run_scoped(inside, pltpu.VMEM((ROWS, COLUMNS), values[-1].dtype))
