"""Bitcast a float16 operand inside the kernel. Outside it, XLA would copy the array to change its dtype.

kernel(bitcast(x, uint16))          kernel(x), whose body sees x_ref.bitcast(uint16)
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs
from torch_pallas._private.types import Aval, Equation, Jaxpr, Ref
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.record import Call, Operand, space_of
from torch_pallas.layouts.tpu.accesses.loads_and_stores import repair_accesses
from torch_pallas.layouts.tpu.tiling import Tiling
from torch_pallas.rewrites.tpu.arithmetic.float16 import COPY_OF_BITS


def without_outer_bitcasts(call: Call, arguments: Sequence[Aval], tiling: Tiling) -> Call:
    """`arguments` are the user's. An operand is changed only if the bitcast is its last step before the kernel."""
    if call.before is None or call.after is None or all(o.dtype != np.uint16 for o in call.operands):
        return call
    before = jaxprs.trace(call.before, arguments)
    after = jaxprs.trace(call.after, [o.array for o in call.outputs])
    casts = {**_last_casts(before, -call.dynamic_sizes), **_first_casts(after, call.first_output)}
    casts = {
        ref: eqn
        for ref, eqn in casts.items()
        if space_of(call.operands[ref]) == "vmem"
        and len(call.operands[ref].shape) > 1
        and call.operands[ref].is_tiled
    }
    for source, result in call.aliases:
        if not casts.keys() >= (pair := {source, call.first_output + result}):
            casts = {ref: eqn for ref, eqn in casts.items() if ref not in pair}
    if not casts:
        return call
    skipped, jaxpr = set(map(id, casts.values())), call.jaxpr
    rules = {"bitcast_convert_type": lambda eqn, x: x if id(eqn) in skipped else NotImplemented}
    operands = [_as_float16(o) if n in casts else o for n, o in enumerate(call.operands)]
    names = {call.operands[ref].name for ref in casts}

    def body(*refs: Ref) -> None:
        evaluate(
            jaxpr, [_as_bits(ref, call.operands[n]) if n in casts else ref for n, ref in enumerate(refs)]
        )

    changed = call.with_operands(
        operands,
        body=body,
        before=lambda *args: evaluate(before, args, rules),
        after=lambda *results: evaluate(after, results, rules),
        rewrites=tuple(r for r in call.rewrites if r.cost != COPY_OF_BITS or r.argument not in names),
    )
    return repair_accesses(changed, tiling)


def _as_float16(operand: Operand) -> Operand:
    """Pallas cannot lower the bitcast of a block that has squeezed dimensions."""
    return operand.replace(dtype=np.dtype(np.float16), block=tuple(map(pl.Blocked, operand.block_shape)))


def _as_bits(ref: Ref, old: Operand) -> Ref:
    bits = ref.bitcast(jnp.uint16)  # type: ignore[attr-defined]
    index = tuple(0 if isinstance(dim, pl.Squeezed) else slice(None) for dim in old.block)
    return bits if old.ref_shape == old.block_shape else bits.at[index]


def _casts(jaxpr: Jaxpr, source: type, result: type) -> list[Equation]:
    types = lambda eqn: (eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype)
    return [
        e for e in jaxpr.eqns if e.primitive.name == "bitcast_convert_type" and types(e) == (source, result)
    ]


def _uses(jaxpr: Jaxpr, var: object) -> int:
    return sum(
        atom is var
        for atom in (*(a for eqn in jaxpr.eqns for a in eqn.invars), *jaxprs.opened(jaxpr).outvars)
    )


def _last_casts(jaxpr: Jaxpr, first: int) -> dict[int, Equation]:
    casts = {id(eqn.outvars[0]): eqn for eqn in _casts(jaxpr, np.float16, np.uint16)}
    results = enumerate(jaxprs.opened(jaxpr).outvars, first)
    return {ref: casts[id(var)] for ref, var in results if id(var) in casts and _uses(jaxpr, var) == 1}


def _first_casts(jaxpr: Jaxpr, first: int) -> dict[int, Equation]:
    casts = {id(eqn.invars[0]): eqn for eqn in _casts(jaxpr, np.uint16, np.float16)}
    given = enumerate(jaxprs.opened(jaxpr).invars, first)
    return {ref: casts[id(var)] for ref, var in given if id(var) in casts and _uses(jaxpr, var) == 1}
