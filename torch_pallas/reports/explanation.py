"""The facts that every form of report shows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, mosaic
from torch_pallas.costs import estimate_program
from torch_pallas.costs.chips import CHIPS
from torch_pallas.costs.repairs import repair_costs
from torch_pallas.costs.units import time_text
from torch_pallas.errors import Location
from torch_pallas.ir.operands import round_up
from torch_pallas.ir.program import Program
from torch_pallas.ir.record import Call, Operand, Rewrite, describe, space_of
from torch_pallas.layouts.tpu.tiling import LANES, SUBLANES, Tiling, is_plain, packing
from torch_pallas.schedule import axes_of, loops_of
from torch_pallas.targets import GpuTarget, Target, TpuTarget

HEADINGS = ("operand", "", "array", "block", "tile", "notes")


@dataclass(frozen=True)
class Cover:
    """How blocks and hardware tiles cover one operand."""

    name: str
    role: str  # "prefetch", "in" or "out"
    array: str
    shape: tuple[int, ...]
    block: tuple[int, ...]
    # For the last one or two dimensions. None where the hardware has no tiles for this operand.
    tile: tuple[int, ...] | None
    space: str
    by_element: bool  # whether blocks may start anywhere, and so overlap

    @property
    def padded_block(self) -> tuple[int, ...]:
        """The block, rounded up to whole tiles."""
        tile = (1,) * (len(self.block) - len(self.tile or ())) + (self.tile or ())
        return tuple(round_up(size, unit) for size, unit in zip(self.block, tile))

    @property
    def notes(self) -> str:
        notes = [] if self.space == "vmem" else [f"in {self.space.upper()}"]
        if self.by_element:
            notes.append("placed by element")
        elif any(size and whole % size for whole, size in zip(self.shape, self.block)):
            notes.append("last block overhangs")
        if self.padded_block != self.block:
            notes.append(
                f"a block fills {math.prod(self.block) / max(math.prod(self.padded_block), 1):.0%} of its tiles"
            )
        return ", ".join(notes).replace("fills 0%", "fills under 1%")

    @property
    def cells(self) -> tuple[str, ...]:
        return self.name, self.role, self.array, str(self.block), str(self.tile or "-"), self.notes


@dataclass(frozen=True)
class Layout:
    """One `pallas_call`."""

    name: str
    grid: tuple[int | None, ...]
    covers: tuple[Cover, ...]
    location: Location | None
    orders: tuple[str, ...] = ()  # what ties together the steps of each axis, and the turns of each loop

    @property
    def title(self) -> str:
        return f"{self.name}, grid {str(self.grid).replace('None', 'dynamic')}"


@dataclass(frozen=True)
class Explanation:
    name: str
    target: Target
    rewrites: tuple[Rewrite, ...]
    written: tuple[Layout, ...]
    repaired: tuple[Layout, ...]  # empty where no block changed
    seconds: float | None = None  # the estimate of the whole, where there are repairs and the target has one
    # The seconds that each line's repairs add.
    costs: Mapping[Location | None, float] = field(default_factory=dict)

    def time_of(self, line: Location | None) -> str | None:
        """Say what the repairs at a line cost together."""
        if line not in self.costs or not self.seconds:
            return None
        if abs(self.costs[line]) < self.seconds / 200:
            return f"adds next to nothing to the {time_text(self.seconds)} in all"
        verb = "adds" if self.costs[line] > 0 else "saves"
        return f"{verb} about {time_text(abs(self.costs[line]))}, with {time_text(self.seconds)} in all"

    @property
    def headline(self) -> str:
        count = len(self.rewrites)
        repairs = f"{count} repair{'s' * (count > 1)}" if count else "no repair needed"
        return f"{self.name} on {self.target}: {repairs}"

    @property
    def schedule(self) -> list[str]:
        """What was done to the grid, in order."""
        return [rewrite.what for rewrite in self.rewrites if rewrite.schedules]

    @property
    def sections(self) -> list[tuple[str, Layout]]:
        stages = (("As written", self.written), ("As repaired", self.repaired))
        return [(f"{stage}: {layout.title}", layout) for stage, layouts in stages for layout in layouts]

    @property
    def by_line(self) -> dict[Location | None, list[Rewrite]]:
        lines: dict[Location | None, list[Rewrite]] = {}
        for rewrite in sorted(self.rewrites, key=lambda r: (r.file or "", r.line or 0)):
            lines.setdefault(rewrite.location, []).append(rewrite)
        return lines


def explain(
    program: Program, target: Target, rewrites: Sequence[Rewrite], repaired: Program | None = None
) -> Explanation:
    written = tuple(dict.fromkeys(replace(_layout(c, target), orders=_orders(c)) for c in program.calls))
    after = _layouts(
        [_renamed(call, program) for call in repaired.calls] if repaired and rewrites else [], target
    )
    is_same = _sizes(after) == _sizes(written)
    explanation = Explanation(program.name, target, tuple(rewrites), written, () if is_same else after)
    if repaired is None or not rewrites or target.name not in CHIPS:
        return explanation
    now = estimate_program(repaired, target)
    if target.family == "gpu":  # a kernel is priced from its payload, and has none before its repairs
        return replace(explanation, seconds=now.seconds)
    before = estimate_program(program, target)
    return replace(
        explanation, seconds=now.seconds, costs=repair_costs(before, now, list(explanation.by_line))
    )


def _renamed(call: Call, program: Program) -> Call:
    """A repaired body has lost the user's names for its refs. Where its operands still line up, restore them."""
    sources = [source for source in program.calls if source.name == call.name]
    changes = {}
    for role in ("prefetch", "inputs", "outputs"):
        operands, names = getattr(call, role), {tuple(o.name for o in getattr(s, role)) for s in sources}
        known = names.pop() if len(names) == 1 else ()
        known = known if len(known) == len(operands) else tuple(f"{role}[{n}]" for n in range(len(operands)))
        changes[role] = tuple(operand.replace(name=name) for operand, name in zip(operands, known))
    return call.replace(**changes)


