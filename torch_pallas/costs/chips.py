"""How fast each chip is. docs/estimates.md says which of these figures are published, fitted or assumed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from torch_pallas.errors import UnsupportedError
from torch_pallas.targets import MIB, Target

# The parts of a core that work side by side.
Unit = Literal["matrix", "alu", "transcendental", "cross_lane", "load", "store", "scalar"]
Product = Literal["int4", "int8", "fp8", "bf16", "f32", "f32_high", "f32_highest"]


# For `together`: of the units within a kernel's body, and of a fusion's arithmetic with its copies.
UNIT_OVERLAP, FUSION_OVERLAP = 7, 4


def together(times: Iterable[float], overlap: float) -> float:
    """The time of work that runs side by side. An `overlap` of 1 gives the sum, and a large one the longest."""
    longest = max(times := list(times), default=0)
    return longest and longest * float(sum((time / longest) ** overlap for time in times) ** (1 / overlap))


@dataclass(frozen=True)
class Fit:
    """What measured times have shown of a chip, or of the one that is most like it."""

    matrix: float  # the share of their peak that the matrix units sustain
    hbm: float  # and that HBM does
    vector: float = 1.0  # the same for the other units
    xla_matrix: float = 1.0  # the speed of a product in XLA's code, over that of the same one in a kernel
    xla_ragged: float = 1.0  # the speed of XLA's `ragged_dot`, over that of its other products
    start: float = 1e-6  # seconds for each fusion, and for each launch on a GPU


@dataclass(frozen=True)
class Chip:
    """One device as PJRT or CUDA shows it. Rates are of all its cores together."""

    model: str
    cores: int  # TensorCores, or streaming multiprocessors
    hertz: float
    matrix_flops: float  # the peak, in bfloat16
    passes: Mapping[Product, float]  # the time of a matrix product, over that of one in bfloat16
    matrix_side: int  # a product's operands are padded to this
    hbm_peak: float  # bytes in a second
    hbm_bytes: float
    latency: float  # seconds from asking HBM for a block to its first byte
    cycles: Mapping[Unit, float]  # that a unit takes for one register, at its peak
    delays: Mapping[Unit, float]  # cycles until a unit's first result, which only other work can hide
    fit: Fit
    cache_bytes: int = 0  # a GPU's L2
    has_warp_groups: bool = (
        False  # whether tensor cores reach their peak only when four warps share a product
    )
    has_tensor_memory: bool = False  # for the sums of products, in place of registers

    @property
    def is_gpu(self) -> bool:
        return self.cache_bytes > 0

    @property
    def hbm_bandwidth(self) -> float:
        return self.fit.hbm * self.hbm_peak

    @property
    def sustained_flops(self) -> float:
        return self.fit.matrix * self.matrix_flops


# Fitted to two published times of a v5e, and taken to hold for every TPU.
_TPU_LATENCY = 478e-9
_GPU_LATENCY = 190e-9  # fitted, and about that of the L2
_TPU_PASSES: dict[Product, float] = {"bf16": 1, "f32": 1, "f32_high": 3, "f32_highest": 6}
_V5_PASSES: dict[Product, float] = {**_TPU_PASSES, "int8": 1 / 2, "int4": 1 / 4}
_V7_PASSES: dict[Product, float] = {**_TPU_PASSES, "fp8": 1 / 2}
_GPU_PASSES: dict[Product, float] = {"int8": 1 / 2, "fp8": 1 / 2, "bf16": 1, "f32": 2, "f32_high": 6}

_V5E = Fit(matrix=0.95, hbm=0.85, xla_ragged=0.75)
_V5P = Fit(matrix=0.97, hbm=0.86, vector=0.9, xla_matrix=0.85, xla_ragged=0.9)
_V6E = Fit(matrix=0.77, hbm=0.83, vector=0.9)
_V7X = Fit(matrix=0.71, hbm=0.79, vector=0.9, xla_matrix=0.82)
_H100 = Fit(matrix=0.73, hbm=0.8, vector=0.4, start=1.5e-6)
_B200 = Fit(matrix=0.79, hbm=0.8, vector=0.4, start=1.5e-6)


def _tpu(
    model: str,
    cores: int,
    flops: float,
    bandwidth: float,
    hbm: float,
    passes: Mapping[Product, float],
    fit: Fit,
    *,
    matrix_units: int = 4,
    side: int = 128,
    alus: int = 4,
) -> Chip:
    # The clock follows from the peak: a unit of 128 takes one row in each cycle, and one of 256 takes two.
    hertz = flops / (cores * matrix_units * 2 * side**2 * (side // 128))
    cycles: dict[Unit, float] = {
        "alu": 1 / alus,
        "transcendental": 1,
        "cross_lane": 4,
        "load": 1 / 3 if alus == 4 else 1,
        "store": 128 / side,
        "scalar": 1 / 2,
    }
    delays: dict[Unit, float] = {"matrix": 96, "cross_lane": 64, "transcendental": 8}
    return Chip(model, cores, hertz, flops, passes, side, bandwidth, hbm, _TPU_LATENCY, cycles, delays, fit)


def _gpu(
    model: str,
    cores: int,
    hertz: float,
    flops: float,
    bandwidth: float,
    hbm: float,
    cache: int,
    fit: Fit,
    generation: str,
    alus: int = 128,
) -> Chip:
    # A register is 128 elements here. Other warps hide a unit's delay.
    cycles: dict[Unit, float] = {
        "alu": 128 / alus,
        "transcendental": 8,
        "cross_lane": 4,
        "load": 4,
        "store": 4,
        "scalar": 1,
    }
    passes: dict[Product, float] = {**_GPU_PASSES, "f32_highest": flops / (2 * alus * cores * hertz)}
    facts = model, cores, hertz, flops, passes, 16, bandwidth, hbm, _GPU_LATENCY
    return Chip(
        *facts, cycles, {}, fit, cache, generation in ("hopper", "blackwell"), generation == "blackwell"
    )


# A v3, v7, v7x and v8i show each of their two cores as a device, so these are half of the chip.
CHIPS = {
    "v3": _tpu("TPU v3", 1, 70e12, 412.5e9, 17.2e9, _TPU_PASSES, _V5E, matrix_units=2, alus=2),
    "v4": _tpu("TPU v4", 2, 275e12, 1230e9, 34.4e9, _TPU_PASSES, _V5P, alus=2),
    "v5e": _tpu("TPU v5e", 1, 197e12, 820e9, 17.2e9, _V5_PASSES, _V5E),
    "v5p": _tpu("TPU v5p", 2, 459e12, 2765e9, 103e9, _V5_PASSES, _V5P),
    "v6e": _tpu("TPU v6e", 1, 920e12, 1640e9, 34.4e9, _V5_PASSES, _V6E, matrix_units=2, side=256),
    "v7x": _tpu("TPU7x", 1, 1155e12, 3700e9, 103e9, _V7_PASSES, _V7X, matrix_units=2, side=256),
    "v7": _tpu("TPU7", 1, 1155e12, 3700e9, 103e9, _V7_PASSES, _V7X, matrix_units=2, side=256),
    "v8i": _tpu(
        "TPU8i", 1, 550e12, 4300e9, 154e9, {**_TPU_PASSES, "fp8": 1 / 8}, _V7X, matrix_units=2, side=256
    ),
    "v8t": _tpu(
        "TPU8t", 1, 996e12, 6400e9, 231e9, {**_TPU_PASSES, "fp8": 1 / 6}, _V7X, matrix_units=2, side=256
    ),
    "sm80": _gpu("A100 80GB", 108, 1.41e9, 312e12, 2000e9, 80e9, 40 * MIB, _H100, "ampere", alus=64),
    "sm90": _gpu("H100 SXM", 132, 1.83e9, 990e12, 3350e9, 80e9, 50 * MIB, _H100, "hopper"),
    "sm100": _gpu("B200", 148, 1.86e9, 2250e12, 8000e9, 192e9, 126 * MIB, _B200, "blackwell"),
    "gfx942": _gpu("MI300X", 304, 2.1e9, 1307e12, 5300e9, 192e9, 32 * MIB, _H100, "cdna3"),
}


def chip_of(target: Target) -> Chip:
    if target.name not in CHIPS:
        raise UnsupportedError(
            f"There is no estimate for {target}.",
            remedy=f"Time it there, or estimate for one of {', '.join(CHIPS)}.",
        )
    return CHIPS[target.name]
