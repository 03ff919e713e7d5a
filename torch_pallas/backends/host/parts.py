"""Programs made from parts of a program."""

from typing import Any

import jax
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs
from torch_pallas._private.types import Jaxpr
from torch_pallas.backends.host.steps import Segment
from torch_pallas.ir.interpret import INLINE, evaluate
from torch_pallas.ir.program import Program
from torch_pallas.ir.regions import CALLS


def inlined(program: Program) -> Program:
    """The program with the functions that it calls written out."""
    if not any(eqn.primitive.name in CALLS for eqn in jaxprs.equations(program.jaxpr)):
        return program
    return program.retrace(lambda *args: evaluate(program.jaxpr, args, INLINE))


def of_jaxpr(program: Program, jaxpr: Jaxpr) -> Program:
    avals = [var.aval for var in jaxprs.opened(jaxpr).invars]
    return program.retrace(lambda *args: evaluate(jaxpr, args), avals).replace(donated=())


def of_step(program: Program, step: Segment) -> Program:
    return of_jaxpr(program, jaxprs.part(step.inputs, step.eqns, step.outputs))


def as_kernel(program: Program) -> Program:
    """The same computation as one `pallas_call` with no grid."""
    count = len(program.in_avals)

    def body(*refs: Any) -> None:
        for ref, value in zip(refs[count:], program(*(ref[...] for ref in refs[:count]))):
            ref[...] = value

    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in program.out_avals]
    return program.retrace(pl.pallas_call(body, out_shape=shapes, name=f"around_{program.name}"))
