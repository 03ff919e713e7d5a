"""A kernel in SSA form, with its operands and the order in which it visits the grid."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from torch_pallas.autograd.body.builder import Builder
from torch_pallas.autograd.body.nodes import Block, Op, Ref, SsaValue, constant, walk
from torch_pallas.autograd.body.simplify import simplify
from torch_pallas.autograd.body.to_jaxpr import Env, allocation, run
from torch_pallas.autograd.derived.forms import Form
from torch_pallas.ir.emit import emit
from torch_pallas.ir.grid.per_step import ALWAYS, PerStep, static_indices
from torch_pallas.ir.record import DERIVED, Call, Operand, signature_with, without_input_fusion
from torch_pallas.layouts.tpu.pipeline.dimension_semantics import parallel_axes

Ports = Mapping[Ref, Operand]


@dataclass(frozen=True)
class Route:
    """An order in which to visit the steps of a grid."""

    grid: tuple[int, ...]
    axes: tuple[int, ...]  # outermost first; an axis that is left out stays at its first step
    flipped: Collection[int] = ()  # these count down

    def first(self, axis: int) -> int:
        return self.grid[axis] - 1 if axis in self.flipped else 0

    def last(self, axis: int) -> int:
        return self.grid[axis] - 1 - self.first(axis)

    def ids(self, counters: Sequence[Any]) -> list[Any]:
        """Return the user's grid indices, given the `program_id`s of a kernel that runs in this order."""
        ids: list[Any] = [np.int32(self.first(axis)) for axis in range(len(self.grid))]
        for axis, counter in zip(self.axes, counters):
            ids[axis] = ids[axis] - counter if axis in self.flipped else counter
        return ids

    def in_order(self, values: np.ndarray) -> np.ndarray:
        """Flatten an array with one dimension for each axis of the grid into the order of the steps."""
        return np.flip(values, tuple(self.flipped)).transpose(self.axes).reshape(-1)

    def stays(self, axes: Collection[int]) -> bool:
        """Whether steps with the same indices along `axes` are consecutive, so that such a block stays resident."""
        moving = [axis in axes for axis in self.axes if self.grid[axis] > 1]
        return moving == sorted(moving, reverse=True)

    def ends(self, axes: Collection[int]) -> tuple[PerStep, PerStep]:
        """Return the steps that are the first along all of `axes`, and those that are the last."""
        first, last, ids = ALWAYS, ALWAYS, static_indices(self.grid)
        for axis in axes:
            first, last = first & ids[axis].equals(self.first(axis)), last & ids[axis].equals(self.last(axis))
        return first, last

    def at_end(
        self, b: Builder, ids: Sequence[SsaValue], fixed: Collection[int], last: bool
    ) -> SsaValue | None:
        """Return whether a step is the first (or last) with its indices along `fixed`. None if every step is."""
        others = [axis for axis, size in enumerate(self.grid) if size > 1 and axis not in fixed]
        ends = list(map(self.last if last else self.first, others))
        test = lambda *indices: functools.reduce(operator.and_, map(operator.eq, indices, ends))

        return b.value(test, *(ids[axis] for axis in others)) if others else None


@dataclass(frozen=True)
class Kernel:
    """Index maps and `ids` use the user's grid indices, whatever order `route` runs them in."""

    call: Call  # the user's
    form: Form
    name: str
    route: Route
    ids: Sequence[SsaValue]
    ops: Sequence[Op]
    prefetch: Ports
    inputs: Ports
    outputs: Ports = field(default_factory=dict)
    scratch: Sequence[Ref] = ()
    aliases: Mapping[Ref, Ref] = field(default_factory=dict)  # from an output to the input that it starts as
    parallel: Collection[int] = ()  # the axes that may be split across cores
    names: Mapping[Ref, str] = field(default_factory=dict)  # of the user's refs
    is_reordered: bool = False  # whether its steps share only gradient accumulators

    def replace(self, **changes: Any) -> "Kernel":
        return dataclasses.replace(self, **changes)

    @property
    def declared_parallel(self) -> set[int]:
        """The axes that the user marked "parallel" in `dimension_semantics`."""
        return {axis for axis in parallel_axes(self.call) if self.route.grid[axis] > 1}

    def simplified(self) -> "Kernel":
        """Remove the operations, inputs and scratch that no output needs."""
        still = [
            axis for axis, size in enumerate(self.route.grid) if size == 1 or axis not in self.route.axes
        ]
        names = {self.ids[axis]: constant(self.route.first(axis)) for axis in still}
        ops = simplify(self.ops, self.outputs, names=names)
        used = {*(op.ref for op in walk(ops)), *self.aliases.values()}
        inputs = {ref: operand for ref, operand in self.inputs.items() if ref in used}
        return self.replace(ops=ops, inputs=inputs, scratch=[ref for ref in self.scratch if ref in used])

    def __call__(self, arrays: Mapping[Ref, Any]) -> dict[Ref, Any]:
        """Run as a `pallas_call` on the arrays of the inputs, and return those of the outputs."""
        args = [jnp.asarray(arrays[ref]) for ref in (*self.prefetch, *self.inputs)]
        with jax.named_scope(DERIVED):
            return dict(zip(self.outputs, emit(self.record, args)))

    @functools.cached_property
    def record(self) -> Call:
        route, given, made = self.route, [*self.prefetch, *self.inputs], list(self.outputs)
        rank, params = len(route.axes), self.call.compiler_params

        def routed(index_map: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *args: index_map(*route.ids(args[:rank]), *args[rank:])

        def body(*refs: Any) -> None:
            ids = route.ids([pl.program_id(axis) for axis in range(rank)])
            run(
                Block((), list(self.ops)),
                Env([*zip(self.ids, ids), *zip([*given, *made, *self.scratch], refs)]),
            )

        names = [
            operand.name for ports in (self.prefetch, self.inputs, self.outputs) for operand in ports.values()
        ]
        body.__signature__ = signature_with(  # type: ignore[attr-defined]
            [*names, *(self.names.get(ref, "scratch") for ref in self.scratch)]
        )  # type: ignore[attr-defined]
        if getattr(params, "dimension_semantics", None) is not None:
            asked = params.dimension_semantics
            if self.is_reordered and self.declared_parallel:
                asked = ["parallel"] * len(asked)  # a reduction axis of the forward may be parallel here
            semantics = tuple(asked[axis] if axis in self.parallel else "arbitrary" for axis in route.axes)
            params = params.replace(dimension_semantics=semantics)
        return Call(
            name=self.name,
            location=self.call.location,
            grid=tuple(route.grid[axis] for axis in route.axes),
            prefetch=tuple(self.prefetch.values()),
            inputs=tuple(o.replace(index_map=routed(o.index_map)) for o in self.inputs.values()),
            outputs=tuple(o.replace(index_map=routed(o.index_map)) for o in self.outputs.values()),
            scratch=tuple(map(allocation, self.scratch)),
            body=body,
            aliases=tuple((given.index(source), made.index(out)) for out, source in self.aliases.items()),
            compiler_params=without_input_fusion(params),
            options={key: value for key, value in self.call.options.items() if key == "backend"},
        )
