"""Shrink a block to the window of it that a step uses.

x[pl.ds(program_id(0) * 128, 128)], of a block of 4096          x[...], of blocks of 128
"""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Atom, Equation, OpenJaxpr, Var
from torch_pallas.ir.analyses.scalars import Scalars, is_integer_scalar
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.grid.per_step import OPERATIONS, Known, compute, grid_indices
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.operands import inlined_body
from torch_pallas.ir.record import Call
from torch_pallas.ir.regions import regions
from torch_pallas.schedule.ops import Op, require
from torch_pallas.schedule.tiles import array_axis


class _Term(NamedTuple):
    """An integer that an index map can compute too."""

    key: Hashable  # the same for terms that are spelled alike
    compute: Any  # of the arguments of an index map
    known: Known = None


def _accesses(
    call: Call, body: OpenJaxpr, names: dict[Var, Any]
) -> Iterator[tuple[Equation, Mapping[Var, Any]]]:
    """Yield each equation that takes a ref. `names` has the number of each ref, and the term of some integers."""
    ids, rank = grid_indices(call.grid), len(call.grid)
    for eqn in body.eqns:
        name, args = eqn.primitive.name, [_named(atom, names) for atom in eqn.invars]
        for region in regions(eqn):
            inner = {var: _named(atom, names) for var, atom in region.fixed.items()}
            yield from _accesses(call, jaxprs.opened(region.jaxpr), inner)
        if not regions(eqn) and any(isinstance(arg, int) for arg in args):
            yield eqn, names
        if len(eqn.outvars) != 1 or not is_integer_scalar(eqn.outvars[0].aval):
            continue
        if name == "program_id":
            axis = eqn.params["axis"]
            names[eqn.outvars[0]] = _Term(axis, lambda step, axis=axis: step[axis], ids[axis])
            continue
        if name == "get" and args[0] in range(len(call.prefetch)) and not analyse(call).is_written(args[0]):
            args[0] = _Term(("table", args[0]), lambda step, n=args[0]: step[rank + n])
        if name in ("get", *OPERATIONS) and all(isinstance(arg, _Term) for arg in args):
            names[eqn.outvars[0]] = _Term(
                (name, repr(eqn.params), *(arg.key for arg in args)),
                lambda step, eqn=eqn, args=args: jaxprs.bind(eqn, *(arg.compute(step) for arg in args))[0],
                Scalars().apply(eqn, [arg.known for arg in args])[0],
            )


def _named(atom: Atom, names: Mapping[Var, Any]) -> Any:
    if not jaxprs.is_literal(atom):
        return names.get(atom)
    return _Term(repr(atom.val), lambda step: atom.val, Scalars().literal(atom))


@dataclass(frozen=True)
class Narrow(Op):
    """Every access to ref `ref` takes one window along its dimension `dim`. That window becomes the block."""

    ref: int
    dim: int

    def _window(self, call: Call) -> tuple[_Term, int, list[Equation]]:
        """Its start, its size and the accesses."""
        body, windows, uses = inlined_body(call), {}, []
        for eqn, names in _accesses(call, body, {var: ref for ref, var in enumerate(body.invars)}):
            if any(_named(atom, names) == self.ref for atom in eqn.invars):
                require(
                    eqn.primitive.name in ("get", "swap", "addupdate"),
                    "an access is masked, atomic or a copy",
                )
                first = next(iter(refs.transforms_of(eqn)), None)
                require(isinstance(first, refs.Indexer), "an access takes all of the block")
                index = first.indices[self.dim]  # type: ignore[union-attr]
                start, size, stride = (
                    (index.start, index.size, index.stride) if isinstance(index, pl.Slice) else (index, 1, 1)
                )
                term = None if isinstance(start, int | np.ndarray | np.integer) else _named(start, names)
                require(
                    term and isinstance(size, int) and stride == 1, "an index map cannot compute a window"
                )
                windows[term.key, size] = term, size  # type: ignore[union-attr]
                uses.append(eqn)
        require(len(windows) == 1, "the accesses take different windows")
        return (*windows.popitem()[1], uses)  # type: ignore[return-value]

    def check(self, call: Call) -> None:
        require(
            self.ref in call.blocked and self.dim < len(call.operands[self.ref].ref_shape),
            "there is no such block",
        )
        operand, analysis = call.operands[self.ref], analyse(call)
        axis, (start, size, _) = array_axis(operand, self.dim), self._window(call)
        side, outer = operand.block_shape[axis], analysis.placements[self.ref].indices[axis]
        require(
            operand.is_tiled and not refs.in_main_memory(operand.memory_space),
            "the operand has no plain blocks",
        )
        require(size and operand.shape[axis] % side == side % size == 0, "windows would span two blocks")
        require(
            outer and 0 <= outer.min() <= outer.max() < operand.index_limit(axis), "data places the block"
        )
        is_written = analysis.is_written(self.ref)
        require(
            not call.is_aliased(self.ref) and (self.ref >= call.first_output or not is_written),
            "the kernel updates an input",
        )
        if start.known is None:
            is_whole = side == operand.shape[axis]
            require(
                size == 1 and is_whole and not is_written and not call.is_derived,
                "data places more than a row that is only read",
            )
        else:
            is_aligned = not compute("rem", start.known, start.known.of(size)).any()
            require(is_aligned and 0 <= start.known.min() <= start.known.max() < side, "windows may overlap")

    def rewrite(self, call: Call) -> Call:
        operand, body = call.operands[self.ref], inlined_body(call)
        axis, (start, size, uses) = array_axis(operand, self.dim), self._window(call)
        parts = operand.block_shape[axis] // size
        # An axis's own index is handed on as it is, so that the analysis sees which axis the block follows.
        known, ids = start.known, enumerate(grid_indices(call.grid))
        follows = next(
            (n for n, index in ids if known and index and (index * size).equals(known).all()), None
        )

        def index_map(*step: Any) -> tuple[Any, ...]:
            indices = list(operand.index_map(*step))
            inner = (
                lax.div(jnp.int32(start.compute(step)), np.int32(size)) if follows is None else step[follows]
            )
            indices[axis] = inner if operand.index_limit(axis) == 1 else indices[axis] * parts + inner
            return tuple(indices)

        def access(eqn: Equation, *args: Any) -> Any:
            if eqn not in uses:
                return NotImplemented
            old = refs.decode_access(eqn, args)
            first, *others = old.transforms
            index = pl.Slice(0, size) if isinstance(first.indices[self.dim], pl.Slice) else 0
            indices, shape = list(first.indices), list(first.shape)
            indices[self.dim], shape[self.dim] = index, size
            indexer = refs.Indexer(tuple(indices), tuple(shape), first.int_indexer_shape)
            return refs.bind_access(eqn, replace(old, transforms=(indexer, *others)))

        block = tuple(pl.Blocked(size) if dim == axis else each for dim, each in enumerate(operand.block))
        operands = list(call.operands)
        operands[self.ref] = operand.replace(block=block, index_map=index_map)
        rules = dict.fromkeys(("get", "swap", "addupdate"), access)
        return call.with_operands(operands, body=lambda *given: evaluate(body, given, rules))

    def describe(self, call: Call) -> str:
        return f"made the window of `{call.ref_names[self.ref]}` that a step uses its block"
