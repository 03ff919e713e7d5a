"""Count the work of a Triton kernel from the payload that would run, for `costs.gpu` to time."""

import base64
import functools
import math

from torch_pallas.backends.gpu import compiler
from torch_pallas.backends.gpu.kernel import Kernel
from torch_pallas.backends.gpu.pricing.demands import Demands
from torch_pallas.backends.gpu.pricing.floors import Code, floors_of
from torch_pallas.backends.gpu.pricing.turns import Follower, Group, Memory
from torch_pallas.backends.gpu.ttir import passes
from torch_pallas.costs import gpu
from torch_pallas.costs.chips import chip_of
from torch_pallas.costs.registers import plain_bytes
from torch_pallas.costs.tables import Tables
from torch_pallas.errors import CompileError, MissingPackageError
from torch_pallas.targets import GpuTarget


@gpu.launch_of.register
def _launch_of(kernel: Kernel, target: GpuTarget, tables: Tables, compiles: bool) -> gpu.Launch:
    body = passes.pruned(kernel.code, checks=False)
    demands = Demands(body, kernel.num_warps * target.warp_size // 32, kernel.num_stages, chip_of(target))
    # A result starts with the contents of an operand, or with none.
    operands = dict(enumerate([*range(len(kernel.operands)), *kernel.starts]))
    memory = lambda argument: None if (operand := operands.get(argument)) is None else tables.values(operand)
    follower = Follower(
        body, memory, [math.prod(array.shape) for array in (*kernel.operands, *kernel.results)]
    )
    groups = follower.groups(kernel.programs)
    programs = [
        (
            gpu.Demand.total((demands.of_blocks[part], times) for part, times in group.entered.items()),
            group.count,
        )
        for group in groups
    ]
    names = [*tables.names, *[None] * len(operands)][: len(kernel.operands)] + [None] * len(kernel.results)
    arrays = [
        (name or array.name, plain_bytes(array.shape, array.dtype))
        for name, array in zip(names, (*kernel.operands, *kernel.results))
    ]
    machine_code, assumed = None, tuple(follower.assumed)
    if compiles and target.arch == 90:
        try:
            machine_code = _machine_code(kernel, target, groups, memory)
        except (CompileError, MissingPackageError) as error:
            assumed += (f"Its machine code was not read, so spills are guessed. {error.summary}",)
    return gpu.Launch(
        kernel.name,
        kernel.location,
        kernel.programs,
        demands.warps,
        programs,
        arrays,
        demands.words,
        min(demands.shared_bytes, target.shared_bytes) / target.shared_bytes,
        assumed,
        machine_code,
    )


def _machine_code(kernel: Kernel, target: GpuTarget, groups: list[Group], memory: Memory) -> gpu.MachineCode:
    reply = compiler.compiled(kernel, target)
    code, shape = _code_of(reply["binary"]), (kernel.programs, kernel.num_warps, reply["shared_bytes"])
    return gpu.MachineCode(floors_of(code, groups, *shape, memory, chip_of(target)), code.stack)


@functools.lru_cache(maxsize=8)
def _code_of(binary: str) -> Code:
    return Code(base64.b64decode(binary))
