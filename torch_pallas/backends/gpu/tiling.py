"""Choose the size of a program's tile along each dimension that a body allows.

A body with products gets the tile that loads least, among those whose accumulators and scores fit in the registers and
whose operands fit in shared memory, some stages deep. Any other body gets tiles of a few thousand elements.
"""

import collections
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Atom, Equation, OpenJaxpr, Var
from torch_pallas.backends.gpu.resources import DEPTH_BYTES, Room
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.operands import inlined_body
from torch_pallas.ir.record import Call
from torch_pallas.ir.regions import regions
from torch_pallas.schedule import Kind, Op, Tile, TileFolds, TileReduction, axes_of, is_legal
from torch_pallas.schedule.dimensions import pointwise_dimensions
from torch_pallas.schedule.tiles import must_divide, splittable

_LARGE, _AIM = 128 * 128, 64 * 64  # elements of a value: where cutting starts, and what it aims for
_ROW = 128  # neighbouring elements: a warp reads them with its widest loads
_SIDES = (256, 128, 64, 32, 16)
_TENSOR_ROWS = 64  # fewer do not use the fastest instructions for products
_LEAST_SHARED = 2**20  # elements in all arrays. Fewer take about as long as the launch


@dataclass(frozen=True, eq=False)
class Cut:
    """A dimension that can be cut: among programs with `Tile`, or else into the turns of a loop."""

    kind: type[Tile | TileReduction | TileFolds]
    ref: int
    dim: int
    size: int
    axes: Mapping[Var, int]
    is_exact: bool = True  # whether a piece must divide the size

    def op(self, piece: int) -> Op:
        return self.kind(self.ref, self.dim, piece)

    def at_most(self, piece: int) -> int:
        """The largest piece that is allowed. A power of two is taken if it is not much smaller than the best."""
        if piece >= self.size or not self.is_exact:
            return min(max(piece, 1), self.size)
        best = next(n for n in range(max(piece, 1), 0, -1) if self.size % n == 0)
        even = math.gcd(self.size, 1 << max(piece, 1).bit_length() - 1)
        return even if 4 * even > best else best


Pieces = dict[Cut, int]


def has_products(call: Call) -> bool:
    return any(map(_is_product, jaxprs.equations(call.jaxpr)))


def _is_product(eqn: Equation) -> bool:
    """Whether it is one for the tensor cores, and no product with a vector."""
    return eqn.primitive.name == "dot_general" and sum(size > 1 for size in eqn.outvars[0].aval.shape) > 1


def largest_value(call: Call) -> int:
    return max((_elements(var, {}) for var in _values(call.jaxpr)), default=1)


def programs_of(call: Call, pieces: Pieces) -> int:
    steps = (size or 1024 for size, order in zip(call.grid, axes_of(call)) if order.kind is Kind.PARALLEL)
    return math.prod(steps) * math.prod(pl.cdiv(c.size, n) for c, n in pieces.items() if c.kind is Tile)


def is_worth_sharing(call: Call) -> bool:
    return sum(math.prod(operand.shape) for operand in call.operands) >= _LEAST_SHARED


