"""The analyses that other passes trust, each held against what the kernel then does."""

# ruff: noqa: E501 (the bodies of kernels)
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from eager import Eager, drawn
from jax import lax
from jax.experimental import pallas as pl
from written import SCOPE, program

from torch_pallas._private import jaxprs, refs
from torch_pallas.ir.analyses.aliases import interact, keeps_pace
from torch_pallas.ir.analyses.places import is_surely_filled
from torch_pallas.ir.analyses.ramps import with_masked_ramps_as_slices
from torch_pallas.ir.analyses.ranges import Range, Ranges
from torch_pallas.ir.analyses.successors import updated_inputs
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.regions import Loop

AT = "n, m = jnp.arange(4), jnp.arange(4)[:, None]\n"
VECTOR, MATRIX = {"grid": (2,), "out": [(7,)]}, {"grid": (2,), "out": [(7, 4)]}
window = lambda size, index, padding=(0, 0): [(size,), (pl.Element(4, padding),), index]


@pytest.mark.parametrize(
    "text, layout, is_filled",
    [
        ("put(out, 4 * i + n, 4 * i + n < 7)", VECTOR, True),
        ("put(out, n * 1 + i * 4, n + i * 4 < 7)", VECTOR, True),
        ("put(out, n + 4 - 4 * i, n + 4 - 4 * i < 7)", VECTOR, True),
        ("put(out, ds(4 * i, 4), 4 * i + n < 7)", VECTOR, True),
        ("put(out, (4 * i + m, n[None]), (4 * i + m < 7) & (n[None] < 4))", MATRIX, True),
        ("put(out, (ds(4 * i, 4), ds(0, 4)), 4 * i + m < 7)", MATRIX, True),
        ("put(out, 4 * i + n, 4 * i + n < 6)", VECTOR, False),
        ("put(out, 3 * i + n, 4 * i + n + 1 < 7)", VECTOR, False),
        ("put(out, 3 * i + n, 3 * i + 2 * n < 7)", VECTOR, False),
        ("put(out, 3 * i + n, 3 * i + n * n < 7)", VECTOR, False),
        ("put(out, 3 * i + n, 3 * i + n > 0)", VECTOR, False),
        ("put(out, 3 * i + n, (3 * i + n < 7) ^ (3 * i + n < 7))", VECTOR, False),
        ("put(out, 3 * i + n, (3 * i + n < 7) & (n > 0))", VECTOR, False),
        ("put(out, 3 * i + 0 * n, 3 * i + 0 * n < 7)", VECTOR, False),
        ("put(out, 3 * i + 2 * n, 3 * i + 2 * n < 7)", VECTOR, False),
        ("put(out, 3 * i + 3 - n * 2, 3 * i + 3 - n * 2 < 7)", {"grid": (1,), "out": [(4,)]}, False),
        ("put(out, (n, n), n < 4)", {"grid": (1,), "out": [(4, 4)]}, False),
        ("put(out, (m + n[None], n[None] * 0), m + n[None] < 7)", {"grid": (1,), "out": [(7, 4)]}, False),
        ("put(out, (4 * i + m, n[None]), (4 * i + m < 7) & (n[None] < 3))", MATRIX, False),
        ("put(out, (3 * i + m, n[None]), 3 * i + n[None] + 0 * m < 6)", MATRIX, False),
        ("put(out, ds(i, 4, 2), i + 2 * n < 7)", {"grid": (1,), "out": [(7,)]}, False),
        ("out[ds(i, 3, 2)] = jnp.ones(3)", {"grid": (2,), "out": [(6,)]}, True),
        ("out[ds(2 * i, 2, 2)] = jnp.ones(2)", {"grid": (2,), "out": [(5,)]}, False),
        ("out[0, i] = 1.0", {"grid": (2,), "out": [(1, 3)]}, False),
        ("out[i - 2] = 1.0", {"grid": (2,), "out": [(2,)]}, True),
        ("each(i, 2, lambda t: out.at[t].set(1.0))", {"grid": (1,), "out": [(3,)]}, False),
        ("each(0, i, lambda t: out.at[t].set(1.0))", {"grid": (3,), "out": [(2,)]}, True),
        ("each(0, i, lambda t: out.at[t].set(1.0))", {"grid": (3,), "out": [(3,)]}, False),
        ("each(i, 0, lambda t: out.set(jnp.ones(3)))", {"grid": (1,), "out": [(3,)]}, False),
        ("out[...] = jnp.ones(4)", {"grid": (2,), "out": window(7, lambda i: (4 * i,), (1, 0))}, True),
        ("out[...] = jnp.ones(4)", {"grid": (2,), "out": window(8, lambda i: (4 * i,), (1, 0))}, False),
        ("out[ds(0, 2, 2)] = jnp.ones(2)", {"grid": (2,), "out": window(2, lambda i: (2 * i,), (1, 3))}, False),
    ],
)  # fmt: skip
def test_an_output_is_proved_to_be_filled_only_if_it_is(text, layout, is_filled):
    kernel = program(AT + text, **layout)
    assert is_surely_filled(kernel.calls[0], 0) == is_filled
    if "* 2 < 7" not in text:  # which stores before the array
        assert np.isnan(Eager()(kernel)[0]).any() != is_filled


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("index", ["n + i", "2 * n + 1", "(n[None] * 3 - n[None] + i)[0]", "5 + n - 2 * i"])
def test_a_short_ramp_takes_the_same_elements_as_a_slice(index, size):
    text = f"n = jnp.arange({size})\nout[...] = take(x, {index}, n >= 0)"
    kernel = program(text, (2,), x=[(8,)], out=[(2 * size,), (size,), "i"])
    sliced, args = kernel.repair_calls(with_masked_ramps_as_slices), drawn(kernel.in_avals)
    np.testing.assert_array_equal(Eager()(sliced, *args), Eager()(kernel, *args))


