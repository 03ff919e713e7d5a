"""Warps, pipeline stages and shared memory."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from torch_pallas.backends.gpu.kernel import Kernel
from torch_pallas.backends.gpu.ttir.ops import Block, Value, walk
from torch_pallas.targets import KIB, GpuTarget

_SLACK = 4 * KIB  # for padding against bank conflicts, reductions and barriers
_HOPELESS = 3  # times the shared memory; Triton seldom saves that much by reusing buffers


def register_budget(target: GpuTarget) -> int:
    """The most elements of one value in registers. Rearranging them may take as many words of shared memory."""
    return 2**15 if target.shared_bytes >= 160 * KIB else 2**14


def _bytes(value: Value) -> int:
    return math.prod(value.shape) * value.dtype.itemsize


def _dot_bytes(block: Block, stages: int, in_loop: bool = False) -> int:
    """What the operands of every dot take at once. In a loop, each stage has a copy of those that it loads."""
    loaded = {op.results[0] for op in walk(block) if op.name != "tt.dot" and op.results} if in_loop else set()
    own = [
        _bytes(v) * (stages if v in loaded else 1)
        for op in block.ops
        if op.name == "tt.dot"
        for v in op.operands[:2]
    ]
    nested = [(region, in_loop or op.name == "scf.for") for op in block.ops for region in op.regions]
    return sum(own) + sum(_dot_bytes(region, stages, looping) for region, looping in nested)


def launch_options(body: Block, params: Any, target: GpuTarget) -> tuple[int, int]:
    """Return `num_warps` and `num_stages`: the user's, or else ones that suit the size of the values."""
    largest = max((math.prod(value.shape) for op in walk(body) for value in op.results), default=1)
    has_dots = any(op.name == "tt.dot" for op in walk(body))
    warps = 4 if largest <= 2**13 else 8 if has_dots or largest <= 2**14 else 512 // target.warp_size
    depths = (3, 2) if target.platform == "cuda" else (2,)
    stages = next((n for n in depths if _dot_bytes(body, n) + _SLACK <= target.shared_bytes), 1)
    return getattr(params, "num_warps", None) or warps, getattr(params, "num_stages", None) or stages


def with_fewer_stages(kernel: Kernel, target: GpuTarget) -> Iterator[Kernel]:
    """The kernel with each number of stages that is worth a compile, most first."""
    needs = {stages: _dot_bytes(kernel.body, stages) for stages in range(1, kernel.num_stages + 1)}
    if needs[kernel.num_stages] == needs[1]:
        yield kernel
        return
    for stages in reversed(needs):
        if stages == 1 or needs[stages] <= _HOPELESS * target.shared_bytes:
            yield dataclasses.replace(kernel, num_stages=stages)


def surely_fits(kernel: Kernel, target: GpuTarget) -> bool:
    """Whether the kernel fits even if Triton sends its largest value through shared memory beside its dots."""
    ops = list(walk(kernel.body))
    largest = max((_bytes(value) for op in ops for value in op.results if value.argument is None), default=0)
    # From sm100 on, the results of dots live in 512 columns of 128 words.
    columns = sum(max(math.prod(op.results[0].shape) // 64, 32) for op in ops if op.name == "tt.dot")
    if target.platform == "cuda" and int(target.arch) // 10 in (10, 11) and 2 * columns > 512:
        return False
    return _dot_bytes(kernel.body, kernel.num_stages) + largest + _SLACK <= target.shared_bytes
