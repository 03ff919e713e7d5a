"""Each operation on values, natively and as XLA computes it, at sizes that leave part of a vector over."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cpu.support import natively
from jax import lax

from torch_pallas._private import jaxprs

FLOATS = ["float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "float64"]
INTEGERS = ["int8", "uint8", "int16", "int32", "uint32", "int64"]


def check(function, *arrays, tolerance=0):
    with jaxprs.x64(any(x.dtype.itemsize == 8 for x in arrays)):
        expected = jax.tree.leaves(jax.jit(function)(*arrays))
        found = natively(function, *arrays)
    for n, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), n
        if jnp.issubdtype(ours.dtype, jnp.floating):
            ours, theirs = (np.asarray(x).astype(np.float64) for x in (ours, theirs))
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale, err_msg=f"result {n}")
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=f"result {n}")


def numbers(*shape, dtype="float32", seed=0):
    """Small integers, whose sums are exact in any order."""
    return np.random.default_rng(seed + len(shape)).integers(-4, 5, shape).astype(jnp.dtype(dtype))


def edges(dtype):
    dtype = jnp.dtype(dtype)
    if dtype == np.bool_:
        return np.array([True, False])
    if jnp.issubdtype(dtype, jnp.integer):
        info = np.iinfo(dtype)
        small = np.array([0, 1, 2, 7, 8, 31, 32, 100, -1, -3]).astype(dtype)
        return np.concatenate([small, np.array([info.min, info.max], dtype)])
    values = [0, 0.3, 0.5, 1, 1.5, 2.5, 200.7, 300, 1e10, np.inf, float(jnp.finfo(dtype).max)]
    return np.array([*values, *np.negative(values), np.nan]).astype(dtype)


def pairs(dtype):
    return [np.ascontiguousarray(x) for x in np.meshgrid(edges(dtype), edges(dtype))]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_overflow_divide_and_shift_as_in_xla(dtype):
    binary = [
        lax.add,
        lax.sub,
        lax.mul,
        lax.div,
        lax.rem,
        lax.max,
        lax.min,
        lax.lt,
        lax.ge,
        lax.ne,
        lax.bitwise_xor,
    ]
    binary += [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic, jnp.floor_divide, jnp.mod]
    unary = [lax.neg, lax.sign, jnp.abs, lax.bitwise_not, lax.clz, lax.population_count, lambda x: x**3]
    check(
        lambda a, b: [*(f(a, b) for f in binary), *(f(a) for f in unary), lax.clamp(b, a, b + 9)],
        *pairs(dtype),
    )


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_keep_nan_and_infinity_and_round_as_in_xla(dtype):
    binary = [lax.add, lax.sub, lax.mul, lax.div, lax.max, lax.min, lax.lt, lax.ge, lax.ne, lax.eq]
    unary = [lax.neg, lax.sign, lax.abs, lax.floor, lax.ceil, lax.round, jnp.round, lax.is_finite, lax.sqrt]
    check(
        lambda a, b: [*(f(a, b) for f in binary), *(f(a) for f in unary), lax.clamp(b, a, abs(b))],
        *pairs(dtype),
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_neighbours_remainders_and_bits(dtype):
    word = f"uint{8 * jnp.dtype(dtype).itemsize}"

    def function(a, b):
        following = lax.bitcast_convert_type(jnp.nan_to_num(lax.nextafter(a, b)), word)
        return following, lax.rem(a, b), lax.bitcast_convert_type(a, "uint8"), lax.reduce_precision(a, 5, 2)

    check(function, *pairs(dtype))


@pytest.mark.parametrize("source", [*FLOATS, *INTEGERS, "bool"])
def test_conversions(source):
    x = np.resize(edges(source), 75)
    targets = [t for t in (*FLOATS, *INTEGERS, "bool") if x.dtype.itemsize == 8 or jnp.dtype(t).itemsize < 8]
    check(lambda x: [x.astype(target) for target in targets], x)


def test_every_narrow_float_converts_both_ways():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    check(lambda x: [x.astype(t) for t in FLOATS[:-1]], halves.astype(np.float32))
    for dtype in FLOATS[3:5]:
        check(lambda x: x.astype(np.float32), np.arange(256, dtype=np.uint8).view(jnp.dtype(dtype)))


def test_denormals_are_flushed_in_arithmetic_and_kept_in_moves():
    x = np.float32([1e-40, -1e-40, 1e-30, 1.0] * 9)
    moved, scaled = natively(lambda x: (x[::-1], x * np.float32(1e-10)), x)
    np.testing.assert_array_equal(moved.view(np.int32), x[::-1].view(np.int32))
    np.testing.assert_array_equal(scaled, np.float32([0, 0, 0, 1e-10] * 9))
    assert np.float32(1e-30) * np.float32(1e-10) > 0  # the calling thread has its own mode back


MOVES = {
    "transposes": lambda x: [x.transpose(order) + 1 for order in itertools.permutations(range(3))],
    "a transpose beside its source": lambda x: x[:, :, :19] + x[:, :, :19].mT,
    "reshapes": lambda x: [x.reshape(-1, 37), (x + 1).reshape(19, -1), x.mT.reshape(-1), (x * 2)[:, None]],
    "slices": lambda x: [x[1:, ::2, 3:30], x[..., ::2], x[..., 1::3] + 1, (x + 1)[..., ::-1], x[::-1, 4]],
    "joins": lambda x: [
        jnp.concatenate([x, -x[:, :3]], 1) * 2,
        jnp.stack([x, x + 1], -1),
        *jnp.split(x, [5], 2),
    ],
    "pads": lambda x: [lax.pad(x, x[0, 0, 0], [(1, 0, 0), (-3, 2, 1), (2, -5, 2)]), jnp.pad(x, 1, "edge")],
    "rolls and tiles": lambda x: [
        jnp.roll(x, 5, 2),
        jnp.roll(x, x[0, 0, 1].astype(int), 1),
        jnp.tile(x, (1, 2, 3)),
    ],
    "broadcasts": lambda x: x[:, :1] * x[:1, :, :1] + jnp.arange(37, dtype=x.dtype),
    "windows from data": lambda x: [
        lax.dynamic_slice(x, (x[0, 0, :3] * 9).astype(int), (2, 5, 7)),
        lax.dynamic_update_slice(x, -x[:2, :5, :7], (x[0, 1, :3] * 9).astype(int)),
    ],
    "gathers": lambda x: [
        x[:, (x[0, 0] * 7).astype(int)],
        jnp.take_along_axis(x, (x * 12).astype(int), 2, fill_value=7),
        x.at[x[0, 0].astype(int), :, (x[0, 1] * 12).astype(int)].get(mode="clip"),
    ],
    "scatters": lambda x: [
        x.at[:, (x[0, 0, :19] * 7).astype(int)].add(x),
        x.at[..., (x[0, 0] * 12).astype(int)].max(x + 1, mode="clip"),
        x.at[jnp.arange(2) * 5, 3].set(x[:2, 0]),
    ],
    "sorts": lambda x: [
        jnp.sort(x),
        jnp.argsort(x, 1),
        *lax.sort((x, x[::-1]), num_keys=2),
        jnp.sort(x[0, 0]),
    ],
    "the largest": lambda x: [*lax.top_k(x, 3), *lax.top_k(x, 20), x.argmax(2), x.argmin(0)],
    "scans": lambda x: [
        f(x, axis, reverse=reverse)
        for f in (lax.cumsum, lax.cummax)
        for axis in (1, 2)
        for reverse in (False, True)
    ],
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("name", MOVES)
def test_moves(name, dtype):
    check(MOVES[name], numbers(3, 19, 37, dtype=dtype))


@pytest.mark.parametrize("shape", [(3, 19, 37), (2, 150, 300), (1, 2, 20000), (300, 1, 3)])
def test_reductions_along_any_axes(shape):
    def function(x):
        axes = [0, 1, 2, (0, 2), (1, 2), None]
        totals = [f(x, axis) for f in (jnp.sum, jnp.max) for axis in axes]
        return *totals, x.mT.min(1), x.T.sum(2), (x > 3).any(2), (x > -4).all(1), jnp.sign(x + 0.5).prod(2)

    x = numbers(*shape)
    check(function, x)
    x[-1, -1, -1] = np.nan
    check(lambda x: [x.max(1), x.min(2), x.max()], x)


def test_a_long_sum_keeps_its_precision():
    x = np.full((2**20,), 0.1, np.float32)
    for total in natively(
        lambda x: [
            x.sum(),
            x.reshape(-1, 16).sum(0).sum(),
            x.astype("bfloat16").sum(dtype="float32") * (0.1 / 0.10009765625),
        ],
        x,
    ):
        assert abs(total / 2**20 - 0.1) < 1e-6


SIZES = [
    (1, 70, 1),
    (1, 66, 200),
    (3, 40, 37),
    (8, 130, 21),
    (37, 64, 1),
    (37, 36, 5),
    (29, 33, 83),
    (13, 2100, 17),
]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize(("rows", "depth", "columns"), [*SIZES, (2, 72, 1100)])
def test_products_of_every_size_and_arrangement(rows, depth, columns, dtype):
    def function(a, b, a_turned, b_turned):
        wide = np.int32 if dtype == "int8" else np.float32
        operands = itertools.product([(a, 1), (a_turned, 0)], [(b, 0), (b_turned, 1)])
        return [lax.dot_general(x, y, (((i,), (j,)), ((), ())), None, wide) for (x, i), (y, j) in operands]

    a, b = numbers(rows, depth, dtype=dtype), numbers(depth, columns, dtype=dtype, seed=1)
    for found in natively(function, a, b, a.T, b.T):
        np.testing.assert_array_equal(found, a.astype(np.int64) @ b.astype(np.int64))


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "int32"])
def test_batched_products(dtype):
    specs = ["bij,bkj->bik", "bij,bij->bi", "bij,bil->jl", "bij,cij->bc", "bij,bik->ijk", "bij,cij->i"]
    a, b = numbers(3, 10, 18, dtype=dtype), numbers(3, 10, 18, dtype=dtype, seed=1)
    check(lambda a, b: [jnp.einsum(spec, a, b + 1) for spec in specs] + [a[0, 0] @ b[0].T - a[0, :, 0]], a, b)


def test_branches_and_loops_on_values():
    def function(x):
        swap = lambda n, pair: (pair[1] + 1, pair[0].T)
        record = lambda total, row: (total + row, total * row)
        fill = lambda n, y: lax.dynamic_update_slice(
            y, y[:1] + lax.dynamic_slice(y, (n, 0), (1, 20)), (n + 1, 0)
        )
        branches = [lambda a: (a, a + 1), lambda a: (a.T @ a, a), lambda a: (-a, -a)]
        return (
            lax.fori_loop(0, 5, swap, (x, x * 2)),
            lax.scan(record, x[0], x, reverse=True),
            lax.fori_loop(0, 19, fill, x),
            lax.while_loop(lambda y: y.sum() < 2000, lambda y: y[::-1] + 1, x),
            [lax.switch(x[0, n].astype(int), branches, x) for n in range(4)],
        )

    check(function, numbers(20, 20))


def test_stencils_and_linear_algebra():
    def function(x):
        image, square = x[None], x[0] @ x[0].T + 9 * jnp.eye(9)
        convolved = lax.conv(image, image[:, :, :4, :3], (2, 1), "SAME")
        pooled = lax.reduce_window(x, -np.inf, lax.max, (1, 2, 3), (1, 2, 2), "VALID")
        return convolved, pooled, lax.cumlogsumexp(x, 2), jnp.linalg.cholesky(square)

    check(function, numbers(3, 9, 21), tolerance=1e-5)


def test_random_keys_give_jaxs_numbers():
    def function(seed):
        first, second = jax.random.split(jax.random.fold_in(jax.random.key(seed[0]), 3))
        return (
            jax.random.bits(first, (5, 21)),
            jax.random.normal(second, (70,)),
            jax.random.randint(first, (9,), 0, 7),
        )

    check(function, np.int32([4]), tolerance=1e-6)
