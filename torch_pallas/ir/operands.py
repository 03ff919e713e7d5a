"""Change a call's operands and blocks, while its body still sees refs of the original shapes."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs
from torch_pallas._private.types import OpenJaxpr
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.effects import needed, used_refs
from torch_pallas.ir.interpret import INLINE, Rules, evaluate
from torch_pallas.ir.record import Call, Operand, once_per_call


@dataclass(frozen=True)
class Relayout:
    """A change to a whole array, made outside the kernel. Two with the same `key` do the same."""

    key: Hashable
    enter: Callable[[Any], Any]
    leave: Callable[[Any], Any]


@dataclass(frozen=True)
class Change:
    """A new operand in place of an old one."""

    operand: Operand
    # Of the new ref and an index map's arguments; returns what the body sees.
    view: Callable[..., Any] | None = None
    relayout: Relayout | None = None


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def step_of(call: Call, refs: Sequence[Any]) -> tuple[Any, ...]:
    """Return the arguments of an index map, from inside the body."""
    return (*(pl.program_id(axis) for axis in range(len(call.grid))), *refs[: len(call.prefetch)])


def padding(shape: Sequence[int], padded: Sequence[int], low: Sequence[int] = ()) -> Relayout | None:
    """Pad with NaN, as Pallas's interpreter does, so that any use of the padding shows in the results."""
    low = tuple(low) or (0,) * len(shape)
    if tuple(shape) == tuple(padded):
        return None
    widths = [(before, new - old - before, 0) for before, old, new in zip(low, shape, padded)]

    def enter(array: Any) -> Any:
        filler = np.nan if jnp.issubdtype(array.dtype, jnp.floating) else 0
        return lax.pad(array, np.asarray(filler).astype(array.dtype), widths)

    return Relayout(("pad", *widths), enter, lambda array: lax.slice(array, low, np.add(low, shape).tolist()))


@once_per_call
def inlined_body(call: Call) -> OpenJaxpr:
    """Return the body with its function calls inlined, so that no equation is shared between call sites."""
    return call.replaying(INLINE).jaxpr


class Refs:
    """A call's refs, to add, drop or move. Each old one is under its number, and a new one under any other key.

    refs = Refs(call)
    refs.inputs["bias"] = Operand.whole("bias", bias)
    refs.apply(lambda *args: {"bias": bias})
    """

    def __init__(self, call: Call) -> None:
        self.call, self.donors = call, dict[Hashable, Hashable](call.donors.items())
        groups = call.prefetch, call.inputs, call.outputs, call.scratch
        numbered = enumerate(itertools.chain(*groups))
        self.prefetch, self.inputs, self.outputs, self.scratch = (
            dict[Hashable, Any](itertools.islice(numbered, len(group))) for group in groups
        )
        self.moved: dict[int, Hashable] = {}  # the ref that the body gets in place of an old one

    def apply(
        self,
        arguments: Callable[..., Mapping[Any, Any]] = lambda *args: {},
        body: Callable[[list[Any], dict[Hashable, Any]], Any] | None = None,
    ) -> Call:
        """`arguments` makes the new inputs from the old arguments. The call still gives its old results.

        `body` takes the refs as the old body did, with None for those that are dropped, and then all by their keys.
        """
        call, given, made = self.call, [*self.prefetch, *self.inputs], list(self.outputs)
        rank, sizes, tables = len(call.grid), call.dynamic_sizes, list(range(len(call.prefetch)))

        def placed(operand: Operand) -> Operand:
            def index_map(*step: Any) -> tuple[Any, ...]:
                found, unread = dict(zip(self.prefetch, step[rank:])), np.zeros((), np.int32)
                return operand.index_map(*step[:rank], *(found.get(ref, unread) for ref in tables))

            return operand if list(self.prefetch) == tables else operand.replace(index_map=index_map)

        def replay(*refs: Any) -> None:
            found = dict(zip([*given, *made, *self.scratch], refs))
            old = [found.get(self.moved.get(n, n)) for n in range(len(call.operands) + len(call.scratch))]
            evaluate(call.jaxpr, old) if body is None else body(old, found)

        def before(*args: Any) -> list[Any]:
            return [*args[:sizes], *map({**dict(enumerate(args[sizes:])), **arguments(*args)}.get, given)]

        def after(*results: Any) -> list[Any]:
            found, old = dict(zip(made, results)), enumerate(call.outputs, call.first_output)
            return [found[n] if n in found else lax.full(each.shape, 0, each.dtype) for n, each in old]

        return call.replace(
            prefetch=tuple(self.prefetch.values()),
            inputs=tuple(map(placed, self.inputs.values())),
            outputs=tuple(map(placed, self.outputs.values())),
            scratch=tuple(self.scratch.values()),
            aliases=tuple((given.index(source), made.index(out)) for out, source in self.donors.items()),
            body=replay,
        ).around(before, after)


