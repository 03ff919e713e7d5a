"""Each rewrite on sizes and indices at the edges of its cases, run with NumPy and held against JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from eager import Eager
from jax import lax
from jax.experimental.pallas import tpu as pltpu
from rewrites.support import one_step

from torch_pallas._private import jaxprs, mosaic_rules
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.program import Program
from torch_pallas.rewrites.registry import decomposition_for, rewrite_for_tpu
from torch_pallas.rewrites.tpu.choices import INEXACT, Choices, Way
from torch_pallas.targets import TARGETS

RNG = np.random.default_rng(0)


def f(*shape):
    """Small whole numbers, so that many tie and every sum is exact."""
    return RNG.integers(-9, 10, shape).astype(np.float32)


def odd(*shape):
    return RNG.choice(np.array([np.nan, -np.inf, np.inf, 0.0, -0.0, 1.5, -1.5, 3e38, -2], np.float32), shape)


def bits(dtype, *shape):
    limits = np.iinfo(dtype)
    x = RNG.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    x.flat[:4] = limits.min, limits.max, 0, 1
    return x


def ints(*values):
    return np.array(values, np.int32)


def at_each(function):
    """Apply `function(x, start)` for each row of starts, in a loop, so that the kernel does not know them."""
    return lambda x, starts: lax.map(lambda start: function(x + start[0], start), starts)


def decay(state, row):
    return 2 * state + row, state


def scans(x):
    runs = [(unroll, reverse) for unroll in (1, 2, 3, 5, 7) for reverse in (False, True)]
    return [lax.scan(decay, x[0], x, unroll=unroll, reverse=reverse) for unroll, reverse in runs]


def batched_while(x, steps):
    doubled = lambda row, n: lax.while_loop(lambda c: c[1] < n, lambda c: (c[0] * 2, c[1] + 1), (row, 0))
    return jax.vmap(doubled)(x, steps)


def cumulative(x):
    ops = lax.cumsum, lax.cummax, lax.cummin
    return [op(x, axis, reverse) for op in ops for axis in (0, 1) for reverse in (False, True)]


def first_greatest(x):
    places = lax.broadcasted_iota(np.float32, x.shape, 1)
    better = lambda a, b: jax.tree.map(
        lambda p, q: jnp.where(a[0] + a[1] / 64 > b[0] + b[1] / 64, p, q), a, b
    )
    return lax.reduce((x, places), (np.float32(5), np.float32(0)), better, (1,))


def windows(x, starts):
    numbers = lax.GatherDimensionNumbers((1, 2), (), (0, 1))
    return [lax.gather(x, starts, numbers, (2, 3), mode=mode) for mode in ("clip", "fill")]


def scattered_windows(x, starts):
    numbers, updates = lax.ScatterDimensionNumbers((1, 2), (), (0, 1)), x[:2, :3] + starts[:, :1, None]
    return [lax.scatter_add(x, starts, updates, numbers, mode=mode) for mode in ("clip", "drop")]


def convolutions(x, w):
    conv = lambda x, w, *args, **more: lax.conv_general_dilated(x, w, *args, **more)
    return [
        conv(x, w, (2,), [(2, 1)], rhs_dilation=(2,)),
        conv(x, w, (1,), [(1, -1)], lhs_dilation=(2,)),
        conv(x, w[:, :2], (1,), [(0, 1)], feature_group_count=2),
        conv(x, w[:, :1], (1,), [(0, 0)], feature_group_count=4),
        conv(x, w, (1,), [(0, 0)], batch_group_count=2),
        conv(x, w[:2, :2], (1,), [(0, 0)], feature_group_count=2),
    ]


def pools(x):
    greatest = lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (2, 5), (1, 2), [(1, 0), (0, 2)])
    least = lambda x: lax.reduce_window(x, jnp.inf, lax.min, (2, 2), (2, 1), "SAME")
    total = lax.reduce_window(x, 0.0, lax.add, (1, 3), (1, 2), [(0, 0), (2, 1)], (1, 2), (1, 2))
    return total, *(jax.vjp(pool, x)[1](pool(x)) for pool in (greatest, least))


def solves(a, b):
    a = a / 32 + 2 * jnp.eye(4)
    solve = lambda b, **how: lax.linalg.triangular_solve(a, b, **how)
    return [
        solve(b, left_side=True, lower=True),
        solve(b, left_side=True, transpose_a=True, unit_diagonal=True),
        solve(b.T, lower=True),
        solve(b.T, lower=True, transpose_a=True),
        lax.linalg.cholesky(a @ a.T),
        lax.linalg.cholesky(a - 4, symmetrize_input=False)[1, 0],
        lax.linalg.lu(a[::-1, :3]),
    ]


def narrow_integers(x, y):
    amounts, divisors = y & 7, y | 1
    shifts = lax.shift_right_logical, lax.shift_right_arithmetic, lax.shift_left
    counts = lax.clz(x), lax.population_count(x)
    return x + y, x * y, lax.rem(x, divisors), lax.max(x, y), x < y, *counts, *(s(x, amounts) for s in shifts)


STARTS = ints((0, 0), (1, 1), (7, 127), (8, 128), (9, 129), (14, 130), (15, 170), (99, 999), (-3, -1))
EDGES = ints(0, 4, 5, -1, -5, -6, 4, 2)
MOVES = {
    "windows": (at_each(lambda x, s: lax.dynamic_slice(x, s, (2, 130))), f(17, 300), STARTS),
    "small windows": (at_each(lambda x, s: lax.dynamic_slice(x, s, (9, 2))), f(24, 200), STARTS),
    "windows of a row": (at_each(lambda x, s: lax.dynamic_slice(x, s[1:], (3,))), f(140), STARTS),
    "updates": (at_each(lambda x, s: lax.dynamic_update_slice(x, -x[:3, :5], s)), f(17, 135), STARTS),
    "updates of a row": (
        at_each(lambda x, s: lax.dynamic_update_slice(x, -x[:1], (s[0], 0))),
        f(9, 5),
        STARTS,
    ),
    "windows in a loop": (
        lambda x, s: lax.map(lambda s: lax.dynamic_slice(x, s, (2, 3)), s),
        f(17, 135),
        STARTS,
    ),
    "fixed windows": (
        lambda x: (lax.dynamic_slice(x, (9, 1), (2, 3)), lax.dynamic_update_slice(x, -x[:2, :3], (1, 9))),
        f(5, 7),
    ),
    "windows under vmap": (
        jax.vmap(lambda r, i: (lax.dynamic_update_slice(r, -r[:3], (i,)), lax.dynamic_slice(r, (i,), (2,)))),
        f(8, 7),
        EDGES,
    ),
    "rows": (
        lambda x, i: (x[i], x.at[i].get(mode="fill", fill_value=7), x.T[:, i], x[i[0]]),
        odd(5, 9),
        EDGES,
    ),
    "elements": (lambda x, i: (x[i, i[::-1]], x[jnp.arange(5), i[:5]], x[0][i]), odd(5, 6), EDGES),
    "along lanes": (
        lambda x, i: jnp.take_along_axis(x, i, 1),
        f(2, 260),
        ints((0, 127, 128, 259, 260), (256, -1, 255, 1, 129)),
    ),
    "gathered windows": (windows, f(5, 7), ints((0, 0), (3, 4), (4, 4), (3, 5), (-1, 0), (1, 2))),
    "known indices": (
        lambda x: [x[a + b * jnp.arange(n)] for a, b, n in ((1, 2, 3), (6, -3, 2), (3, 1, 5), (-2, 1, 4))],
        f(7, 5),
    ),
    "scattered rows": (
        lambda x, i, u: (x.at[i].add(u), x.at[i].max(u, mode="clip"), x.at[i[:4]].set(u[:4]), x.at[i].mul(u)),
        f(5, 9),
        EDGES,
        f(8, 9),
    ),
    "scattered NaN": (lambda x, i, u: x.at[i].add(u), f(5, 9), ints(0, 1, 2, 9, 4), odd(5, 9)),
    "scattered windows": (scattered_windows, f(5, 7), ints((0, 0), (3, 4), (4, 4), (3, 5), (-1, 0))),
    "known updates": (
        lambda x: (x.at[1:6:2, 1:3].add(x[:3, :2]), x.at[5:0:-2].set(x[:3]), x.at[-1, 1::3].min(0.0)),
        f(9, 8),
    ),
    "strides": (lambda x: [x[1::2, 2::3], x[:, ::4, 5::7], x[..., 1:130:2], x[2::5, 8::9]], f(3, 9, 131)),
    "strides of a matrix": (lambda x: [x[1::3], x[:8:2, 3::5], x[:, 2::129]], f(10, 260)),
    "reversal": (lambda x: [lax.rev(x, axes) for axes in ((0,), (1,), (2,), (1, 2))], f(2, 5, 130)),
    "padding": (
        lambda x: [
            lax.pad(x, 7.0, config)
            for config in ([(1, 2, 1), (0, 3, 2)], [(-1, 2, 2), (2, -3, 0)], [(0, -2, 0), (-3, -1, 1)])
        ],
        f(5, 70),
    ),
    "reshapes": (
        lambda x: [x.reshape(shape) for shape in ((-1,), (4, 30), (2, 20, 3), (2, 60), (2, 2, 30), (40, 3))],
        f(2, 60),
    ),
    "short last axes": (
        lambda x, y: (x.reshape(2, -1), y.reshape(2, -1), y.reshape(-1, 10)),
        f(2, 20, 3),
        f(2, 17, 10),
    ),
    "narrow rows": (lambda x: (x.reshape(2, 17, 6), lax.reshape(x, (6, 34), (1, 0))), f(2, 102)),
    "transposes": (
        lambda x: [x.transpose(o) for o in ((0, 3, 1, 2), (2, 0, 1, 3), (3, 2, 1, 0))],
        f(2, 3, 4, 5),
    ),
    "planes": (
        lambda x: (
            jnp.stack([x, -x, x + 1], -1).reshape(2, -1),
            x.reshape(2, 9, 2)[..., 1],
            x.reshape(2, 6, 3)[..., ::-1].reshape(2, 18),
            x.reshape(2, 6, 3)[..., 1:].max(-1),
            jnp.pad(x.reshape(2, 9, 2), ((0, 0), (0, 0), (1, 1)), constant_values=5).reshape(2, 36),
            jnp.repeat(x, 3, 1),
            jnp.repeat(x[:, :4], 2, 1),
        ),
        f(2, 18),
    ),
    "pieces of planes": (
        lambda x: (
            jnp.unstack(x.reshape(2, 6, 3), axis=2),
            jnp.concatenate(jnp.split(x.reshape(2, 6, 3), [1], 2)[::-1], 2).reshape(2, 18),
        ),
        f(2, 18),
    ),
    "a function of a scatter": (lambda x, i: x.at[i].apply(jnp.square), f(5, 3), ints(4, 0, 7)),
    "empty parts": (lambda x: (jnp.concatenate([x[:0], x, -x]), jnp.split(x, [0, 1])[1:]), f(3, 5)),
    "corners": (
        lambda x, y: (x * y[..., 1:2, 2:3], jnp.concatenate([x[0, 0, 1:], y[1, 2]])),
        f(2, 3, 4),
        f(2, 3, 4),
    ),
    "joins": (lambda x: (jnp.stack([x, -x], 1), jnp.unstack(x), jnp.tile(x, (2, 3)), x[:0].sum(0)), f(3, 5)),
}
ARITHMETIC = {
    "scans": (scans, f(5, 3)),
    "counters": (
        lambda x: lax.scan(lambda c, _: ((c[0] + 1, c[1] + c[0]), None), (3, x), length=4)[0],
        f(2, 3),
    ),
    "a batched while": (batched_while, f(3, 4), ints(0, 3, 1)),
    "cumulative": (cumulative, f(5, 9)),
    "products": (lambda x: (x.prod(0), x.prod(1), x[:2].prod((0, 1)), x.cumprod(0)), f(7, 5) % 3 + 1),
    "a reduction of pairs": (first_greatest, f(3, 11)),
    "extremes": (lambda x, y: (x.argmax(1), x.argmin(0), y.argmax(1), y.argmin(1)), odd(9, 4), f(3, 40)),
    "unsigned reductions": (lambda x: (x.max(0), x.min(1), x.sum(1), x.argmax(1)), bits(np.uint32, 3, 7)),
    "masks": (lambda x: ((x > 0).any(1), (x > -8).all(0), (x > 5).max(0), (x > 0).sum(1)), f(4, 5)),
    "sorts": (
        lambda x, y: (lax.sort((x, y), 1, num_keys=2), jnp.argsort(x, 1), lax.sort(x)),
        odd(6, 5),
        f(6, 5),
    ),
    "sorted integers": (
        lambda x, y: (lax.sort(x, 0), lax.sort(y)),
        bits(np.uint32, 3, 2),
        bits(np.int32, 2, 4),
    ),
    "top_k": (lambda x, y: (lax.top_k(x, 3), lax.top_k(y, 4)), f(4, 9), np.abs(bits(np.int32, 2, 4))),
    "a long top_k": (lambda x: lax.top_k(x, 17), f(2, 19)),
    "int8": (narrow_integers, bits(np.int8, 2, 16), bits(np.int8, 2, 16)[::-1]),
    "uint16": (narrow_integers, bits(np.uint16, 2, 16), bits(np.uint16, 2, 16)[::-1]),
    "unsigned": (lambda x: (lax.max(x, x[::-1]), x.astype(np.float32), lax.clz(x)), bits(np.uint32, 2, 8)),
    "casts to unsigned": (
        lambda x: (x.astype(np.uint32), (x % 256).astype(np.uint8)),
        np.array([0, 1.5, 255, 2**31 - 128, 2**31, 3e9], np.float32),
    ),
    "bitcasts": (
        lambda x: (lax.bitcast_convert_type(x, np.int8), x.view(np.int16).view(np.int32)),
        bits(np.int32, 2, 4),
    ),
    "integer products": (
        lambda x, y: (x @ x.T, y @ y.T),
        bits(np.int32, 2, 3),
        bits(np.uint8, 2, 600) | 0xE1,
    ),
    "products with vectors": (
        lambda x, v: (
            x @ v,
            jnp.einsum("abc,ba->ac", x, x[:, :, 0].T),
            jnp.einsum("ab,ac->abc", x[..., 0], x[:, 0]),
        ),
        f(2, 3, 4),
        f(4),
    ),
    "general products": (
        lambda x, y: [jnp.einsum(f"abc,{rest}", x, y) for rest in ("cad->bad", "ced->abed", "cad->bd")],
        f(2, 3, 4),
        f(4, 2, 5),
    ),
    "a ragged product": (lax.ragged_dot, f(7, 3), f(4, 3, 2), ints(2, 0, 1, 3)),
    "selects": (lambda x, i: lax.select_n(i, x, -x, x * 2, x + 5), f(4) + 20, ints(0, 1, 2, 3)),
    "rounding": (
        lambda x: [lax.reduce_precision(x, *sizes) for sizes in ((5, 2), (8, 7), (3, 23))],
        np.array(
            [1.125, 1.375, -1.626, 15.9, 16, 0.25, 0.24, 2**-14, 2**-15, 61440, 6e4, np.nan], np.float32
        ),
    ),
    "searches": (
        lambda x, y: [jnp.searchsorted(x, y, side, method="compare_all") for side in ("left", "right")],
        np.array([-np.inf, -1.5, 0, 1.5, 1.5, np.nan], np.float32),
        odd(12),
    ),
    "approximate top_k": (
        lambda x: (lax.approx_max_k(x, 2), lax.approx_min_k(x, 3)),
        f(2, 5) + np.float32(RNG.random((2, 5))),
    ),
    "logarithms of sums": (lambda x: (lax.cumlogsumexp(x, 1), lax.cumlogsumexp(x, 0, True)), f(3, 5)),
    "other types of products": (
        lambda x, i: (
            lax.dot(i, i.T, preferred_element_type=np.float32),
            lax.dot(i, i.T, precision="highest", preferred_element_type=np.int32),
            lax.dot(x, x.T, precision="high"),
            lax.pow(x, i[:1].astype(np.int32) & 3),
        ),
        f(2, 4),
        bits(np.int8, 2, 4),
    ),
    "convolutions": (convolutions, f(2, 4, 6), f(4, 4, 3)),
    "pools": (pools, f(3, 7)),
    "solves": (solves, f(4, 4), f(4, 2)),
}
CASES = MOVES | ARITHMETIC


def flat(function):
    return lambda *args: [jnp.atleast_1d(x) for x in jax.tree.leaves(function(*args))]


def assert_same(found, expected):
    for position, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert ours.dtype == theirs.dtype
        tolerance = 1e-5 if ours.dtype == np.float32 else 0
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance / 10, err_msg=f"result {position}")


def decomposed(eqn, *args):
    """The portable rule, wherever there is one for an operation that some target lacks."""
    is_everywhere = eqn.primitive.name == "reshape" and eqn.params["dimensions"] is None
    keeps_width = (
        eqn.primitive.name == "bitcast_convert_type" and jnp.shape(args[0]) == eqn.outvars[0].aval.shape
    )
    rule = None if is_everywhere or keeps_width else decomposition_for(eqn, TARGETS["sm90"])
    return NotImplemented if rule is None else rule(*map(jnp.asarray, args))


def forms(function, args):
    """Yield the function as the oldest chip, a new one with the faster ways, and a GPU get it."""
    kernel, plain = Program.trace(one_step(function), args), jaxprs.trace(flat(function), args)
    for chip, ways in ("v3", ()), ("v6e", ()), ("v6e", set(Way) - INEXACT):
        choices = Choices(frozenset(ways))
        yield kernel.repair_calls(lambda call: rewrite_for_tpu(call, TARGETS[chip], choices))  # noqa: B023
        if chip == "v6e" and not choices.offered:
            break
    yield Program.trace(lambda *args: evaluate(plain, args, {"*": decomposed}), args)


@pytest.mark.parametrize("name", CASES)
def test_every_form_gives_what_jax_gives(name):
    function, *args = CASES[name]
    expected = jax.jit(flat(function)).lower(*args).compile({"xla_backend_optimization_level": 0})(*args)
    programs = list(forms(function, args))
    assert programs[0].rewrites or not mosaic_rules.is_early_stack()
    for program in programs:
        assert_same(Eager()(program, *args), expected)


@pytest.mark.parametrize("shape", [(3, 5), (5,)])
def test_a_ragged_axis_is_rotated_by_any_amount(shape):
    x, amounts = f(*shape), ints(0, 1, 4, 5, 7)
    rotated = lambda x, amounts: lax.map(lambda n: pltpu.roll(x, n, x.ndim - 1), amounts)
    (found,) = Eager()(next(forms(rotated, [x, amounts])), x, amounts)
    np.testing.assert_array_equal(found, [np.roll(x, n, -1) for n in amounts])
