"""What every family of targets provides, and the records that it hands back."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from torch_pallas.ir.program import Program


@dataclass(frozen=True)
class Payload:
    """One kernel's code, as its compiler receives it.

    Attributes:
        kind: `"mosaic"`, `"triton"`, `"mosaic_gpu"` or `"llvm"`.
        name: the kernel's name.
        text: the code.
        options: for Triton, `num_warps`, `num_stages` and `grid`. For Mosaic, the rest of the custom call's
            configuration.
    """

    kind: Literal["mosaic", "triton", "mosaic_gpu", "llvm"]
    name: str
    render: Callable[[], str] = field(repr=False, compare=False)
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
    """The compiler's figures for a program. A size is None where the compiler does not give it.

    Attributes:
        kernels: each kernel's `name` and `on_chip_bytes`, on a GPU or CPU its `assembly`, and on a GPU its `binary`.
        temp_bytes: device memory beyond the arguments and results.
        argument_bytes: the size of the arguments.
        output_bytes: the size of the results.
        alias_bytes: the size of the results that reuse an argument's memory.
        code_bytes: the size of the code.
        text: the optimized HLO on a TPU, or the assembly on a GPU or CPU.
    """

    target: str
    kernels: tuple[KernelReport, ...] = ()
    temp_bytes: int | None = None
    argument_bytes: int | None = None
    output_bytes: int | None = None
    alias_bytes: int | None = None
    code_bytes: int | None = None
    text: str = field(default="", repr=False)

    @property
    def on_chip_bytes(self) -> int | None:
        """The VMEM or shared memory of the kernel that uses most.

        On a TPU this is libtpu's figure if the program has one kernel and libtpu gives it, and else the buffers' size.
        """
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