@pytest.mark.parametrize(
    "index, is_sliced",
    [
        ("(m + i, n[None])", True),
        ("(2 * m, n[None] + 5 - 2 - i)", True),
        ("((m * 2).astype(jnp.int32) - m, n[None] * 2)", True),
        ("(i, n)", True),
        ("(m, i + 0 * m)", True),
        ("(n[None], m)", False),
        ("(n, n)", False),
        ("(m + n[None], n[None])", False),
        ("(3 - m, n[None])", False),
        ("(m * i, n[None])", False),
        ("(m // 2, n[None])", False),
        ("(m * 0, n[None])", False),
    ],
)
def test_a_masked_gather_becomes_slices_only_where_they_take_the_same_elements(index, is_sliced):
    text = f"{AT}at = {index}\nshape = jnp.broadcast_shapes(*map(jnp.shape, at))\n"
    text += "out[...] = jnp.broadcast_to(take(x, at, jnp.arange(jnp.zeros(shape).size).reshape(shape) != 1), (4, 4))"
    kernel = program(text, (2,), x=[(8, 8)], out=[(8, 4), (4, 4), "i0"])
    sliced, args = kernel.repair_calls(with_masked_ramps_as_slices), drawn(kernel.in_avals)
    (load,) = (eqn for eqn in sliced.calls[0].jaxpr.eqns if eqn.primitive.name == "masked_load")
    assert (not refs.transforms_of(load)[-1].int_indexer_shape) == is_sliced
    np.testing.assert_array_equal(Eager()(sliced, *args), Eager()(kernel, *args))


SPANS = [(-7, -2), (-3, 0), (-4, 5), (0, 3), (1, 1), (2, 6)]
EXACT = [lax.add, lax.sub, lax.mul, lax.max, lax.min, lax.lt, lax.le, lax.gt, lax.ge]
EXACT += [
    lambda x, y: abs(x),
    lambda x, y: ~x,
    lambda x, y: lax.sign(x),
    lambda x, y: lax.clamp(y, x, np.int32(4)),
]
BOUNDED = [lax.div, lax.rem, lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, lax.shift_left]
BOUNDED += [
    lax.shift_right_arithmetic,
    lax.shift_right_logical,
    lambda x, y: x**3,
    lambda x, y: lax.square(x),
]
BOUNDED += [
    lambda x, y: jnp.cumsum(x),
    lambda x, y: x.sum(keepdims=True),
    lambda x, y: x[None] @ y[:, None],
    lambda x, y: x.at[jnp.zeros(len(y), int)].add(y),
    lambda x, y: x.at[y * 50].get(mode="fill", fill_value=9),
    lambda x, y: lax.select(x < y, x, y * 2),
    lambda x, y: jnp.argmax(x),
    lambda x, y: (x * 0.5 < y * 0.5).astype(np.int32),
    lambda x, y: (x * 1.5).astype(np.int32),
    lambda x, y: (x != y).astype(np.int32) - x.astype(bool),
    lambda x, y: lax.clz(x) - lax.population_count(y),
    lambda x, y: lax.shift_right_arithmetic(x.astype(np.uint32), y.astype(np.uint32) & 3),
    lambda x, y: lax.broadcasted_iota(np.int32, (2, 3), 1) * x[0],
    lambda x, y: jnp.sort(jnp.concatenate([x, y])),
    lambda x, y: lax.dynamic_update_slice(x, y[:2], (1,)),
    lambda x, y: lax.pad(x, y[0], [(1, 0, 0)]),
    lambda x, y: lax.top_k(x, len(x))[1],
    lambda x, y: (x * 60).astype(np.int8),
    lambda x, y: x.astype(np.uint32) >> 1,
    lambda x, y: lax.fori_loop(0, 3, lambda n, total: total + n * y, x),
    lambda x, y: lax.while_loop(lambda n: n < y.max(), lambda n: n + 1, x.min()),
]


