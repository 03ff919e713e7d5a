"""Whether each axis of a grid, and each loop of a body, is parallel, a reduction or serial, and why.

    parallel      no step reads or overwrites what another wrote
    reduction     steps hand on totals, and between the first and the last they only join terms to them
    serial        anything else

The first step may start a total in any way, and the last may do anything with it.
"""

import contextlib
import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from torch_pallas._private import jaxprs
from torch_pallas._private.types import Equation, OpenJaxpr, Var
from torch_pallas.errors import Location
from torch_pallas.ir import effects
from torch_pallas.ir.analyses.collisions import colliding_axes
from torch_pallas.ir.analyses.places import are_apart_at_each_turn
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.grid.per_step import PerStep, TooManySteps, grid_indices
from torch_pallas.ir.record import Call, once_per_call
from torch_pallas.ir.regions import Loop, regions
from torch_pallas.ir.traits import COMBINES, is_ordered
from torch_pallas.schedule.edges import edges_of
from torch_pallas.schedule.ops import Illegal, check_refs_tell_all
from torch_pallas.schedule.totals import NoTotal, Question, Total, totals_of


class Kind(enum.Enum):
    PARALLEL = "parallel"
    REDUCTION = "a reduction"
    SERIAL = "serial"


@dataclass(frozen=True)
class Order:
    """What ties together the steps of an axis or the turns of a loop."""

    kind: Kind
    why: str = ""
    location: Location | None = None  # of the line that `why` speaks of
    totals: Mapping[Var, Total] = field(default_factory=dict)  # by the parameters of the body
    has_finish: bool = False  # whether the last step does more with the totals than the others
    dead: frozenset[Var] = frozenset()  # the outputs that the last step overwrites, and that no step reads

    def __str__(self) -> str:
        return self.kind.value + (f": {self.why}" if self.why else "")


@once_per_call
def axes_of(call: Call) -> list[Order]:
    try:
        check_refs_tell_all(call)
        collisions = colliding_axes(call)
        return [_axis(call, axis, collisions) for axis in range(len(call.grid))]
    except Illegal as error:
        return [Order(Kind.PARALLEL) if n == 1 else Order(Kind.SERIAL, str(error)) for n in call.grid]


def names_of(call: Call) -> dict[Var, str]:
    return {var: f"`{name}`" for var, name in zip(call.jaxpr.invars, call.ref_names)}


def _axis(call: Call, axis: int, collisions: Sequence[frozenset[int]]) -> Order:
    body, names, ids = call.jaxpr, names_of(call), grid_indices(call.grid)
    shared = [ref for ref, axes in enumerate(collisions) if axis in axes]
    if not shared:
        return Order(Kind.PARALLEL)
    if (index := ids[axis]) is None:
        return Order(
            Kind.SERIAL, f"its steps share {names[body.invars[shared[0]]]}, and data decides their number"
        )
    is_later, is_last = index > 0, index.equals((call.grid[axis] or 0) - 1)
    dead = frozenset(body.invars[ref] for ref in shared if _is_dead(call, ref, axis, is_last))
    carried = [body.invars[ref] for ref in shared if body.invars[ref] not in dead]
    if not carried:
        return Order(Kind.SERIAL, f"each step overwrites {names[body.invars[shared[0]]]}")
    if not dead:
        with contextlib.suppress(NoTotal):
            return _reduction(Question(body, carried, ids, is_later), names)
    if call.grid[axis] == 2:  # no step lies between, so the second is asked about, without its epilogue
        body, is_last = jaxprs.part(body.invars, edges_of(body, call.grid, axis).middle, ()), ~is_later
    try:
        return _reduction(Question(body, carried, ids, is_later & ~is_last, dead), names, has_finish=True)
    except NoTotal as error:
        return _serial(error, names)


def _is_dead(call: Call, ref: int, axis: int, is_last: PerStep) -> bool:
    usage, placement = analyse(call).usages[ref], analyse(call).placements[ref]
    if not call.first_output <= ref < len(call.operands) or axis in placement.all_axes or usage.reads.any():
        return False
    try:
        return (usage.overwrites | ~is_last).all()
    except TooManySteps:
        return False


def _reduction(question: Question, names: Mapping[Var, str], has_finish: bool = False) -> Order:
    totals = totals_of(question).of
    said = [
        f"{names[var]} is a {COMBINES[total.combine].noun}"
        + (f" relative to {names[total.scale.peak]}, as in an online softmax" if total.scale else "")
        for var, total in totals.items()
    ]
    return Order(Kind.REDUCTION, "; ".join(said), None, totals, has_finish, frozenset(question.dead))


def _serial(error: NoTotal, names: Mapping[Var, str]) -> Order:
    return Order(
        Kind.SERIAL, f"{names[error.var]} {error.what}", jaxprs.location_of(error.eqn) if error.eqn else None
    )


def loops_of(call: Call) -> list[tuple[Equation, Order]]:
    """Each `scan` and `while` of the body, outermost first."""
    return list(_loops(call.jaxpr, names_of(call)))


def _loops(body: OpenJaxpr, names: Mapping[Var, str]) -> Iterator[tuple[Equation, Order]]:
    for eqn in body.eqns:
        inner = {
            var: names[atom]
            for r in regions(eqn)
            for var, atom in r.fixed.items()
            if jaxprs.is_among(atom, names)
        }
        if eqn.primitive.name in ("scan", "while"):
            yield eqn, _loop(Loop(eqn), inner)
        for region in regions(eqn):
            yield from _loops(jaxprs.opened(region.jaxpr), inner)


def _loop(loop: Loop, names: Mapping[Var, str]) -> Order:
    body = jaxprs.opened(loop.body.jaxpr)
    if any(map(is_ordered, jaxprs.primitives_in(body))):
        return Order(Kind.SERIAL, "it copies, signals, prints or draws random bits")
    if loop.length is None and loop.bound is None:
        return Order(Kind.SERIAL, "each turn decides whether there is another")
    pairs = enumerate(zip(loop.body.carries, loop.body.results))
    moving = {
        n: (carry.var, new) for n, (carry, new) in pairs if n not in loop.counters and new is not carry.var
    }
    shared = [var for var in body.invars if var in effects.written_by(body.eqns)]
    shared = [var for var in shared if not are_apart_at_each_turn(loop, var)]
    names = {
        **{var: names.get(var, "a scratch") for var in shared},
        **{var: f"carried value {number}" for number, (var, _) in enumerate(moving.values())},
    }
    if not names:
        return Order(Kind.PARALLEL)
    try:
        return _reduction(Question(body, list(names), results=list(moving.values())), names)
    except NoTotal as error:
        return _serial(error, names)
