"""Compute a program's 64-bit integers exactly, in 32 bits.

    iota(int64) == labels      becomes      iota(int32) == nearest_int32(labels)
    position + 1               becomes      an addition of two words, with a carry

A value whose range fits is one int32, and any other is two words. The program takes and gives each 64-bit array
as its low words, in the array's own place, and its high words, after all the others.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, random_keys, refs
from torch_pallas._private.types import Atom, Aval, Equation, Jaxpr, Var
from torch_pallas.errors import UnsupportedError
from torch_pallas.ir.analyses.ranges import INT32, LONG, Ranges, data_operands
from torch_pallas.ir.effects import COPIES, written_refs
from torch_pallas.ir.emit import emit
from torch_pallas.ir.interpret import environment
from torch_pallas.ir.liveness import without_dead_code
from torch_pallas.ir.operands import without_inputs
from torch_pallas.ir.program import Program
from torch_pallas.ir.read import arguments, read
from torch_pallas.ir.record import Call, Operand, Rewrite
from torch_pallas.ir.regions import TRANSPARENT, Kind, Loop, kind_of, rebuild
from torch_pallas.ir.stand_in_types import bind, retyped
from torch_pallas.layouts.meshes import on_grids_if_possible
from torch_pallas.layouts.tidying import with_new_refs_as_scratch, without_for_loops, without_pipelines
from torch_pallas.layouts.wide import operations, words
from torch_pallas.layouts.wide.words import Words

_I32 = np.dtype(np.int32)
_NARROWED = {np.dtype(np.int64): _I32, np.dtype(np.uint64): _I32}
_COMBINERS = {"scatter-add": jnp.add, "scatter-max": jnp.maximum, "scatter-min": jnp.minimum}


class Planes(NamedTuple):
    """The refs that hold the 32-bit words of one 64-bit ref. Only a read-only one has a `near`."""

    low: Any
    high: Any
    near: Any = None


def _ranges_of(program: Program) -> Ranges:
    inputs = jaxprs.opened(program.jaxpr).invars
    return Ranges(program.jaxpr, {inputs[position]: LONG for position in program.long_inputs})


def long_results(program: Program) -> list[bool]:
    """For each result, whether it is an int32 that represents an int64 and may overflow."""
    ranges = _ranges_of(program) if program.long_inputs else None
    results = jaxprs.opened(program.jaxpr).outvars
    return [
        ranges is not None and ranges[atom].is_long and not ranges[atom].is_within(*INT32[:2])
        for atom in results
    ]


def in_words(program: Program, target: str, wide_results: Sequence[bool]) -> Program:
    """Rewrite the program in 32-bit words. `wide_results` says which results the caller takes as two words."""
    if any(eqn.primitive.name in ("core_map", "mpmd_map") for eqn in jaxprs.equations(program.jaxpr)):
        program = on_grids_if_possible(program)
    # Tracing a record again also numbers the axes of a batched or named grid plainly.
    tidy = lambda call: with_new_refs_as_scratch(without_pipelines(without_for_loops(call))).replace()
    if any(map(_is_untidy, program.calls)):
        program = program.repair_calls(tidy)
    body, replay = jaxprs.opened(program.jaxpr), _Replay(_ranges_of(program), program.name, target)
    wide = [position for position, var in enumerate(body.invars) if replay.is_wide(var)]

    def function(*arrays: Any) -> list[Any]:
        args = list(arrays[: len(body.invars)])
        for position, high in zip(wide, arrays[len(args) :]):
            args[position] = words.joined(args[position], high, body.invars[position].aval.dtype != np.uint64)
        results = replay(program.jaxpr, args)
        highs = [_as_words(x).high for x, is_wide in zip(results, wide_results) if is_wide]
        return [*map(_low, results), *highs]

    avals = [jax.ShapeDtypeStruct(a.shape, _I32) if a.dtype in _NARROWED else a for a in program.in_avals]
    narrow = program.replace(x64=False, long_inputs=()).retrace(function, [*avals, *(avals[n] for n in wide)])
    why = (
        f"{target} has no 64-bit integers"
        if program.x64
        else "the function traces only with JAX's 32-bit defaults"
    )
    note = Rewrite.at(program.location, "computed 64-bit integers in one or two 32-bit words", why)
    return narrow.replace(rewrites=(*program.rewrites, *[note] * replay.has_met_one))


def _is_untidy(call: Call) -> bool:
    names = {"for", "emit_pipeline", *refs.FILLED, *refs.EMPTY}
    return call.equation is not call.original or not names.isdisjoint(jaxprs.primitives_in(call.jaxpr))


def _low(x: Any) -> Any:
    return x.low if isinstance(x, Words) else x


def _near(x: Any) -> Any:
    return x.near if isinstance(x, Words) else x


def _as_words(x: Any) -> Words:
    return x if isinstance(x, Words) else words.extended(x)


class _Replay:
    def __init__(self, ranges: Ranges, name: str, target: str) -> None:
        self.ranges, self.name, self.target = ranges, name, target
        self.has_met_one = False
        self._has_copies = False  # then every 64-bit ref has two planes, so that both ends of a copy do

    def is_wide(self, atom: Atom) -> bool:
        dtype = getattr(atom.aval, "dtype", None)
        return isinstance(dtype, np.dtype) and (
            dtype in _NARROWED or (dtype == _I32 and self.ranges[atom].is_long)
        )

    def needs_words(self, atom: Atom) -> bool:
        is_forced = self._has_copies and refs.is_ref(atom.aval)
        return self.is_wide(atom) and (is_forced or not self.ranges[atom].is_within(*INT32[:2]))

    def _formed(self, x: Any, atom: Atom) -> Any:
        """Return `x` in the variable's representation: two words, or one."""
        if refs.is_ref(atom.aval):
            return x
        if not isinstance(x, Words | jax.core.Tracer) and getattr(atom.aval, "dtype", None) in _NARROWED:
            x = words.constant(np.asarray(x).astype(atom.aval.dtype))
        return _as_words(x) if self.needs_words(atom) else _low(x)

    def __call__(self, jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
        env, value = environment(jaxpr, args)
        held = lambda atom: self._formed(value(atom), atom)
        for eqn in jaxpr.eqns:
            with jaxprs.as_equation(eqn):
                env.update(zip(eqn.outvars, self._apply(eqn, list(map(held, eqn.invars))), strict=True))
        return list(map(held, jaxprs.opened(jaxpr).outvars))

    def _touches(self, eqn: Equation) -> bool:
        return any(map(self.is_wide, (*eqn.invars, *eqn.outvars)))

    def _apply(self, eqn: Equation, args: list[Any]) -> Sequence[Any]:
        name = eqn.primitive.name
        inside = [each for inner in jaxprs.subjaxprs(eqn) for each in jaxprs.equations(inner)]
        if name == "pallas_call":
            maps = [block.index_map_jaxpr for block in eqn.params["grid_mapping"].block_mappings]
            inside += [each for index_map in maps for each in jaxprs.equations(index_map)]
            literals = [atom for index_map in maps for atom in jaxprs.opened(index_map).outvars]
            if any(map(self.is_wide, literals)):
                return self._kernel(eqn, args)
        if not any(map(self._touches, (eqn, *inside))):
            return bind(eqn, *args)
        self.has_met_one = True
        if name == "pallas_call":
            return self._kernel(eqn, args)
        if name == "run_scoped":
            return self._scope(eqn, args)
        if name in TRANSPARENT or (kind_of(eqn) is Kind.WRAPPER and name != "run_state"):
            return self._construct(eqn, args)
        if any(refs.is_ref(atom.aval) for atom in eqn.invars):
            return self._access(eqn, args)
        if name in ("random_seed", "random_bits"):
            return self._written_out(eqn, args)
        return self._compute(eqn, args)

    def _compute(self, eqn: Equation, args: list[Any]) -> Sequence[Any]:
        name, data = eqn.primitive.name, [eqn.invars[n] for n in data_operands(eqn)]
        is_tied = name in operations.TIED_TO_THE_WIDTH or (
            name == "shift_right_logical" and self.ranges[data[0]].low < 0
        )
        if not is_tied and not any(map(self.needs_words, (*data, *eqn.outvars))):
            changed: dict[str, Any] = dict(retyped(eqn, _NARROWED))
            if name in _COMBINERS and self.is_wide(data[0]):
                zero = np.int32(0)
                changed["update_jaxpr"] = jaxprs.opened(
                    jaxprs.trace(lambda *x: [_COMBINERS[name](*x)], [zero, zero])
                )
            return bind(eqn, *map(_near, args), **changed)
        if name not in operations.RULES:
            raise self._refusal(eqn)
        is_mixed = name not in ("convert_element_type", "bitcast_convert_type", "sort")
        lifted = [
            _as_words(x)
            if self.is_wide(atom) or (is_mixed and n in data_operands(eqn) and atom.aval.dtype == _I32)
            else x
            for n, (x, atom) in enumerate(zip(args, eqn.invars))
        ]
        results = operations.RULES[name](
            operations.Operation(eqn, [self.ranges[a] for a in eqn.invars]), *lifted
        )
        return [
            self._result(x, var, name)
            for x, var in zip(results if eqn.primitive.multiple_results else [results], eqn.outvars)
        ]

    def _result(self, x: Any, var: Var, name: str) -> Any:
        if not isinstance(x, Words):
            return x
        if var.aval.dtype == np.uint64:
            x = words.joined(x.low, x.high, signed=False)
        # These have the nearest int32 at hand, and then need neither word.
        return x.near if name in ("min", "max", "clamp", "select_n") and not self.needs_words(var) else x

    def _written_out(self, eqn: Equation, args: list[Any]) -> list[Any]:
        avals = [
            jax.ShapeDtypeStruct(a.aval.shape, np.int64) if self.ranges[a].is_long else a.aval
            for a in eqn.invars
        ]
        with jaxprs.x64(True):
            plain = jaxprs.trace(lambda *operands: [random_keys.written_out(eqn, *operands)], avals)
        return _Replay(Ranges(plain), self.name, self.target)(plain, args)

    def _construct(self, eqn: Equation, args: list[Any]) -> list[Any]:
        """Replay a loop or a branch. Its carries and results use the representation of the equation's results."""
        loop = Loop(eqn) if kind_of(eqn) is Kind.LOOP else None
        if loop is not None:
            first = len(args) - loop.carried - len(loop.split(args).rows)
            args[first : first + loop.carried] = map(self._formed, loop.split(args).carry, eqn.outvars)

        def replay(jaxpr: Jaxpr, values: Sequence[Any]) -> list[Any]:
            results = self(jaxpr, values)
            is_test = loop is not None and jaxpr is not loop.body.jaxpr
            return results if is_test else list(map(self._formed, results, eqn.outvars))

        return rebuild(eqn, args, replay)

    def _allocations(self, var: Var) -> list[refs.Allocation]:
        aval: Aval = (
            var.aval.update(inner_aval=var.aval.inner_aval.update(dtype=_I32))
            if self.is_wide(var)
            else var.aval
        )
        return [refs.Allocation(aval)] * (1 + self.needs_words(var))

    def _scope(self, eqn: Equation, args: list[Any]) -> list[Any]:
        def body(*scoped: Sequence[Any]) -> list[Any]:
            return self(
                eqn.params["jaxpr"],
                [*args, *(Planes(*each) if len(each) > 1 else each[0] for each in scoped)],
            )

        allocations = map(self._allocations, refs.allocated_by(eqn))
        return list(pl.run_scoped(body, *allocations, collective_axes=eqn.params["collective_axes"]))

    def _access(self, eqn: Equation, args: list[Any]) -> Sequence[Any]:
        name, planes = eqn.primitive.name, next((x for x in args if isinstance(x, Planes)), None)
        is_recast = not all(isinstance(transform, refs.Indexer) for transform in refs.transforms_of(eqn))
        if is_recast and any(self.is_wide(atom) for atom in eqn.invars if refs.is_ref(atom.aval)):
            raise self._refusal(eqn)
        # Mosaic takes a NumPy array as an index, but not a NumPy scalar.
        args = [np.asarray(x) if isinstance(x, np.generic) else x for x in args]
        if planes is None:
            return bind(eqn, *map(_near, args))
        access = refs.decode_access(eqn, eqn.invars) if name in refs.ACCESSES else None
        is_value = [
            access is not None and (atom is access.value or atom is access.other) for atom in eqn.invars
        ]

        def on_plane(part: int, operands: Sequence[Any] = args) -> list[Any]:
            picked = (
                x[part] if isinstance(x, Planes) else _as_words(x)[part] if flag else _near(x)
                for x, flag in zip(operands, is_value)
            )
            return bind(eqn, *picked)

        if name in COPIES:
            return [*on_plane(0), *on_plane(1)]
        if name == "addupdate" and not any(t.int_indexer_shape for t in refs.transforms_of(eqn)):
            views = [
                refs.view(plane, refs.decode_access(eqn, list(map(_near, args))).transforms)
                for plane in planes[:2]
            ]
            total = words.add(words.joined(views[0][...], views[1][...]), _as_words(args[1]))
            views[0][...], views[1][...] = total[:2]
            return []
        if name not in refs.READS | refs.WRITES:
            raise self._refusal(eqn)
        loaded = [on_plane(part)[0] for part in range(2 if planes.near is None else 3)]
        return [
            Words(*loaded)
            if len(loaded) == 3
            else words.joined(loaded[0], loaded[1], eqn.outvars[0].aval.dtype != np.uint64)
        ]

    def _kernel(self, eqn: Equation, args: list[Any]) -> list[Any]:
        call, body = read(eqn), eqn.params["jaxpr"]
        if body.constvars:
            raise self._refusal(eqn)
        written = written_refs(body)
        copies = (each for each in jaxprs.equations(body) if each.primitive.name in COPIES)
        self._has_copies = any(self.is_wide(a) for each in copies for a in each.invars if refs.is_ref(a.aval))
        counts = [1 + self.needs_words(var) for var in body.invars]
        for source, result in call.aliases:
            counts[source] = counts[call.first_output + result] = max(
                counts[source], counts[call.first_output + result]
            )
        for ref in range(call.first_output):
            counts[ref] += counts[ref] > 1 and not (
                ref in written or self._has_copies or ref in dict(call.aliases)
            )
        narrow = without_dead_code(self._on_planes(call, eqn, counts))
        starts, self._has_copies = np.cumsum([0, *counts]).tolist(), False
        sizes, arrays = arguments(eqn, args)[: call.dynamic_sizes], arguments(eqn, args)[call.dynamic_sizes :]
        planes = [
            plane
            for x, count in zip(arrays, counts)
            for plane in (_as_words(x)[:count] if count > 1 else [_low(x)])
        ]
        spare = [starts[ref] + n for ref in range(call.first_output) if counts[ref] == 3 for n in range(3)]
        results = iter(emit(without_inputs(narrow, spare), [*map(_near, sizes), *planes]))
        return [
            words.joined(next(results), next(results), var.aval.dtype != np.uint64)
            if count > 1
            else next(results)
            for var, count in zip(eqn.outvars, counts[call.first_output :])
        ]

    def _on_planes(self, call: Call, eqn: Equation, counts: Sequence[int]) -> Call:
        """Return the call in which ref `n` has become `counts[n]` refs in a row."""
        body, rank, starts = eqn.params["jaxpr"], len(call.grid), np.cumsum([0, *counts]).tolist()

        def grouped(given: Sequence[Any], count: int) -> list[Any]:
            return [
                Planes(*given[start : start + n]) if n > 1 else given[start]
                for start, n in zip(starts, counts[:count])
            ]

        def planes_of(ref: int) -> list[Operand]:
            old = call.operands[ref]
            new = old.replace(dtype=_I32) if self.is_wide(body.invars[ref]) else old
            if ref in call.blocked:
                jaxpr, structure = call.traced_index_map(ref)
                mapped = lambda *step: self(jaxpr, [*step[:rank], *grouped(step[rank:], len(call.prefetch))])
                new = new.replace(index_map=lambda *step: structure(list(map(_near, mapped(*step)))))
            return [new] * counts[ref]

        def replay(*given: Any) -> None:
            self(body, grouped(given, len(counts)))

        def ports(first: int, end: int) -> tuple[Operand, ...]:
            return tuple(plane for ref in range(first, end) for plane in planes_of(ref))

        first = starts[call.first_output]
        changed = call.replace(
            prefetch=ports(0, len(call.prefetch)),
            inputs=ports(len(call.prefetch), call.first_output),
            outputs=ports(call.first_output, len(call.operands)),
            scratch=tuple(
                each for var in body.invars[len(call.operands) :] for each in self._allocations(var)
            ),
            aliases=tuple(
                (starts[source] + n, starts[call.first_output + result] - first + n)
                for source, result in call.aliases
                for n in range(counts[source])
            ),
            interface=None,
        )
        return changed.with_traced(replay)

    def _refusal(self, eqn: Equation) -> UnsupportedError:
        return UnsupportedError(
            f"{self.name} cannot run on {self.target}: its `{eqn.primitive.name}` of 64-bit integers may not fit in 32 "
            "bits, and has no form in two 32-bit words.",
            location=jaxprs.location_of(eqn),
            remedy="If the values fit, pass .int() tensors, or bound the operands with jnp.clip.",
        )
