"""Try one call on its own, to learn what only lowering or the real compiler can tell."""

import warnings

import jax
import numpy as np

from torch_pallas._private import jaxprs
from torch_pallas.backends.remedies import MORE_TIME
from torch_pallas.backends.tpu import compiler, layout_passes
from torch_pallas.backends.tpu.lowering import lower
from torch_pallas.backends.tpu.refusals import OutOfVmemError
from torch_pallas.errors import CompileError, CompilerStoppedError, KernelWarning, UnsupportedError
from torch_pallas.ir.effects import talks_to_others
from torch_pallas.ir.emit import emit
from torch_pallas.ir.program import Program
from torch_pallas.ir.record import Call
from torch_pallas.targets import TpuTarget


def _alone(call: Call, name: str) -> Program | None:
    """Return a program of just the kernel, or None if it talks to other devices."""
    names = jaxprs.primitives_in(call.jaxpr)
    if talks_to_others(call) or names & {"axis_index", "get_barrier_semaphore"}:
        return None
    bare = call.replace(before=None, after=None, original=None)
    avals = [jax.ShapeDtypeStruct((), np.int32)] * call.dynamic_sizes
    avals += [operand.array for operand in (*call.prefetch, *call.inputs)]
    return Program.trace(lambda *args: emit(bare, args), avals, name).replace(location=call.location)


def check(call: Call, name: str, target: TpuTarget) -> bool:
    """Raise `UnsupportedError` if lowering refuses the call, or if libtpu or the layout passes do.

    Return False if that judge gave no answer. The caller then goes on as if it had accepted, so that a host
    whose judge was killed or late builds the same program as its peers.
    """
    program = _alone(call, name)
    if program is None:
        return True
    module = lower(program, target)
    try:
        if compiler.unavailable(target) is None:
            return compiler.starts(target) and compiler.compile(module, target) is not None
        if layout_passes.unavailable(target) is None:
            layout_passes.check(module, target)
    except (CompilerStoppedError, CompileError) as error:
        if isinstance(error, CompileError) and error.remedy != MORE_TIME:
            raise
        warnings.warn(
            f"{error.summary} {name} is used without a trial compilation.", KernelWarning, stacklevel=1
        )
        return False
    return True


def lowers(call: Call, name: str, target: TpuTarget) -> bool:
    """Whether Pallas lowers the call. False if it cannot be tried alone."""
    program = _alone(call, name)
    try:
        return program is not None and lower(program, target) is not None
    except UnsupportedError:
        return False


def overflows(call: Call, name: str, target: TpuTarget) -> bool | None:
    """Whether libtpu runs out of VMEM for the call. None if that cannot be found out."""
    if compiler.unavailable(target) is not None or _alone(call, name) is None:
        return None
    try:
        check(call, name, target)
    except UnsupportedError as error:
        return isinstance(error, OutOfVmemError) or None
    return False
