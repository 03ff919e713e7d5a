"""Interval analysis: the least and greatest value that each integer array or ref of a program may hold.

rows = pl.program_id(0) * 128 + jnp.arange(128)      on a grid of 4: from 0 to 511
page = jnp.clip(table[i], 0, 99)                     from 0 to 99, whatever the table holds
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from torch_pallas._private import jaxprs, pallas, refs
from torch_pallas._private.types import Atom, Equation, Jaxpr, Literal, Var
from torch_pallas.ir.regions import Kind, Loop, Region, kind_of, regions
from torch_pallas.ir.traits import MOVES
from torch_pallas.ir.walk import Domain, Visit, walk

_ROUNDS_BEFORE_WIDENING = 2


class Range(NamedTuple):
    low: int
    high: int
    # Whether it is an int32 that stands for an int64, in a function that traces only with JAX's 32-bit defaults.
    is_long: bool = False

    def __or__(self, other: "Range") -> "Range":
        return Range(min(self.low, other.low), max(self.high, other.high), self.is_long or other.is_long)

    def is_within(self, low: int, high: int) -> bool:
        return low <= self.low and self.high <= high


INT32, LONG = Range(-(2**31), 2**31 - 1), Range(-(2**63), 2**63 - 1, is_long=True)
_ZERO = Range(0, 0)


def range_of_type(dtype: object) -> Range:
    """Return the range of an integer dtype. Other dtypes get that of a bool, as a placeholder."""
    if isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.integer):
        return Range(int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max))
    return Range(0, 1)


def _is_integer(atom: Atom) -> bool:
    dtype = getattr(atom.aval, "dtype", None)
    return isinstance(dtype, np.dtype) and (dtype == np.bool_ or jnp.issubdtype(dtype, jnp.integer))


def _range_of_value(value: Any, atom: Atom) -> Range:
    if not _is_integer(atom) or isinstance(value, jax.core.Tracer) or not np.size(value):
        return range_of_type(getattr(atom.aval, "dtype", None))
    return Range(int(np.min(np.asarray(value))), int(np.max(np.asarray(value))))


class Ranges(Domain[Range]):
    """Maps a variable, at any depth, to its range. A ref's range covers every value that is stored in it."""

    def __init__(
        self, jaxpr: Jaxpr, given: Mapping[Var, Range] | None = None, grid: Sequence[int | None] = ()
    ) -> None:
        self._table: dict[Var, Range] = {}
        self._held: dict[Var, Range] = {}  # by the origin of each ref
        self._growths: dict[Var, int] = {}
        self._sizes = [Range(0, INT32.high) if size is None else Range(size, size) for size in grid]
        self._settled(jaxpr, given or {})

    def __getitem__(self, atom: Atom | int) -> Range:
        if isinstance(atom, int | np.integer):
            return Range(int(atom), int(atom))
        return self.literal(atom) if jaxprs.is_literal(atom) else self._table.get(atom) or self.unknown(atom)

    def unknown(self, var: Atom) -> Range:
        return range_of_type(getattr(var.aval, "dtype", None))

    def literal(self, atom: Literal) -> Range:
        return _range_of_value(atom.val, atom)

    def _settled(self, jaxpr: Jaxpr, given: Mapping[Var, Range]) -> None:
        """Iterate to a fixed point, since a store in one step reaches an earlier load in the next."""
        constants = zip(jaxprs.opened(jaxpr).constvars, jaxprs.constants(jaxpr))
        given = {**{var: _range_of_value(value, var) for var, value in constants}, **given}
        for var in (var for var in jaxprs.parameters(jaxpr) if refs.is_ref(var.aval)):
            self._held[var] = given.get(var, self.unknown(var))
        while True:
            before, facts = dict(self._held), walk(jaxpr, self, given)
            self._note({var: self._held.get(var) or facts[var] for var in jaxprs.parameters(jaxpr)})
            self._note(facts.known, but=self._held)
            if self._held == before:
                return

    def _note(self, known: Mapping[Var, Range], but: Mapping[Var, Range] | None = None) -> None:
        for var, found in known.items():
            if but is None or var not in but:
                self._table[var] = found | self._table.get(var, found)

    def entered(self, visit: Visit[Range], region: Region, facts: Mapping[Var, Range]) -> None:
        held = {
            var: self._held.get(visit.facts.origin(a), _ZERO)
            for var, a in region.operands.items()
            if refs.is_ref(a.aval)
        }
        self._note({**facts, **held})

    def _fitted(self, found: Range | None, var: Var, is_long: bool = False) -> Range:
        """Widen a range that may overflow to that of its dtype."""
        whole = LONG if is_long and var.aval.dtype == np.int32 else self.unknown(var)
        fits = found is not None and _is_integer(var) and found.is_within(whole.low, whole.high)
        return found._replace(is_long=whole.is_long) if found and fits else whole

    def _store(self, ref: Var, value: Range | None, is_long: bool = False) -> None:
        old = self._held.setdefault(ref, _ZERO)
        is_long = is_long or old.is_long or bool(value and value.is_long)
        new = self._fitted(value and old | value, ref, is_long) if _is_integer(ref) else old
        self._growths[ref] = self._growths.get(ref, 0) + (new != old)
        is_growing = new != old and self._growths[ref] > 4 * _ROUNDS_BEFORE_WIDENING
        self._held[ref] = self._fitted(None, ref, is_long) if is_growing else new

    def transfer(self, visit: Visit[Range]) -> Sequence[Range]:
        eqn, name = visit.eqn, visit.name
        if visit.refs:
            return self._access(visit)
        if not any(map(_is_integer, eqn.outvars)):
            return self.unknowns(visit)
        args = visit.args
        if name in ("program_id", "num_programs") and eqn.params["axis"] < len(self._sizes):
            size = self._sizes[eqn.params["axis"]]
            return [Range(0, max(size.high - 1, 0)) if name == "program_id" else size]
        if name == "sort":
            return args
        if name == "top_k":
            return [args[0], Range(0, eqn.invars[0].aval.shape[-1])]
        data = [arg for arg, _ in _data_of(eqn, args)]
        is_long = any(arg.is_long for arg in data) and name not in _NOT_LONG
        if not all(_is_integer(atom) for _, atom in _data_of(eqn, args)) and name not in _NOT_LONG:
            return self.unknowns(visit)
        found = _RULES[name](eqn, *args) if name in _RULES else _union(*data) if name in _KEEPING else None
        if name == "convert_element_type" and eqn.outvars[0].aval.dtype == np.bool_:
            found = None
        return [self._fitted(found, var, is_long) for var in eqn.outvars]

    def _access(self, visit: Visit[Range]) -> Sequence[Range]:
        eqn, facts, ref = visit.eqn, visit.facts, visit.refs[0]
        is_plain = all(isinstance(transform, refs.Indexer) for transform in refs.transforms_of(eqn))
        if visit.name in refs.READS | refs.WRITES and is_plain:
            access = refs.decode_access(eqn, eqn.invars)
            if visit.name in refs.WRITES:
                self._store(ref, facts[access.value])
            held = self._held.setdefault(ref, _ZERO)
            others = [access.other, access.value if access.mask is not None else None]
            return [_union(held, *(facts[atom] for atom in others if atom is not None))]
        if visit.name == "dma_start" and is_plain and not eqn.params.get("add"):
            copy = refs.decode_copy(eqn, eqn.invars)
            source, destination = (
                facts.origin(refs.split_view(end)[0]) for end in (copy.source, copy.destination)
            )
            self._store(destination, self._held.setdefault(source, _ZERO))
        elif visit.name not in (*refs.READS, "dma_wait"):
            is_long = visit.name in refs.UPDATES and facts[refs.decode_access(eqn, eqn.invars).value].is_long
            for written in visit.refs:
                self._store(written, None, is_long)
        return self.unknowns(visit)

    def branch(self, visit: Visit[Range], branches: Sequence[Region]) -> Sequence[Range]:
        return [_union(*each) for each in zip(*(visit.enter(branch).results for branch in branches))]

    def scope(self, visit: Visit[Range], body: Region) -> Sequence[Range]:
        results = visit.enter(body).results
        self._note({var: self._held.get(var, _ZERO) for var in refs.allocated_by(visit.eqn)})
        return results

    def loop(self, visit: Visit[Range], loop: Loop) -> Sequence[Range]:
        _, _, carry, rows = loop.split(visit.args)
        inside, after = {}, {}
        for n in loop.counters if loop.length is not None else ():
            inside[n] = carry[n]._replace(high=carry[n].high + max((loop.length or 0) - 1, 0))
        if loop.bound is not None:
            n, stop = loop.bound[0], visit.facts[loop.bound[1]]
            inside[n] = Range(
                carry[n].low, max(stop.high - 1, carry[n].low), carry[n].is_long or stop.is_long
            )
        for n, var in ((n, visit.eqn.outvars[n]) for n in inside):
            after[n] = self._fitted(
                carry[n] | inside[n]._replace(high=inside[n].high + 1), var, inside[n].is_long
            )
        for turn in itertools.count():
            given = [inside.get(n, each) for n, each in enumerate(carry)]
            results = visit.enter(loop.body, given, rows).results
            grown = [after.get(n, old | new) for n, (old, new) in enumerate(zip(carry, results))]
            if grown == list(carry):
                break
            is_last = turn >= _ROUNDS_BEFORE_WIDENING
            carry = [
                self._fitted(None, var, new.is_long) if is_last and new != old else new
                for old, new, var in zip(carry, grown, visit.eqn.outvars)
            ]
        if loop.length is None:
            visit.enter(loop.test, carry)
        return [*carry, *results[len(carry) :]]

    def other(self, visit: Visit[Range]) -> Sequence[Range]:
        if visit.name == "pallas_call":
            return self._kernel(visit)
        if kind_of(visit.eqn) is Kind.MAP:
            return visit.enter(regions(visit.eqn)[0]).results
        for written in visit.refs:
            self._store(written, None)
        is_long = any(arg.is_long for arg in visit.args)
        return [self._fitted(None, var, is_long) for var in visit.eqn.outvars]

    def _kernel(self, visit: Visit[Range]) -> Sequence[Range]:
        eqn, (body,), outer = visit.eqn, regions(visit.eqn), self._sizes
        variables = jaxprs.opened(body.jaxpr).invars
        mapping, dynamic = eqn.params["grid_mapping"], iter(visit.args[len(eqn.params["jaxpr"].constvars) :])
        sizes = [next(dynamic) if size is None else Range(size, size) for size in pallas.grid_of(eqn)]
        self._sizes = [size for axis, size in enumerate(sizes) if axis not in mapping.vmapped_dims]
        given = dict.fromkeys(variables, _ZERO) | {v: visit.facts[a] for v, a in body.fixed.items()}
        pairs = [(variables[source], body.results[n]) for source, n in eqn.params["input_output_aliases"]]
        for _ in range(2 if pairs else 1):  # the two refs of a pair may be one array
            self._settled(body.jaxpr, given | {result: given[source] for source, result in pairs})
            for source, result in pairs:
                whole = self._held[source] | self._held[result]
                given[source] = whole if whole == given[source] else self._fitted(None, source, whole.is_long)
        for block in mapping.block_mappings:
            index_map = block.index_map_jaxpr
            steps = [Range(0, min(max(size.high - 1, 0), INT32.high)) for size in sizes]
            tables = [visit.facts[body.fixed[var]] for var in variables[: mapping.num_index_operands]]
            self._settled(index_map, dict(zip(jaxprs.opened(index_map).invars, [*steps, *tables])))
        for written in visit.refs:
            self._store(written, None)
        self._sizes = outer
        return [self._held[result] for result in body.results]


