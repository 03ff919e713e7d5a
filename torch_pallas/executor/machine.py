"""Replay a jaxpr that uses refs and Pallas's primitives as a pure function of values."""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch_pallas._private import jaxprs, kernels, refs
from torch_pallas._private.types import Equation, Jaxpr
from torch_pallas.errors import KernelError, KernelWarning, UnsupportedError
from torch_pallas.executor.indices import Index
from torch_pallas.executor.memory.storage import Cell, Mode
from torch_pallas.ir import regions
from torch_pallas.ir.effects import written_by
from torch_pallas.ir.interpret import environment, hidden_kernel

# Keys of the hidden state that a kernel shares with the code around it.
STATUS, WATCH = "status", "watch"


@dataclass(frozen=True)
class Machine:
    """The interpreter's state. A ref is a `Cell`, and `rule(machine, eqn, *args)` may return `NotImplemented`."""

    rules: Mapping[str, Callable[..., Any]]
    mode: Mode
    ids: Sequence[Index] = ()
    sizes: Sequence[Index] = ()
    cores: Mapping[Any, Index] = field(default_factory=dict)  # this core's index on each axis of its mesh
    # State that no ref holds, such as the random generator's. Every loop and branch carries it.
    hidden: Mapping[str, Cell] = field(default_factory=dict)
    counts_semaphores: bool = False  # only a kernel that reads a semaphore can tell its value
    needed: Collection[Any] = ()  # the variables of the running jaxpr that are used
    to_be_written: Collection[Cell] = ()  # by this or a later equation of the running jaxpr

    def run(self, jaxpr: Jaxpr, args: Sequence[Any], *, inline: bool = False) -> list[Any]:
        """Evaluate `jaxpr`. It may change any cell if it is `inline`, that is, not the body of a branch or a loop."""
        inner = jaxprs.opened(jaxpr)
        env, read = environment(jaxpr, args)
        eqns, needed = inner.eqns, jaxprs.used_by(inner.eqns, inner.outvars)
        last_writes = {
            cell: n for n, eqn in enumerate(eqns) for cell in cells_among(map(env.get, written_by([eqn])))
        }
        last_writes |= dict.fromkeys(self.to_be_written if inline else (), len(eqns))
        for n, eqn in enumerate(eqns):
            machine = replace(
                self, needed=needed, to_be_written=[cell for cell, last in last_writes.items() if last >= n]
            )
            with jaxprs.as_equation(eqn):
                env.update(zip(eqn.outvars, machine.apply(eqn, [read(atom) for atom in eqn.invars])))
        return [read(atom) for atom in inner.outvars]

    def apply(self, eqn: Equation, args: list[Any]) -> list[Any]:
        rule = self.rules.get(eqn.primitive.name)
        try:
            result = NotImplemented if rule is None else rule(self, eqn, *args)
        except KernelError as error:
            error.location = error.location or jaxprs.location_of(eqn)
            raise
        if result is not NotImplemented:
            return list(result or ()) if eqn.primitive.multiple_results else [result]
        if regions.holds(eqn, {"pallas_call"}):
            raise hidden_kernel(eqn)
        if cells_among(args) or not kernels.has_plain_lowering(eqn):
            raise UnsupportedError(
                f"The `{eqn.primitive.name}` operation has no meaning outside its own target, so it cannot "
                "run on CPU tensors or as plain XLA.",
                location=jaxprs.location_of(eqn),
                remedy="Write this step with jax.numpy, or run the kernel on its target or in tp.simulate.",
            )
        return jaxprs.bind(eqn, *args)

    def leave_out(self, eqn: Equation, what: str) -> list[Any]:
        if not self.mode.differentiable:
            message = (
                f"{jaxprs.location_of(eqn)}: this {what} is left out, since the program cannot call the host."
            )
            warnings.warn(message, KernelWarning, stacklevel=1)
        return []


def cells_among(args: Iterable[Any]) -> list[Cell]:
    bases = (refs.split_view(arg)[0] for arg in args)
    return list(dict.fromkeys(base for base in bases if isinstance(base, Cell)))


def carrying(cells: Sequence[Cell], function: Callable[..., Any]) -> Callable[..., tuple[list[Any], Any]]:
    """Make `function`, which changes `cells`, pure: it takes their values first and returns them first."""

    def pure(values: Sequence[Any], *args: Any) -> tuple[list[Any], Any]:
        outside = values_of(cells)
        assign(cells, values)
        try:
            result = function(*args)
            return values_of(cells), result
        finally:
            assign(cells, outside)

    return pure


def values_of(cells: Iterable[Cell]) -> list[Any]:
    return [cell.value for cell in cells]


def assign(cells: Sequence[Cell], values: Sequence[Any]) -> None:
    for cell, value in zip(cells, values, strict=True):
        cell.value = value
