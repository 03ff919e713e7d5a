"""Small kernels from a seed: loads and stores under guards and in loops, on blocks that are placed in many ways."""

import random

import numpy as np
import pytest
from eager import Eager, drawn
from jax.experimental import pallas as pl
from written import program

BLOCK = 4, 2
# By the number of rows that they take. `n` is the turn of the loop around the access, or else the last grid index.
WINDOWS = {
    4: ["...", "...", "...", "...", "...", ":", "jnp.arange(4) // 2", "3 - jnp.arange(4)"],
    2: [
        ":2",
        "2:",
        "1:3",
        "ds(0, 2, 2)",
        "ds(1, 2, 2)",
        "ds(n % 2 * 2, 2)",
        "ds(n % 3, 2)",
        "ds(i % 2 * 2, 2)",
    ],
    1: ["n", "n", "3 - n", "n // 2", "n - 4", "j", "i", "0", "-1", "(y[0, 0] > 0) + 1"],
}
GUARDS = [
    "j == 0",
    "j == last",
    "j > 0",
    "j < last",
    "j <= i",
    "j % 2 == 0",
    "i == 0",
    "j < 2",
    "y[0, 0] > 0",
    "n != 1",
]
LOOPS = ["0, 4", "0, 4", "0, 2", "1, 3", "0, j", "i, 4", "0, 2 + (y[0, 0] > 0)"]
UPDATES = ["{0} = {1}"] * 4 + ["{0} += {1}"] * 4 + ["{0} -= {1}", "{0} *= {1}", "{0} = jnp.maximum({0}, {1})"]
OF_ONE = ["sin({})", "({} * (j + 1))", "({} * 2)", "({} + n)", "{}[..., ::-1]", "jnp.cos({}).cumsum(0)"]
OF_ONE += ["({}.sum(-1, keepdims=True) * jnp.ones(2))", "({} * (jnp.arange(2) + 1))", "where(j == 0, 0, {})"]
OF_ONE += ["loop(0, j, lambda m, t: sin(t) + m, {})", "lax.cond(j > 0, sin, jnp.cos, {})"]
_follows = lambda name: lambda i, j, t: tuple({"i": i, "j": j, "0": 0}[axis] for axis in name)
PLACES = {
    **{name: _follows(name) for name in ("ij", "ji", "i0", "j0", "0j", "00")},
    "lower": lambda i, j, t: (np.int32(0) + (i + j - abs(i - j)) // 2, 0),
    "shared": lambda i, j, t: (i, j // 2),
    "diagonal": lambda i, j, t: (i + j, 0),
    "shifted": lambda i, j, t: (i, j + 1),
    "table": lambda i, j, t: (t[j], i),
}
TABLE = [1, 0, 1, 2]


def seeds(quick, slow):
    return pytest.mark.parametrize(
        "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= quick)) for n in range(slow)]
    )


def _operand(rng, grid, usual):
    index = PLACES[rng.choice(usual if rng.random() < 0.7 else list(PLACES))]
    rows, columns = np.max([index(i, j, TABLE) for i, j in np.ndindex(grid)], 0).tolist()
    kind = rng.choice(["plain"] * 9 + ["short", "spare", "windows", "padded"])
    if kind in ("windows", "padded"):
        low, stride = int(kind == "padded"), rng.choice([2, 4])
        block, starts = (pl.Element(4, (low, 0)), pl.Element(2)), np.int32([stride, 2]).tolist()
        placed = lambda *step: tuple(at * size for at, size in zip(index(*step), starts))
        return [(stride * rows + 4 - low, 2 * columns + 2), block, placed], bool(low)
    return [
        (4 * rows + {"short": 3, "spare": 8}.get(kind, 4), 2 * columns + 2),
        BLOCK,
        index,
    ], kind == "short"


def _value(rng, rows, padded, depth=2):
    if depth and rng.random() < 0.6:
        parts = [_value(rng, rows, padded, depth - 1) for _ in range(2)]
        return rng.choice([*OF_ONE, *["({} * {})"] * 4, *["({} + {})"] * 2]).format(*parts)
    ref = rng.choice(["x"] * 6 + ["y"] * 3 + ["s", "s", "out"])
    return ("jnp.nan_to_num({}[{}])" if ref in padded else "{}[{}]").format(ref, rng.choice(WINDOWS[rows]))


def _statement(rng, padded, only_stores):
    rows, ref = rng.choice([4, 4, 4, 4, 2, 1]), rng.choice(["out"] * 8 + ["s"] * 5 + ["x"])
    rows, ref = (rng.choice([4, 2, 2, 2, 1, 1]), "out") if only_stores else (rows, ref)
    window, value = rng.choice(WINDOWS[rows]), _value(rng, rows, padded)
    lines = [rng.choice(UPDATES).format(f"{ref}[{window}]", value)]
    lines = [f"out[{window}] = y[{window}]"] if only_stores else lines
    if rng.random() < 0.12:
        masked = f"store({ref}, ..., {_value(rng, 4, padded)}, jnp.arange(4)[:, None] != n)"
        lines = [rng.choice([f"add_to({ref}, jnp.s_[{window},], {value})", masked])]
    wrappers = [(0.3, f"@pl.when({rng.choice(GUARDS)})", "def _():")]
    wrappers += [(0.6 if rows == 1 else 0.12, f"@pl.loop({rng.choice(LOOPS)})", "def _(n):")]
    for chance, *heads in rng.sample(wrappers, 2):
        if rng.random() < chance:
            lines = [*heads, *("    " + line for line in lines)]
    return lines


def draw(rng, only_stores=False):
    """The body and the layout of a kernel. Its results may be undefined."""
    grid = rng.choice([1, 2, 2, 3]), rng.choice([2, 3, 4, 4])
    usual = {"x": ["ij"], "y": ["ij", "i0", "j0", "0j"], "out": ["ij", "i0", "i0"]}
    made = {name: _operand(rng, grid, places) for name, places in usual.items()}
    layout, padded = {name: own for name, (own, _) in made.items()}, {name for name in made if made[name][1]}
    lines = [f"n, last = j, {grid[1] - 1}"]
    for ref in () if only_stores else ("s", "out"):
        fill = rng.choice(
            ["jnp.zeros((4, 2))", "jnp.zeros((4, 2))", "jnp.ones((4, 2))", "jnp.nan_to_num(y[...])"]
        )
        guard = rng.choice(["j == 0", "j == 0", "j == 0", "i + j == 0", "True", "False"])
        lines += [f"when({guard}, lambda: {ref}.set({fill}))"]
    for _ in range(rng.choice([1, 1, 2, 2, 3]) + 2 * only_stores):
        lines += _statement(rng, padded, only_stores)
    if any(line.lstrip().startswith("s[") for line in lines):
        finish = rng.choice(["s[...]", "sin(s[...])", "out[...] + s[...]"])
        lines += [f"when({rng.choice(['j == last', 'j == last', 'True'])}, lambda: out.set({finish}))"]
    if rng.random() < 0.3:
        layout = {"donor": layout["out"], **layout, "aliases": {1: 0}}
    return "\n".join(lines), layout | {"grid": grid, "table": TABLE, "scratch": {"s": BLOCK}}


def drawn_kernel(seed):
    """The first kernel of the seed whose results are all defined, and of a modest size. It prints its body."""
    rng = random.Random(seed)
    while True:
        text, layout = draw(rng)
        made = program(text, **layout)
        (result,) = Eager()(made, *drawn(made.in_avals))
        if (abs(result) < 1e3).all():
            print(text, layout, sep="\n")
            return made