def data_operands(eqn: Equation) -> range | list[int]:
    """Return the positions of the operands that reach the result, and do not only choose among the others."""
    name = eqn.primitive.name
    if name.startswith("scatter"):
        return [0, 2]
    counts = {"gather": 1, "dynamic_slice": 1, "roll": 1, "dynamic_update_slice": 2}
    return range(name == "select_n", counts.get(name, len(eqn.invars)))


def _data_of(eqn: Equation, args: Sequence[Range]) -> list[tuple[Range, Atom]]:
    return [(args[n], eqn.invars[n]) for n in data_operands(eqn)]


def _union(*ranges: Range) -> Range:
    return functools.reduce(Range.__or__, ranges)


def _corners(function: Callable[..., int]) -> Callable[..., Range]:
    """The interval rule for a function whose extremes are at the ends of its operands' ranges."""

    def rule(eqn: Equation, *args: Range) -> Range:
        values = [function(*corner) for corner in itertools.product(*(arg[:2] for arg in args))]
        return Range(min(values), max(values))

    return rule


def _quotient(eqn: Equation, x: Range, y: Range) -> Range | None:
    truncated = _corners(lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1))
    size = max(-x.low, x.high, 1)
    return truncated(eqn, x, y) if y.low > 0 or y.high < 0 else Range(-size, size)


