"""Random kernels that each dwell on one hazard: detached maxima, int64, indices from data, float16 or `mutates=`.

Beside `function`, a module may define `arguments(rng)`, `MUTATES`, and `plain`: the same function with no kernel,
whose gradient JAX takes, since finite differences cannot see `stop_gradient`.
"""

import random
import textwrap
from dataclasses import dataclass

from fuzz.kernels import HEADER

_TOOLS = """import numpy as np

like, sg = jax.ShapeDtypeStruct, lax.stop_gradient
SMEM = pl.BlockSpec(memory_space=pltpu.SMEM)
"""


@dataclass(frozen=True)
class Hazard:
    seed: int
    text: str
    grid: tuple[int, ...] = ()
    has_gradient: bool = False

    @property
    def source(self):
        return f"{HEADER}{_TOOLS}SEED = {self.seed}\n{textwrap.dedent(self.text)}"

    def smaller(self):
        return ()


def _maxima(seed, rng):
    stop = lambda text, chance=0.25: f"sg({text})" if rng.random() < chance else text
    exp = rng.choice(["jnp.exp({})", "jnp.exp({})", "jnp.exp2(({}) * 1.25)"]).format
    start, is_on_grid = rng.choice(["-1e30", "-1e30", "0.5"]), rng.random() < 0.5
    epilogue = rng.choice(
        [
            "total / mass",
            "total / (mass + 0.5)",
            f"jnp.log(mass) + {stop('peak', 0.5)}",
            "total / mass * (1 + peak - sg(peak))",
            "total / mass + (peak / 2**23) * 2**22",
            f"total / {stop('mass', 0.8)}",
        ]
    )
    return Hazard(
        seed,
        f"""
        def arguments(rng):
            return [rng.uniform(-2, 2, (8, 384)).astype(np.float32)]

        def step(x, peak, mass, total):
            new = {stop(f"jnp.maximum({stop('peak', 0.1)}, {stop('x', 0.1)}.max(1, keepdims=True))", 0.4)}
            weights, fade = {exp(f"x - {stop('new')}")}, {stop(exp("peak - new"))}
            return new, fade * mass + weights.sum(1, keepdims=True), fade * total + (weights * x).sum(1, keepdims=True)

        start = lambda dtype: [jnp.full((8, 1), value, dtype) for value in ({start}, 0, 0)]
        finish = lambda peak, mass, total: {epilogue}

        def plain(x):
            state = start(x.dtype)
            for part in jnp.split(x, 3, 1):
                state = step(part, *state)
            return [finish(*state)]

        def function(x, wide=False, interpret=False):
            def in_loop(x, out):
                turn = lambda j, state: step(x[:, pl.ds(pl.multiple_of(j * 128, 128), 128)], *state)
                out[...] = finish(*lax.fori_loop(0, 3, turn, tuple(start(x.dtype))))

            def on_grid(x, out, *state):
                def store(values):
                    for ref, value in zip(state, values):
                        ref[...] = value

                pl.when(pl.program_id(0) == 0)(lambda: store(start(x.dtype)))
                store(step(x[...], *(ref[...] for ref in state)))
                pl.when(pl.program_id(0) == 2)(lambda: out.set(finish(*(ref[...] for ref in state))))

            layout = dict(
                grid=(3,),
                in_specs=[pl.BlockSpec((8, 128), lambda j: (0, j))],
                scratch_shapes=[pltpu.VMEM((8, 1), x.dtype)] * 3,
            )
            body, layout = (on_grid, layout) if {is_on_grid} else (in_loop, {{}})
            return [pl.pallas_call(body, like((8, 1), x.dtype), interpret=interpret, **layout)(x)]
        """,
        has_gradient=True,
    )


_INTEGER_FORMS = [
    *(f"({{0}} {sign} {{1}})" for sign in "+-*&|^"),
    *(f"jnp.{name}({{0}}, {{1}})" for name in ("maximum", "minimum")),
    *(f"jnp.where({{0}} {sign} {{1}}, {{1}}, {{0}} + 1)" for sign in ("<", ">=", "==")),
    *(f"({{0}} {sign} {number})" for sign in ("//", "%") for number in (8, 1000, 70001, 2**35 + 1)),
    *(f"({{0}} {sign} {bits})" for sign in ("<<", ">>") for bits in (3, 32, 41)),
    "({0} >> ({1} & 63))",
    "lax.rem({0}, {1} | 1)",
    "abs({0})",
    "(-{0})",
    "jnp.clip({0}, -5, 300)",
    "{0}.astype(jnp.int32).astype(jnp.int64)",
    "({0}.astype(jnp.uint64) >> 7).astype(jnp.int64)",
    "({0}.astype(jnp.float32) * 0.25).astype(jnp.int64)",
    "({0} + {1}.sum(1, keepdims=True))",
    "({0} - {1}.max(0, keepdims=True))",
    "({0} + {1}.argmin(1, keepdims=True))",
    "jnp.cumsum({0}, 1)",
    "lax.fori_loop(0, 3, lambda k, total: total * 3 + k + {1}, {0})",
    "lax.cond(i > 0, lambda: {0}, lambda: {1})",
]


