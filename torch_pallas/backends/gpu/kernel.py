"""A Triton kernel, and its launch in a lowered program."""

import functools
from dataclasses import dataclass, field
from typing import Any

from jax.interpreters import mlir

from torch_pallas._private import gpu
from torch_pallas.backends.gpu.ttir import passes, text, unrolled
from torch_pallas.backends.gpu.ttir.ops import Block
from torch_pallas.backends.host.launches import LAUNCH, Argument
from torch_pallas.errors import Location
from torch_pallas.ir.record import Call


@dataclass(frozen=True, eq=False)
class Kernel:
    """It takes a pointer for each operand and then one for each result, and writes only to the results."""

    name: str
    location: Location | None
    operands: tuple[Argument, ...] = field(repr=False)
    results: tuple[Argument, ...] = field(repr=False)
    starts: tuple[int | None, ...]  # for each result, the operand whose contents it starts with
    programs: int  # along the x axis of the launch grid
    num_warps: int
    num_stages: int
    body: Block = field(repr=False)
    call: Call = field(repr=False)  # as it was scheduled, for the estimate

    @functools.cached_property
    def code(self) -> Block:
        """What is compiled and simulated. Only a simulation keeps its checks."""
        return unrolled.with_accesses_shielded(passes.pruned(self.body, checks=True))

    @functools.cached_property
    def text(self) -> str:
        return text.module_text(self.name, passes.pruned(self.code, checks=False))


def _lower(context: Any, *operands: Any, kernel: Kernel) -> Any:
    aliases = {start: result for result, start in enumerate(kernel.starts) if start is not None}
    sizes = {"grid_x": kernel.programs, "grid_y": 1, "grid_z": 1}
    options = {"num_warps": kernel.num_warps, "num_stages": kernel.num_stages}
    return gpu.triton_custom_call(context, operands, aliases, kernel.name, kernel.text, **sizes, **options)


mlir.register_lowering(LAUNCH, _lower)
