"""Functions of values, each to be run as the body of a kernel. Each maps a name to a function and its inputs."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

RANDOM = np.random.default_rng(0)


def f(*shape, dtype=np.float32):
    return np.asarray(RANDOM.standard_normal(shape)).astype(dtype)


def i(low, high, *shape, dtype=np.int32):
    return np.asarray(RANDOM.integers(low, high, shape)).astype(dtype)


SPECIAL = np.array(
    [0, -0.0, 1, -1, 0.5, -2.5, 3.5, np.inf, -np.inf, np.nan, 1e10, -1e10, 300, 1e-3], np.float32
)
WHOLE = np.array([0, 1, -1, 7, -7, 31, 32, 33, 2**31 - 1, -(2**31) + 1, 100], np.int32)
BF16, F16, E8M0 = jnp.bfloat16, np.float16, jnp.float8_e8m0fnu


def each(*functions):
    return lambda *args: [function(*args) for function in functions]


def pairs(*functions):
    return lambda x: [function(*jnp.broadcast_arrays(x[:, None], x[None, :])) for function in functions]


def computed(function):
    """The operand is then in registers, and not something that can be loaded again."""
    return lambda x, *rest: function(jnp.cumsum(x, axis=-1), *rest)


def _moves(x):
    return [
        x[1:4, 2:19:3],
        x[::-1, ::-1],
        x[3],
        x[:, 7],
        x[2, 5],
        x.T,
        x.reshape(10, 12),
        x.reshape(3, 2, 20).transpose(2, 0, 1),
        x.reshape(-1),
        jnp.concatenate([x[:, 5:], -x[:, :5], x], axis=1),
        jnp.stack([x, 2 * x, x], axis=1),
        jnp.roll(x, 3, axis=1),
        jnp.tile(x, (2, 3)),
        jnp.repeat(x, 2, axis=0),
        lax.pad(x, np.float32(7), [(1, 2, 1), (-3, 2, 0)]),
        *jnp.split(x, [4, 9], axis=1),
        jnp.diagonal(x),
        jnp.tril(x),
    ]


def _indexing(x, ids):
    return [
        x[ids],
        x[:, ids],
        x[ids, ids],
        jnp.take(x, ids * 3, axis=0, mode="fill"),
        jnp.take_along_axis(x, ids[:, None], axis=1),
        x[ids[0]],
        lax.dynamic_slice(x, (ids[1], ids[2] * 9), (2, 5)),
        lax.dynamic_update_slice(x, x[:2, :3] * 2, (ids[1], ids[2])),
        x.at[ids].add(x),
        x.at[ids, 2].max(x[:, 0]),
        x.at[ids].min(x[::-1]),
        x.at[ids, 1].subtract(1.0),
        jnp.searchsorted(jnp.sort(x[0]), x[1]),
        x.at[2, 3:9].set(5.0),
        jax.ops.segment_sum(x, ids, 4),
    ]


def _reductions(x):
    kinds = (jnp.sum, jnp.max, jnp.min, jnp.argmax, jnp.argmin)
    return [kind(x, axis=axis) for kind in kinds for axis in (0, 1, -1)] + [
        x.sum(),
        x.max((0, 2)),
        (x > 2).any(1),
    ]


def _running(x):
    kinds = (lax.cumsum, lax.cummax, lax.cummin)
    return [kind(x, axis, reverse) for kind in kinds for axis in range(x.ndim) for reverse in (False, True)]


def _control(x, n):
    rows = lax.scan(lambda state, row: (state / 2 + row, state * row), x[0], x, reverse=True)
    counted = lax.fori_loop(1, n, lambda t, y: y + t * x[t], x[0])
    never = lax.fori_loop(n, 2, lambda t, y: y + 1, x)
    grown = lax.while_loop(lambda s: s[0].max() < 50, lambda s: (abs(s[0]) * 2, s[1] + 1), (x, 0))
    swapped = lax.fori_loop(0, 3, lambda t, s: (s[1] + 1, s[0][::-1]), (x, -x))
    chosen = [lax.switch(n + shift, [jnp.sin, jnp.cos, jnp.negative], x) for shift in (-9, -3, 0)]
    return rows, counted, never, grown, swapped, chosen, lax.cond(x.sum() > 0, lambda: x * 2, lambda: x + 1)


def _random(seed):
    first, second = jax.random.split(jax.random.fold_in(jax.random.key(seed), seed))
    return (
        jax.random.bits(first, (5, 7)),
        jax.random.normal(second, (33,)),
        jax.random.randint(first, (3,), 0, 9),
    )


def _triangular(a):
    flags = itertools.product((False, True), repeat=3)
    solve = lambda left, lower, flipped: lax.linalg.triangular_solve(
        a, a * a, left_side=left, lower=lower, transpose_a=flipped, unit_diagonal=left and lower
    )
    return [solve(*some) for some in flags], jnp.linalg.cholesky(a @ a.mT)


def _own_reductions(x):
    def first_best(a, b):
        return [jnp.where(a[0] >= b[0], *pair) for pair in zip(a, b)]

    positions = lax.broadcasted_iota(np.int32, x.shape, 2)
    return lax.reduce([x, positions], [-np.inf, 0], first_best, [2]), lax.reduce(x, 0.0, jnp.hypot, [0, 2])


def _dot(spec, **options):
    return lambda a, b: jnp.einsum(spec, a, b, **options)


_UNARY = (
    "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh exp exp2 expm1 log log1p sqrt rsqrt cbrt"
)
_UNARY += " floor ceil round erf erfc erf_inv lgamma logistic sign abs neg is_finite square"
_CASTS = (bool, np.int8, np.uint8, np.int16, np.int32, np.uint32, F16, BF16, np.float32)
FLOAT8 = (jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float8_e4m3fnuz, jnp.float8_e5m2fnuz)
_COMPARE = (lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge, lax.max, lax.min)
_SHIFTS = (lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic)
_INTEGER = (lax.add, lax.sub, lax.mul, lax.div, lax.rem, jnp.floor_divide, jnp.mod, lax.bitwise_xor, *_SHIFTS)
_BITS = (lax.population_count, lax.clz, lax.bitwise_not, lax.sign, jnp.abs, lambda x: x**3)
_casts = each(*(lambda x, dtype=dtype: x.astype(dtype) for dtype in _CASTS))
_ALL_BYTES = np.arange(256, dtype=np.uint8)

OPERATIONS = {
    "functions": (
        each(*(getattr(lax, name) for name in _UNARY.split()), jnp.round),
        np.delete(SPECIAL, [10, 11]),
    ),
    "activations": (
        each(jax.nn.gelu, jax.nn.softplus, jax.nn.log_softmax, jax.nn.mish, jnp.log2, jnp.var),
        f(5, 37),
    ),
    "float pairs": (pairs(*_COMPARE, lax.div, lax.rem, lax.pow, lax.atan2, jnp.copysign), SPECIAL),
    "next after": (pairs(lambda a, b: lax.bitcast_convert_type(lax.nextafter(a, b), np.int32)), SPECIAL[2:9]),
    "half floats": (pairs(*_COMPARE, lax.add, lax.mul, lax.div, lambda a, b: jnp.exp(a)), f(9, dtype=BF16)),
    "integer pairs": (pairs(*_COMPARE, *_INTEGER), WHOLE),
    "unsigned pairs": (pairs(*_COMPARE, *_INTEGER), WHOLE.astype(np.uint8)),
    "boolean pairs": (pairs(*_COMPARE, lax.bitwise_xor, lambda a, b: ~a & b), np.array([True, False, True])),
    "bits": (lambda x: [each(*_BITS)(x.astype(dtype)) for dtype in (np.int32, np.int8, np.uint16)], WHOLE),
    "casts": (lambda x, n: [_casts(x), _casts(n), _casts(n.astype(np.uint8)), _casts(n > 0)], SPECIAL, WHOLE),
    "from float8": (
        lambda x: [lax.bitcast_convert_type(x, t).astype(np.float32) for t in FLOAT8],
        _ALL_BYTES,
    ),
    "other widths": (
        lambda x: (x.view(np.uint8), x.view(np.int16).reshape(-1, 2)[:, ::-1].view(np.int32)),
        WHOLE,
    ),
    "precision": (
        each(*(lambda x, e=e, m=m: lax.reduce_precision(x, e, m) for e, m in ((8, 7), (5, 2)))),
        SPECIAL * 1.1,
    ),
    "choices": (
        lambda x, n: (lax.select_n(n, x, -x, x**-2), jnp.clip(x, -0.5, x[0]), jnp.nan_to_num(x)),
        f(9),
        i(0, 3, 9),
    ),
    "moves": (_moves, f(6, 20)),
    "moves in registers": (computed(_moves), f(6, 20)),
    "moves of booleans": (computed(lambda x: [(x > 0)[::-1, 3:], (x > 0)[2], (x > 0).reshape(-1)]), f(6, 20)),
    "indexing": (_indexing, f(6, 20), i(-2, 6, 6)),
    "indexing in registers": (computed(_indexing), f(6, 20), i(-2, 6, 6)),
    "reductions": (_reductions, f(3, 5, 37)),
    "reductions with NaN": (_reductions, np.where(f(3, 5, 7) > 1.5, np.nan, -abs(f(3, 5, 7)))),
    "reductions of integers": (_reductions, i(-100, 0, 3, 5, 7, dtype=np.int8)),
    "products of elements": (
        lambda x: (x.prod(1), jnp.cumprod(x, 0), (x > -2).all(0), lax.cumlogsumexp(x, 1)),
        f(5, 6),
    ),
    "running totals": (_running, f(5, 37)),
    "orders": (lambda x: (jnp.sort(x), jnp.argsort(x, 0), lax.top_k(x, 3)), np.round(f(5, 19), 1) + 0.05),
    "approximate orders": (lambda x: (lax.approx_max_k(x, 3), lax.approx_min_k(x, 2, 0)), f(5, 19)),
    "sorting NaN": (lambda x: (jnp.sort(x), jnp.argsort(x)), SPECIAL),
    "control": (_control, f(6, 20), np.int32(4)),
    "random numbers": (_random, np.int32(4)),
    "gradient": (
        jax.grad(lambda x: (jax.nn.softmax(x[:, 2:] @ x[:, :-2].T).max(0) * x[::-1, 0]).sum()),
        f(18, 20),
    ),
    "pooling": (lambda x: lax.reduce_window(x, -np.inf, lax.max, (2, 3), (2, 1), "SAME"), f(7, 9)),
    "gradient of pooling": (
        jax.grad(lambda x: (lax.reduce_window(x, -np.inf, lax.max, (3, 4), (2, 1), "SAME") ** 2).sum()),
        np.round(f(7, 9)),
    ),
    "gradient of a convolution": (
        jax.grad(lambda x, w: (lax.conv(x, w, (2, 1), "SAME") ** 2).sum(), (0, 1)),
        f(2, 3, 7, 6),
        f(4, 3, 2, 3),
    ),
    "triangular matrices": (_triangular, f(2, 6, 6) / 4 + np.eye(6, dtype=np.float32)),
    "own reductions": (_own_reductions, f(3, 4, 5)),
    "own updates": (
        lambda x, ids: (x.at[ids].multiply(x[::-1]), x.at[ids, 1].apply(jnp.exp)),
        f(6, 5) / 4,
        np.int32([0, 3, 3, 5, 0, 1]),
    ),
    "powers of two": (
        lambda x, bits: [
            y.astype(np.float32) for y in (x.astype(E8M0), lax.bitcast_convert_type(bits, E8M0))
        ],
        np.append(SPECIAL, [1.49, 1.5, 3, 0.75, 3e38]).astype(np.float32),
        _ALL_BYTES[1:],
    ),
    "convolution": (
        lambda x, w: lax.conv_general_dilated(x, w, (2,), "SAME", rhs_dilation=(2,), feature_group_count=2),
        f(2, 6, 21),
        f(4, 3, 3),
    ),
    "matrix and vector": (
        lambda a, x: (a @ x, x @ a.T, x @ x, jnp.einsum("i,j->ij", x, x)),
        f(20, 33),
        f(33),
    ),
    "small matrices": (_dot("ij,jk->ik"), f(3, 5), f(5, 7)),
    "thin matrices": (_dot("ij,jk->ik"), f(3, 50), f(50, 7)),
    "transposed matrices": (_dot("ji,kj->ik"), f(40, 24), f(17, 40)),
    "batched": (_dot("bij,bkj->bik"), f(3, 20, 24), f(3, 17, 24)),
    "batched and thin": (_dot("ibj,bjk->bik"), f(4, 3, 24), f(3, 24, 17)),
    "several dimensions": (_dot("abcd,dce->abe"), f(3, 7, 5, 6), f(6, 5, 18)),
    "padding that is not zero": (lambda a, b: jnp.log(abs(a)) @ (1 / b), f(20, 24), 2 + abs(f(24, 17))),
    "exact": (_dot("ij,jk->ik", precision="highest"), f(64, 100), f(100, 64)),
    "bfloat16": (
        _dot("ij,jk->ik", preferred_element_type=np.float32),
        f(20, 40, dtype=BF16),
        f(40, 24, dtype=BF16),
    ),
    "mixed": (_dot("ij,jk->ik", preferred_element_type=np.float32), f(20, 40, dtype=F16), f(40, 24)),
    "int8": (
        _dot("ij,jk->ik", preferred_element_type=np.int32),
        i(-128, 128, 20, 70, dtype=np.int8),
        i(-128, 128, 70, 24, dtype=np.int8),
    ),
    "int32": (_dot("ij,jk->ik"), i(-(2**20), 2**20, 20, 30), i(-99, 99, 30, 24)),
    "large moves": (
        lambda x: (x[::-1, 5:].T, jnp.concatenate([x, -x]), x.reshape(210, 300) - x.mean()),
        f(300, 210),
    ),
    "large reductions": (lambda x: [_reductions(x), jax.nn.softmax(x.reshape(-1))], f(3, 70, 300)),
    "large running totals": (lambda x: [_running(x), jnp.cumsum(x.reshape(-1))], f(210, 300)),
    "large indexing": (lambda x, ids: (x[ids], x.at[ids].add(x), x[:, ids]), f(200, 210), i(0, 200, 200)),
    "large control": (_control, f(150, 200), np.int32(4)),
    "large products": (lambda a, b: jnp.tanh(a @ b / 20) @ b.T - a.mean(), f(200, 520), f(520, 300)),
    "large sort": (jnp.sort, f(500)),
    "empty": (lambda x: (x[:0].sum(0), jnp.concatenate([x[:0], x]), x[:, :0] @ x[:, :0].T), f(3, 4)),
}
