"""Derived kernels against finite differences of the forward, in float64 with NumPy. Nothing here is compiled."""

# ruff: noqa: E501 (the bodies of kernels)
import jax.numpy as jnp
import numpy as np
import pytest
from eager import Eager, drawn, floats
from written import program

from torch_pallas import autograd
from torch_pallas._private import kernels
from torch_pallas.autograd.derived import derivation, replay
from torch_pallas.autograd.derived.forms import Form
from torch_pallas.autograd.derived.from_call import read_kernel
from torch_pallas.autograd.derived.maxima import cancelling
from torch_pallas.autograd.derived.primal import Primal
from torch_pallas.autograd.derived.settling import settled
from torch_pallas.targets import TARGETS


def inner(left, right):
    return sum(np.vdot(a, b) for a, b in zip(left, right, strict=True))


def changes(program, args, direction):
    """The derivative of the results along `direction`. What `stop_gradient` gave at `args` stays as it is."""
    at_args = Eager(in_doubles=True)
    at_args(program, *args)
    moved = lambda by: [x + by * np.float64(v) for x, v in zip(args, direction)]
    above, below = (Eager(True, at_args.stopped)(program, *moved(by)) for by in (1e-6, -1e-6))
    return [(a - b) / 2e-6 for a, b in zip(above, below)]


def assert_backward_is_right(program, target=None, args=None):
    args, weights = args or drawn(program.in_avals), drawn(program.out_avals, 1)
    backward = autograd.pullback(program, (True,) * len(args), (True,) * len(weights), TARGETS.get(target))
    assert not backward.rewrites  # as the reference gradient would be listed
    grads = Eager(in_doubles=True)(backward, *args, *weights)
    for n, direction in enumerate(drawn(program.in_avals, 2)):
        alone = [direction * (other == n) if other == n else 0 for other in range(len(args))]
        expected = inner(changes(program, args, alone), weights)
        assert np.isfinite(expected)
        np.testing.assert_allclose(np.vdot(grads[n], direction), expected, 1e-5, 1e-6, err_msg=f"input {n}")
    return backward


SQUARE = {"x": [(4, 4)], "out": [(4, 4)]}
BODIES = {
    "a sum into the ref": "out[...] = x[...]\nout[1:3] += sin(x[:2]) * out[2:]",
    "a sum of another window": "out[...] = x[...]\nout[0] = out[1] + sin(x[2])",
    "a sum of a stale load": "out[...] = x[...]\nv = out[0]\nout[...] = sin(x[...])\nout[0] = v + x[1]",
    "a sum of another ref": "out[...] = sin(x[...])\nout[0] = x[0] + out[1]",
    "a load after a store that overlaps": "out[...] = x[...]\nout[:2] = sin(x[2:])\nout[1:3] = x[:2]\nout[2:] *= out[:2]",
    "strides": "out[...] = x[...]\nout[pl.ds(0, 2, 2)] = sin(x[:2])\nout[2:] *= out[:2]",
    "a store in a branch": "out[...] = x[...]\nv = out[...]\npl.when(x[0, 0] > -2)(lambda: out.set(sin(v)))\nout[...] *= v",
    "a load that a branch uses late": "out[...] = x[...]\nv = out[0]\nout[0] = sin(x[1])\npl.when(x[0, 0] > -2)(lambda: out.set(out[...] * v))",
    "a load in a loop that stores": "out[...] = x[...]\nloop(0, 3, lambda n, _: out.set(sin(out[...]) + x[n]), None)",
    "three branches": "out[...] = lax.switch((x[0, 0] > -2) + 1, [sin, jnp.cos, lambda v: v * v], x[...])",
    "carries that swap": "out[...] = loop(1, 4, lambda n, c: (sin(c[1]) * n, c[0] * x[n]), (x[...], x[...] ** 2))[0]",
    "a reversed scan": "out[...] = lax.scan(lambda c, r: (sin(c) * r, c + r), x[0], x[...], reverse=True)[1]",
    "a while with a bound": "out[...] = loop(1, (x[0, 0] > -2) * 3, lambda n, c: sin(c) * x[n], x[...])",
    "a while that never starts": "out[...] = loop(3, (x[0, 0] > -2) * 1, lambda n, c: sin(c), x[...] ** 2)",
    "a while on its carry": "out[...] = lax.while_loop(lambda c: abs(c).sum() < 40, lambda c: c * 1.5 + sin(c), x[...])",
    "nested loops": "out[...] = loop(0, 3, lambda n, c: loop(0, n, lambda m, d: sin(d) * x[m], c + x[n]), x[...])",
    "slices that stick out": "v = sin(x[...])\nout[...] = loop(0, 4, lambda n, c: c * lax.dynamic_slice(v, (n, 0), (2, 4)).sum(0), v)",
    "many slices": "v = sin(x[...])\nout[...] = v * sum(v[a::b].sum(0) * a for a in range(4) for b in (1, 2, 3))",
    "a rotation": "out[...] = sin(pltpu.roll(x[...], 1, 1)) * x[...]",
    "products": "v = x[...].reshape(2, 2, 4)\nout[...] = x[...].T @ sin(x[...]) + jnp.einsum('abc,bad->cd', v, sin(v))",
    "a batched product": "v = x[...].reshape(2, 4, 2)\nout[...] = jnp.einsum('abc,cda->cbd', v, sin(v))[1] * x[...]",
    "rows that repeat": "out[...] = x[...]\nout[(x[0] > -2) * (jnp.arange(4) // 2)] = sin(x[...])",
    "gathered rows": "out[...] = sin(x[jnp.arange(4) // 2 * 3])",
    "a stopped gradient": "out[...] = stop(x[...]) * sin(x[...])",
}