@pytest.mark.parametrize("function", [*EXACT, *BOUNDED], ids=range(len(EXACT) + len(BOUNDED)))
def test_a_range_holds_every_value(function):
    aval = jax.ShapeDtypeStruct((100,), np.int32)
    traced, compiled = jax.make_jaxpr(function)(aval, aval), jax.jit(function)
    for spans in itertools.product(SPANS, repeat=2):
        pairs = list(itertools.product(*(range(low, high + 1) for low, high in spans)))
        values = np.asarray(compiled(*np.resize(np.array(pairs, np.int32), (100, 2)).T))
        given = dict(zip(jaxprs.opened(traced).invars, itertools.starmap(Range, spans)))
        low, high, _ = Ranges(traced, given)[jaxprs.opened(traced).outvars[0]]
        assert low <= values.min() and values.max() <= high, spans
        if function in EXACT or (function is lax.div and spans[1][0] * spans[1][1] > 0):
            assert (low, high) == (values.min(), values.max()), spans


class Checked(Eager):
    """Fails where an integer lies outside the range that was proved for it."""

    def __init__(self, ranges):
        super().__init__()
        self.ranges = ranges

    def apply(self, eqn, args):
        results = super().apply(eqn, args)
        for var, result in zip(eqn.outvars, results):
            if var.aval.dtype == np.int32 and eqn.primitive.name != "swap":  # whose result may be unwritten
                low, high, _ = self.ranges[var]
                assert low <= np.min(result) and np.max(result) <= high, eqn
        return results


@pytest.mark.parametrize(
    "text",
    [
        "out[...] = jnp.full(2, i * 3 - pl.num_programs(0) + table[i])",
        "s[...] = jnp.full(2, 5 - i)\nout[...] = s[...] * 2",
        "when(i == 0, lambda: s.set(jnp.ones(2, int)))\ns[...] *= -3\nout[...] = s[...] + 1",
        "s[...] = jnp.ones(2, int)\nadd_to(s, ..., jnp.full(2, 40 * i))\nout[...] = s[...] + 1",
        "s[...] = jnp.ones(2, int)\nout[...] = refs.masked_load(s, ..., jnp.arange(2) < i, -70) + 1",
        "out[...] = jnp.full(2, loop(2, 6, lambda n, t: jnp.maximum(t, n * 2), 0) + 1)",
        "out[...] = jnp.full(2, loop(i - 1, 2 * i, lambda n, t: jnp.minimum(t, -n), 0) + 1)",
        "out[...] = jnp.full(2, lax.while_loop(lambda n: n < 2 * i, lambda n: n + 1, 1) + 1)",
        "out[...] = jnp.full(2, lax.while_loop(lambda n: n * n < 200, lambda n: 2 * n + i, 1) + 1)",
        "out[...] = jnp.full(2, lax.select_n(i, 3, -8, 20) + lax.switch(i, [lambda: 1, lambda: 9, lambda: -4]))",
        "out[...] = jnp.full(2, (i - 1).astype(bool).astype(int) + lax.rem(i + 4, 1 - i))",
        "out[...] = (jnp.arange(2) + 5 << 30 - i) + lax.shift_right_logical(i - 1, 16 * i)",
    ],
)
def test_the_ranges_in_a_kernel_hold_every_value(text, monkeypatch):
    monkeypatch.setitem(SCOPE, "refs", refs)
    ints = lambda size: jax.ShapeDtypeStruct((size,), np.int32)
    layout = {"scratch": {"s": ints(2)}, "table": [-7, 11, 2], "out": [ints(6), (2,), "i"]}
    kernel = program(text, (3,), **layout)
    Checked(Ranges(kernel.jaxpr))(kernel)


