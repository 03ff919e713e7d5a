"""Random kernels that are written with loops, windows, repeated columns, products and tables, for `schedules.py`."""

import textwrap

import numpy as np

# At each of 2 steps `i`, `x`, `y` and `out` are [8, 12], `column` is [8, 1], and `wide` is a scratch of [8, 4].
WINDOWS = ("pl.ds(j * 3, 3)",) * 4 + ("pl.ds(9 - j * 3, 3)", "pl.ds(j * 2, 3)", "pl.ds((j + i) % 4 * 3, 3)")
TURNS = ("0, 4", "0, 4", "0, 2 * i + 2", "i, 4", "1, 3", "3 * i, 2", "0, ids[i] % 4")
UPDATES = (
    *["total + x[:, W].sum(1, keepdims=True) * j"] * 2,
    "jnp.maximum(total, (x[:, W] * y[:, V]).max(1, keepdims=True))",
    "total / 2 + x[:, W][:, :1] + first",
    "total + out[:, W].sum(1, keepdims=True)",
)
STORES = ("pass", "out[:, W] = x[:, W] + j", "out[:, W] += y[:, V]", "out[:, W] = total + first + x[:, W]")
GATHERS = (
    "x[...] + jnp.tile(y[...][ids[:4]], (2, 1))",
    "x[...] + jnp.tile(jnp.take(y[...], ids[4:] * 2 - 3, 0, fill_value=2), (2, 1))",
)
LOOP = """\
out[...] = y[...]
first = {first}
def turn(j, total):
    W, V = {window}, {other}
    {store}
    return {update}
column[...] = lax.fori_loop({turns}, turn, {start}) * 2 + {late}"""
ROWS = """\
out[...] = y[...]
def turn(j):
    out[pl.ds(j * 2, 2)] = {row} * j
{guard}(lambda: pl.loop({turns})(turn))
column[...] = y[:, :1]"""
SCAN = """\
total, rows = lax.scan(lambda h, row: (h / 2 + row, h * row), y[0], x[...], reverse={reverse})
out[...] = {rows}
column[...] = total[:8, None]"""
COLUMNS = """\
wide[...] = {start}
for _ in range(2):
    wide[...] = {update}
out[...] = x[...] * {spread}
column[...] = wide[...][:, 3:]"""
FOLDS = """\
v = {value}
out[...] = {wide}
column[...] = {folded}"""
PRODUCTS = """\
scores = jnp.tanh(x[...] @ y[...].T + {shift})
out[...] = scores @ y[...]
column[...] = {other}"""
SOURCE = """\
def function(ids, x, y):
    def body(ids, x, y, out, column, wide):
        i = pl.program_id(0)
{lines}
    block = lambda width: pl.BlockSpec((8, width), lambda i, ids: (i, 0))
    scratch = [pltpu.VMEM((8, 4), jnp.float32)]
    spec = pltpu.PrefetchScalarGridSpec(1, (2,), [block(12)] * 2, [block(12), block(1)], scratch)
    return pl.pallas_call(body, [x, jax.ShapeDtypeStruct((16, 1), jnp.float32)], grid_spec=spec)(ids, x, y)
"""
LOOKUP = """\
def function(ids, x, y):
    def body(ids, x, _, out):
        out[...] = out[...] / 2 + x[...] * pl.program_id(0) + pl.program_id(1)
    given, placed = pl.BlockSpec((4, 4), lambda i, j, ids: (i, j)), pl.BlockSpec((4, 4), lambda i, j, ids: {index})
    spec = pltpu.PrefetchScalarGridSpec(1, (4, 3), [given, placed], placed)
    return [pl.pallas_call(body, y, grid_spec=spec, input_output_aliases={{2: 0}})(ids, x, y)]
"""
CHOICES = {
    LOOP: {
        "first": ("x[:, :1]", "y[:, 1:2] * i", "out[:, :1]"),
        **{"window": WINDOWS, "other": WINDOWS, "store": STORES, "update": UPDATES, "turns": TURNS},
        "start": ("jnp.zeros((8, 1))", "out[:, 2:3]"),
        "late": ("0", "first", "out[:, :1]"),
    },
    ROWS: {
        "turns": ("0, 4", "1, 3"),
        "guard": ("pl.when(True)", "pl.when(i > 0)", "pl.when(ids[i] > 3)"),
        "row": ("x[pl.ds(j * 2, 2)]", "jnp.tile(x[pl.ds(ids[j + i], 1)], (2, 1))"),
    },
    SCAN: {"reverse": (False, True), "rows": ("rows", "rows", "rows[::-1]")},
    COLUMNS: {
        "start": ("jnp.zeros((8, 4))", "jnp.broadcast_to(y[:, :1], (8, 4))", "y[:, :4]"),
        "update": (
            *["jnp.maximum(wide[...], x[...].max(1, keepdims=True)) / 2"] * 3,
            "wide[...] + x[:1, :4]",
            "wide[...][::-1] + y[:, :1]",
            "jnp.concatenate([wide[...][:, :2], jnp.ones((8, 2))], 1)",
        ),
        "spread": ("jnp.tile(wide[...], (1, 3))", "jnp.concatenate([wide[...]] * 3, 1)"),
    },
    FOLDS: {
        "value": ("x[...] * y[...]", *GATHERS, "x[...] + lax.broadcasted_iota(jnp.int32, (8, 12), 1)"),
        "wide": ("v + 1", "v + 1", "v - v.max(1, keepdims=True)"),
        "folded": (
            "jnp.tanh(v.sum(1, keepdims=True)) + v.min(1, keepdims=True)",
            "v @ jnp.ones((12, 1))",
            "lax.cond(i == 0, lambda: v.sum(1, keepdims=True), lambda: v.max(1, keepdims=True))",
            "(v * v.sum(1, keepdims=True)).sum(1, keepdims=True)",
        ),
    },
    PRODUCTS: {
        "shift": ("0", "i", "ids[i]"),
        "other": ("scores.sum(1, keepdims=True)", "x[:, :1]", "out[:, :1]"),
    },
    LOOKUP: {"index": ("(ids[i] % 4, j)", "(ids[i + j] % 4, 0)", "(i, ids[j] % 3)", "(ids[j] % 4, i % 3)")},
}


def kernel(rng):
    """Return the source of a kernel, and its arguments."""
    template = rng.choice([LOOP, LOOP, *CHOICES])
    text = template.format(**{name: rng.choice(options) for name, options in CHOICES[template].items()})
    source = text if template is LOOKUP else SOURCE.format(lines=textwrap.indent(text, " " * 8))
    generator = np.random.default_rng(rng.randrange(2**32))
    floats = [generator.uniform(-1, 1, (16, 12)).astype(np.float32) for _ in range(2)]
    return source, [generator.integers(8, size=8, dtype=np.int32), *floats]
