"""Warps, pipeline stages and shared memory."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch_pallas.backends.gpu.kernel import Kernel
from torch_pallas.backends.gpu.ttir import pipelines
from torch_pallas.backends.gpu.ttir.arith import span_of
from torch_pallas.backends.gpu.ttir.ops import Block, Op, Value, walk
from torch_pallas.targets import KIB, MIB, GpuTarget

DEPTH_BYTES = 128  # of one row of a product's operand, in each turn: the width that shared memory swizzles
_PROGRAMS = 128  # multiprocessors, for a card that is not in the table
_IN_FLIGHT = 4 * MIB  # loads that must be under way to keep a card's memory busy
_MOST_AHEAD = 16  # turns
_SLACK = 4 * KIB  # for padding against bank conflicts, reductions and barriers
_HOPELESS = 3  # times the shared memory; Triton seldom saves that much by reusing buffers
_VECTOR = 4  # elements in the widest load of one thread
_PER_THREAD, _MOST_THREADS = 32, 512  # elements of a value, and threads of a program


@dataclass(frozen=True)
class Room:
    """What one program may take, and how many programs fill the card."""

    value: int  # elements of one value in registers. Rearranging them may take as many words of shared memory
    registers: int  # elements of all its accumulators and scores
    shared: int  # bytes
    stages: int  # that a loop of products should have
    programs: int
    splits_loops: bool = (
        True  # whether turns that need no mask get a loop of their own, which takes registers
    )

    @staticmethod
    def of(target: GpuTarget) -> "Room":
        value = 2**15 if target.shared_bytes >= 160 * KIB else 2**14
        stages = 3 if target.platform == "cuda" and target.shared_bytes >= 160 * KIB else 2
        return Room(value, value * 21 // 16, target.shared_bytes, stages, target.multiprocessors or _PROGRAMS)


def _bytes(value: Value) -> int:
    return math.prod(value.shape) * value.dtype.itemsize


def _at_once(block: Block, size_of: Callable[[Op], int]) -> int:
    """The most that operations take together. The loops and branches of a block run one after another."""
    inner = (_at_once(region, size_of) for op in block.ops for region in op.regions)
    return sum(map(size_of, block.ops)) + max(inner, default=0)


def _dot_bytes(body: Block, stages: int) -> int:
    """What the operands of dots take at once. In a loop, each stage has a copy of those that it loads."""
    loops = [op for op in walk(body) if op.name == "scf.for" and not op.attrs["serial"]]
    staged, shared = set[Value]().union(*map(pipelines.staged, loops)), pipelines.shared_operands(body)
    return _at_once(
        body, lambda op: sum(_bytes(v) * (stages if v in staged else 1) for v in shared.get(op, ()))
    )


def _staged_load_bytes(body: Block) -> int:
    """One stage of the loads in loops with dots. They can be larger than the operands that are made of them."""
    loops = [op for op in walk(body) if op.name == "scf.for" and not op.attrs["serial"]]
    with_dots = [loop for loop in loops if any(op.name == "tt.dot" for op in walk(loop.regions[0]))]
    staged = set[Value]().union(*map(pipelines.staged, with_dots))
    return _at_once(
        body, lambda op: _bytes(op.results[0]) if op.name == "tt.load" and op.results[0] in staged else 0
    )


def load_ahead(body: Block, programs: int, target: GpuTarget) -> None:
    """Give stages to the loops with no product, where the programs are too few to hide each other's waits."""
    for loop in walk(body) if target.platform == "cuda" and int(target.arch) >= 80 else ():
        inner = list(walk(loop.regions[0])) if loop.name == "scf.for" and not loop.attrs["serial"] else []
        if not inner or any(op.regions or op.name == "tt.dot" for op in inner):
            continue
        staged = pipelines.staged(loop)
        size = sum(_bytes(op.results[0]) for op in inner if op.name == "tt.load" and op.results[0] in staged)
        is_plain = not any(op.attrs.get("volatile") or op.name.startswith("tt.atomic") for op in inner)
        turns = (span_of(loop.operands[1])[1] - span_of(loop.operands[0])[0]) // span_of(loop.operands[2])[1]
        if size >= DEPTH_BYTES and is_plain and turns >= _MOST_AHEAD:
            ahead = min(_IN_FLIGHT // (size * programs), _MOST_AHEAD - 1, target.shared_bytes // 4 // size)
            loop.attrs["stages"] = ahead + 1 if ahead else None


def launch_options(body: Block, params: Any, target: GpuTarget) -> tuple[int, int]:
    """Return `num_warps` and `num_stages`: the user's, or else ones that suit the size of the values."""
    largest = max((math.prod(value.shape) for op in walk(body) for value in op.results), default=1)
    if products := [op.results[0].shape for op in walk(body) if op.name == "tt.dot"]:
        # A group of 4 warps takes 64 rows of a product.
        is_tall = all(shape[-2] >= 128 for shape in products)
        warps = 8 if max(map(math.prod, products)) > (2**13 if is_tall else 2**14) else 4
    else:
        threads = max(
            min(largest // _PER_THREAD, _MOST_THREADS), min(largest // _VECTOR, 4 * target.warp_size)
        )
        warps = max(threads // target.warp_size, 1)
    # Triton 3.6 aborts when it pipelines a dot that is too thin for AMD's matrix cores.
    thin = any(min(op.results[0].shape[-2:]) < 16 for op in walk(body) if op.name == "tt.dot")
    depths = (3, 2) if target.platform == "cuda" else () if thin else (2,)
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


def may_spill(kernel: Kernel) -> bool:
    """Whether the results of its products take so many registers that the compiler is worth asking."""
    results = _at_once(kernel.body, lambda op: math.prod(op.results[0].shape) if op.name == "tt.dot" else 0)
    return results // (32 * kernel.num_warps) > 96


def surely_fits(kernel: Kernel, target: GpuTarget) -> bool:
    """Whether the kernel fits even if Triton sends its largest value through shared memory beside its dots."""
    ops = list(walk(kernel.body))
    largest = max((_bytes(value) for op in ops for value in op.results if value.argument is None), default=0)
    # From sm100 on, the results of dots live in 512 columns of 128 words.
    columns = sum(max(math.prod(op.results[0].shape) // 64, 32) for op in ops if op.name == "tt.dot")
    if target.platform == "cuda" and int(target.arch) // 10 in (10, 11) and 2 * columns > 512:
        return False
    ahead = _staged_load_bytes(kernel.body) * (kernel.num_stages - 1)
    buffers = max(_dot_bytes(kernel.body, kernel.num_stages), _dot_bytes(kernel.body, 1) + ahead)
    for loop in (op for op in ops if op.attrs.get("stages")):
        buffers += loop.attrs["stages"] * sum(
            _bytes(v) for v in pipelines.staged(loop) if v.op and v.op.name == "tt.load"
        )
    return buffers + largest + _SLACK <= target.shared_bytes
