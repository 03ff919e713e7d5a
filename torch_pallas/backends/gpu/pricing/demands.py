"""What one pass through each block of a Triton kernel asks of a multiprocessor."""

import math
from collections import Counter, defaultdict

from torch_pallas.backends.gpu.pricing.sources import guards_of, shown_share
from torch_pallas.backends.gpu.pricing.values import VIEWS, WRITES, Values, bytes_of, size_of
from torch_pallas.backends.gpu.ttir.ops import Block, Op, Value, walk
from torch_pallas.backends.gpu.ttir.tensors import is_float
from torch_pallas.costs.chips import Chip
from torch_pallas.costs.gpu import Demand
from torch_pallas.costs.operations import product_kind

_WARP = 32
# For each element: instructions, and how many of them are for the special function unit. Any other takes one.
_INSTRUCTIONS: dict[str, tuple[float, float]] = {
    **dict.fromkeys(("math.exp2", "rsqrt", "tt.elementwise_inline_asm"), (2, 1)),
    **dict.fromkeys(("math.exp", "arith.divf", "sqrt"), (4, 1)),
    **dict.fromkeys(("tt.precise_divf", "tt.precise_sqrt"), (10, 1)),
    **dict.fromkeys(("arith.divsi", "arith.divui", "arith.remsi", "arith.remui"), (4, 0)),
    **dict.fromkeys(("floor", "ceil", "rint", "trunc", "arith.sitofp", "arith.fptosi"), (1, 1)),
    **dict.fromkeys(("arith.truncf", "arith.mulf", "arith.addf", "arith.subf"), (0.7, 0)),  # paired, or fused
    "tt.addptr": (2, 0),
    "tt.make_range": (0, 0),
}
_LIBRARY = 20, 1  # any other function of libdevice
_VECTOR_BYTES = 16  # of one thread's widest load, whose elements share an address and a mask
_PER_ADDRESS = 8  # elements, typically
_TABLE_WAIT = 0.2  # of a round trip: one word of a table is most often in the L1 already
_LONE_WARPS = 1.5  # the time of a product by `mma`, on a chip whose peak needs `wgmma`