def _remainder(eqn: Equation, x: Range, y: Range) -> Range:
    most = max(-y.low, y.high) - 1 if y.low > 0 or y.high < 0 else 2**64
    return Range(max(min(x.low, 0), -most), min(max(x.high, 0), most))


def _bitwise(eqn: Equation, x: Range, y: Range) -> Range:
    positive = [each.high for each in (x, y) if each.low >= 0]
    if positive and eqn.primitive.name == "and":
        return Range(0, min(positive))
    top = 2 ** max(max(~each.low, each.high).bit_length() for each in (x, y))
    return Range(0 if len(positive) == 2 else -top, top - 1)


def _shifted(eqn: Equation, x: Range, by: Range) -> Range | None:
    name, bits = eqn.primitive.name, 64 if x.is_long else 8 * eqn.outvars[0].aval.dtype.itemsize
    if not by.is_within(0, bits - 1):
        return None if name == "shift_left" or x.low < 0 or x.high >> (bits - 1) else Range(0, x.high)
    if name == "shift_right_logical" and x.low < 0:
        return Range(0, (2**bits - 1) >> by.low)
    if name == "shift_right_arithmetic" and x.high >> (bits - 1) > 0:
        return None
    return _corners(int.__lshift__ if name == "shift_left" else int.__rshift__)(eqn, x, by)