def _orders(call: Call) -> tuple[str, ...]:
    line = lambda location: f"line {location.line}" if location else "an unknown line"
    said = lambda order: str(order) + (f", at {line(order.location)}" if order.location else "")
    axes = zip(call.grid, axes_of(call))
    return (
        *(
            f"axis {n} ({size or 'dynamic'} steps) is {said(order)}"
            for n, (size, order) in enumerate(axes)
            if size != 1
        ),
        *dict.fromkeys(
            f"the loop at {line(jaxprs.location_of(eqn))} is {said(o)}" for eqn, o in loops_of(call)
        ),
    )


def what_of(rewrite: Rewrite) -> str:
    is_named = rewrite.argument is None or f"`{rewrite.argument}`" in rewrite.what
    return rewrite.what if is_named else f"`{rewrite.argument}`: {rewrite.what}"


def cost_of(rewrite: Rewrite) -> str:
    return rewrite.cost or "no copy and no padding"


def _sizes(layouts: Sequence[Layout]) -> list[object]:
    return [(layout.grid, [cover.cells[1:] for cover in layout.covers]) for layout in layouts]


def _layouts(calls: Sequence[Call], target: Target) -> tuple[Layout, ...]:
    return tuple(dict.fromkeys(_layout(call, target) for call in calls))


def _layout(call: Call, target: Target) -> Layout:
    roles = {"prefetch": call.prefetch, "in": call.inputs, "out": call.outputs}
    covers = tuple(
        Cover(
            operand.name,
            role,
            describe(operand),
            operand.shape,
            operand.block_shape,
            _tile(operand, target),
            space_of(operand),
            any(not isinstance(dim, pl.Blocked | pl.Squeezed) for dim in operand.block),
        )
        for role, operands in roles.items()
        for operand in operands
    )
    return Layout(call.name, call.grid, covers, call.location)


def _tile(operand: Operand, target: Target) -> tuple[int, ...] | None:
    if not operand.shape or 0 in operand.block_shape or not is_plain(operand.dtype):
        return None
    if isinstance(target, GpuTarget):
        # Triton holds a block as one value, with a power of two for each side.
        return tuple(map(pl.next_power_of_2, operand.block_shape[-2:]))
    if not isinstance(target, TpuTarget) or space_of(operand) != "vmem":
        return None
    tiling = Tiling(target.generation, mosaic.is_lenient())
    if len(operand.shape) == 1:
        return (tiling.vector_tile(operand.shape[0], operand.dtype),)
    # An array with few rows gets a lower tile.
    rows = min(pl.next_power_of_2(operand.shape[-2]), SUBLANES * packing(operand.dtype))
    return max(rows, tiling.least_rows(operand.dtype)), LANES
