"""Lowering as a list of named passes over a call's record.

`TORCH_PALLAS_VERIFY=1` checks the record after each pass that changes it, and `TORCH_PALLAS_DUMP=folder` writes it
there.
"""

import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp

from torch_pallas._private import jaxprs
from torch_pallas._private.types import Array
from torch_pallas.errors import KernelError, UnsupportedError
from torch_pallas.ir.emit import apply
from torch_pallas.ir.record import Call, describe

C = TypeVar("C")  # what a target's passes need to know
_MOST_ROUNDS = 8
_DUMPS = itertools.count(1)


@dataclass(frozen=True)
class Pass(Generic[C]):
    name: str
    run: Callable[[Call, C], Call]  # returns the very same call where it has nothing to do


class InvalidRecord(KernelError):
    """A pass left a record that is not well formed, which is a bug in the pass."""


def run_passes(passes: Sequence[Pass[C]], call: Call, context: C) -> Call:
    for each in passes:
        before, call = call, each.run(call, context)
        if call is not before:
            if os.environ.get("TORCH_PALLAS_VERIFY") == "1":
                verify(each.name, call)
            if folder := os.environ.get("TORCH_PALLAS_DUMP"):
                _dump(Path(folder).expanduser(), each.name, call)
    return call


def until_stable(name: str, passes: Sequence[Pass[C]]) -> Pass[C]:
    """Repeat `passes` until the last one, which may create work for the others, leaves the call unchanged."""

    def run(call: Call, context: C) -> Call:
        for _ in range(_MOST_ROUNDS):
            before = run_passes(passes[:-1], call, context)
            call = run_passes(passes[-1:], before, context)
            if call is before:
                return call
        raise UnsupportedError(
            f"The repairs of {call.name} do not settle: `{passes[-1].name}` still changes it after {_MOST_ROUNDS} "
            "rounds.",
            location=call.location,
            details=[str(rewrite) for rewrite in call.rewrites[-3:]],
            remedy="Write those lines another way, or use tp.kernel(fallback=True) to run this call as plain XLA.",
        )

    return Pass(name, run)


def verify(name: str, after: Call) -> None:
    """Raise unless `after` is well formed, and takes and gives the arrays that the user's call did."""
    faults = [
        f"`{operand.name}` has a block of rank {len(operand.block)} in {describe(operand)}"
        for operand in after.operands
        if len(operand.block) != len(operand.shape)
    ]
    faults += [
        f"{describe(after.operands[source])} is aliased to {describe(after.outputs[result])}"
        for source, result in after.aliases
        if describe(after.operands[source]) != describe(after.outputs[result])
    ]
    semantics = getattr(after.compiler_params, "dimension_semantics", None)
    if semantics is not None and len(semantics) != len(after.grid):
        faults.append(f"the grid {after.grid} has the semantics {semantics}")
    if not faults:
        faults += jaxprs.faults_of(after.jaxpr)
        faults += _misfits(after)
    if faults:
        raise InvalidRecord(f"The pass `{name}` broke {after.name}.", location=after.location, details=faults)


def _misfits(call: Call) -> list[str]:
    """Trace `before` and `after` on the user's arguments, and return where their types differ from the kernel's."""
    if call.interface is None:
        return []
    (arguments, results), faults = call.interface, []
    types = lambda arrays: [describe(array) for array in arrays]

    def kernel(call: Call, args: Sequence[Array]) -> list[Array]:
        if types(args[call.dynamic_sizes :]) != (taken := types(call.operands[: call.first_output])):
            faults.append(f"it takes {taken} and is given {types(args[call.dynamic_sizes :])}")
        return [jnp.zeros(output.shape, output.dtype) for output in call.outputs]

    given = types(jax.eval_shape(lambda *args: apply(call, args, kernel), *arguments))
    return faults if given == types(results) else [*faults, f"it gives {given} in place of {types(results)}"]


def _dump(folder: Path, name: str, call: Call) -> None:
    rows = [
        f"{call.name} after {name}",
        f"grid {call.grid}, aliases {dict(call.aliases)}, {call.compiler_params}",
    ]
    for ref, operand in enumerate(call.operands):
        index_map = " ".join(str(call.index_map_jaxpr(ref)).split()) if ref in call.blocked else "prefetched"
        rows.append(f"{operand.name}  {describe(operand)}  block {operand.block_shape}  {index_map}")
    rows += [*map(str, call.rewrites), str(call.jaxpr), ""]
    folder.mkdir(parents=True, exist_ok=True)
    label = "".join(letter if letter.isalnum() else "_" for letter in f"{call.name} {name}")
    (folder / f"{os.getpid()}_{next(_DUMPS):03}_{label}.txt").write_text("\n".join(rows))