def _summed(count: Callable[[Equation], int]) -> Callable[..., Range]:
    return lambda eqn, x: Range(min(x.low, 0) * count(eqn), max(x.high, 0) * count(eqn))


def _shape(eqn: Equation, operand: int = 0) -> tuple[int, ...]:
    return tuple(eqn.invars[operand].aval.shape)


def _scattered_sum(eqn: Equation, x: Range, _: Range, terms: Range) -> Range:
    added = _summed(lambda eqn: math.prod(_shape(eqn, 2)))(eqn, terms)
    return Range(x.low + added.low, x.high + added.high)


def _gathered(eqn: Equation, x: Range, _: Range) -> Range | None:
    fill = eqn.params.get("fill_value")
    if "FILL" not in str(eqn.params["mode"]):
        return x
    return None if fill is None else x | Range(int(fill), int(fill))


def _selected(eqn: Equation, which: Range, *cases: Range) -> Range:
    return _union(*(cases[which.low : which.high + 1] if which.is_within(0, len(cases) - 1) else cases))


def _less(eqn: Equation, x: Range, y: Range) -> Range:
    if not _is_integer(eqn.invars[0]):
        return Range(0, 1)
    name = eqn.primitive.name
    (x, y), slack = (x, y) if name[0] == "l" else (y, x), name[1] == "e"
    return Range(int(x.high < y.low + slack), int(x.low < y.high + slack))


_KEEPING = MOVES | {"scatter", "scatter-max", "scatter-min", "multiple_of", "within", "convert_element_type"}
_KEEPING |= {"reduce_max", "reduce_min", "cummax", "cummin"}
_NOT_LONG = {"argmax", "argmin", "lt", "le", "gt", "ge", "bitcast_convert_type", "clz", "population_count"}
_RULES: dict[str, Callable[..., Range | None]] = {
    "add": _corners(int.__add__),
    "sub": _corners(int.__sub__),
    "mul": _corners(int.__mul__),
    "neg": _corners(int.__neg__),
    "max": _corners(max),
    "min": _corners(min),
    "clamp": _corners(lambda low, x, high: min(max(x, low), high)),
    "sign": _corners(lambda x: (x > 0) - (x < 0)),
    "abs": lambda eqn, x: Range(max(x.low, -x.high, 0), max(-x.low, x.high)),
    "square": lambda eqn, x: Range(0, max(-x.low, x.high) ** 2),
    "integer_pow": lambda eqn, x: _corners(lambda x: x ** abs(eqn.params["y"]))(eqn, x) | _ZERO,
    "not": lambda eqn, x: Range(~x.high, ~x.low),
    "div": _quotient,
    "rem": _remainder,
    **dict.fromkeys(("and", "or", "xor"), _bitwise),
    **dict.fromkeys(("shift_left", "shift_right_arithmetic", "shift_right_logical"), _shifted),
    **dict.fromkeys(("lt", "le", "gt", "ge"), _less),
    **dict.fromkeys(("clz", "population_count"), lambda eqn, x: Range(0, 64)),
    **dict.fromkeys(("argmax", "argmin"), lambda eqn, x: Range(0, _shape(eqn)[eqn.params["axes"][0]] - 1)),
    "iota": lambda eqn: Range(0, max(eqn.params["shape"][eqn.params["dimension"]] - 1, 0)),
    "reduce_sum": _summed(lambda eqn: math.prod(_shape(eqn)[axis] for axis in eqn.params["axes"])),
    "cumsum": _summed(lambda eqn: _shape(eqn)[eqn.params["axis"]]),
    "dot_general": lambda eqn, x, y: _summed(
        lambda eqn: math.prod(_shape(eqn)[axis] for axis in eqn.params["dimension_numbers"][0][0])
    )(eqn, _corners(int.__mul__)(eqn, x, y)),
    "scatter-add": _scattered_sum,
    "gather": _gathered,
    "select_n": _selected,
}
