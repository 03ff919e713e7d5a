"""Write the scalar part of a kernel's body as Python, which `rehearsal` runs to count and time the rest.

The body is cut into stretches: operations with no branch, loop or copy among them. The script keeps only the integer
arithmetic that decides which stretches run and what is copied:

    @pl.when(k < lengths[b])          v1 = m0.read(i0); v2 = i1 < v1
    def _():                          if run.side(v2, 2, 1, 0) == 1:
        out[...] += x[...] @ y[...]       runs[1] += w0; now += seconds[1]
"""

import contextlib
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, kernels, refs
from torch_pallas._private.types import Atom, Equation, Jaxpr, Literal
from torch_pallas.costs.chips import Chip
from torch_pallas.costs.registers import distinct_shape, registers, tiled_bytes
from torch_pallas.costs.scalars import FUNCTIONS
from torch_pallas.ir.liveness import dead_equations
from torch_pallas.ir.record import Call, space_of
from torch_pallas.ir.regions import Kind, Loop, Region, kind_of, nested
from torch_pallas.ir.walk import Domain, Visit, walk
from torch_pallas.ir.window import Span, Window, is_plain

_OPAQUE = "OPAQUE"
_SIGNS = {"add": "+", "sub": "-", "and": "&", "or": "|", "xor": "^"}
_SIGNS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_EXPRESSIONS = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _SIGNS.items()},
    **dict.fromkeys(
        ("convert_element_type", "multiple_of", "max_contiguous", "copy", "pvary", "within"), "{0}"
    ),
    "neg": "-{0}",
    "abs": "abs({0})",
    "not": "~{0}",
    "sign": "max(min({0}, 1), -1)",
    "clamp": "min(max({1}, {0}), {2})",
}
_COPIES = ("dma_start", "dma_wait")


class Counted(NamedTuple):
    eqn: Equation
    times: float  # more than 1 in an unrolled loop, and less where registers of its result are alike
    after: Sequence[int]  # the operations of its stretch whose results it takes


class _Vector(str):
    """The fact of a value that the script does not compute."""

    shape: tuple[int, ...] | None  # with 1 along the dimensions in which it repeats itself, if there are any
    maker: tuple[int, int]  # the stretch that computes it, and the place there

    def __new__(cls, shape: tuple[int, ...] | None, maker: tuple[int, int]) -> "_Vector":
        made = super().__new__(cls, _OPAQUE)
        made.shape, made.maker = shape, maker
        return made


class _Line(NamedTuple):
    depth: int
    text: str
    sets: str | None = None  # a line that sets a name is left out if nothing needs the name
    is_check: bool = False


@dataclass
class Script:
    stretches: list[list[Counted]] = field(default_factory=list)
    memories: dict[str, tuple[int | None, tuple[int, ...]]] = field(default_factory=dict)  # operand and shape
    places: list[Equation] = field(default_factory=list)  # the branches and loops
    offsets: set[str] = field(
        default_factory=set
    )  # the memories whose entries are subtracted from each other
    lines: list[_Line] = field(default_factory=list)
    expanded: list[Jaxpr] = field(default_factory=list)  # kept alive, since dead equations go by their ids

    def source(self, checked: bool) -> str:
        """With `checked`, the script reports each index that leaves its array."""
        lines = [line for line in self.lines if checked or not line.is_check]
        uses: dict[str | None, set[str]] = {}
        for line in lines:
            uses.setdefault(line.sets, set()).update(re.findall(r"\bv\d+", line.text))
        needed, waiting = set[str | None](), list[str | None]([None])
        while waiting:
            if (name := waiting.pop()) not in needed:
                needed.add(name)
                waiting += uses.get(name, ())
        return "\n".join(" " * line.depth + line.text for line in lines if line.sets in needed)


def script_of(body: Jaxpr, call: Call | None, grid: Sequence[int], chip: Chip) -> Script:
    """`call` is None for the body of a `core_map`."""
    writer = _Writer(body, call, grid, chip)
    walk(body, writer, writer.given)
    return writer.script


