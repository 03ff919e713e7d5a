"""Keep a scratch as one column where all its columns are equal, as a TPU's kernels keep the statistics of a softmax.

    peak f32[512, 128]:  exp(scores - tile(peak[...], (1, 4)))        peak f32[512, 1]:  exp(scores - peak[...])

Repeating the lanes ties them to the keys, so that neither could be cut into tiles.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Array, Equation, Ref
from torch_pallas.ir.effects import uses_of
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.liveness import without_dead_code
from torch_pallas.ir.operands import inlined_body
from torch_pallas.ir.record import Call
from torch_pallas.ir.traits import ELEMENTWISE
from torch_pallas.ir.walk import Domain, Visit, walk
from torch_pallas.ir.window import covers
from torch_pallas.schedule.ops import Op, check_refs_tell_all, require
from torch_pallas.schedule.tiles import resized_scratch


def _rows(shape: tuple[int, ...]) -> int | None:
    """The size of the first dimension that is not of size 1."""
    return next((size for size in shape[:-1] if size > 1), None)


def _keeps_rows(eqn: Equation) -> bool:
    """Whether each row of the result is made from the same row of the operands."""
    name, shapes = (
        eqn.primitive.name,
        [atom.aval.shape for atom in (*eqn.invars, *eqn.outvars) if atom.aval.size > 1],
    )
    if len({_rows(shape) for shape in shapes}) > 1:
        return False
    if name == "broadcast_in_dim" and len(shapes) > 1:
        old, new = (next(dim for dim, size in enumerate(shape) if size > 1) for shape in shapes)
        return bool(eqn.params["broadcast_dimensions"][old] == new)
    if name == "concatenate":
        return all(atom is eqn.invars[0] for atom in eqn.invars)
    if name == "bitcast_convert_type":
        return eqn.invars[0].aval.shape == eqn.outvars[0].aval.shape
    if name == "reshape":
        return eqn.params["dimensions"] is None
    rows_first = len({shape.index(_rows(shape) or shape[0]) for shape in shapes}) <= 1
    return name in ("broadcast_in_dim", "squeeze") or (
        rows_first and name in (*ELEMENTWISE, "slice", "tile", "repeat")
    )


def _is_matrix(shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and min(shape[-2:]) > 1 and max(shape[:-2], default=1) == 1


def _typed(x: Any, aval: Any) -> Any:
    return x if isinstance(x, jax.Array) else np.asarray(x, aval.dtype)


class _Rows(Domain[bool]):
    """Whether all the elements of each row are equal, if that is so of the `columns`. It notes where that fails."""

    def __init__(self, columns: Collection[Any]) -> None:
        self.columns, self.mixed, self.even = columns, set[Any](), set[int]()

    def unknown(self, var: Any) -> bool:
        shape = getattr(var.aval, "shape", ())
        return not refs.is_ref(var.aval) and var.aval.size == (_rows(shape) or 1)

    def literal(self, atom: Any) -> bool:
        return self.unknown(atom)

    def transfer(self, visit: Visit[bool]) -> list[bool]:
        eqn = visit.eqn
        if visit.name in refs.ACCESSES and visit.refs[0] in self.columns:
            self.mixed.update([] if visit.name == "get" or visit.args[1] else visit.refs[:1])
        elif len(eqn.outvars) != 1 or not eqn.invars or not all(visit.args) or not _keeps_rows(eqn):
            return list(self.unknowns(visit))
        self.even.add(id(eqn))
        return [True]


@dataclass(frozen=True)
class AsColumns(Op):
    """Each scratch matrix that only ever holds equal columns keeps one."""

    def _found(self, call: Call) -> tuple[list[int], set[int]]:
        """The refs, and the ids of the equations whose results have equal columns."""
        body = inlined_body(call)

        def is_whole(eqn: Equation) -> bool:
            is_plain = eqn.primitive.name in ("get", "swap") and covers(refs.transforms_of(eqn))
            return is_plain and eqn.outvars[0].aval.shape[-2:] == eqn.invars[0].aval.shape[-2:]

        scratch = [var for var in body.invars[len(call.operands) :] if _is_matrix(var.aval.shape)]
        columns = {var for var in scratch if all(map(is_whole, uses_of(body, var)))}
        while True:
            walk(body, rows := _Rows(columns))
            if not rows.mixed:
                return [ref for ref, var in enumerate(body.invars) if var in columns], rows.even
            columns = columns - rows.mixed

    def check(self, call: Call) -> None:
        check_refs_tell_all(call)
        require(self._found(call)[0], "no scratch holds equal columns")

    def rewrite(self, call: Call) -> Call:
        body, (narrow, even) = inlined_body(call), self._found(call)

        def new_body(*given: Ref) -> None:
            known: dict[int, tuple[Array, Array]] = {}  # by the id of a value: itself, and its column

            def column(x: Array) -> Array:
                if id(x) in known or jnp.ndim(x) == 0:
                    return known[id(x)][1] if id(x) in known else x
                return x.reshape(_rows(x.shape) or 1, -1)[:, :1]

            def rule(eqn: Equation, *args: Any) -> Any:
                aval, name = eqn.outvars[0].aval if eqn.outvars else None, eqn.primitive.name
                if id(eqn) not in even or aval is None or (rows := _rows(aval.shape)) in (None, aval.size):
                    return NotImplemented
                if name in refs.ACCESSES:
                    result = args[0][...].reshape(rows, 1)
                    if name == "swap":
                        args[0][...] = jnp.broadcast_to(column(args[1]), args[0].shape)
                elif name in ELEMENTWISE:
                    operands = (
                        jnp.broadcast_to(column(_typed(x, v.aval)), (rows, 1))
                        for x, v in zip(args, eqn.invars)
                    )
                    (result,) = jaxprs.bind(eqn, *operands)
                else:
                    result = jnp.broadcast_to(column(_typed(args[0], aval)), (rows, 1))
                axis = aval.shape.index(rows)
                wide = lax.broadcast_in_dim(result, aval.shape, (axis, aval.ndim - 1))
                known[id(wide)] = wide, result
                return wide

            evaluate(body, given, {"*": rule})

        scratch = [
            resized_scratch(own, len(own.shape) - 1, 1) if ref in narrow else own
            for ref, own in enumerate(call.scratch, len(call.operands))
        ]
        return without_dead_code(call.replace(body=new_body, scratch=tuple(scratch)))

    def describe(self, call: Call) -> str:
        return f"kept one of the equal columns of {', '.join(f'`{call.ref_names[n]}`' for n in self._found(call)[0])}"
