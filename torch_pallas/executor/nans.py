"""Instrument a program so that repeated runs find the operation that produced a NaN in its results.

Kernels make NaNs that they then drop, so the first NaN of a run may be innocent. This program counts the operations
that it runs, and its `Controls` replace chosen NaNs with 1. One that reaches a result is found by bisection.

An operation gives birth to a NaN where its result is NaN, and would not be if every number among its operands were 1.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from torch_pallas._private import jaxprs, mosaic_rules, refs
from torch_pallas._private.types import Array, Equation, Jaxpr
from torch_pallas.errors import Location
from torch_pallas.executor import run
from torch_pallas.executor.indices import typed
from torch_pallas.executor.machine import WATCH, Machine, cells_among
from torch_pallas.executor.memory.storage import Cell, Mode
from torch_pallas.executor.operations import PRINTS
from torch_pallas.ir import regions
from torch_pallas.ir.program import Program
from torch_pallas.ir.read import arguments, read
from torch_pallas.ir.record import Call
from torch_pallas.ir.traits import ELEMENTWISE

NEVER = np.iinfo(np.int32).max
_MOST_OPERANDS = 3
# These give NaN only where they are given one.
_PASSING = frozenset(
    """abs broadcast_in_dim ceil clamp concatenate copy cummax cummin dynamic_slice dynamic_update_slice exp
    exp2 floor iota logistic max min neg pad reduce_max reduce_min repeat reshape rev roll round select_n sign slice
    sort split square squeeze stack stop_gradient tanh tile top_k transpose unstack""".split()  # noqa: SIM905
)


class Controls(NamedTuple):
    """Inputs that choose what a run records. A time is the number of a float operation, counting from 1."""

    blank: float = np.nan  # what padding and unwritten memory hold
    last_birth: int = NEVER  # later births are undone
    first_load: int = 0  # earlier loads give no NaN
    sees_loads: bool = False  # whether the sighting is of a load that gives a NaN, or else of a birth
    from_time: int = 0  # the sighting is the first from this time on,
    site: int = -1  # and at this site, unless it is -1


class Sighting(NamedTuple):
    time: Array  # so far
    site: Array  # -1 if there has been none
    step: Array
    element: Array  # its flat index in the operation's result
    operands: Array  # the first few, at that element


@dataclass(frozen=True)
class CheckedOp:
    eqn: Equation
    location: Location | None
    function: str | None  # of JAX's, which the user called
    call: Call | None  # None outside kernels
    sources: tuple[str, ...]  # the refs that its operands were loaded from


@dataclass(frozen=True)
class _Mode(Mode):
    filling: Any = np.nan

    def blank(self, shape: Sequence[int], dtype: Any) -> Any:
        return jnp.full(shape, self.filling, dtype) if is_inexact(dtype) else super().blank(shape, dtype)


def is_inexact(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and bool(jnp.issubdtype(dtype, jnp.inexact))


def _has_floats(value: object) -> bool:
    return value is not None and not isinstance(value, Cell) and is_inexact(getattr(value, "dtype", None))


def watched(program: Program, sites: list[CheckedOp]) -> Callable[..., list[Array]]:
    """Return a function from the `Controls` and the inputs to a `Sighting` and the results. Its trace fills `sites`."""
    names = jaxprs.primitives_in(program.jaxpr) | set(run.RULES)

    rank = max([1, *(len(call.grid) for call in program.calls)])

    def function(*arrays: Any) -> list[Array]:
        controls, args = Controls(*arrays[: len(Controls._fields)]), arrays[len(Controls._fields) :]
        watcher = _Watcher(controls, sites, {id(call.original): call for call in program.calls})
        zero = jnp.zeros((), np.int32)
        start = Sighting(
            zero, zero - 1, jnp.zeros(rank, np.int32), zero, jnp.zeros(_MOST_OPERANDS, np.float32)
        )
        mode, cell = _Mode(for_cpu=False, filling=controls.blank), Cell(start)
        machine = _Machine(dict.fromkeys(names, watcher.apply), mode, hidden={WATCH: cell}, watcher=watcher)
        results = machine.run(program.jaxpr, args)
        return [*cell.value, *results]

    return function


@dataclass
class _Watcher:
    controls: Controls
    sites: list[CheckedOp]
    calls: dict[int, Call]
    call: Call | None = None
    caller: Equation | None = None  # the user's call of the JAX function that is running
    sources: dict[int, tuple[object, tuple[str, ...]]] = field(default_factory=dict)  # by the id of a value

    def label(self, values: Sequence[object], names: Sequence[str]) -> None:
        for value in values:
            self.sources.setdefault(id(value), (value, tuple(dict.fromkeys(names))))

    def sources_of(self, values: Sequence[object]) -> tuple[str, ...]:
        names = (name for value in values for name in self.sources.get(id(value), (None, ()))[1])
        return tuple(dict.fromkeys(names))

    @contextlib.contextmanager
    def inside(self, call: Call | None, caller: Equation | None) -> Iterator[None]:
        outer, (self.call, self.caller) = (self.call, self.caller), (call, caller)
        try:
            yield
        finally:
            self.call, self.caller = outer

    def apply(self, machine: Machine, eqn: Equation, *args: Any) -> Any:
        name, rule = eqn.primitive.name, run.RULES.get(eqn.primitive.name)
        if name in PRINTS or name == "check":
            return []
        if name == "pallas_call":
            call = self.calls.get(id(eqn)) or read(eqn)
            with self.inside(call, None):
                return run.run_call(call, arguments(eqn, args), machine, {})
        if rule is not None and name in regions.CONSTRUCTS:
            is_library = name in regions.CALLS and mosaic_rules.is_library_function(
                jaxprs.opened(regions.callee(eqn))
            )
            with self.inside(self.call, self.caller or (eqn if is_library else None)):
                if (results := rule(machine, eqn, *args)) is not NotImplemented:
                    self.label(results or (), self.sources_of(args))
                    return results
        compute = functools.partial(_compute, machine, eqn)
        results = compute(*args)
        sources = self.sources_of(
            cells_among(args) if name in refs.ACCESSES else list(filter(_has_floats, args))
        )
        for n, result in enumerate(results):
            if not _has_floats(result) or not result.size:
                continue
            if name in refs.ACCESSES:
                results[n] = self._loaded(machine, eqn, result, sources)
            elif not cells_among(args) and name not in _PASSING:
                results[n] = self._computed(
                    machine, eqn, result, sources, args, compute(*map(_probe, args))[n]
                )
        self.label(results, sources)
        return results if eqn.primitive.multiple_results else results[0]

    def _loaded(self, machine: Machine, eqn: Equation, result: Array, sources: tuple[str, ...]) -> Array:
        time = self._note(machine, eqn, sources, jnp.isnan(result) & self.controls.sees_loads, ())
        return _without(result, jnp.isnan(result) & (time < self.controls.first_load))

    def _computed(
        self,
        machine: Machine,
        eqn: Equation,
        result: Array,
        sources: tuple[str, ...],
        args: Sequence[Any],
        probe: Array,
    ) -> Array:
        inherits = functools.reduce(
            jnp.logical_or, [jnp.isnan(x).any() for x in args if _has_floats(x)], False
        )
        born = jnp.isnan(result) & ~(jnp.isnan(probe) & inherits)
        shown = args if eqn.primitive.name in ELEMENTWISE else ()
        time = self._note(machine, eqn, sources, born & ~jnp.asarray(self.controls.sees_loads), shown)
        return _without(result, born & (time > self.controls.last_birth))

    def _note(
        self, machine: Machine, eqn: Equation, sources: tuple[str, ...], nans: Array, args: Sequence[Any]
    ) -> Array:
        """Count one operation, keep it as the sighting if it is the one that is wanted, and return its time."""
        function = None if self.caller is None else self.caller.params.get("name")
        self.sites.append(
            CheckedOp(eqn, jaxprs.location_of(self.caller or eqn), function, self.call, sources)
        )
        cell, controls, site = machine.hidden[WATCH], self.controls, len(self.sites) - 1
        old, element = cell.value, jnp.argmax(nans.reshape(-1)).astype(np.int32)
        shown = [
            jnp.broadcast_to(jnp.real(x), nans.shape).reshape(-1)[element] for x in args[:_MOST_OPERANDS]
        ]
        step = list(map(typed, machine.ids))[: len(old.step)]
        new = Sighting(
            old.time, jnp.int32(site), _vector(step, old.step), element, _vector(shown, old.operands)
        )
        wanted = (
            (old.site < 0)
            & (old.time + 1 >= controls.from_time)
            & ((controls.site < 0) | (controls.site == site))
        )
        kept = jax.tree.map(functools.partial(jnp.where, wanted & nans.any()), new, old)
        cell.value = kept._replace(time=old.time + 1)
        return cell.value.time


@dataclass(frozen=True)
class _Machine(Machine):
    watcher: _Watcher | None = None

    def run(self, jaxpr: Jaxpr, args: Sequence[Any], *, inline: bool = False) -> list[Any]:
        if self.watcher is not None and (call := self.watcher.call) is not None and jaxpr is call.jaxpr:
            for cell, name in zip(args, call.ref_names):
                self.watcher.label([cell], [name])
        return super().run(jaxpr, args, inline=inline)


def _compute(machine: Machine, eqn: Equation, *args: Any) -> list[Any]:
    return dataclasses.replace(machine, rules=run.RULES).apply(eqn, list(args))


def _probe(x: Any) -> Any:
    return jnp.where(jnp.isnan(x), x, jnp.ones_like(x)) if _has_floats(x) else x


def _without(x: Array, nans: Array) -> Array:
    return jnp.where(nans, jnp.ones_like(x), x)


def _vector(values: Sequence[Any], like: Array) -> Array:
    padding = [np.zeros((), like.dtype)] * (len(like) - len(values))
    return jnp.stack([jnp.asarray(x).astype(like.dtype) for x in (*values, *padding)])
