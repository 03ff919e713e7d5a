"""What the closed forms say of a grid is what listing its steps says, at a cost that ignores its size."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from torch_pallas.ir.analyses.scalars import Scalars
from torch_pallas.ir.grid.per_step import ALWAYS, PerStep, static_indices
from torch_pallas.ir.grid.visits import are_apart, visits
from torch_pallas.ir.walk import walk

OPERATIONS = [
    lambda a, b, n: a + b,
    lambda a, b, n: a * n + b,
    lambda a, b, n: n - a,
    lambda a, b, n: a // n,
    lambda a, b, n: a % n,
    lambda a, b, n: lax.div(a - 40, n),
    lambda a, b, n: lax.rem(a - 40, n),
    lambda a, b, n: jnp.minimum(a, 9 * n),
    lambda a, b, n: jnp.maximum(a, b),
    lambda a, b, n: jnp.clip(a, n, 12 * n),
    lambda a, b, n: abs(a - 11 * n),
    lambda a, b, n: jnp.where(a % n == 0, b, a),
    lambda a, b, n: jnp.where(a < 13 * n, a, b),
    lambda a, b, n: (a >> n % 3) + (b & n),
    lambda a, b, n: (a << n % 3) ^ n,
    lambda a, b, n: a * b,
    lambda a, b, n: a * 2**26,
    lambda a, b, n: a.astype(np.int8).astype(np.int32) + b.astype(bool),
]


def random_maps(seed, rank):
    """Return a function of the grid's indices that gives two block indices and two conditions."""
    draw = random.Random(seed)
    steps = [(draw.choice(OPERATIONS), draw.random(), draw.random(), draw.randint(1, 7)) for _ in range(3)]
    picks, turn = [draw.random() for _ in range(4)], draw.randint(0, 30)

    def function(*ids):
        values = list(ids)
        pick = lambda fraction: values[int(fraction * len(values))]
        for operation, a, b, n in steps:
            values.append(operation(pick(a), pick(b), n))
        first, second, a, b = map(pick, picks)
        return first, second if seed % 2 else first * 0, a == turn, b % 4 != 0

    return jax.make_jaxpr(function)(*[np.int32(0)] * rank), function


def known(jaxpr, ids):
    return walk(jaxpr, Scalars(ids), dict(zip(jaxpr.jaxpr.invars, ids))).results


def indices(grid, enumerated):
    return [
        PerStep.index(size, len(grid) - axis - 1, enumerated=enumerated) for axis, size in enumerate(grid)
    ]


def answers(grid, first, second, resets, reads):
    met = visits(grid, [first, second], [resets, reads])
    return {
        "repeats": met.repeats,
        "in sequence": met.in_sequence,
        "counts": [met.count(steps) for steps in (ALWAYS, resets, reads)],
        "linked": [
            met.linked_axes(ALWAYS),
            met.linked_axes(reads),
            met.linked_axes(ALWAYS, (reads & ~resets, resets)),
        ],
        "read first": met.at(reads)[met.firsts(reads | resets)].any(),
        "apart": are_apart(grid, first, first + 2),
    }


@pytest.mark.parametrize(
    "seed", [*range(16), *(pytest.param(n, marks=pytest.mark.slow) for n in range(16, 400))]
)
def test_closed_forms_agree_with_listing_every_step(seed):
    grid = [(701,), (120, 97), (3, 400), (130, 2, 93)][seed // 2 % 4]
    jaxpr, function = random_maps(seed, len(grid))
    closed, listed = (known(jaxpr, indices(grid, enumerated)) for enumerated in (False, True))
    everywhere = {axis: np.arange(size) for axis, size in enumerate(grid, -len(grid))}
    truths = jax.jit(function)(*np.indices(grid, np.int32))
    for value, truth in zip(closed, truths, strict=True):
        np.testing.assert_array_equal(np.broadcast_to(value.at(everywhere), grid), truth)
        assert (value.min(), value.max()) == (np.min(truth), np.max(truth))
    assert answers(grid, *closed) == answers(grid, *listed)


@pytest.mark.parametrize(
    ("grid", "index_map", "blocks", "in_sequence"),
    [
        ((10**9,), lambda i: (i,), 10**9, True),
        ((10**9,), lambda i: (i // 8,), 10**9 // 8, True),
        ((10**8,), lambda i: (i // 1000, i % 1000), 10**8, True),
        ((10**9,), lambda i: (i % 7,), 7, False),
        ((10**9,), lambda i: (jnp.maximum(i - 5, 0),), 10**9 - 5, True),
        ((10**4, 10**5), lambda i, j: (i * 10**5 + j,), 10**9, True),
        ((10**4, 10**4, 10**4), lambda i, j, k: (i, j), 10**8, True),
        ((10**4, 10**4, 10**4), lambda k, i, j: (9999 - i, j // 4), 10**8 // 4, False),
    ],
)
def test_a_huge_grid_is_answered_from_few_steps(grid, index_map, blocks, in_sequence):
    labels = known(jax.make_jaxpr(index_map)(*[np.int32(0)] * len(grid)), static_indices(grid))
    met = visits(grid, labels)
    assert (met.count(ALWAYS), met.in_sequence) == (blocks, in_sequence)
    assert len(met.blocks) < 10**4


def test_a_map_with_no_closed_form_is_unknown_past_the_limit():
    jaxpr = jax.make_jaxpr(lambda i, j: (jnp.minimum(i, j), i))(np.int32(0), np.int32(0))
    assert [value is None for value in known(jaxpr, static_indices((512, 512)))] == [False, False]
    assert [value is None for value in known(jaxpr, static_indices((513, 512)))] == [True, False]
