"""What the choice of blocks has in common: which target is being traced for, and padding to whole blocks."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from torch_pallas.ir.operands import round_up
from torch_pallas.targets import MIB, TpuTarget, tpu_of_kind

LANES = 128
ROWS = 16  # a tile of bfloat16 on a TPU, and the least that a GPU's tensor cores take


def is_gpu() -> bool:
    return jax.devices()[0].platform == "gpu"


def is_cpu() -> bool:
    return jax.devices()[0].platform == "cpu"


def tpu() -> TpuTarget | None:
    device = jax.devices()[0]
    return tpu_of_kind(device.device_kind) if device.platform == "tpu" else None


def vmem_limit() -> int:
    """Return what a kernel may use without asking for more. The CPU takes a v5e's blocks."""
    chip = tpu()
    return chip.vmem_limit if chip else 16 * MIB


def even_block(size: int, most: int, unit: int = LANES) -> int:
    """Return the block that covers `size` in as few steps as `most` does, with the least padding."""
    return round_up(pl.cdiv(size, pl.cdiv(size, most)), unit)


def padded(x: jax.Array, sizes: dict[int, int], value: float = 0) -> jax.Array:
    """Grow `x` at its end to the size that `sizes` gives for each axis."""
    widths = [(0, sizes.get(axis, size) - size) for axis, size in enumerate(x.shape)]
    return jnp.pad(x, widths, constant_values=value) if any(after for _, after in widths) else x
