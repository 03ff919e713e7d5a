"""Small operations on either side of each rule's condition, for each generation of TPU and each stack.

`forms.txt` has a line for each: its operands, the expression and, under it, the rules that apply. Most conditions were
measured against libtpu, and no other judge knows them all, so that record keeps them from changing unseen. Run this
file as a script to write it anew, and read the difference.
"""

import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from eager import Eager
from jax import lax
from jax.experimental.pallas import tpu as pltpu
from rewrites.support import one_step
from rewrites.test_sweeps import flat
from written import SCOPE

from torch_pallas._private import mosaic_rules
from torch_pallas.ir.program import Program
from torch_pallas.rewrites.engine import apply_rules, finder
from torch_pallas.rewrites.registry import rules_for
from torch_pallas.rewrites.tpu.arithmetic.float16 import without_float16
from torch_pallas.rewrites.tpu.chip import Chip
from torch_pallas.rewrites.tpu.choices import INEXACT, Choices, Way
from torch_pallas.rewrites.values import read_body
from torch_pallas.targets import TARGETS

RECORD = Path(__file__).with_name("forms.txt")
FORMS = dict(re.findall(r"^(\S.*)\n((?:  .*\n)*)", RECORD.read_text(), re.MULTILINE))
TYPES = {f"{kind[0]}{bits}": jnp.dtype(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32)}
TYPES |= {"f32": jnp.float32, "f16": jnp.float16, "bf16": jnp.bfloat16, "f8": jnp.float8_e4m3fn, "bool": bool}
RULES = rules_for("tpu")


def dot(a, b, left, right, left_batch=(), right_batch=()):
    return lax.dot_general(
        a, b, ((left, right), (left_batch, right_batch)), preferred_element_type=np.float32
    )


def read(form):
    """Return the function, and small whole numbers for its operands."""
    operands, text = form.split(" | ", 1)
    rng, args = np.random.default_rng(0), []
    for name, shape in re.findall(r"(\w+)\[(.*?)\]", operands):
        numbers = rng.integers(0 if name[0] == "u" else -9, 10, tuple(map(int, shape.split(","))))
        args.append((numbers > 0 if name == "bool" else numbers).astype(TYPES[name]))
    scope = SCOPE | TYPES | {"np": np, "dot": dot, "roll": pltpu.roll}
    return lambda *args: eval(text, scope | dict(zip("abc", args))), args


def chips(is_early):
    for name in ("v3", "v4", "v5e", "v6e"):
        yield name, Chip(TARGETS[name], is_early)
    yield "faster", Chip(TARGETS["v6e"], is_early, Choices(frozenset(set(Way) - INEXACT)))


def decisions(call, is_early):
    """Group the chips by the rules that apply to the kernel as it is written."""
    groups, find = {}, finder(RULES)
    for name, chip in chips(is_early):
        rules = [
            f"{site.name} {rule.what}" for site in read_body(call.jaxpr, chip).sites if (rule := find(site))
        ]
        groups.setdefault("; ".join(dict.fromkeys(rules)), {})[name] = chip
    return groups


def described(form):
    function, args = read(form)
    (call,) = Program.trace(one_step(function), args).calls
    return "".join(
        f"  {stack} {' '.join(group)}: {rules}\n"
        for stack in ("early", "late")
        for rules, group in decisions(call, stack == "early").items()
        if rules
    )


@pytest.mark.skipif(not mosaic_rules.is_early_stack(), reason="the record is of the pinned JAX's primitives")
@pytest.mark.parametrize("form", FORMS)
def test_the_rules_that_apply_are_those_on_record(form):
    assert described(form) == FORMS[form]


@pytest.mark.parametrize("form", FORMS)
def test_each_chip_computes_what_jax_computes(form):
    function, args = read(form)
    kernel = Program.trace(one_step(function), args)
    expected = Eager()(Program.trace(flat(function), args), *args)
    for group in (*decisions(kernel.calls[0], True).values(), *decisions(kernel.calls[0], False).values()):
        *_, chip = group.values()
        rewrite = lambda call, chip=chip: apply_rules(without_float16(call, chip.choices), RULES, chip)
        for ours, theirs in zip(Eager()(kernel.repair_calls(rewrite), *args), expected, strict=True):
            assert ours.dtype == theirs.dtype
            tolerance = 1e-5 * (ours.dtype == np.float32)
            np.testing.assert_allclose(ours.astype(float), theirs.astype(float), tolerance, err_msg=str(chip))


if __name__ == "__main__":
    RECORD.write_text("".join(f"{form}\n{described(form)}" for form in FORMS))