class _Writer(Domain[str]):
    """The fact of an integer is an expression, and that of a ref is a name."""

    def __init__(self, body: Jaxpr, call: Call | None, grid: Sequence[int], chip: Chip) -> None:
        self.call, self.grid, self.chip, self.script = call, grid, chip, Script()
        self.dead, self.names = dead_equations(body), map("v{}".format, itertools.count())
        self.depth, self.loops, self.times, self.is_counting = 1, 0, 1, True
        self.computed: dict[str, str] = {}  # the name of each expression, in the blocks that are open
        self.read: dict[str, str] = {}  # the memory that each name was read from
        self.numbers: dict[str, int] = {}  # of the operands
        self.given = {var: self.unknown(var) for var in jaxprs.parameters(body)}
        for number, (operand, var) in enumerate(
            zip(call.operands if call else (), jaxprs.opened(body).invars)
        ):
            self.given[var] = name = f"operand{number}"
            self.numbers[name] = number
            if _is_integer(var):
                self.script.memories[name] = number, operand.shape
        self._start_stretch()

    def unknown(self, var: Atom) -> str:
        if not refs.is_ref(var.aval):
            return _OPAQUE
        name = f"ref{next(self.names)[1:]}"
        if _is_integer(var) and space_of(var.aval) == "smem":
            self.script.memories[name] = None, var.aval.shape
        return name

    def literal(self, atom: Literal) -> str:
        return f"({np.asarray(atom.val, atom.aval.dtype).item()})" if _is_scalar(atom) else _OPAQUE

    def transfer(self, visit: Visit[str]) -> Sequence[str]:
        eqn, name, args = visit.eqn, visit.name, visit.args
        if id(eqn) in self.dead:
            return self.unknowns(visit)
        if name == "sub":
            self._subtract(*args)
        if name == "within":  # a repair is about to move the index into range
            self._check(args[0], eqn.params["limit"] + 1)
        if len(eqn.outvars) == 1 and _is_scalar(eqn.outvars[0]) and (text := self._expression(eqn, args)):
            return [self._once_only(eqn, text)]
        shape, share = distinct_shape(eqn, [getattr(arg, "shape", None) for arg in args]), 1.0
        if shape is not None:
            share = registers(shape, self.chip) / (registers(eqn.outvars[0].aval.shape, self.chip) or 1)
        if name in ("div", "rem") and _is_integer(eqn.outvars[0]) and args[1].startswith("("):
            share /= 4  # by a constant, it is a product and shifts
        maker = self._count(eqn, args, share)
        if name in _COPIES:
            self._copy(visit)
        results = self._access(visit) if name in refs.ACCESSES else self.unknowns(visit)
        return [_Vector(shape, maker) if result == _OPAQUE else result for result in results]

    def _count(self, eqn: Equation, args: Sequence[str] = (), share: float = 1) -> tuple[int, int]:
        stretch, number = self.script.stretches[-1], len(self.script.stretches) - 1
        after = [arg.maker[1] for arg in args if isinstance(arg, _Vector) and arg.maker[0] == number]
        if not self.is_counting:
            return -1, -1
        stretch.append(Counted(eqn, self.times * share, after))
        return number, len(stretch) - 1

    def _once_only(self, eqn: Equation, text: str) -> str:
        """The compiler folds constants, and computes nothing twice."""
        if re.fullmatch(r"\w+", text):
            return text
        if not re.search(r"[vi]\d|OPAQUE", text):
            return f"({eval(text, dict(FUNCTIONS))})"
        if _OPAQUE in text or text not in self.computed:
            self._count(eqn)
            self.computed[text] = self._set(text)
        return self.computed[text]

    def _expression(self, eqn: Equation, args: Sequence[str]) -> str | None:
        name, is_flag = eqn.primitive.name, eqn.outvars[0].aval.dtype == np.bool_
        if name in ("program_id", "num_programs") and (axis := eqn.params["axis"]) < len(self.grid):
            return f"i{axis}" if name == "program_id" else f"({self.grid[axis]})"
        if name == "axis_index" and self.call is None:
            return "i0"
        if is_flag and name in ("not", "convert_element_type"):
            return f"{args[0]} {'==' if name == 'not' else '!='} 0"
        if is_flag and name == "and" and {"(True)", "(False)"} & {*args}:
            return "(False)" if "(False)" in args else args[args[0] == "(True)"]
        if name == "select_n" and args[0] in ("(False)", "(True)"):
            return args[1 + (args[0] == "(True)")]
        if is_flag and name == "and":
            return f"run.both({args[0]}, {args[1]}, {self._place(eqn)})"
        if name in FUNCTIONS:
            return f"{name}({', '.join(args)})"
        return _EXPRESSIONS[name].format(*args) if name in _EXPRESSIONS else None

    def _access(self, visit: Visit[str]) -> Sequence[str]:
        access = refs.decode_access(visit.eqn, visit.eqn.invars)
        memory, window = visit.args[0], self._window(visit, access.ref, access.transforms)
        if memory not in self.script.memories or window is None or window.shape:
            return self.unknowns(visit)
        index = ", ".join(span.start for span in self._in_array(memory, window).spans)
        results = [self._set(f"{memory}.read({index})") for _ in visit.eqn.outvars]
        self.read.update(dict.fromkeys(results, memory))
        if access.value is not None:
            added = f"{memory}.read({index}) + " * (visit.name in refs.UPDATES)
            self._say(f"{memory}.write({added}{visit.facts[access.value]}, {index})")
        return results

    def _window(self, visit: Visit[str], ref: Atom, transforms: Sequence[Any]) -> Window[str] | None:
        """None behind a reshape, a bitcast or an array of indices."""
        texts, plain = _Texts(visit), list(itertools.takewhile(is_plain, transforms))
        window = [whole := Window.whole(ref.aval.shape, texts), *whole.through(plain, texts)][-1]
        for span, size in zip(window.spans, ref.aval.shape):
            if texts.constant(span.start) is None or span.count:
                end = f"{span.start} + {span.count} - 1" if span.count else span.start
                self._check(end, size)
        return window if len(plain) == len(transforms) else None

    def _subtract(self, first: str, second: str) -> None:
        if first in self.read and self.read[first] == self.read.get(second):
            self.script.offsets.add(self.read[first])

    def _check(self, index: str, size: int) -> None:
        self._say(f"run.reach({index}, {size}, {len(self.script.lines)})", is_check=True)

    def _in_array(self, memory: str, window: Window[str]) -> Window[str]:
        """Move a window of an operand's block to where the block lies in its array."""
        number = self.numbers.get(memory)
        if self.call is None or number is None or number < len(self.call.prefetch):
            return window
        operand, jaxpr = self.call.operands[number], self.call.index_map_jaxpr(number)
        ids = [*(f"i{axis}" for axis in range(len(self.grid))), *self.numbers]
        counted, self.is_counting = self.is_counting, False
        indices = walk(jaxpr, self, dict(zip(jaxprs.opened(jaxpr).invars, ids))).results
        self.is_counting, inner, spans = counted, iter(window.spans), []
        for dim, size, index in zip(operand.block, operand.block_shape, indices):
            span = Span("0", 1) if isinstance(dim, pl.Squeezed) else next(inner)
            spans.append(
                Span(f"({index} * {size if isinstance(dim, pl.Blocked) else 1} + {span.start})", span.size)
            )
        return Window(tuple(spans))

    def _copy(self, visit: Visit[str]) -> None:
        copy, facts = refs.decode_copy(visit.eqn, visit.eqn.invars), visit.facts
        ends = [refs.split_view(end) for end in (copy.source, copy.destination)]
        size = "min({}, {})".format(*(self._bytes(visit, *end) for end in ends))
        base, transforms = refs.split_view(copy.semaphore)
        place = self._window(visit, base, transforms)
        flag = f"('{facts[base]}', {', '.join(span.start for span in place.spans) if place else ''})"
        if visit.name == "dma_wait":
            self._say(f"now = run.wait({flag}, {size}, now, w{self.loops})")
        else:
            windows, names = [self._window(visit, *end) for end in ends], [facts[end] for end, _ in ends]
            if any(refs.in_main_memory(end.aval.memory_space) for end, _ in ends):
                self._say(f"run.start({flag}, {size}, now, w{self.loops})")
            if all(windows) and all(name in self.script.memories for name in names):
                there, here = (
                    "".join(f"({span.start}, {span.size}), " for span in self._in_array(name, window).spans)
                    for name, window in zip(names, filter(None, windows))
                )
                self._say(f"{names[1]}.take({names[0]}, ({here}), ({there}))")
        self._start_stretch()

    def _bytes(self, visit: Visit[str], ref: Atom, transforms: Sequence[Any]) -> str:
        shape, parts = ref.aval.shape, []
        for indexer in (transform for transform in transforms if isinstance(transform, refs.Indexer)):
            pairs = [
                (at.size, whole)
                for at, whole in zip(indexer.indices, indexer.shape)
                if isinstance(at, pl.Slice)
            ]
            shape = tuple(size if isinstance(size, int) else whole for size, whole in pairs)
            parts += [f"run.share({visit.facts[n]}, {whole})" for n, whole in pairs if not isinstance(n, int)]
        return " * ".join([str(tiled_bytes(shape, ref.aval.dtype, self.chip)), *parts])

    def branch(self, visit: Visit[str], branches: Sequence[Region]) -> Sequence[str]:
        if id(visit.eqn) in self.dead:
            return self.unknowns(visit)
        costliest, index = np.argmax([_size(branch) for branch in branches]), visit.args[0]
        side = self._set(f"run.side({index}, {len(branches)}, {costliest}, {self._place(visit.eqn)})")
        results = [next(self.names) if _is_scalar(var) else _OPAQUE for var in visit.eqn.outvars]
        for number, branch in enumerate(branches):
            with self._block(f"if {side} == {number}:"):
                self._start_stretch()
                self._assign(results, [f"run.kept({index}, {x})" for x in visit.enter(branch).results])
        self._start_stretch()
        return results

    def loop(self, visit: Visit[str], loop: Loop) -> Sequence[str]:
        if id(visit.eqn) in self.dead:
            return self.unknowns(visit)
        starts, place = loop.split(visit.args).carry, self._place(visit.eqn)
        carry = [next(self.names) if _is_scalar(each.var) else _OPAQUE for each in loop.body.carries]
        self._assign(carry, starts)
        if loop.length is not None:
            count = str(loop.length)
        elif loop.bound is not None:
            self._subtract(visit.facts[loop.bound[1]], starts[loop.bound[0]])
            count = self._set(f"run.count({visit.facts[loop.bound[1]]} - {starts[loop.bound[0]]}, {place})")
        else:
            self._while(visit, loop, carry, place)
            return carry
        counters = {carry[n]: starts[n] for n in loop.counters}
        only_counts = all(name in counters for name in carry if name != _OPAQUE)
        if only_counts and not any(map(_interrupts, nested(visit.eqn))):
            self._assign(list(counters), [f"{start} + {count} - 1" for start in counters.values()])
            self._repeat(visit, loop, carry, count)
        else:
            turn, outer = next(self.names), f"w{self.loops}"
            is_free = only_counts and not any(map(_has_state, nested(visit.eqn)))
            with self._block(
                f"for {turn}, w{self.loops + 1} in run.turns({count}, {outer}, {is_free}):", loops=1
            ):
                self._assign(list(counters), [f"{start} + {turn}" for start in counters.values()])
                self._turn(visit, loop, carry)
            self._start_stretch()
        self._assign(list(counters), [f"{start} + {count}" for start in counters.values()])
        return [*carry, *self.unknowns(visit)[len(carry) :]]

    def _repeat(self, visit: Visit[str], loop: Loop, carry: Sequence[str], count: str) -> None:
        """Every turn costs the same. Those that are unrolled together are one stretch."""
        unroll = visit.eqn.params.get("unroll", 1)
        whole = loop.length is not None and (unroll is True or unroll == 0 or unroll >= loop.length)
        outer, together = self.times, int(count if whole else max(unroll, 1))
        if not whole:
            self._start_stretch(f"{count} / {together} * ")
        self.times *= together
        computed = dict(self.computed)
        visit.enter(loop.body, carry)
        self.times, self.computed = outer, computed
        if not whole:
            self._start_stretch()

    def _while(self, visit: Visit[str], loop: Loop, carry: Sequence[str], place: int) -> None:
        turn = next(self.names)
        with self._block(f"for {turn} in itertools.count():"):
            self._start_stretch()
            [holds] = visit.enter(loop.test, carry).results
            self._say(f"if not run.goes_on({holds}, {turn}, {place}): break")
            self._turn(visit, loop, carry)
        self._start_stretch()

    def _turn(self, visit: Visit[str], loop: Loop, carry: Sequence[str]) -> None:
        self._start_stretch()
        results = visit.enter(loop.body, carry).results
        self._assign(carry, [self._set(result) for result in results[: len(carry)]])

    def other(self, visit: Visit[str]) -> Sequence[str]:
        eqn = visit.eqn
        if visit.name in ("emit_pipeline", "pipeline_body"):
            if visit.name == "emit_pipeline":
                jaxpr, args = kernels.expand_pipeline(eqn), visit.args
                self.dead |= dead_equations(jaxpr)
                self.script.expanded.append(jaxpr)
            else:
                jaxpr, args = eqn.params["jaxpr"], kernels.pipeline_body_arguments(eqn, visit.args)
            known = {var: arg for var, arg in zip(jaxprs.parameters(jaxpr), args) if isinstance(arg, str)}
            walk(jaxpr, self, known)
            return self.unknowns(visit)
        count = eqn.params.get("nsteps", 1)
        with self._block(f"for _, w{self.loops + 1} in run.turns({count}, w{self.loops}, True):", loops=1):
            self._start_stretch()
            self._once(visit)
        self._start_stretch()
        return self.unknowns(visit)

    def scope(self, visit: Visit[str], body: Region) -> Sequence[str]:
        made = {var: self.unknown(var) for var in refs.allocated_by(visit.eqn)}
        return walk(
            body.jaxpr, self, made | {var: visit.facts[atom] for var, atom in body.fixed.items()}
        ).results

    def _start_stretch(self, times: str = "") -> None:
        if self.is_counting:
            number = len(self.script.stretches)
            self.script.stretches.append([])
            self._say(f"runs[{number}] += {times}w{self.loops}; now += {times}seconds[{number}]")

    def _place(self, eqn: Equation) -> int:
        self.script.places.append(eqn)
        return len(self.script.places) - 1

    def _say(self, text: str, sets: str | None = None, is_check: bool = False) -> None:
        self.script.lines.append(_Line(self.depth, text, sets, is_check))

    def _set(self, text: str) -> str:
        self._assign([name := next(self.names)], [text])
        return name

    def _assign(self, names: Sequence[str], texts: Sequence[str]) -> None:
        for name, text in zip(names, texts):
            if name != _OPAQUE:
                self._say(f"{name} = {text}", name)

    @contextlib.contextmanager
    def _block(self, head: str, loops: int = 0) -> Iterator[None]:
        self._say(head)
        self.depth, self.loops = self.depth + 1, self.loops + loops
        self._say("pass")
        outer = dict(self.computed)
        yield
        self.computed = outer
        self.depth, self.loops = self.depth - 1, self.loops - loops


