"""XLA's own work around the kernels, and the memory of a whole program.

XLA fuses a value into each of its users, unless something needs it in HBM or storing it moves fewer bytes. Fusions
that go over the same array then merge, so a reduction is taken as its operand is made:

    s = q @ k; m = s.max(1); p = exp(s - m); l = p.sum(1); o = (p / l) @ v

    on a TPU    writes s and m | reads s, writes l | reads s, writes o
    on a GPU    writes s | reads s, writes p / l | reads that, writes o

A GPU's products are library calls, which fuse with nothing. Its other fusions hold whole rows, and so can use a
reduction of a row in the same pass.
"""

import contextlib
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import jax

from torch_pallas.costs.chips import FUSION_OVERLAP, Chip, Unit, together
from torch_pallas.costs.estimate import Bound, Part
from torch_pallas.costs.operations import Demand
from torch_pallas.costs.registers import plain_bytes, tiled_bytes
from torch_pallas.errors import Location

Kind = Literal[
    "stored",  # an argument, a constant array, or a result of a kernel or a loop
    "view",  # the same bytes as its operand
    "spread",  # a broadcast or an iota, which each of its users computes again
    "map",  # fuses into a user
    "slice",  # fuses too, and reads only as much as it gives
    "product",  # a matmul or a convolution: fuses with its neighbours, but not with another
    "library",  # fuses with nothing
    "fold",  # ends a fusion, as a reduction does
    "update",  # changes part of its first operand in place
]
_ENDS = ("stored", "library", "fold", "update")
_LONGEST_ROW = 2**14  # elements that one of a GPU's fusions keeps between a reduction and its use


@dataclass(eq=False)
class Node:
    """One array of a program."""

    kind: Kind
    bytes: int
    operands: Sequence["Node"] = ()
    demand: Demand = field(default_factory=Demand)
    runs: float = 1
    location: Location | None = None
    in_hbm: bool = False
    reuses: "Node | None" = None  # the node whose memory it takes over
    row: float = math.inf  # for a reduction of the last dimensions, how many elements go into each result
    spilled: int = 0  # bytes that it moves beyond reading its operands and writing itself once


