"""What every family of targets provides, and the records that it hands back."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from torch_pallas.ir.program import Program


@dataclass(frozen=True)
class Payload:
    """One kernel, as its compiler is handed it."""

    kind: Literal["mosaic", "triton", "mosaic_gpu", "llvm"]
    name: str
    render: Callable[[], str] = field(repr=False, compare=False)
    # What a compiler or a launcher needs beside the text: for Triton, num_warps, num_stages and grid.
    options: Mapping[str, Any] = field(default_factory=dict, compare=False)
    serialized: str = field(default="", repr=False, compare=False)  # Mosaic's bytecode in base 64, with lines

    @functools.cached_property
    def text(self) -> str:
        return self.render()


@dataclass(frozen=True)
class Module:
    """A repaired program, lowered."""

    program: Program
    stablehlo: str
    payloads: tuple[Payload, ...]
    lowered: Any = None  # the jax.stages.Lowered


@dataclass(frozen=True)
class KernelReport:
    """What the compiler made of one payload."""

    name: str
    on_chip_bytes: int | None = None  # VMEM on a TPU, shared memory on a GPU, one thread's workspace on a CPU
    assembly: str | None = field(default=None, repr=False)  # PTX, AMDGCN or a CPU's
    binary: bytes | None = field(default=None, repr=False)  # a cubin or an hsaco


@dataclass(frozen=True)
class Report:
    """What the real compiler made of a program. A size is None where the compiler does not give it."""

    target: str
    kernels: tuple[KernelReport, ...] = ()
    temp_bytes: int | None = None  # device memory beyond the arguments and results
    argument_bytes: int | None = None
    output_bytes: int | None = None
    alias_bytes: int | None = None  # of results that reuse an argument's memory
    code_bytes: int | None = None
    text: str = field(default="", repr=False)  # the optimized HLO, or the GPU assembly

    @property
    def on_chip_bytes(self) -> int | None:
        """The most that any one kernel uses."""
        return max((k.on_chip_bytes for k in self.kernels if k.on_chip_bytes is not None), default=None)


class Family(Protocol):
    """The functions of `backends.cpu`, `backends.tpu` and `backends.gpu`."""

    def tracing(self, target: Any) -> AbstractContextManager[Any]:
        """The context in which the user's function is traced for `target`, and all below is called."""

    def unavailable(self, target: Any) -> str | None:
        """Say why `target` cannot be compiled for on this machine, and the remedy. None if it can."""

    def repair(self, program: Program, target: Any, *, fallback: bool = False) -> Program:
        """Return a program with the same results that `target` accepts, or raise `UnsupportedError`."""

    def lower(self, repaired: Program, target: Any) -> Module: ...

    def compile(self, module: Module, target: Any) -> Report:
        """Run the real compiler with no device, or raise `CompileError`."""

    def simulate(self, repaired: Program, target: Any) -> Callable[..., Sequence[Any]]:
        """Return a function that runs `repaired` on JAX's CPU arrays as `target` would."""
