"""The chips that kernels can be lowered for."""

import os
import re
from dataclasses import dataclass, replace
from typing import Literal

from torch_pallas.errors import KernelError

KIB, MIB = 2**10, 2**20


@dataclass(frozen=True)
class Target:
    """A chip. Families add what they need to know in a subclass."""

    name: str
    family: Literal["cpu", "tpu", "gpu"]

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class TpuTarget(Target):
    generation: int
    device_kind: str  # as PJRT reports it
    cores: int  # TensorCores behind one device
    topology: str  # the slice that the offline compiler is asked for
    vmem_bytes: int  # of one core
    default_vmem_limit: int  # what a kernel may use unless it sets vmem_limit_bytes

    @property
    def vmem_limit(self) -> int:
        """The default limit, as libtpu's flag may have changed it for every kernel."""
        flags = re.findall(
            r"--xla_tpu_scoped_vmem_limit_kib[= ]\s*(\d+)", os.environ.get("LIBTPU_INIT_ARGS", "")
        )
        return min(int(flags[-1]) * KIB, self.vmem_bytes) if flags else self.default_vmem_limit

    @property
    def smem_bytes(self) -> int:
        """What a kernel may use. The runtime keeps a little: a table of exactly 1 MiB was 136 bytes too large."""
        return MIB - 4 * KIB if self.generation >= 4 else 15 * KIB


@dataclass(frozen=True)
class GpuTarget(Target):
    platform: Literal["cuda", "rocm"]
    arch: int | str  # as Triton names it
    warp_size: int
    shared_bytes: int  # that one program may use

    @property
    def compute_capability(self) -> str:
        return "{}.{}".format(*divmod(self.arch, 10)) if isinstance(self.arch, int) else self.arch

    @property
    def device_kind(self) -> str:
        """A card of this architecture, as PJRT would name it."""
        return _CARDS.get(self.name, f"{'NVIDIA' if self.platform == 'cuda' else 'AMD'} {self.name}")

    @property
    def multiprocessors(self) -> int | None:
        """Of a common card of this architecture."""
        return _MULTIPROCESSORS.get(self.name)


_MULTIPROCESSORS = {"sm80": 108, "sm90": 132, "sm100": 148, "gfx942": 304}
_MULTIPROCESSORS |= {"sm75": 40, "sm86": 72, "sm89": 58, "sm120": 170, "gfx90a": 110}
_CARDS = {
    "sm80": "NVIDIA A100-SXM4-80GB",
    "sm90": "NVIDIA H100 80GB HBM3",
    "sm100": "NVIDIA B200",
    "gfx942": "AMD Instinct MI300X",
}


TARGETS: dict[str, Target] = {
    target.name: target
    for target in (
        Target("cpu", "cpu"),
        TpuTarget("v3", "tpu", 3, "TPU v3", 1, "v3:2x2", 16 * MIB, 16 * MIB),
        TpuTarget("v4", "tpu", 4, "TPU v4", 2, "v4:2x2x1", 16 * MIB, 16 * MIB),
        TpuTarget("v5e", "tpu", 5, "TPU v5 lite", 1, "v5e:2x2", 128 * MIB, 16 * MIB),
        TpuTarget("v5p", "tpu", 5, "TPU v5", 2, "v5p:2x2x1", 64 * MIB, 16 * MIB),
        TpuTarget("v6e", "tpu", 6, "TPU v6 lite", 1, "v6e:2x2", 128 * MIB, 32 * MIB),
        TpuTarget("v7x", "tpu", 7, "TPU7x", 1, "tpu7x:2x2x1", 64 * MIB, 32 * MIB),
        GpuTarget("sm80", "gpu", "cuda", 80, 32, 163 * KIB),
        GpuTarget("sm90", "gpu", "cuda", 90, 32, 227 * KIB),
        GpuTarget("sm100", "gpu", "cuda", 100, 32, 227 * KIB),
        GpuTarget("gfx942", "gpu", "rocm", "gfx942", 64, 64 * KIB),
    )
}
CPU = TARGETS["cpu"]
# Chips and common cards that can be named, but are in no group of targets.
OTHER_TARGETS: dict[str, Target] = {
    target.name: target
    for target in (
        TpuTarget("v7", "tpu", 7, "TPU7", 1, "tpu7:2x2x1", 64 * MIB, 32 * MIB),
        TpuTarget("v8i", "tpu", 8, "TPU8i", 1, "tpu8i:2x2x1", 192 * MIB, 32 * MIB),
        TpuTarget("v8t", "tpu", 8, "TPU8t", 1, "tpu8t:2x2x1", 128 * MIB, 32 * MIB),
        GpuTarget("sm75", "gpu", "cuda", 75, 32, 64 * KIB),
        GpuTarget("sm86", "gpu", "cuda", 86, 32, 99 * KIB),
        GpuTarget("sm89", "gpu", "cuda", 89, 32, 99 * KIB),
        GpuTarget("sm120", "gpu", "cuda", 120, 32, 99 * KIB),
        GpuTarget("gfx90a", "gpu", "rocm", "gfx90a", 64, 64 * KIB),
    )
}


def find_target(name: str | Target) -> Target:
    """Return the target called `name`. A TPU's name may end in a slice, as in `"v5e:16x16"`."""
    if isinstance(name, Target):
        return name
    chip, _, sides = str(name).lower().partition(":")
    target = TARGETS.get(chip) or OTHER_TARGETS.get(chip)
    if target is not None and not sides:
        return target
    if isinstance(target, TpuTarget) and re.fullmatch(r"[1-9]\d*(x[1-9]\d*){1,2}", sides):
        return replace(target, topology=f"{target.topology.partition(':')[0]}:{sides}")
    raise KernelError(
        f"There is no target called {name!r}.",
        remedy=f"Use one of {', '.join([*TARGETS, *OTHER_TARGETS])}, or a TPU slice such as v5e:16x16.",
    )


def tpu_of_kind(device_kind: str) -> TpuTarget:
    """Return the target for a chip that PJRT calls `device_kind`."""
    for target in (TARGETS | OTHER_TARGETS).values():
        if isinstance(target, TpuTarget) and device_kind in (target.device_kind, f"TPU {target.name}"):
            return target
    raise KernelError(
        f"This machine's chip, {device_kind}, is not one that kernels can be lowered for.",
        remedy=f"The targets are {', '.join(TARGETS)}.",
    )