@pytest.mark.parametrize("name", BODIES)
def test_the_backward_of_a_body(name):
    assert_backward_is_right(program(BODIES[name], **SQUARE))


@pytest.mark.parametrize("name", ["a store in a branch", "carries that swap", "a load in a loop that stores"])
def test_the_tangents_of_a_body(name):
    forward = program(BODIES[name], **SQUARE)
    args, direction = drawn(forward.in_avals), drawn(forward.in_avals, 1)
    found = Eager(in_doubles=True)(autograd.pushforward(forward, (True,)), *args, *direction)
    np.testing.assert_allclose(found, changes(forward, args, direction), 1e-5, 1e-6)


@pytest.mark.parametrize("count", [6, 7])
def test_a_long_loop_is_run_again_for_each_stretch(count, monkeypatch):
    monkeypatch.setattr(replay, "STACK_BYTES", 3 * 4096)
    assert_backward_is_right(
        program(f"out[...] = loop(0, {count}, lambda n, c: sin(c + n), x[...])", **SQUARE)
    )


def rows(count, index="i0", height=2):
    return (count, 3), (height, 3), index


CLEAR = "pl.when({} == 0)(lambda: {}.set(jnp.ones((2, 3))))\n"
MATMUL = {"x": ((4, 6), (2, 2), "ik"), "y": ((6, 9), (2, 3), "kj"), "out": ((4, 9), (2, 3), "ij")}
RECURRENCE = (
    CLEAR.format("j", "state") + "state[...] = sin(state[...]) * x[...] + y[...]\nout[...] = state[...]"
)
GRIDS = {
    "a matmul": (CLEAR.format("k", "out") + "out[...] += x[...] @ y[...]", (2, 3, 3), MATMUL),
    "a matmul with an epilogue": (
        CLEAR.format("k", "total")
        + "total[...] += x[...] @ y[...]\npl.when(k == 2)(lambda: out.set(sin(total[...])))",
        (2, 3, 3),
        MATMUL | {"scratch": {"total": (2, 3)}},
    ),
    "a recurrence": (
        RECURRENCE,
        (2, 3),
        {
            "x": ((4, 9), (2, 3), "ij"),
            "y": rows(6, "j0"),
            "out": ((4, 9), (2, 3), "ij"),
            "scratch": {"state": (2, 3)},
        },
    ),
    "a state that seldom changes": (
        CLEAR.format("i", "state")
        + "out[...] = state[...] * x[...]\npl.when(i == 1)(lambda: state.set(sin(x[...])))",
        (4,),
        {"x": rows(8), "out": rows(8), "scratch": {"state": (2, 3)}},
    ),
    "a sum that starts again": (
        "pl.when(i % 2 == 0)(lambda: out.set(x[...]))\nout[...] += sin(x[...])",
        (4,),
        {"x": rows(8), "out": rows(2, "00")},
    ),
    "a block that is overwritten": ("out[...] = sin(x[...])", (3,), {"x": rows(6), "out": rows(2, "00")}),
    "windows that overlap": ("out[pl.ds(i, 2)] = sin(x[...])", (3,), {"x": rows(6), "out": [(4, 3)]}),
    "windows that meet from both ends": (
        "out[pl.ds(2 * i, 2)] = sin(x[...])\nout[pl.ds(2 * i - 4, 2)] = x[...]",
        (2,),
        {"x": rows(4), "out": [(4, 3)]},
    ),
    "a store in a loop that data bounds": (
        "loop(0, (x[0, 0] > -2) * 2, lambda n, _: out.set(sin(x[...] + n)), None)",
        (2,),
        {"x": rows(4), "out": rows(4)},
    ),
    "strided stores that meet": (
        "out[...] = x[:1] * jnp.ones((4, 3))\nout[pl.ds(0, 2, 2)] = sin(x[...])",
        (1,),
        {"x": rows(2), "out": [(4, 3)]},
    ),
    "an aliased input that is written": (
        "out[...] = sin(x[...])\nx[0] = x[1] * out[0]\nout[...] *= x[...]",
        (2,),
        {"x": rows(4), "out": rows(4), "aliases": {0: 0}},
    ),
    "an epilogue that uses the stored value": (
        CLEAR.format("i", "state")
        + "state[...] = v = state[...] * x[...]\npl.when(i == 2)(lambda: out.set(sin(v)))",
        (3,),
        {"x": rows(6), "out": rows(2, "00"), "scratch": {"state": (2, 3)}},
    ),
    "a ragged block": (
        "out[...] = sin(x[...]) * y[...]",
        (3,),
        {"x": rows(5), "y": rows(2, "00"), "out": rows(5)},
    ),
    "a ragged product": (
        "out[...] = sin(x[...] @ y[...])",
        (3,),
        {"x": rows(5), "y": [(3, 3)], "out": rows(5)},
    ),
    "blocks that come back": (
        "out[...] = sin(x[...] + i)",
        (5,),
        {"x": rows(8, lambda i: (i * 2 % 3, 0)), "out": rows(10)},
    ),
    "blocks that are left out": (
        "out[...] = sin(x[...])",
        (2,),
        {"x": rows(8, lambda i: (3 - 2 * i, 0)), "out": rows(4)},
    ),
    "groups of steps": (
        "out[...] = sin(x[...] + i)",
        (6,),
        {"x": rows(4, lambda i: (i // 3, 0)), "out": rows(12)},
    ),
    "an alias that is partly kept": (
        "out[0] = sin(x[1]) * y[0]",
        (2,),
        {"x": rows(6), "y": rows(4), "out": rows(6), "aliases": {0: 0}},
    ),
    "a written input": (
        "x[...] = sin(x[...])\nout[...] = x[...] * x[...]",
        (3,),
        {"x": rows(2, "00"), "out": rows(6)},
    ),
    "a triangle": (
        CLEAR.format("j", "out") + "pl.when(j <= i)(lambda: out.set(out[...] + sin(x[...] @ y[...])))",
        (3, 3),
        {"x": rows(6), "y": rows(9, lambda i, j: (jnp.minimum(i, j), 0), 3), "out": rows(6)},
    ),
}


@pytest.mark.parametrize("name", GRIDS)
@pytest.mark.parametrize("target", [None, "v5e"])
def test_the_backward_of_a_grid(name, target):
    if name == "an aliased input that is written" and kernels.ALIASES_SEE_WRITES:
        pytest.skip("`Eager` keeps an aliased input apart from its output, and this JAX does not")
    text, grid, operands = GRIDS[name]
    assert_backward_is_right(program(text, grid, **operands), target)


def test_one_kernel_accumulates_a_gradient_whose_blocks_two_inner_axes_move():
    operands = {
        "x": rows(16, height=8),
        "y": ((6, 24), (3, 8), "jk"),
        "out": ((2, 16, 24), (None, 8, 8), "ijk"),
    }
    forward = program("out[...] = sin(x[...] @ y[...])", (2, 2, 3), **operands)
    backward = assert_backward_is_right(forward, "v5e")
    assert [call.name.endswith("backward") for call in backward.calls].count(True) == 1


def test_checkpoints_that_are_too_large_are_made_again_in_stripes(monkeypatch):
    monkeypatch.setattr(derivation, "_SMALL", 1)
    operands = {"x": rows(7), "y": rows(12, "j0"), "out": rows(7), "scratch": {"state": (2, 3)}}
    backward = assert_backward_is_right(
        program(RECURRENCE.replace("x[...]", "(x[...] + i)"), (4, 6), **operands)
    )
    assert backward.calls[-1].grid[0] < 4


def test_a_batch_with_shared_and_written_inputs():
    text, grid, operands = GRIDS["an alias that is partly kept"]
    forward = program(text, grid, **operands)
    x, y = drawn([floats(6, 3), floats(4, 2, 3)])
    (found,) = Eager()(autograd.batched(forward, (None, 1), 2), x, y)
    np.testing.assert_array_equal(found, [Eager()(forward, x, y[:, n])[0] for n in range(2)])


def softmax(weights="exp(x[...] - top)", fade="exp(old - top)", finish="total[...] / mass[...]", **more):
    start, top = (
        more.get("start", "jnp.full((3, 1), -9.0)"),
        more.get("top", "jnp.maximum(old, x[...].max(1)[:, None])"),
    )
    text = f"""\
@pl.when(j == 0)
def _():
    peak[...], mass[...], total[...] = {start}, jnp.full((3, 1), {more.get("mass", 0.0)}), jnp.zeros((3, 3))
old = peak[...]
top = {top}
weights, fade = {weights}, {fade}
mass[...] = fade * mass[...] + weights.sum(1, keepdims=True)
total[...] = {more.get("total", "fade * total[...] + weights @ y[...]")}
peak[...] = {more.get("kept", "top")}
pl.when(j == 2)(lambda: out.set({finish}))"""
    operands = {"x": ((3, 9), (3, 3), "ij"), "y": rows(9, "j0", 3), "out": rows(3, height=3)}
    return program(text, (1, 3), {"peak": (3, 1), "mass": (3, 1), "total": (3, 3)}, **operands)


def primal_of(forward):
    return Primal(read_kernel(forward.calls[0], Form()))


@pytest.mark.parametrize(
    "changed",
    [
        {},
        {"weights": "jnp.exp2(x[...] * 3 - 3 * top)", "fade": "jnp.exp2(-(top - old) * 3)"},
        {
            "weights": "where(x[...] > 0, exp(x[...]) * exp(-top), 0)",
            "finish": "total[...] / (mass[...] + 1)",
        },
        {"top": "stop(jnp.maximum(old, x[...].max(1)[:, None]))", "finish": "total[...] + peak[...]"},
        {"finish": "total[...] * 0 + peak[...] + jnp.log(mass[...])"},
        {"finish": "total[...] / (mass[...] + 1) + sin(peak[...])"},
        {"weights": "exp(x[...] - top) * lax.cond(j > 0, exp, exp, top) * exp(-top)"},
    ],
    ids=range(7),
)
def test_the_final_maximum_stands_in_for_the_running_one(changed):
    assert settled(primal_of(forward := softmax(**changed)))
    assert_backward_is_right(forward)


LOOP = """\
def step(n, state):
    old, mass = state
    top = jnp.maximum(old, x[n].max(1))
    return top, mass * {fade} + exp(x[n] - top[:, None]).T.sum(0)
def attend():
    peak, mass = loop(0, 3, step, ({start}, jnp.zeros(2)))
    out[...] = {result}
{run}"""


@pytest.mark.parametrize(
    ("changed", "is_settled"),
    [
        ({}, True),
        ({"result": "peak / (mass + 1)"}, True),
        ({"run": "pl.when(x[0, 0, 0] > -2)(attend)"}, True),
        ({"start": "x[0, :, 0] * 2"}, False),
        ({"fade": "exp(old - top)[::-1]"}, False),
        ({"fade": "1"}, False),
    ],
    ids=range(6),
)
def test_a_running_maximum_in_a_loop(changed, is_settled):
    usual = {"fade": "exp(old - top)", "start": "jnp.full(2, -9.0)", "result": "peak + jnp.log(mass)"}
    forward = program(LOOP.format(**{"run": "attend()"} | usual | changed), x=[(3, 2, 4)], out=[(2,)])
    assert bool(settled(primal_of(forward))) == is_settled
    assert_backward_is_right(forward)


@pytest.mark.parametrize("mass", [0.0, 1.0])
def test_a_maximum_that_starts_at_a_sink(mass):
    assert_backward_is_right(softmax(start="2 * y[:, :1]", mass=mass, finish="total[...] / (mass[...] + 1)"))


@pytest.mark.parametrize(
    "changed",
    [
        {"fade": "1"},
        {"fade": "jnp.exp2(old - top)"},
        {"fade": "exp(old - top)[::-1]"},
        {"fade": "exp(stop(old) - top)"},
        {"weights": "exp(x[...] - old)"},
        {"weights": "exp(x[...] - top.T)"},
        {"weights": "exp(x[...] - top).T"},
        {"weights": "exp(x[...] - top) + 1"},
        {"weights": "exp(x[...] * top)"},
        {"weights": "exp(x[...] - top / 2)"},
        {"weights": "exp(x[...] - top) ** 2"},
        {"weights": "exp(exp(x[...] - top))"},
        {"weights": "where(x[...] > 0, exp(x[...] - top), 1)"},
        {"weights": "where(top > 0.5, exp(x[...] - top), 0)"},
        {"weights": "exp(x[...] - top.astype(int))"},
        {"weights": "exp(x[...] - top) / exp(x[...] - top).sum(1, keepdims=True) * exp(-top)"},
        {"total": "total[...] + weights @ y[...]"},
        {"total": "fade * total[...] + y[...] @ weights"},
        {"total": "fade * total[...] + weights.sum(0, keepdims=True)"},
        {"top": "jnp.maximum(old, x[...].max(1)[:, None] + old)"},
        {
            "top": "jnp.maximum(stop(old), x[...].max(1)[:, None])",
            "fade": "exp(stop(old) - stop(top))",
            "weights": "exp(x[...] - stop(top))",
            "finish": "total[...] + peak[...]",
        },
        {"kept": "top + 1"},
        {"top": "jnp.maximum(exp(old), x[...].max(1)[:, None])"},
        {"kept": "old"},
        {"mass": 1.0, "start": "y[:, :1]"},
    ],
    ids=lambda changed: ", ".join(map(str, changed.values())),
)
def test_a_maximum_that_the_result_depends_on_keeps_its_every_value(changed):
    assert settled(primal_of(softmax(**changed))) is None


@pytest.mark.parametrize(
    "result",
    [
        "w / w.sum(1, keepdims=True)",
        "w / w.sum(0, keepdims=True)",
        "x[...] - m - jnp.log(w.sum(1, keepdims=True))",
        "x[...] - m + jnp.log(w.sum(1, keepdims=True))",
        "x[...] + -m / 2 - jnp.log(w.max(1, keepdims=True)) * 0.5",
        "x[...] + (x[...] - m).sum(1, keepdims=True) + m",
        "(-w).T / w.T.sum(0, keepdims=True)",
        "w.T / w.sum(1, keepdims=True)",
        "w ** 2 * (w @ x[...]) ** -2",
        "w ** 2 / (w @ x[...])",
        "w / (x[...] @ w)",
        "w / (w.sum(1, keepdims=True) + 1)",
        "jnp.concatenate([w[:, 2:], w[:, :2]], 1) / w",
        "jnp.concatenate([w[2:], w[:2]]) / w",
        "w.reshape(4, 2, 2).sum(2).sum(1, keepdims=True) / w",
        "w.reshape(2, 8).reshape(8, 2).T.reshape(4, 4) / w",
        "where(x[...] > 0, w, 0) / w.sum(1, keepdims=True)",
        "where(x[...] > 0, w, 2) / w.sum(1, keepdims=True)",
        "exp(where(x[...] > 0, x[...] - m, -jnp.inf)) / w",
        "exp(where(x[...] > 0, x[...] - m, -1)) / w",
        "(x[...] - m) ** 2 + 2 * m",
        "jnp.log(m + 2) - m + x[...]",
    ],
)
def test_a_maximum_is_taken_to_cancel_exactly_where_shifting_it_changes_nothing(result):
    text = "m = x[...].max(1, keepdims=True) + {}\nw = exp(x[...] - m)\nout[...] = " + result
    forward, shifted = (program(text.format(by), **SQUARE) for by in ("0", "jnp.arange(4)[:, None]"))
    args = drawn(forward.in_avals)
    is_unchanged = np.allclose(*(Eager(in_doubles=True)(each, *args) for each in (forward, shifted)))
    assert any(cancelling(primal_of(forward))) == is_unchanged
