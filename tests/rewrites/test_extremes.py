"""Rewrites on the values at the ends of each type, and on operands that come straight from refs. Nothing is compiled."""

# ruff: noqa: E501 (the bodies of kernels)
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from eager import Eager, drawn
from rewrites.support import one_step
from rewrites.test_forms import RULES, chips, decisions, read
from rewrites.test_sweeps import flat
from written import halves, program

from torch_pallas._private import jaxprs
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.program import Program
from torch_pallas.rewrites.engine import apply_rules
from torch_pallas.rewrites.registry import decomposition_for
from torch_pallas.rewrites.tpu.arithmetic.float16 import without_float16
from torch_pallas.targets import TARGETS


def extremes(x, seed):
    if jnp.issubdtype(x.dtype, jnp.floating):
        info = jnp.finfo(x.dtype)
        values = [
            0.0,
            -0.0,
            0.0,
            -0.0,
            np.inf,
            -np.inf,
            np.nan,
            info.max,
            info.min,
            info.tiny,
            -info.tiny,
            1,
            -1,
        ]
    else:
        values = (
            [0, 1]
            if x.dtype == bool
            else [0, 1, 77, *np.iinfo(x.dtype).max - np.arange(2), *np.iinfo(x.dtype).min + np.arange(2)]
        )
    return np.random.default_rng(seed).choice(np.array(values, x.dtype), x.shape)


def for_each_chip(kernel):
    for is_early in (True, False):
        for group in decisions(kernel.calls[0], is_early).values():
            *_, chip = group.values()
            yield kernel.repair_calls(lambda call, chip=chip: apply_rules(call, RULES, chip))


def decomposed(plain):
    def rule(eqn, *args):
        rewrite = None if jaxprs.subjaxprs(eqn) else decomposition_for(eqn, TARGETS["sm90"])
        return NotImplemented if rewrite is None else rewrite(*args)

    return plain.retrace(lambda *args: evaluate(plain.jaxpr, args, {"*": rule}))


@pytest.mark.parametrize(
    "form",
    [
        *(f"{dtype}[2,7] | lax.sort(a)" for dtype in ("f32", "bf16", "i32", "u8", "bool")),
        *(f"{dtype}[2,5] i32[2,5] | lax.sort((a, b))" for dtype in ("f32", "bf16", "i8", "u32", "bool")),
        *(f"{dtype}[2,5] | lax.top_k(a, {k})" for dtype in ("f32", "i32", "i8") for k in (2, 5)),
        "f32[6,3] | lax.sort(a, 0)",
        "f32[6,1] | lax.sort(a, 1)",
        "i8[1,2,5] i8[3,2,2] | lax.conv(a, b, (1,), 'VALID', preferred_element_type=i32)",
        "bool[9,2] | (a.all(1), a.any(1), a.min(1), a[:2].all(), a.T.all(0))",
        "bool[3,2,2] | (a.all((1, 2)), a.any((0, 2)), a.all(0))",
        *(f"{dtype}[4,3] | (a.max(1), a.min(0), a.sum(1, a.dtype))" for dtype in ("u32", "u8", "i16")),
        "f32[6,3] | (a[jnp.arange(3).at[jnp.arange(2) * 3].set(5)], a[jnp.arange(3).at[jnp.arange(2) * 0].set(4)])",
        "f32[6,3] | a[jnp.arange(4).reshape(2, 2).at[jnp.arange(1)].set(5)]",
        "f32[4,9] | (a.argmax(1), a.argmin(0))",
        "i32[4,9] | (a.argmax(1), a.argmin(0))",
        "f32[4,9] | jnp.take_along_axis(a, jnp.arange(4)[:, None], 1)",
        "i32[4,9] | jnp.take_along_axis(a, jnp.arange(4)[:, None], 1)",
        *(f"{left}[2,9] {right}[9,3] | lax.dot(a, b, preferred_element_type=i32)" for left, right in [("i32", "i32"), ("i16", "i16"), ("u8", "u8"), ("u8", "i8"), ("i8", "i8")]),
    ],
)  # fmt: skip
def test_the_ends_of_a_type_keep_their_order_and_their_bits(form):
    function, small = read(form)
    args = [extremes(x, seed) for seed, x in enumerate(small)]
    plain = Program.trace(flat(function), args)
    expected = Eager()(plain, *args)
    for rewritten in (decomposed(plain), *for_each_chip(Program.trace(one_step(function), args))):
        for ours, theirs in zip(Eager()(rewritten, *args), expected, strict=True):
            np.testing.assert_array_equal(ours.astype(float), theirs.astype(float))
            assert (np.signbit(ours.astype(float)) == np.signbit(theirs.astype(float)))[theirs == 0].all()


SCAN = "out[...] = lax.scan(lambda t, row: (t + row, t * row), jnp.ones(8, {0}.dtype), {0}{1})[1]"
ROWS = "out[...] = {0}[(jnp.arange(4) * 3 + (y[0, 0] > 0)) % 4]"


@pytest.mark.parametrize(
    "use",
    [
        lambda rows: SCAN.format(rows, ""),
        lambda rows: SCAN.format(rows, ", reverse=True, unroll=3"),
        ROWS.format,
    ],
    ids=["scan", "reversed", "lookup"],
)
@pytest.mark.parametrize(
    "load, shape",
    [
        ("t = x[...]", (4, 8)),
        ("t = x[...]\nx[...] = t * 2", (4, 8)),
        ("t = swap(x, y[...])", (4, 8)),
        ("t = sin(x[...])", (4, 8)),
        ("t = x[1]", (2, 4, 8)),
        ("t = x[:, 1]", (4, 4, 8)),
        ("t = x.at[1][1]", (2, 2, 4, 8)),
        ("t = x[2:6]", (8, 8)),
        ("t = x[3 - jnp.arange(4)]", (4, 8)),
        ("t = x[...].astype(out.dtype)", halves(4, 8)),
    ],
)  # fmt: skip
def test_rows_are_loaded_again_only_from_a_ref_that_still_holds_them(use, load, shape):
    kernel = program(f"{load}\n{use('t')}", x=[shape], y=[(4, 8)], out=[(4, 8)])
    args, (*_, (_, faster)) = drawn(kernel.in_avals), chips(True)
    rewritten = kernel.repair_calls(lambda call: apply_rules(call, RULES, faster))
    np.testing.assert_allclose(Eager()(rewritten, *args), Eager()(kernel, *args), 1e-5)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, np.int8, np.float32])
@pytest.mark.parametrize(
    "text", ["add_to(out, ..., x[...] * 3)", "add_to(out, 1, x[2])", "out[...] -= x[...] * 3"]
)
def test_an_addition_to_a_ref(text, dtype):
    array = [jax.ShapeDtypeStruct((4, 8), dtype)]
    kernel = program("out[...] = x[...] * x[...]\n" + text, x=array, out=array)
    x = np.arange(-16, 16).reshape(4, 8).astype(dtype) // 2
    for _, chip in chips(True):
        rewrite = lambda call, chip=chip: apply_rules(without_float16(call, chip.choices), RULES, chip)
        np.testing.assert_array_equal(Eager()(kernel.repair_calls(rewrite), x), Eager()(kernel, x))