def _long_integers(seed, rng):
    def value(depth):
        if depth == 0 or rng.random() < 0.15:
            return rng.choice(["a", "a", "b", "b", "(i * 128 + lax.broadcasted_iota(jnp.int64, a.shape, 1))"])
        return rng.choice(_INTEGER_FORMS).format(value(depth - 1), value(depth - 1))

    return Hazard(
        seed,
        f"""
        def arguments(rng):
            edges = rng.choice([0, 1, -1, 2**31, 2**32, -(2**31), 2**62], (2, 16, 128)) + rng.integers(-2, 3, (2, 16, 128))
            spread = rng.integers(-(2**62), 2**62, edges.shape) >> rng.integers(0, 60, edges.shape)
            return list(np.where(rng.random(edges.shape) < 0.5, edges, spread))

        def function(a, b, wide=False, interpret=False):
            def body(a, b, out):
                a, b, i = a[...], b[...], pl.program_id(0)
                out[...] = {value(2)}

            rows = pl.BlockSpec((8, 128), lambda i: (i, 0))
            call = pl.pallas_call(body, like(a.shape, a.dtype), grid=(2,), in_specs=[rows] * 2, out_specs=rows, interpret=interpret)
            a, i = call(a, b), 1
            return [a, {value(1)}]
        """,
    )


def _indices(seed, rng):
    height, dtype = rng.choice([1, 1, 2, 8]), rng.choice(["np.int32", "np.int32", "np.int64"])
    index = lambda n: rng.choice([f"t[{n}, i]", f"t[{n}, t[0, i] % 3]", f"t[{n}, -1 - i]"])
    rows = lambda n: index(n) if height == 1 and rng.random() < 0.7 else f"pl.ds({index(n)}, {height})"
    load, store = (rows(1), rows(2))
    return Hazard(
        seed,
        f"""
        def arguments(rng):
            # Blocks and loads count from either end. Stores also go past both.
            loads = rng.integers(0, 17 - {height}, 3) - 16 * rng.integers(0, 2, 3)
            table = np.array([rng.integers(-3, 3, 3), loads, rng.integers(-20, 20, 3)], {dtype})
            return [table, *(rng.uniform(-1, 1, (rows, 128)).astype(np.float32) for rows in (48, 16))]

        def function(t, x, old, wide=False, interpret=False):
            def body(t, x, old, out):
                i = pl.program_id(0)
                pl.when(i == 0)(lambda: out.set(old[...]))

                @pl.when({rng.choice(["True", "t[0, i] != 1"])})
                def _():
                    out[{store}, :] {rng.choice(["=", "+="])} jnp.sin(x[{load}, :]).reshape(out.at[{store}, :].shape)

            chosen = pl.BlockSpec((16, 128), lambda i, t: (t[0, i].astype(jnp.int32), 0))
            spec = pltpu.PrefetchScalarGridSpec(1, (3,), [chosen, pl.BlockSpec()], pl.BlockSpec())
            return [pl.pallas_call(body, like(old.shape, old.dtype), grid_spec=spec, interpret=interpret)(t, x, old)]
        """,
        grid=(3,),
        has_gradient=True,
    )


def _halves(seed, rng):
    steps, rows = rng.choice([6, 16, 64]), rng.choice([1, 8, 16])
    total, term = (
        rng.choice(["float16", "float16", "float32"]),
        rng.choice(["x[...].sum(0, keepdims=True)", "x[:1, :]"]),
    )
    update = rng.choice(["out[...] += {}", "out[...] -= {}", "out[...] = {} + out[...]"])
    return Hazard(
        seed,
        f"""
        def arguments(rng):
            # In the grid's order each term and total is exact in float16. A float32 total may pass 65504.
            signs = np.resize([1, -1 if "{total}" == "float16" else 1], {steps})[:, None, None]
            x = np.zeros(({steps}, {rows}, 128)) + signs * 1024 * rng.integers(1, 4, (1, 1, 128)) * {16 // rows}
            return [x.reshape(-1, 128).astype(np.float16)]

        def function(x, wide=False, interpret=False):
            def body(x, out):
                pl.when(pl.program_id(0) == 0)(lambda: out.set(jnp.zeros_like(out)))
                {update.format(f"{term}.astype(out.dtype)")}

            shape = like((1, 128), jnp.float64 if wide else jnp.{total})
            specs = dict(in_specs=[pl.BlockSpec(({rows}, 128), lambda i: (i, 0))], out_specs=pl.BlockSpec())
            return [pl.pallas_call(body, shape, grid=({steps},), interpret=interpret, **specs)(x)]
        """,
        grid=(steps,),
    )


def _updates(seed, rng):
    order, names = rng.sample(range(3), 3), rng.sample(["k", "v"], 2)  # result `order[0]` is the output
    places = {"k": order[1], "v": order[2]}
    aliased = [name for name in names if rng.random() < 0.6]
    mutates = {name: None if name in aliased else places[name] for name in names}
    return Hazard(
        seed,
        f"""
        MUTATES, NEW_VALUES = {tuple(names) if len(aliased) == 2 else mutates}, {{1: {order[1]}, 2: {order[2]}}}

        def arguments(rng):
            return list(rng.uniform(-1, 1, (3, 8, 128)).astype(np.float32))

        def function(q, k, v, wide=False, interpret=False):
            def body(q, k, v, *outs):
                values = q[...] * k[...] + v[...], {rng.choice(["k[...] + q[...]", "q[...]", "v[...] * 2"])}, v[...] - k[...]
                for place, value in zip({order}, values):
                    outs[place][...] = value

            aliases = { ({" kv".index(name): places[name] for name in aliased}) }
            return pl.pallas_call(body, [like(q.shape, q.dtype)] * 3, input_output_aliases=aliases, interpret=interpret)(q, k, v)
        """,
    )


KINDS = (_maxima, _long_integers, _indices, _halves, _updates, _long_integers)


def generate(seed):
    rng = random.Random(seed)
    return rng.choice(KINDS)(seed, rng)
