"""The processors that native kernels are compiled for."""

import functools
import os
import platform
from dataclasses import dataclass

import torch
from llvmlite import binding as llvm


@dataclass(frozen=True)
class Processor:
    triple: str  # these three are as LLVM spells them
    name: str
    features: str
    lanes: int  # of float32 in a vector register
    registers: int
    cores: int = 8

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_apple(self) -> bool:
        return "apple" in self.triple

    @property
    def fork(self) -> str:
        """The function of torch's OpenMP runtime that runs another on each thread."""
        return "__kmpc_fork_call" if self.is_apple else "GOMP_parallel"

    @property
    def width(self) -> int:
        """The elements that one turn of an element-wise loop takes. LLVM spreads them over several registers."""
        return max(2 * self.lanes, 16)


@functools.cache
def host() -> Processor | None:
    """Return this machine's processor, or None where there are no native kernels.

    We use no wider vectors than torch does, so `ATEN_CPU_CAPABILITY=avx2` applies to kernels too.
    """
    if platform.system() not in ("Linux", "Darwin"):
        return None
    triple, cores = llvm.get_process_triple(), os.cpu_count() or 1
    own = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    if platform.machine() in ("aarch64", "arm64"):
        return Processor(triple, *own, lanes=4, registers=32, cores=cores)
    return {
        "AVX512": Processor(triple, *own, lanes=16, registers=32, cores=cores),
        "AVX2": Processor(triple, "x86-64-v3", "", lanes=8, registers=16, cores=cores),
    }.get(torch.backends.cpu.get_cpu_capability())