class Graph:
    """The arrays of a program, in the order in which it computes them."""

    def __init__(self, chip: Chip, devices: int = 1, compiles: bool = False) -> None:
        self.chip, self.devices, self.compiles = chip, devices, compiles
        self._split = devices  # how many share the arrays that are being added
        self.nodes: list[Node] = []
        self.kernels: list[Part] = []
        self.copied_arguments: list[Node] = []  # those that something overwrites, and the caller keeps
        self._unwritten: set[Node] = set()  # what only its own fusion uses
        self.guesses: dict[
            str | None, str
        ] = {}  # what to say if a kernel reads the made-up values of an argument
        self.assumptions: dict[str, None] = {}

    def assume(self, text: str) -> None:
        self.assumptions[text] = None

    @contextlib.contextmanager
    def per_device(self) -> Iterator[None]:
        """The arrays that are added in this context are one device's shards."""
        outer, self._split = self._split, 1
        yield
        self._split = outer

    def add(
        self,
        kind: Kind,
        array: jax.ShapeDtypeStruct,
        operands: Sequence[Node] = (),
        demand: Demand | None = None,
        runs: float = 1,
        location: Location | None = None,
    ) -> Node:
        if kind == "view":
            return operands[0]
        kind = "library" if kind == "product" and self.chip.is_gpu else kind
        size, own = (
            -(-plain_bytes(array.shape, array.dtype) // self._split),
            (demand or Demand()).times(1 / self._split),
        )
        node = Node(kind, size, operands, own, runs, location, in_hbm=kind in _ENDS)
        node.reuses = operands[0] if kind == "update" else None
        self.nodes.append(node)
        for operand in (
            operands if kind in ("stored", "library") else operands[:1] if kind == "update" else ()
        ):
            operand.in_hbm = True
        return node

    def tile(self, node: Node, array: jax.ShapeDtypeStruct) -> None:
        """A kernel sees the node as `array`, in tiles."""
        node.bytes = max(node.bytes, tiled_bytes(array.shape, array.dtype, self.chip))

    def copy_before_writing(self, kept: Collection[Node]) -> None:
        """The caller keeps these arguments, so whatever works in place on one of them gets a copy."""
        nodes = []
        for node in self.nodes:
            if (argument := node.reuses) is not None and argument in kept:
                self.copied_arguments += [argument] * (node.kind == "stored")
                node.reuses = Node("map", argument.bytes, [argument], location=node.location, in_hbm=True)
                node.operands = [node.reuses if each is argument else each for each in node.operands]
                nodes.append(node.reuses)
            nodes.append(node)
        self.nodes = nodes

    def fusions(self, results: Sequence[Node]) -> list[Part]:
        self._settle(results)
        fusions, homes, readers = list[_Fusion](), dict[Node, _Fusion](), dict[Node, _Fusion]()
        for position, node in enumerate(node for node in self.nodes if node.in_hbm):
            own = _Fusion(position, [node], *_fused_into(node))
            largest = max(own.read, key=own.read.__getitem__, default=node)
            hosts = filter(None, (homes.get(largest), readers.get(largest)))
            if host := next((host for host in hosts if self._can_join(own, host, homes)), None):
                host.take(own)
            else:
                fusions.append(host := own)
            homes[node] = host
            readers.update(dict.fromkeys(own.read, host))
        written = {*results, *(node for fusion in fusions for node in fusion.read)}
        self._unwritten = {node for node in homes if node.kind != "stored"} - written
        return [self._part(fusion) for fusion in fusions if fusion.roots[0].kind != "stored"]

    def _settle(self, results: Sequence[Node]) -> None:
        """Drop what nothing needs, and decide what is left in HBM."""
        needed, users = set(results), defaultdict[Node, set[Node]](set)
        for node in reversed(self.nodes):
            if node in needed or (node.kind == "stored" and node.operands):
                needed.update([node, *node.operands])
                for operand in node.operands:
                    users[operand].add(node)
        self.nodes = [node for node in self.nodes if node in needed]
        for node in results:
            node.in_hbm = True
        roots: dict[
            Node, set[Node]
        ] = {}  # of the fusions that would compute each node, of which a few are enough
        for node in reversed(self.nodes):
            ends = ([user] if user.in_hbm else roots[user] for user in users[node])
            roots[node] = set(itertools.islice(itertools.chain.from_iterable(ends), 16))
        pending: dict[Node, list[Node]] = {}  # the products that would fuse into each node
        sources: dict[Node, set[Node]] = {}  # and the arrays in HBM that it would be computed from
        for node in self.nodes:
            products = [each for operand in node.operands if not operand.in_hbm for each in pending[operand]]
            for product in products if node.kind == "product" else products[1:]:
                product.in_hbm = True
            pending[node] = (
                [node] if node.kind == "product" else [each for each in products[:1] if not each.in_hbm]
            )
            sources[node] = set().union(*({each} if each.in_hbm else sources[each] for each in node.operands))
            if (
                len(users[node]) > 1
                and (count := len(roots[node])) > 1
                and node.kind not in ("spread", "slice")
            ):
                again = sum(min(source.bytes, 2 * node.bytes) for source in sources[node])
                node.in_hbm |= bool(pending[node]) or count * again > again + (1 + count) * node.bytes

    def _can_join(self, own: "_Fusion", host: "_Fusion", homes: Mapping[Node, "_Fusion"]) -> bool:
        [root] = own.roots
        if {root.kind, host.roots[0].kind} & {"stored", "library", "update"} or root.runs != host.roots[
            0
        ].runs:
            return False
        if own.has_product or any(homes[node].position > host.position for node in own.read):
            return False
        # A map that has to be stored is worth merging only where it goes over as many elements as the host.
        if root.kind != "fold" and not self.chip.is_gpu and any(node.kind != "fold" for node in host.roots):
            return False
        used = [node for node in own.read if homes[node] is host and node.kind == "fold"]
        return all(self.chip.is_gpu and node.row <= _LONGEST_ROW for node in used)

    def _part(self, fusion: "_Fusion") -> Part:
        chip, cycles, first = self.chip, Counter[Unit](), fusion.roots[0]
        for node in fusion.fused:
            cycles.update(node.demand.cycles)
        written = sum(
            min(root.bytes, max(node.bytes for node in root.operands[1:]))
            if root.kind == "update"
            else root.bytes
            for root in fusion.roots
            if root not in self._unwritten
        )
        moved = sum(fusion.read.values()) + written + first.spilled
        rate = chip.hertz * chip.cores
        busy: dict[Bound, float] = {
            "matrix": cycles.pop("matrix", 0) / rate / chip.fit.xla_matrix,
            "vector": max(cycles.values(), default=0) / rate,
            "memory": moved / chip.hbm_bandwidth,
        }
        # A TPU's scalar unit makes a few words with no fusion of their own.
        start = chip.fit.start * (chip.is_gpu or first.bytes > 8)
        seconds = together(busy.values(), FUSION_OVERLAP) + start
        flops = sum(node.demand.flops for node in fusion.fused)
        matrix_flops = sum(node.demand.matrix_flops for node in fusion.fused)
        name = "XLA's matmuls" if matrix_flops else "XLA's arithmetic" if flops else "XLA's copies"
        busy["steps"] = start
        lines = {first.location: seconds}
        return Part(name, seconds, round(flops), round(matrix_flops), moved, busy, False, lines=lines).times(
            first.runs
        )

    def temp_bytes(self, kept: Sequence[Node]) -> int:
        """The most that is alive at once beyond `kept`, if XLA keeps this order. Call `fusions` first."""
        homes: dict[Node, Node] = {}
        last: dict[Node, int] = {}
        stored = [node for node in self.nodes if node.in_hbm]
        for position, node in enumerate(stored):
            homes[node] = homes[node.reuses] if node.reuses else node
            for used in (node, *_fused_into(node)[1]):
                last[homes[used]] = position
        outside = {homes[node] for node in kept if node in homes}
        freed, alive, peak = [0] * len(stored), 0, 0
        for position, node in enumerate(stored):
            if homes[node] is node and node not in outside and node not in self._unwritten:
                alive += node.bytes
                freed[last[node]] += node.bytes
            peak, alive = max(peak, alive), alive - freed[position]
        return peak


@dataclass(eq=False)
class _Fusion:
    position: int
    roots: list[Node]
    fused: set[Node]
    read: dict[Node, int]  # bytes of each array in HBM

    @property
    def has_product(self) -> bool:
        return any(node.kind == "product" for node in self.fused)

    def take(self, other: "_Fusion") -> None:
        self.roots += other.roots
        self.fused |= other.fused
        for node, size in other.read.items():
            if node not in self.fused:
                self.read[node] = max(self.read.get(node, 0), size)


def _fused_into(root: Node) -> tuple[set[Node], dict[Node, int]]:
    """Return the nodes of the fusion that writes `root`, and the bytes that it reads of each array in HBM."""
    fused, read = set[Node](), dict[Node, int]()
    waiting: list[tuple[Node, float]] = [(root, math.inf)]
    while waiting:
        node, most = waiting.pop()
        if node.in_hbm and node is not root:
            read[node] = max(read.get(node, 0), int(min(node.bytes, most)))
        elif node not in fused:
            fused.add(node)
            most = min(most, node.bytes) if node.kind == "slice" else most
            waiting += [(operand, most) for operand in node.operands[node.kind == "update" :]]
    if root.kind == "update":
        read.setdefault(root.operands[0], 0)
    return fused, read