def pieces_for(call: Call, room: Room) -> Pieces:
    """Return the dimensions to cut, with their pieces."""
    is_idle = is_worth_sharing(call) and programs_of(call, {}) < room.programs
    if largest_value(call) <= min(room.value, _AIM // 4) and not is_idle:
        return {}
    if not has_products(call):
        pieces = _plain(call, room)
    else:
        pieces = (
            _Products(call, room).best()
            if is_idle or largest_value(call) > min(room.value, _LARGE // 2)
            else {}
        )
    return {cut: piece for cut, piece in pieces.items() if piece < cut.size}


def has_good_tile(call: Call, room: Room) -> bool:
    """Whether some tile fits, and is large enough for the tensor cores."""
    if not has_products(call):
        return True
    products = _Products(call, room)
    cost = products.cost(products.best())
    return cost.total == cost.loaded


def _values(body: OpenJaxpr) -> list[Var]:
    made = (var for eqn in jaxprs.equations(body) for var in eqn.outvars)
    return [var for var in made if hasattr(var.aval, "shape") and not refs.is_ref(var.aval)]


def _shape(atom: Atom, pieces: Pieces) -> list[int]:
    sides = {cut.axes[atom]: n for cut, n in pieces.items() if jaxprs.is_among(atom, cut.axes)}
    return [pl.next_power_of_2(sides.get(axis, size)) for axis, size in enumerate(atom.aval.shape)]


def _elements(atom: Atom, pieces: Pieces) -> int:
    return math.prod(_shape(atom, pieces))


def _among_programs(call: Call) -> list[Cut]:
    return [
        Cut(Tile, *max(found.ref_axes.items()), found.size, found.axes, must_divide(call, found))
        for found in splittable(call)
    ]


def _into_turns(call: Call, taken: Sequence[Cut]) -> Iterator[Cut]:
    body = inlined_body(call)
    is_loop = bool(call.grid) and axes_of(call)[-1].kind is not Kind.PARALLEL
    for axes in pointwise_dimensions(body, growing=True):
        ref = next((ref for ref in call.blocked if body.invars[ref] in axes), None)
        if ref is None or any(cut.axes.get(body.invars[ref]) == axes[body.invars[ref]] for cut in taken):
            continue
        dim = axes[body.invars[ref]]
        size = body.invars[ref].aval.shape[dim]
        for kind in (TileReduction, TileFolds)[not is_loop :] if size > 1 else ():
            if is_legal(call, kind(ref, dim, size)):
                yield Cut(kind, ref, dim, size, axes)  # type: ignore[arg-type]
                break


def _plain(call: Call, room: Room) -> Pieces:
    values, cuts, pieces = _values(inlined_body(call)), _among_programs(call), Pieces()
    largest = lambda among: max((_elements(var, pieces) for var in among), default=1)
    blocks = [var for var in inlined_body(call).invars if _elements(var, {}) >= largest(values)]
    is_minor = lambda cut: any(cut.axes.get(var) == var.aval.ndim - 1 for var in blocks)

    sorts = "sort" in jaxprs.primitives_in(call.jaxpr)  # whose code grows with the elements of each thread
    large = min(room.value, _AIM // 4 if sorts else _LARGE)

    def shrink(cut: Cut, aim: int) -> None:
        across = largest(var for var in values if var in cut.axes) // pl.next_power_of_2(cut.size)
        pieces[cut] = cut.at_most(max(aim // max(across, 1), _ROW if is_minor(cut) else 1))

    for cut in cuts if largest(values) > large else ():
        shrink(cut, min(room.value, _AIM // 4 if sorts else _AIM))
    for cut in _into_turns(call, cuts) if largest(values) > large else ():
        if any(_elements(var, pieces) > large for var in values if var in cut.axes):
            shrink(cut, min(room.value, _AIM))
            break
    for least in (_ROW, _ROW // 4) if is_worth_sharing(call) else ():
        for cut in cuts:
            while programs_of(call, pieces) < room.programs:
                piece = cut.at_most(pl.next_power_of_2(pieces.get(cut, cut.size)) // 2)
                if (
                    piece == pieces.get(cut)
                    or largest(values) < 2 * least
                    or (is_minor(cut) and piece < least)
                ):
                    break
                pieces[cut] = piece
    return pieces


def _is_only_added(dot: Equation, body: OpenJaxpr) -> bool:
    users = [eqn.primitive.name for eqn in body.eqns if any(atom is dot.outvars[0] for atom in eqn.invars)]
    return users in (["add"], ["addupdate"])


class _Cost(NamedTuple):
    loaded: float  # about the bytes that the card moves, and more where programs are few
    registers: float  # as a part of the room
    shared: float
    narrow: int  # sides that are too short for the fastest instructions

    @property
    def total(self) -> float:
        """Values past the registers go through main memory. Too little shared memory costs stages."""
        spills = min(3 * self.registers**2, 5) if self.registers > 1 else 1
        return self.loaded * spills * min(2 * self.shared if self.shared > 1 else 1, 4) * 1.5**self.narrow


class _Products:
    def __init__(self, call: Call, room: Room) -> None:
        self.call, self.room, self.body = call, room, inlined_body(call)
        self.dots = [eqn for eqn in jaxprs.equations(self.body) if _is_product(eqn)]
        self.computed: set[Var] = set()  # what is made from the result of a product
        analysis = analyse(call)
        self.state = [
            v for n, v in enumerate(self.body.invars) if analysis.is_read(n) and analysis.is_written(n)
        ]
        self.homes: dict[int, int] = {}  # the id of the jaxpr that each equation lies in, by its own
        self.accumulated: set[Var] = set()  # the products that are made in the registers of a total
        self.live = {(*self.state, *live) for live in self._live(self.body, ())}
        self.cuts = _among_programs(call)
        # One loop is enough: a product cuts what is left of its own depth.
        turns = [
            cut
            for cut in _into_turns(call, self.cuts)
            if self._is_in_a_result(cut) or cut.kind is TileReduction
        ]
        self.cuts += sorted(turns, key=lambda cut: (self._is_in_a_result(cut), cut.size))[-1:]

    def _is_in_a_result(self, cut: Cut) -> bool:
        return any(dot.outvars[0] in cut.axes for dot in self.dots)

    def _live(self, body: OpenJaxpr, outer: tuple[Var, ...]) -> Iterator[tuple[Var, ...]]:
        """The results of products, and the wide values made from them, that are needed after each equation."""
        last = {var: n for n, eqn in enumerate(body.eqns) for var in jaxprs.variables(eqn.invars)}
        live: list[Var] = []
        for n, eqn in enumerate(body.eqns):
            self.homes[id(eqn)] = id(body)
            for region in regions(eqn):
                self.computed.update(v for v, atom in region.operands.items() if self._is_computed(atom))
                carried = [carry.var for carry in region.carries]
                yield from self._live(jaxprs.opened(region.jaxpr), (*outer, *live, *carried))
            if _is_product(eqn) or any(map(self._is_computed, eqn.invars)):
                self.computed.update(eqn.outvars)
                self.accumulated.update(eqn.outvars if _is_product(eqn) and _is_only_added(eqn, body) else ())
                is_fresh = _is_product(eqn) and eqn.outvars[0] not in self.accumulated
                if is_fresh or not jaxprs.used_by([eqn]).isdisjoint(live):
                    live += [var for var in eqn.outvars if var.aval.dtype.itemsize >= 4]
            yield (*outer, *(var for var in live if last.get(var, n) > n))
            live = [var for var in live if last.get(var, n) > n]

    def _is_computed(self, atom: Atom) -> bool:
        return jaxprs.is_among(atom, self.computed)

    def _options(self, cut: Cut) -> list[int]:
        if self._is_batched(cut):
            return [1]
        if cut.kind is not Tile and not self._is_in_a_result(cut):
            widest = max(atom.aval.dtype.itemsize for dot in self.dots for atom in dot.invars)
            return [cut.at_most(DEPTH_BYTES // widest)]
        # Two groups of warps take 128 rows of a result, and one instruction takes 256 of its columns.
        has_rows = any(
            cut.axes.get(dot.outvars[0], math.inf) < dot.outvars[0].aval.ndim - 1 for dot in self.dots
        )
        return list(dict.fromkeys(map(cut.at_most, _SIDES[has_rows:])))

    def _is_batched(self, cut: Cut) -> bool:
        return any(
            cut.axes.get(dot.outvars[0], math.inf) < len(dot.params["dimension_numbers"][1][0])
            for dot in self.dots
        )

    def best(self) -> Pieces:
        choices = itertools.product(*map(self._options, self.cuts))
        return min((dict(zip(self.cuts, choice)) for choice in choices), key=self._rank)

    def _rank(self, pieces: Pieces) -> tuple[float, int]:
        return self.cost(pieces).total, -_shape(self.dots[-1].outvars[0], pieces)[-1]

    def _tiles(self, dot: Equation, pieces: Pieces) -> list[tuple[Atom, int, int]]:
        """Each operand that is loaded, with its bytes and those that shared memory holds of it at a time."""
        pairs = zip(dot.invars, dot.params["dimension_numbers"][0])
        loaded = [(atom, _shape(atom, pieces), axes) for atom, axes in pairs if not self._is_computed(atom)]
        sizes = [math.prod(shape) * atom.aval.dtype.itemsize for atom, shape, _ in loaded]
        is_deep = len(loaded) == 2 and sum(sizes) > self.room.shared // 2  # and so gets a loop of its own
        rows = (math.prod(shape) // math.prod(shape[axis] for axis in axes) for _, shape, axes in loaded)
        return [
            (atom, size, min(n * DEPTH_BYTES, size) if is_deep else size)
            for (atom, _, _), size, n in zip(loaded, sizes, rows)
        ]

    def cost(self, pieces: Pieces) -> _Cost:
        parts = {cut: pl.cdiv(cut.size, piece) for cut, piece in pieces.items()}
        loop = next((cut for cut in pieces if cut.kind is not Tile), None)
        # Each turn rescales the totals, waits for its stage and works out addresses.
        loaded = sum(_elements(var, pieces) for var in self.state) * math.prod(parts.values()) / 16
        shared = collections.Counter[Hashable]()  # for each loop or branch, of which one runs at a time
        for dot in self.dots:
            for atom, size, held in self._tiles(dot, pieces):
                is_streamed = held < size or loop is None or jaxprs.is_among(atom, loop.axes)
                shared[id(dot) if held < size else self.homes[id(dot)]] += held * (
                    self.room.stages if is_streamed else 1
                )
                loaded += size * math.prod(n for cut, n in parts.items() if is_streamed or cut is not loop)
        if is_worth_sharing(self.call):
            loaded *= max(self.room.programs / programs_of(self.call, pieces), 1)
        sides = (
            n for cut, n in pieces.items() if cut.kind is Tile and n < cut.size and not self._is_batched(cut)
        )
        return _Cost(
            loaded,
            max(sum(_elements(var, pieces) for var in live) for live in self.live) / self.room.registers,
            max(shared.values(), default=0) / self.room.shared,
            sum(side < _TENSOR_ROWS for side in sides),
        )