@dataclass(frozen=True)
class _Texts:
    """The arithmetic of a `Window` whose indices are expressions."""

    visit: Visit[str]

    def index(self, operand: Any) -> str:
        return self.visit.facts[operand]

    def constant(self, index: str) -> int | None:
        return int(found[1]) if (found := re.fullmatch(r"\((-?\d+)\)", index)) else None

    def affine(self, start: str, stride: int, index: str) -> str:
        return index if (start, stride) == ("(0)", 1) else f"({start} + {stride} * {index})"

    def from_end(self, index: str, outer: Span[str]) -> str:
        return f"({known + outer.size})" if (known := self.constant(index) or 0) < 0 else index

    def clamped(self, index: str, last: int) -> str:
        return index


def _is_integer(atom: Atom) -> bool:
    dtype = getattr(atom.aval, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind in "biu"


def _is_scalar(atom: Atom) -> bool:
    return _is_integer(atom) and atom.aval.shape == () and not refs.is_ref(atom.aval)


def _has_state(eqn: Equation) -> bool:
    """Whether a later turn may depend on it."""
    name = eqn.primitive.name
    writes = name in refs.ACCESSES - refs.READS and _is_integer(eqn.invars[0])
    return name in _COPIES or (writes and space_of(eqn.invars[0].aval) == "smem")


def _interrupts(eqn: Equation) -> bool:
    return _has_state(eqn) or kind_of(eqn) not in (None, Kind.CALL, Kind.SCOPE)


def _size(region: Region) -> int:
    eqns = [inner for eqn in region.jaxpr.eqns for inner in (eqn, *nested(eqn))]
    return sum(
        math.prod(getattr(atom.aval, "shape", ())) for eqn in eqns for atom in (*eqn.invars, *eqn.outvars)
    )
