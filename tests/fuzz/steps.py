"""Random kernels with many regular steps, which `optimize=True` may merge.

Their bodies mix operations that allow a larger block or a longer reduction with ones that would show it.
"""

import random
from dataclasses import replace

from fuzz.bodies import Block, Code
from fuzz.kernels import Kernel, Operand

# Each keeps the shape of a block. ROWS and WIDTH are its sides, and STEP is a grid index.
UNARY = (
    *("jnp.tanh({0})", "({0} * 0.5 + 1)", "jnp.maximum({0}, -0.5)") * 2,
    "({0} - {0}.mean(1, keepdims=True))",
    "({0} - {0}.mean(0, keepdims=True))",
    "({0} + {0}.max())",
    "(jnp.cumsum({0}, 1) * SMALL)",
    "{0}[::-1]",
    "jnp.concatenate([{0}[:, 1::2], {0}[:, ::2]], 1)",
    "({0} + lax.broadcasted_iota(jnp.int32, (ROWS, WIDTH), 0) / 8)",
    "({0} * (1 + STEP % 3))",
    "jnp.where(STEP * ROWS + lax.broadcasted_iota(jnp.int32, (ROWS, 1), 0) < 2 * ROWS + 1, {0}, 0.25)",
    "jnp.where(STEP * WIDTH + lax.broadcasted_iota(jnp.int32, (ROWS, WIDTH), 1) > WIDTH + 2, {0}, 0.25)",
    "lax.fori_loop(0, 2, lambda n, v: jnp.tanh(v + n), {0})",
    "lax.cond(STEP > 1, jnp.tanh, jnp.negative, {0})",
)
BINARY = (
    "({0} + {1})",
    "({0} * {1})",
    "({0} - {1}[:1])",
    "({0} * {1}[:, :1])",
    "({0} @ {1}.T @ {0} * SMALL**2)",
)
# OUT is an output or scratch, and OLD what it holds.
STORES = ("{0}", "OLD + {0}", "OLD / 2 + {0}")
FOLDS = (
    *("OLD + {0}.sum(AXIS, keepdims=True)", "OLD - {0}.mean(AXIS, keepdims=True)") * 2,
    "jnp.maximum(OLD, {0}.max(AXIS, keepdims=True))",
    "OLD + {0}.max(AXIS, keepdims=True)",
    "OLD + jnp.tanh({0}.sum(AXIS, keepdims=True))",
    "OLD / 2 + {0}.sum(AXIS, keepdims=True)",
)


def generate(seed):
    rng = random.Random(seed)
    grid = tuple(rng.choice([3, 4, 5, 6]) for _ in range(rng.choice([1, 1, 2])))
    rows, width = rng.choice([1, 3, 8, 8]), rng.choice([6, 128, 128])
    axes = rng.sample(range(2), 2) if len(grid) == 2 else rng.choice([(0, None), (0, None), (None, 0)])
    following = [("pinned", 0) if axis is None else ("follow", axis) for axis in axes]

    def operand(name, pinned):
        places = [("pinned", 0) if dim == pinned else place for dim, place in enumerate(following)]
        return Operand(name, "float32", rows, tuple(places))

    def value(depth):
        if not depth:
            return Code(f"{rng.choice(inputs).name}[...].astype(F)")
        text = rng.choice(BINARY if rng.random() < 0.3 else UNARY)
        text = text.replace("ROWS", str(rows)).replace("WIDTH", str(width))
        parts = tuple(value(depth - 1) for _ in range(1 + ("{1}" in text)))
        return Code(text.replace("STEP", f"i{rng.randrange(len(grid))}"), parts, (0,))

    def statement(name, pinned):
        old = f"{name}[{('...', ':1', ':, :1')[0 if pinned is None else 1 + pinned]}]"
        text = rng.choice(STORES if pinned is None else FOLDS).replace("AXIS", str(pinned))
        return Code(f"{old} = {text.replace('OLD', old)}", (value(rng.choice([0, 1, 1, 2])),))

    inputs = [operand("x0", None), operand("x1", rng.choice([None, 0, 1]))][: rng.choice([1, 2])]
    if rng.random() < 0.15:
        inputs[0] = replace(inputs[0], dtype=rng.choice(["bfloat16", "float16"]))
    folded = [rng.choice([None, 0, 1]) for _ in range(rng.choice([1, 1, 2]))]
    outputs = [replace(operand(f"out{n}", dim), alias=rng.random() < 0.15) for n, dim in enumerate(folded)]
    statements = [statement(output.name, dim) for output, dim in zip(outputs, folded)]
    if rng.random() < 0.3:
        axis = rng.randrange(len(grid))
        step = rng.choice(["0", "1", f"n{axis} - 1", f"n{axis} - 1"])
        branch = Code(f"@pl.when(i{axis} == {step})\ndef _():\n    out0[...] = out0[...] / 2 + 1")
        statements.insert(rng.choice([0, len(statements), len(statements)]), branch)
    return Kernel(
        seed, grid, (0,) * 4, width, tuple(inputs), tuple(outputs), (), Block("", tuple(statements)), ()
    )
