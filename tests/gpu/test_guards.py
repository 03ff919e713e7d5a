"""Loops whose turns skip their work, or whose masks hide nothing, give the results of the loop as it was written."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu.support import assert_close, kernel_of, simulated
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

ROWS, TURNS, SIDE = 3, 9, 16
# Of the step `i`, the turn `j`, a length `n` that data gives for the step, and an entry `t` of a table for the turn.
BOUNDS = {
    "causal": lambda i, j, n, t: j <= 2 * i,
    "a band": lambda i, j, n, t: (j < 3 * i + 2) & (j * 2 > 4 * i - 1),
    "a length": lambda i, j, n, t: j * SIDE < n,
    "a start": lambda i, j, n, t: ~((j + 1) * SIDE <= n),
    "one turn": lambda i, j, n, t: j == 8 - i,
    "from the end": lambda i, j, n, t: (8 - j) * -3 < -3 * i,
    "some steps": lambda i, j, n, t: (i != 1) & (j > 0),
}
HOLES = {
    "a table": lambda i, j, n, t: t > 0,
    "odd turns": lambda i, j, n, t: (j % 2 == 1) & (j < 7),
    "two ends": lambda i, j, n, t: (j < 2) | (j > 5 + i),
    "all but one": lambda i, j, n, t: j != i,
    "a sum that wraps": lambda i, j, n, t: n + (2**31 - 40) + j * 8 > 0,
}
# Of the positions of a row and of a column, and the length.
MASKS = {
    "causal": lambda row, column, n: column <= 3 * row,
    "a window": lambda row, column, n: (column < row + 70) & (column - row >= 9),
    "a length": lambda row, column, n: ~(column >= n),
    "a far side": lambda row, column, n: 100 - column > row,
    "stripes": lambda row, column, n: column % 32 < row,
}


def function(guards, mask=None):
    def body(lengths, table, x, out):
        i, j = pl.program_id(0), pl.program_id(1)
        rows, columns = (lax.broadcasted_iota(jnp.int32, (SIDE, SIDE), axis) for axis in (0, 1))
        pl.when(j == 0)(lambda: out.set(jnp.ones_like(out)))
        for number, guard in enumerate(guards):

            @pl.when(guard(i, j, lengths[i], table[j]))
            def _(number=number):
                term = x[...] @ x[...]
                if mask:
                    term = jnp.where(mask(i * SIDE + rows, j * SIDE + columns, lengths[i]), term, -1)
                out[...] = out[...] * (0.9 - number / 8) + term

    specs = (
        [pl.BlockSpec((SIDE, SIDE), lambda i, j, *_: (j, 0))],
        pl.BlockSpec((SIDE, SIDE), lambda i, j, *_: (i, 0)),
    )
    out = jax.ShapeDtypeStruct((ROWS * SIDE, SIDE), np.float32)
    return pl.pallas_call(body, out, grid_spec=pltpu.PrefetchScalarGridSpec(2, (ROWS, TURNS), *specs))


def arguments(seed):
    draw = np.random.default_rng(seed)
    lengths, table = draw.integers(-9, TURNS * SIDE + 9, ROWS), draw.integers(-1, 3, TURNS)
    return np.int32(lengths), np.int32(table), draw.uniform(-1, 1, (TURNS * SIDE, SIDE)).astype(np.float32)


def expected(guards, mask, lengths, table, x):
    out, (rows, columns) = np.ones((ROWS, SIDE, SIDE), np.float32), np.indices((SIDE, SIDE))
    for i, j in np.ndindex(ROWS, TURNS):
        block = x[j * SIDE :][:SIDE]
        term = np.where(
            mask(i * SIDE + rows, j * SIDE + columns, lengths[i]) if mask else True, block @ block, -1
        )
        for number, guard in enumerate(guards):
            if guard(*(np.int32([value]) for value in (i, j, lengths[i], table[j]))):
                out[i] = out[i] * (0.9 - number / 8) + term
    return [out.reshape(-1, SIDE)]


def checked_text(guards, mask=None, seed=0):
    for args in map(arguments, (seed, seed + 1000)):
        assert_close(simulated(function(guards, mask), *args), expected(guards, mask, *args))
    return kernel_of(function(guards, mask), *args).text


@pytest.mark.parametrize("name", BOUNDS)
def test_a_test_that_changes_once_becomes_a_bound(name):
    text = checked_text([BOUNDS[name]])
    assert "scf.if" not in text and "scf.while" not in text


@pytest.mark.parametrize("name", HOLES)
def test_no_product_is_left_in_a_branch(name):
    assert "scf.if" not in checked_text([HOLES[name]])


@pytest.mark.parametrize(("name", "loops"), [*zip(MASKS, (2, 3, 2, 2, 1))])
def test_turns_that_a_mask_does_not_touch_get_a_loop_of_their_own(name, loops):
    assert checked_text([lambda i, j, n, t: j < 9], MASKS[name]).count("tt.dot") == loops


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 150))]
)
def test_several_branches_keep_their_order(seed):
    draw = random.Random(seed)
    guards = draw.choices([*BOUNDS.values(), *HOLES.values()], k=draw.choice([1, 2, 2, 3]))
    assert "scf.if" not in checked_text(guards, draw.choice([None, *MASKS.values()]), seed)


def test_a_rare_branch_under_the_same_guard_stays_in_the_bounded_loop():
    def body(x, out):
        j = pl.program_id(0)
        pl.when(j == 0)(lambda: out.set(jnp.zeros_like(out)))
        is_seen = j > 2
        pl.when(is_seen)(lambda: out.set(out[...] / 2 + x[...] @ x[...]))
        pl.when(is_seen & (x[...].sum() > 0))(lambda: out.set(-out[...]))

    x, block = arguments(0)[2], pl.BlockSpec((SIDE, SIDE), lambda j: (j, 0))
    call = pl.pallas_call(body, x[:SIDE], grid=(TURNS,), in_specs=[block])
    total = np.zeros((SIDE, SIDE), np.float32)
    for part in x.reshape(TURNS, SIDE, SIDE)[3:]:
        total = (total / 2 + part @ part) * (-1 if part.sum() > 0 else 1)
    assert_close(simulated(call, x), [total])
    assert kernel_of(call, x).text.count("scf.if") == 1
