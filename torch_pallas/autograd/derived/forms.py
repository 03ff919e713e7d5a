"""The facts about a target that decide how a derived backward is built."""

from dataclasses import dataclass
from typing import Any

from torch_pallas.autograd.derived.block_places import nbytes, tiled_bytes
from torch_pallas.targets import Target, TpuTarget


@dataclass(frozen=True)
class Form:
    """With no target, the backward is one that every target can run."""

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
        """Return the bytes that an array takes in device memory, with a TPU's padding."""
        if not self.tpu:
            return nbytes(array)
        return tiled_bytes(array) * min(array.dtype.itemsize, 4) // 4
