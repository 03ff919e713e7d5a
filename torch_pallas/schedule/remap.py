"""Put a call on another grid. This alone rewrites index maps, program ids and dimension semantics.

grid (8, 6)  ->  (8, 2, 3)      Remap(call, (8, 2, 3), sources=(0, 1, 1), computed={1: lambda at: 3 * at(1) + at(2)})
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jax.experimental import pallas as pl

from torch_pallas._private.types import Ref
from torch_pallas.ir.interpret import Rules, evaluate
from torch_pallas.ir.record import Call, Operand

At = Callable[[int], Any]  # gives the index along an axis of the new grid


@dataclass(frozen=True)
class Remap:
    call: Call
    grid: Sequence[int | None]
    # The old axis that each new one is made from. None adds one, which is parallel unless it is last.
    sources: Sequence[int | None]
    # For old axes whose index is not that of their new axis: a function of `At`, and of the refs of `tables`.
    computed: Mapping[int, Callable[..., Any]] = field(default_factory=dict)
    tables: tuple[Operand, ...] = ()  # more scalar prefetch arrays, before the call's own

    @staticmethod
    def with_first_axis(call: Call, size: int, tables: tuple[Operand, ...] = ()) -> "Remap":
        return Remap(call, (size, *call.grid), (None, *range(len(call.grid))), tables=tables)

    @staticmethod
    def with_last_axis(call: Call, size: int) -> "Remap":
        """The steps of the new axis run in order, so no target may share them out."""
        return Remap(call, (*call.grid, size), (*range(len(call.grid)), None))

    @staticmethod
    def resized(call: Call, sizes: Mapping[int, int], **more: Any) -> "Remap":
        return Remap(call, [sizes.get(a, n) for a, n in enumerate(call.grid)], range(len(call.grid)), **more)

    def index(self, axis: int, at: At = pl.program_id, tables: Sequence[Ref] = ()) -> Any:
        """The index along an old axis. By default, from inside the new body."""
        return self.computed[axis](at, *tables) if axis in self.computed else at(self.sources.index(axis))

    def old_step(self, step: Sequence[Any]) -> list[Any]:
        """Turn the arguments of a new index map into those of an old one."""
        rank, end = len(self.grid), len(self.grid) + len(self.tables)
        ids = [self.index(axis, step.__getitem__, step[rank:end]) for axis in range(len(self.call.grid))]
        return [*ids, *step[end:]]

    def moved(self, operand: Operand) -> Operand:
        """The operand that gets the blocks that this one got."""
        return operand.replace(index_map=lambda *step: operand.index_map(*self.old_step(step)))

    def rules(self, tables: Sequence[Ref] = ()) -> Rules:
        """Under these, the old body sees the old grid."""
        size = lambda axis: self.call.grid[axis] or pl.num_programs(self.sources.index(axis))
        return {
            "program_id": lambda eqn: self.index(eqn.params["axis"], tables=tables),
            "num_programs": lambda eqn: size(eqn.params["axis"]),
        }

    def run_within(self, sizes: Mapping[int, Any], given: Sequence[Ref]) -> None:
        """Run the old body as if some of its axes had these sizes. The steps past them do nothing."""
        rules, inside = self.rules(), True
        size = lambda eqn: (
            sizes[axis] if (axis := eqn.params["axis"]) in sizes else rules["num_programs"](eqn)
        )
        for axis, length in sizes.items():
            inside &= self.index(axis) < length

        @pl.when(inside)
        def _() -> None:
            evaluate(self.call.jaxpr, given, {**rules, "num_programs": size})

    def apply(
        self,
        placed: Mapping[int, Operand] | None = None,
        body: Callable[..., Any] | None = None,
        **changes: Any,
    ) -> Call:
        """`placed` replaces some operands, by their old numbers, with ones that are written for the new grid.

        `body` and `changes` replace those fields of the new call.
        """
        call, count, placed = self.call, len(self.tables), placed or {}
        blocked = [placed.get(ref) or self.moved(call.operands[ref]) for ref in call.blocked]

        def replay(*given: Ref) -> None:
            evaluate(call.jaxpr, given[count:], self.rules(given[:count]))

        params = changes.pop("compiler_params", call.compiler_params)
        if (kinds := getattr(params, "dimension_semantics", None)) is not None:
            params = params.replace(
                dimension_semantics=tuple(
                    ("arbitrary" if 0 < new == len(self.grid) - 1 else "parallel")
                    if old is None
                    else kinds[old]
                    for new, old in enumerate(self.sources)
                )
            )
        fields = {
            "grid": tuple(self.grid),
            "prefetch": (*self.tables, *call.prefetch),
            "inputs": tuple(blocked[: len(call.inputs)]),
            "outputs": tuple(blocked[len(call.inputs) :]),
            "aliases": tuple((source + count, result) for source, result in call.aliases),
            "body": body or replay,
            "compiler_params": params,
        }
        return self._with_sizes_in_order(call.replace(**fields | changes))

    def _with_sizes_in_order(self, new: Call) -> Call:
        """The sizes of dynamic axes are a call's first arguments."""
        order = [self.call.dynamic_axes.index(self.sources[axis] or 0) for axis in new.dynamic_axes]
        if order == sorted(order):
            return new
        return new.around(before=lambda *args: [*(args[n] for n in order), *args[len(order) :]])
