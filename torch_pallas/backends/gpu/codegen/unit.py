"""What every rule shares while one kernel is translated."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from torch_pallas._private import debugging, jaxprs
from torch_pallas._private.types import Jaxpr
from torch_pallas.backends.gpu.resources import Room
from torch_pallas.backends.gpu.ttir import ops
from torch_pallas.backends.gpu.ttir.ops import Value
from torch_pallas.errors import UnsupportedError
from torch_pallas.ir.analyses.places import places_of
from torch_pallas.ir.effects import written_by
from torch_pallas.ir.record import Call
from torch_pallas.targets import GpuTarget

Emitter = Callable[..., Any]  # of an equation and its operands


@dataclass
class Unit:
    call: Call  # which collects the notes
    target: GpuTarget
    room: Room
    programs: int  # how many are launched
    written_for_triton: bool
    run: Callable[[Jaxpr, Sequence[Any]], list[Any]]
    ids: list[Value] = field(default_factory=list)  # the index along each grid axis
    sizes: list[Value] = field(default_factory=list)  # of the grid
    # Global memory that the kernel keeps for itself: for each dtype, a pointer and its number of elements.
    workspaces: dict[np.dtype, tuple[Value, int]] = field(default_factory=dict)
    first_workspace: int = 0  # its position among the arguments
    used: set[Any] = field(default_factory=set)  # the variables that something reads
    needs_padding: set[int] = field(default_factory=set)  # refs that may keep state past their array's end
    _noted: set[str] = field(default_factory=set)

    @functools.cached_property
    def updates_at_data(self) -> set[int]:
        """The ids of the accesses to written refs whose place is not known before the kernel runs."""
        if debugging.OUT_OF_BOUNDS.value == "raise":
            return set()
        written = written_by(self.call.jaxpr.eqns)
        return {
            id(place.eqn)
            for place in places_of(self.call)
            if place.origin in written or self.call.is_derived  # which reads where its forward stored
            if any(place.facts[index] is None for index in jax.tree.leaves(place.end.transforms))
        }

    def note(self, what: str, why: str, **more: Any) -> None:
        """List a repair at the current line, the first time that it is made."""
        if what not in self._noted:
            self._noted.add(what)
            self.call = self.call.noting(what, why, ops.location(), **more)

    def refusal(self, why: str, remedy: str | None = None) -> UnsupportedError:
        return UnsupportedError(
            f"{self.call.name} cannot run on {self.target}: {why}.",
            location=ops.location() or self.call.location,
            remedy=remedy or "Write it another way, or pass fallback=True to run this call as plain JAX.",
        )

    def apply(self, function: Callable[..., Any], *arrays: Any) -> list[Any]:
        """Translate what a JAX function computes from `arrays`."""
        avals = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
        with jaxprs.x64(jaxprs.x64_enabled() or any(aval.dtype.itemsize == 8 for aval in avals)):
            traced = jaxprs.trace(lambda *args: jax.tree.leaves(function(*args)), avals)
        return self.run(traced, arrays)


_UNIT: contextvars.ContextVar[Unit] = contextvars.ContextVar("gpu_unit")


def unit() -> Unit:
    return _UNIT.get()


@contextlib.contextmanager
def translating(current: Unit) -> Iterator[None]:
    token = _UNIT.set(current)
    try:
        yield
    finally:
        _UNIT.reset(token)