@pytest.mark.parametrize(
    "test, step, is_counted",
    [
        (lambda n, k: n < 9, lambda n, k: (n + 1, k), True),
        (lambda n, k: n < k, lambda n, k: (n + 1, k), True),
        (lambda n, k: n < k, lambda n, k: (n + 1, k - 1), False),
        (lambda n, k: n <= k, lambda n, k: (n + 1, k), False),
        (lambda n, k: n < 9, lambda n, k: (n + 2, k), False),
        (lambda n, k: n < 9, lambda n, k: (n + k, k), False),
        (lambda n, k: n < 9, lambda n, k: (k + 1, k), False),
        (lambda n, k: n < 9, lambda n, k: (n - 1, k), False),
        (lambda n, k: (n < 9, True)[1], lambda n, k: (n + 1, k), False),
    ],
)
def test_which_while_loops_count(test, step, is_counted):
    loop = lambda *start: lax.while_loop(lambda state: test(*state), lambda state: step(*state), start)
    (eqn,) = (eqn for eqn in jax.make_jaxpr(loop)(0, 5).eqns if eqn.primitive.name == "while")
    assert (Loop(eqn).bound is not None) == is_counted


COPY = "out[...] = x[...] + 1"


@pytest.mark.parametrize(
    "text, read, written, passes, is_paced",
    [
        (COPY, lambda i: i, lambda i: i, False, True),
        (COPY, lambda i: i + 1, lambda i: i, False, False),
        (COPY, lambda i: i, lambda i: i + 1, True, False),
        (COPY, lambda i: i // 2, lambda i: i // 2, True, False),
        ("when(i > 0, lambda: out.set(jnp.ones(2)))\nwhen(i < 2, lambda: out.set(x[...]))", lambda i: 0, lambda i: 0, True, False),
        ("when(i > 0, lambda: out.set(jnp.ones(2)))\nwhen(i == 1, lambda: out.set(x[...]))", lambda i: 0, lambda i: 0, False, False),
        ("x[...] + 1", lambda i: i, lambda i: i + 1, False, False),
        ("x[...] += 1", lambda i: i, lambda i: i, True, True),
    ],
)  # fmt: skip
def test_whether_a_write_to_an_output_can_show_in_its_aliased_input(text, read, written, passes, is_paced):
    x, out = ([(8,), (2,), lambda i, index=index: (index(i),)] for index in (read, written))
    (call,) = program(text, (3,), aliases={0: 0}, x=x, out=out).calls
    assert (interact(call, 0, 1), keeps_pace(call, 0, 1)) == (passes, is_paced)


@pytest.mark.parametrize("stride, overlaps", [(3, True), (4, False)])
def test_windows_that_overlap_put_their_steps_in_order(stride, overlaps):
    both = window(12, lambda i: (stride * i,))
    (call,) = program(COPY, (3,), aliases={0: 0}, x=both, out=both).calls
    assert (interact(call, 0, 1), keeps_pace(call, 0, 1)) == (overlaps, not overlaps)
    assert bool(analyse(call).carried_axes(1)) == overlaps


@pytest.mark.parametrize("shift, leaves", [(-1, True), (0, False), (1, False), (2, True)])
def test_whether_a_block_leaves_its_array(shift, leaves):
    (call,) = program("out[...] = jnp.ones(2)", (3,), out=[(7,), (2,), lambda i: (i + shift,)]).calls
    assert analyse(call).leaves_array(0) == leaves


def test_an_index_into_a_constant_table_counts_from_the_end_and_stays_inside():
    placed = [(8,), (2,), lambda i, table: (table[3 * i - 4],)]
    (call,) = program("out[...] = jnp.ones(2)", (4,), table=[3, 0, 1], out=placed).calls
    call = call.replace(prefetch=(call.prefetch[0].replace(values=np.int32([3, 0, 1])),))
    (index,) = analyse(call).placements[1].indices
    assert index.listed([4]).tolist() == [3, 1, 1, 1]


def test_which_results_are_updates_of_an_input():
    def function(x, y):
        updated = lax.dynamic_update_slice(x, y[:1], (0,))
        return updated, y.at[0].add(x[0]), x + y, x[::1], lax.cond(y[0] > 0, lambda: updated, lambda: y)

    assert updated_inputs(jax.make_jaxpr(function)(np.ones(2), np.ones(2))) == [{0}, {1}, set(), set(), {0}]