class Demands:
    def __init__(self, body: Block, warps: int, stages: int, chip: Chip) -> None:
        self.warps, self.stages, self.chip, self.values = warps, stages, chip, Values(body)
        self.of_blocks: dict[Block | Op, Demand] = defaultdict(Demand)
        self._homes: dict[Value, Block] = {}  # where each is computed, once it is hoisted out of loops
        self._rounds: dict[Value, float] = {}  # of loads in its block that each waits for
        self._staged = Counter[Block]()  # bytes of shared memory
        self._add([body], is_pipelined=False)
        # Loops take turns with the memory for their stages.
        self.shared_bytes = self._staged.pop(body, 0) + max(self._staged.values(), default=0)
        sums = [size_of(op.results[0]) for op in walk(body) if op.name == "tt.dot" and chip.has_tensor_memory]
        self.words = self.values.most_words(body) - max(sums, default=0)

    def _add(self, loops: list[Block], is_pipelined: bool) -> None:
        """Add the last of `loops`. Its operations may be hoisted into the others."""
        block, fills = loops[-1], 0
        self._homes.update(dict.fromkeys(block.args, block))
        demand = self.of_blocks[block]
        demand.instructions += 4 * self.warps
        for op in block.ops:
            homes = {self._homes.get(operand) for operand in op.operands}
            stays = not op.pure or op.name == "tt.load"
            home = block if stays else next((each for each in reversed(loops) if each in homes), loops[0])
            self._homes.update(dict.fromkeys(op.results, home))
            rounds = max(
                (self._rounds.get(v, 0) for v in op.operands if self._homes.get(v) is block), default=0
            )
            if op.name == "tt.load":
                is_staged = self.values.feeds_dot(op.results[0])
                self._staged[block] += (
                    is_staged * bytes_of(op.results[0]) * (self.stages if is_pipelined else 1)
                )
                rounds += 0 if is_staged and is_pipelined else 1 if op.results[0].shape else _TABLE_WAIT
            self._rounds.update(dict.fromkeys(op.results, rounds))
            demand.waits = max(demand.waits, rounds)
            if op.name == "scf.for":
                # Triton pipelines only innermost loops, and their first stage is waited for.
                is_innermost = not any(inner.name == "scf.for" for inner in walk(op.regions[0]))
                is_ahead = is_innermost and self.stages > 1 and not op.attrs.get("serial")
                fills += is_ahead
                self._add([*loops, op.regions[0]], is_ahead)
            elif op.regions:
                for region in op.regions:
                    self._add([region], is_pipelined=False)
            else:
                instructions = self._price(op, self.of_blocks[home])
                self.of_blocks[home].instructions += instructions
                self.of_blocks[home].lines.update({op.location: instructions})
        demand.waits += fills

    def _for(self, elements: float) -> float:
        """The instructions that go over so many, where every warp makes at least one."""
        return max(elements / _WARP, self.warps)

    def _price(self, op: Op, demand: Demand) -> float:
        """Return the operation's instructions, and add the rest of what it needs to `demand`."""
        if op.name == "tt.load":
            size = bytes_of(op.results[0])
            own = self.of_blocks[op] if guards_of(op) else demand  # those are counted by themselves
            own.loaded[op.operands[0].argument or 0] += round(size * shown_share(op))
            own.on_chip += size
            return self._for(size / _VECTOR_BYTES)
        if op.name in WRITES:
            size = bytes_of(op.operands[1])
            demand.stored[op.operands[0].argument or 0] += size
            demand.on_chip += 2 * size  # most results change their layout on the way
            return self._for(size / (_VECTOR_BYTES if op.name == "tt.store" else 4))
        if op.name == "tt.dot":
            return self._dot(op, demand)
        if op.name in ("tt.reduce", "tt.scan"):
            source = op.operands[0]
            length = source.shape[op.attrs["axis"]]
            results = size_of(source) // length
            threads = min(max(_WARP * self.warps / results, 4), length)  # that share one result
            demand.barriers += 2 * (threads > _WARP)
            demand.flops += size_of(source) * is_float(source.dtype)
            shuffles = 2 * math.log2(threads) * self._for(results * threads)
            return self._for(size_of(source)) * (1 if op.name == "tt.reduce" else 3) + shuffles
        if op.name == "tt.gather":
            demand.on_chip += bytes_of(op.operands[0]) + bytes_of(op.results[0])
            demand.barriers += 2
            return 3 * self._for(size_of(op.results[0])) + self._for(size_of(op.operands[0]))
        demand.barriers += op.name == "gpu.barrier"
        return self._elementwise(op, demand) if op.results and op.name not in VIEWS else 0

    def _elementwise(self, op: Op, demand: Demand) -> float:
        result, other = op.results[0], _LIBRARY if op.name == "tt.extern_elementwise" else (1, 0)
        count = self._for(self.values.elements(result) / (1 if result in self.values.data else _PER_ADDRESS))
        plain, special = _INSTRUCTIONS.get(op.attrs.get("function", op.name), other)
        demand.special += special * count
        if (
            is_float(result.dtype)
            and result.argument is None
            and op.name not in ("arith.extf", "arith.truncf")
        ):
            demand.flops += size_of(result)
        return plain * count

    def _dot(self, op: Op, demand: Demand) -> float:
        left, right, total = op.operands
        *batch, rows, _ = total.shape
        flops = 2 * size_of(total) * left.shape[-1]
        precision = {"ieee": "HIGHEST", "tf32x3": "X3"}.get(str(op.attrs.get("precision")), "")
        passes = self.chip.passes.get(product_kind([left.dtype, right.dtype], precision), 1)
        # Four warps share a product of 64 rows, and read its factors from shared memory as they go. Otherwise each
        # warp loads its own pieces into registers.
        is_grouped = self.chip.has_warp_groups and rows % 64 == 0 and self.warps % 4 == 0 and not batch
        slowdown = _LONE_WARPS if self.chip.has_warp_groups and not is_grouped else 1
        reads = rows // 64 if is_grouped else math.sqrt(self.warps)
        demand.matrix += flops * passes * max(16 / rows, 1) * slowdown
        demand.on_chip += bytes_of(right) * reads + bytes_of(left) * (1 if is_grouped else reads)
        demand.barriers += 1
        demand.flops += flops
        demand.matrix_flops += flops
        return 8 * self.warps if is_grouped else 1.5 * flops / 4096
