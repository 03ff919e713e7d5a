"""A traced function: JAX code around any number of `pallas_call`s."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch_pallas._private import jaxprs
from torch_pallas._private.types import Equation, Jaxpr
from torch_pallas.errors import Location
from torch_pallas.ir.emit import Handler, emit
from torch_pallas.ir.interpret import Override, Rules, evaluate, rules_where
from torch_pallas.ir.read import read
from torch_pallas.ir.record import Call, Rewrite


@dataclass(frozen=True, eq=False)
class Program:
    """A function from flat arrays to a flat list of arrays."""

    name: str  # of the user's kernel
    location: Location | None  # of its definition
    jaxpr: Jaxpr  # closed
    x64: bool = False  # whether it was traced with 64-bit types on
    rewrites: tuple[Rewrite, ...] = ()
    donated: tuple[int, ...] = ()  # inputs whose memory may hold the results, in the results' order
    optimize: bool | None = None  # from tp.kernel; the programs that are derived from this one keep it

    # Whether its float64 values come only from JAX's 64-bit defaults, and so run in float32.
    in_float32: bool = False
    long_inputs: tuple[int, ...] = ()  # int32 inputs that stand for int64 tensors, in a trace of 32 bits
    unrepaired: "Program | None" = None  # what a target's repairs made it from

    @staticmethod
    def trace(function: Callable[..., Sequence[Any]], avals: Sequence[Any], name: str = "") -> "Program":
        name = name or getattr(function, "__name__", "kernel")
        return Program(name, None, jaxprs.trace(function, avals), jaxprs.x64_enabled())

    @property
    def in_avals(self) -> list[Any]:
        return list(self.jaxpr.in_avals)

    @property
    def out_avals(self) -> list[Any]:
        return list(self.jaxpr.out_avals)

    @functools.cached_property
    def calls(self) -> list[Call]:
        """Every `pallas_call`, however deeply nested."""
        return [read(eqn) for eqn in jaxprs.equations(self.jaxpr) if eqn.primitive.name == "pallas_call"]

    @property
    def kernel_location(self) -> Location | None:
        """The line of the `pallas_call` if there is only one, and else that of the function."""
        return (self.calls[0].location if len(self.calls) == 1 else None) or self.location

    def __call__(self, *args: Any) -> list[Any]:
        return evaluate(self.jaxpr, args)

    def replace(self, **changes: Any) -> "Program":
        return dataclasses.replace(self, **changes)

    def retrace(
        self, function: Callable[..., Sequence[Any]], avals: Sequence[Any] | None = None
    ) -> "Program":
        """Return a program of the same kernel that computes `function`."""
        with jaxprs.x64(self.x64):
            return self.replace(jaxpr=jaxprs.trace(function, self.in_avals if avals is None else avals))

    def replaying(self, rules: Rules) -> "Program":
        """Return the program with `rules` applied as `evaluate` applies them."""
        return self.retrace(lambda *args: evaluate(self.jaxpr, args, rules))

    def replacing(self, applies: Callable[[Equation], object], rule: Override) -> "Program":
        """Apply `rule` to the equations for which `applies` holds. Return this program itself if there are none."""
        return self.replaying(rules) if (rules := rules_where(self.jaxpr, applies, rule)) else self

    def in_order(self, order: Sequence[int]) -> "Program":
        """Return the program whose nth result is this one's result `order[n]`."""
        return self.retrace(lambda *args: list(map(self(*args).__getitem__, order)))

    def map_calls(self, handler: Handler) -> "Program":
        """Replace each `pallas_call` with what `handler(call, args)` computes."""
        known = {id(call.original): call for call in self.calls}
        return self.replaying(
            {"pallas_call": lambda eqn, *args: handler(known.get(id(eqn)) or read(eqn), args)}
        )

    def rescheduled(self, policy: Callable[[Call], Call]) -> "Program":
        """Put each call through `policy`, which may make two of one. Nothing is traced if none changes."""
        chosen = {id(call.original): policy(call) for call in self.calls if call.original}
        if all(chosen.get(id(call.original), call) is call for call in self.calls):
            return self
        return self.repair_calls(lambda call: chosen.get(id(call.original), call))

    def repair_calls(self, repair: Callable[[Call], Call], handler: Handler = emit) -> "Program":
        """Put each call through `repair` and then `handler`, and list the repairs that were made."""
        repaired: dict[Call, Call] = {}

        def handle(call: Call, args: Sequence[Any]) -> Sequence[Any]:
            if call not in repaired:
                repaired[call] = repair(call)
            return handler(repaired[call], args)

        program = self.map_calls(handle)
        made = [rewrite for call in repaired.values() for rewrite in call.rewrites]
        return program.replace(rewrites=tuple(dict.fromkeys([*self.rewrites, *made])))