def with_donor(call: Call, output: int) -> Call:
    """Alias an output to an input that the body never uses, adding one if need be."""
    source = call.donors[ref := call.first_output + output]
    if source >= len(call.prefetch) and analyse(call).is_unused(source):
        return call
    refs = Refs(call)
    del refs.donors[ref]
    refs.inputs["donor"], refs.donors[ref] = call.operands[source].in_hbm(), "donor"
    return refs.apply(lambda *args: {"donor": args[call.dynamic_sizes + source]})


def with_zeroed_outputs(call: Call, outputs: Sequence[int]) -> Call:
    """Alias each of these refs to an array of zeros, which the body never uses."""
    refs, donors = Refs(call), {("zeros", ref): call.operands[ref].in_hbm() for ref in outputs}
    refs.inputs.update(donors.items())
    refs.donors.update(zip(outputs, donors))
    zeros = lambda *args: {key: jnp.zeros(donor.shape, donor.dtype) for key, donor in donors.items()}
    return refs.apply(zeros) if donors else call


def without_inputs(call: Call, candidates: Sequence[int]) -> Call:
    """Drop those of these inputs and scalar prefetch arrays that neither the body nor an index map uses."""
    refs, used = Refs(call), used_refs(call.jaxpr, call.jaxpr.eqns)
    for ref in call.blocked:
        old, structure = call.traced_index_map(ref)
        results, values = jaxprs.opened(old).outvars, jaxprs.constants(old)
        live = jaxprs.part(jaxprs.parameters(old), needed(old.eqns, results), results)
        used |= {n - len(values) - len(call.grid) for n in used_refs(live, live.eqns)}
        mapped = lambda *step, live=live, to=structure, values=values: to(evaluate(live, [*values, *step]))
        (refs.inputs if ref in refs.inputs else refs.outputs)[ref] = call.operands[ref].replace(
            index_map=mapped
        )
    for ref in set(candidates) - used:
        del (refs.inputs if ref in refs.inputs else refs.prefetch)[ref]
    return call if used.issuperset(candidates) else refs.apply()


def redirected(call: Call, source: int, output: int, rules: Rules | None = None) -> Call:
    """Make the body use the ref `output` wherever it uses the ref `source`."""
    jaxpr = call.jaxpr
    return call.replace(
        body=lambda *refs: evaluate(jaxpr, [*refs[:source], refs[output], *refs[source + 1 :]], rules)
    )


def change_operands(call: Call, changes: Mapping[int, Change], rules: Rules | None = None) -> Call:
    """Apply `changes`, by ref number. An aliased output keeps its first contents."""
    if not changes:
        return call
    call, changes = _keeping_aliases(call, dict(changes))
    jaxpr, first = call.jaxpr, call.first_output
    operands = [changes[ref].operand if ref in changes else old for ref, old in enumerate(call.operands)]
    views = {ref: change.view for ref, change in changes.items() if change.view is not None}
    moves = {ref: change.relayout for ref, change in changes.items() if change.relayout is not None}

    def body(*refs: Any) -> None:
        step = step_of(call, refs) if views else ()
        evaluate(jaxpr, [views[n](ref, *step) if n in views else ref for n, ref in enumerate(refs)], rules)

    def before(*args: Any) -> list[Any]:
        return [moves[n].enter(x) if n in moves else x for n, x in enumerate(args, -call.dynamic_sizes)]

    def after(*results: Any) -> list[Any]:
        return [moves[n].leave(x) if n in moves else x for n, x in enumerate(results, first)]

    return call.with_operands(operands, body=body).around(before, after)


def _keeping_aliases(call: Call, changes: dict[int, Change]) -> tuple[Call, dict[int, Change]]:
    """If an aliased input and output now differ in layout, alias the output to a copy in its own layout."""

    def key(ref: int) -> Hashable:
        relayout = changes[ref].relayout if ref in changes else None
        return relayout and relayout.key

    for source, output in call.aliases:
        first = call.first_output
        if key(source) == key(first + output):
            continue
        call = with_donor(call, output)
        changes = {ref + (call.first_output - first) * (ref >= first): new for ref, new in changes.items()}
        donor = call.donors[call.first_output + output]
        result = changes.get(call.first_output + output, Change(call.outputs[output]))
        changes[donor] = Change(
            Operand.whole(call.operands[donor].name, result.operand, pl.ANY), relayout=result.relayout
        )
    return call, changes
