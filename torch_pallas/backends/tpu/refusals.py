"""Turn what Pallas's lowering and the judges say into errors that name the operation and the user's line."""

import re
from collections.abc import Mapping
from typing import Any

from torch_pallas._private import jaxprs, mosaic
from torch_pallas.backends.remedies import MORE_TIME, SMALLER_BLOCKS
from torch_pallas.errors import CompileError, Location, UnsupportedError
from torch_pallas.ir.program import Program
from torch_pallas.ir.record import describe
from torch_pallas.targets import TpuTarget

_FALLBACK = "Write it another way, or use tp.kernel(fallback=True) to run this call as plain XLA."
_PREAMBLE = re.compile(
    r"^(?:[A-Z_]+: )?(?:Mosaic failed to compile TPU kernel(?: with MLIR module .*? HLO name \S+)?: )?"
    r"(?:E\d+: \w+:\s)?"
)
_NAMES = {"get": "load", "swap": "store", "masked_load": "load", "masked_swap": "store", "dma_start": "copy"}


class OutOfVmemError(CompileError):
    """The compiler needed more VMEM than the kernel's limit."""


def from_lowering(error: Exception, program: Program, target: TpuTarget) -> UnsupportedError:
    equations = mosaic.equations_that_failed(error)
    reason = re.split(r"\.? Please file an issue|\nAdditional diagnostics", str(error).strip())[0]
    if not equations:
        summary, location, details = "Pallas cannot lower it", program.kernel_location, []
    else:
        eqn, lines = equations[-1], map(jaxprs.location_of, reversed(equations))
        name, location = eqn.primitive.name, next(filter(None, lines), program.kernel_location)
        summary = f"Pallas cannot lower its `{_NAMES.get(name, name)}` operation"
        arrays = [describe(atom.aval) for atom in eqn.invars if hasattr(atom.aval, "dtype")]
        details = [f"operands: {', '.join(arrays)}"] if arrays else []
    return UnsupportedError(
        f"{program.name} cannot run on {target}: {summary}.",
        location=location,
        details=[*details, *(reason or f"{type(error).__name__} in its lowering rule").splitlines()[:8]],
        remedy=_FALLBACK,
    )


def from_judge(judge: str, reply: Mapping[str, Any], program: Program, target: TpuTarget) -> CompileError:
    """`reply` is the worker's, from libtpu or from the layout passes, which word their refusals alike."""
    message = reply["error"]
    start, location = f"{program.name} cannot run on {target}", program.kernel_location
    reason = _PREAMBLE.sub("", message.strip(), count=1).split("\n\n")[0]
    details = [line[:300] for line in reason.splitlines() if not line.startswith("See https:")][:6]
    if "outcome" in reply:
        return CompileError(
            f"{program.name} could not be compiled for {target}: {judge} {reply['outcome']}.",
            location=location,
            details=details,
            remedy=MORE_TIME if reply.get("is_late") else _FALLBACK,
        )
    memory = re.search(r"memory space (vmem|smem)|would exceed memory.*space=(vmem|smem)", message)
    if memory:
        space = (memory[1] or memory[2]).upper()
        sizes = re.search(
            r"(?:Scoped allocation with size|Used) .*? by \S+|Allocation \(size.*?\).*?\)", message
        )
        return (OutOfVmemError if space == "VMEM" else CompileError)(
            f"{start}: {judge} ran out of {space}.",
            location=location,
            details=[sizes[0]] if sizes else details,
            remedy=SMALLER_BLOCKS if space == "VMEM" else "Pass fewer scalars, or pass them in blocks.",
        )
    where = re.search(r"at location: (loc\(.*)", message)
    if where is None:
        return CompileError(
            f"{start}: {judge} refused it.", location=location, details=details, remedy=_FALLBACK
        )
    lines = (Location(file, int(line)) for file, line in re.findall(r'"([^"]+)":(\d+):\d+', where[1]))
    primitive = re.match(r'loc\("(?:[^"]*/)?([^"/:\[]+)', where[1])
    operation = f"its `{_NAMES.get(primitive[1], primitive[1])}` operation" if primitive else "an operation"
    involved = re.search(r'MLIR operation involved:\s+(?:%\S+ = )?"([\w.]+)"(?:.*? : (\(.*))?', message)
    return CompileError(
        f"{start}: {judge} refused {operation}.",
        location=next((line for line in lines if jaxprs.is_user_file(line.file)), location),
        details=details + ([f"in {involved[1]} {(involved[2] or '')[:200]}".rstrip()] if involved else []),
        remedy=_FALLBACK,
    )
