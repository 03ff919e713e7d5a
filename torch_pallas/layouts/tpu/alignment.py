"""What each integer scalar in a body is a multiple of, and how much of that Mosaic can prove."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch_pallas._private import jaxprs
from torch_pallas._private.jaxprs import Equation, Jaxpr, Var
from torch_pallas.ir.interpret import CALLS
from torch_pallas.ir.scalars import apply_known, lookup


@dataclass(frozen=True)
class Alignment:
    multiple: int = 1
    proven: int = 1
    value: int | None = None  # of a constant

    @staticmethod
    def constant(value: Any) -> "Alignment":
        return Alignment(abs(int(value)), abs(int(value)), int(value))

    def times(self, other: "Alignment") -> "Alignment":
        if self.value is not None and other.value is not None:
            return Alignment.constant(self.value * other.value)
        return Alignment(self.multiple * other.multiple, self.proven * other.proven)

    def plus(self, other: "Alignment", proves_sums: bool) -> "Alignment":
        if self.value is not None and other.value is not None:
            return Alignment.constant(self.value + other.value)
        proven = math.gcd(self.proven, other.proven) if proves_sums or 0 in (self.value, other.value) else 1
        return Alignment(math.gcd(self.multiple, other.multiple), proven)


Alignments = dict[Var, Alignment]


def alignment_of(known: Alignments, atom: Any) -> Alignment:
    if not jaxprs.is_literal(atom):
        return known.get(atom, Alignment())
    value = lookup({}, atom)
    return Alignment() if value is None else Alignment.constant(value)


def follow(eqn: Equation, known: Alignments, proves_sums: bool) -> None:
    """Add what can be said of the equation's results to `known`."""
    if not any(getattr(var.aval, "shape", None) == () for var in eqn.outvars):
        return
    name, args = eqn.primitive.name, [alignment_of(known, atom) for atom in eqn.invars]
    if name in CALLS:
        known.update(zip(eqn.outvars, of_results(jaxprs.subjaxprs(eqn)[0], args, proves_sums)))
        return
    folded = None
    if args and all(arg.value is not None for arg in args):
        folded = apply_known(eqn, [_typed(arg, atom) for arg, atom in zip(args, eqn.invars)], ())[0]
    result = eqn.outvars[0]
    if folded is not None:
        known[result] = Alignment.constant(folded)
    elif name == "mul":
        known[result] = args[0].times(args[1])
    elif name in ("add", "sub"):
        known[result] = args[0].plus(args[1], proves_sums and name == "add")
    elif name == "multiple_of":
        claimed = eqn.params["values"]
        known[result] = Alignment(math.lcm(args[0].multiple, *claimed), math.lcm(args[0].proven, *claimed))
    elif name in ("min", "max", "rem", "clamp", "neg", "select_n"):
        known[result] = Alignment(math.gcd(*(arg.multiple for arg in args[name == "select_n" :])))
    elif name == "convert_element_type" and result.aval.dtype == eqn.invars[0].aval.dtype:
        known[result] = args[0]


def _typed(constant: Alignment, atom: Any) -> Any:
    return atom.aval.dtype.type(constant.value)


def of_results(jaxpr: Jaxpr, args: Sequence[Alignment], proves_sums: bool) -> list[Alignment]:
    inner = jaxprs.opened(jaxpr)
    known = dict(zip(inner.invars, args))
    for eqn in inner.eqns:
        follow(eqn, known, proves_sums)
    return [alignment_of(known, atom) for atom in inner.outvars]


def inherited(eqn: Equation, operands: dict[Var, Any], known: Alignments) -> Alignments:
    """What is known of the variables of a nested jaxpr. A loop's carry changes, so nothing is known of it."""
    fixed = len(operands)
    if eqn.primitive.name == "scan":
        fixed = jaxprs.scan_counts(eqn)[0]
    elif eqn.primitive.name == "while":
        fixed -= len(eqn.outvars)
    return {var: alignment_of(known, atom) for var, atom in list(operands.items())[:fixed]}
