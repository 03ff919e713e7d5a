"""Bound the part of each ref that each step touches, by interval arithmetic on the body's indices."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.jaxprs import Equation, Jaxpr, Var
from torch_pallas.ir import loops
from torch_pallas.ir.interpret import CALLS
from torch_pallas.ir.scalars import Known, apply_known
from torch_pallas.ir.usage import NESTING, covers

Ends = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Range:
    """Where the elements of an integer lie at each step."""

    ends: Ends | None  # the least and the greatest, which broadcast to the grid; None where data decides
    axes: frozenset[int] = frozenset()  # the grid axes that it is computed from

    @property
    def exact(self) -> Known:
        return self.ends[0] if self.ends is not None and self.ends[0] is self.ends[1] else None


def footprints_of(body: Jaxpr, ids: Sequence[Known]) -> list[list[Range] | None]:
    """For each ref, the indices that its accesses may use in each dimension. None if it has no access."""
    walk = _Walk(ids, [None] * len(body.invars))
    walk.run(body, {var: position for position, var in enumerate(body.invars)})
    return walk.found


def _exactly(value: Any, axes: frozenset[int] = frozenset()) -> Range:
    known = None if value is None else np.asarray(value, np.int64)
    return Range(None if known is None else (known, known), axes)


def _corners(function: Callable[..., Any]) -> Callable[..., Ends]:
    def bound(*operands: Ends) -> Ends:
        corners = [function(*corner) for corner in itertools.product(*operands)]
        return functools.reduce(np.minimum, corners), functools.reduce(np.maximum, corners)

    return bound


def _hull(*operands: Ends) -> Ends:
    lows, highs = zip(*operands)
    return functools.reduce(np.minimum, lows), functools.reduce(np.maximum, highs)


def _selected(which: Ends, *cases: Ends) -> Ends:
    low, high = _hull(*cases)
    for number, case in enumerate(cases):
        sure = (which[0] == number) & (which[1] == number)
        low, high = np.where(sure, case[0], low), np.where(sure, case[1], high)
    return low, high


_MONOTONE = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
_KEEPING = ("broadcast_in_dim", "broadcast_to", "reshape", "squeeze", "multiple_of", "max_contiguous")
_RULES: dict[str, Callable[..., Ends]] = {
    **{name: _corners(function) for name, function in _MONOTONE.items()},
    **dict.fromkeys((*_KEEPING, "convert_element_type"), lambda ends: ends),
    "lt": _corners(lambda a, b: (a < b).astype(np.int64)),
    "select_n": _selected,
}


def _combined(rule: Callable[..., Ends] | None, operands: Sequence[Range]) -> Range:
    known = rule is not None and all(operand.ends is not None for operand in operands)
    axes = frozenset().union(*(operand.axes for operand in operands))
    return Range(rule(*(operand.ends for operand in operands)) if rule and known else None, axes)


@dataclass
class _Walk:
    ids: Sequence[Known]
    found: list[list[Range] | None]

    def run(self, jaxpr: Jaxpr, env: dict[Var, Any]) -> list[Any]:
        """`env` holds the number of each ref, and a `Range` for each value."""
        for eqn in jaxpr.eqns:
            args = [_lookup(env, atom) for atom in eqn.invars]
            if eqn.primitive.name in NESTING:
                env.update(zip(eqn.outvars, self._nested(eqn, env)))
                continue
            for atom, arg in zip(eqn.invars, args):
                if isinstance(arg, int):
                    self._touch(arg, _indices(eqn, atom, env))
            ranges = [arg if isinstance(arg, Range) else Range(None) for arg in args]
            env.update(zip(eqn.outvars, self._results(eqn, ranges)))
        return [_lookup(env, atom) for atom in jaxpr.outvars]

    def _touch(self, ref: int, ranges: list[Range]) -> None:
        before = self.found[ref]
        self.found[ref] = (
            ranges if before is None else [_combined(_hull, pair) for pair in zip(before, ranges)]
        )

    def _results(self, eqn: Equation, args: Sequence[Range]) -> list[Range]:
        name, unknown = eqn.primitive.name, _combined(None, args)
        dtype = getattr(eqn.outvars[0].aval, "dtype", None) if len(eqn.outvars) == 1 else None
        if name == "program_id":
            return [_exactly(self.ids[eqn.params["axis"]], frozenset({eqn.params["axis"]}))]
        if not isinstance(dtype, np.dtype) or dtype.kind not in "biu":
            return [unknown] * len(eqn.outvars)
        if name == "iota":
            result = Range((np.asarray(0), np.asarray(eqn.params["shape"][eqn.params["dimension"]] - 1)))
        elif (exact := apply_known(eqn, [arg.exact for arg in args], ())[0]) is not None:
            result = _exactly(exact, unknown.axes)
        else:
            result = _combined(_RULES.get(name), args)
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        wraps = result.ends is not None and ((result.ends[0] < low).any() or (result.ends[1] > high).any())
        return [unknown if wraps else result]

    def _nested(self, eqn: Equation, env: dict[Var, Any]) -> list[Any]:
        name, results = eqn.primitive.name, []
        unknown = _combined(None, [arg for a in eqn.invars if isinstance(arg := _lookup(env, a), Range)])
        for inner, operands in jaxprs.bindings(eqn):
            local = {var: _lookup(env, atom) for var, atom in operands.items()}
            if name in ("scan", "while"):
                local = _in_loop(eqn, inner, local, env, unknown)
            results = self.run(inner, local)
        return results if name in CALLS else [unknown] * len(eqn.outvars)


def _in_loop(
    eqn: Equation, inner: Jaxpr, local: dict[Var, Any], env: dict[Var, Any], unknown: Range
) -> dict[Var, Any]:
    """What changes from turn to turn is not known, except for counters."""
    stops = {}
    if eqn.primitive.name == "scan":
        changing = inner.invars[jaxprs.scan_counts(eqn)[0] :]
        for var in (changing[position] for position in loops.scan_counters(eqn)):
            stops[var] = _combined(_RULES["add"], [local[var], _exactly(eqn.params["length"])])
    else:
        changing = inner.invars[len(inner.invars) - len(eqn.outvars) :]
        counted = loops.while_counter(eqn)
        if counted is not None and inner is jaxprs.opened(eqn.params["body_jaxpr"]):
            stops[changing[counted[0]]] = _lookup(env, counted[1])
    between = lambda start, stop: (start[0], np.maximum(start[0], stop[1] - 1))
    counters = {var: _combined(between, [local[var], stop]) for var, stop in stops.items()}
    return {**local, **dict.fromkeys(changing, unknown), **counters}


def _lookup(env: dict[Var, Any], atom: Any) -> Any:
    if hasattr(atom, "aval") and not jaxprs.is_literal(atom):
        return env.get(atom, Range(None))
    value = np.asarray(getattr(atom, "val", atom))
    return _exactly(value) if value.dtype.kind in "biu" and not value.shape else Range(None)


def _indices(eqn: Equation, ref: Var, env: dict[Var, Any]) -> list[Range]:
    everything = [Range((np.asarray(0), np.asarray(size - 1))) for size in ref.aval.shape]
    views, masked = [], False
    if eqn.primitive.name in refs.ACCESSES:
        views, masked = [refs.decode_access(eqn, eqn.invars).transforms], "args_tree" in eqn.params
    elif eqn.primitive.name in ("dma_start", "dma_wait"):
        copy = refs.decode_copy(eqn, eqn.invars)
        views = [seen for base, seen in map(refs.split_view, (copy.source, copy.destination)) if base is ref]
    if len(views) != 1 or covers(views[0]) or not isinstance(views[0][0], refs.Indexer):
        return everything
    ranges = [_reached(index, env) for index in views[0][0].indices]
    # An index that strays is masked or an error in a masked access, but is wrapped or clamped in a plain one.
    strays = lambda found, size: found.ends and ((found.ends[0] < 0).any() or (found.ends[1] >= size).any())
    pairs = zip(ranges, ref.aval.shape)
    return [dataclasses.replace(r, ends=None) if not masked and strays(r, size) else r for r, size in pairs]


def _reached(index: Any, env: dict[Var, Any]) -> Range:
    if not isinstance(index, pl.Slice):
        return _lookup(env, index)
    last = lambda start, size: (start[0], start[1] + (size[1] - 1) * index.stride)
    return _combined(last, [_lookup(env, index.start), _lookup(env, index.size)])
