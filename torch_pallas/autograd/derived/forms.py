"""What the shape of a derived backward takes from its target."""

from dataclasses import dataclass
from typing import Any

from torch_pallas.autograd.derived.block_places import nbytes, tiled_bytes
from torch_pallas.targets import Target, TpuTarget


@dataclass(frozen=True)
class Form:
    """With no target, the backward suits any."""

    target: Target | None = None

    @property
    def tpu(self) -> TpuTarget | None:
        return self.target if isinstance(self.target, TpuTarget) else None

    @property
    def is_for_cpu(self) -> bool:
        return self.target is not None and self.target.family == "cpu"

    @property
    def is_for_gpu(self) -> bool:
        return self.target is not None and self.target.family == "gpu"

    def bytes(self, array: Any) -> int:
        """What an array takes in main memory."""
        if not self.tpu:
            return nbytes(array)
        return tiled_bytes(array) * min(array.dtype.itemsize, 4) // 4
