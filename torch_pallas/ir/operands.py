"""Change a call's operands and blocks, while its body still sees refs of the original shapes."""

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
from torch_pallas.ir.effects import needed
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


def with_donor(call: Call, output: int) -> Call:
    """Alias an output to an input that the body never uses, adding one if need be."""
    source = next(source for source, result in call.aliases if result == output)
    if source >= len(call.prefetch) and analyse(call).is_unused(source):
        return call
    donor = _with_donors(call, {output: call.operands[source]})
    return donor.around(before=lambda *args: [*args, args[call.dynamic_sizes + source]])


def with_zeroed_outputs(call: Call, outputs: Sequence[int]) -> Call:
    """Alias each of these outputs to an array of zeros, which the body never uses."""
    donors = {n: call.outputs[n] for n in outputs}
    with_zeros = lambda *args: [*args, *(jnp.zeros(donor.shape, donor.dtype) for donor in donors.values())]
    return _with_donors(call, donors).around(before=with_zeros) if donors else call


def _with_donors(call: Call, donors: Mapping[int, Operand]) -> Call:
    """For each of these outputs, add a last input that is aliased to it and that the body never sees."""
    jaxpr, last = call.jaxpr, call.first_output
    return call.replace(
        inputs=(*call.inputs, *(Operand.whole(donor.name, donor, pl.ANY) for donor in donors.values())),
        aliases=(*(pair for pair in call.aliases if pair[1] not in donors), *enumerate(donors, last)),
        body=lambda *refs: evaluate(jaxpr, [*refs[:last], *refs[last + len(donors) :]]),
        compiler_params=without_input_fusion(call.compiler_params),
    )


def redirected(call: Call, source: int, output: int, rules: Rules | None = None) -> Call:
    """Make the body use the ref `output` wherever it uses the ref `source`."""
    jaxpr = call.jaxpr
    return call.replace(
        body=lambda *refs: evaluate(jaxpr, [*refs[:source], refs[output], *refs[source + 1 :]], rules)
    )


def without_inputs(call: Call, candidates: Sequence[int]) -> Call:
    """Drop those of these inputs and scalar prefetch arrays that neither the body nor an index map uses."""
    jaxpr, rank, scalars = call.jaxpr, len(call.grid), len(call.prefetch)
    maps = {ref: call.index_map_jaxpr(ref) for ref in call.blocked}
    live = {ref: needed(m.eqns, jaxprs.opened(m).outvars, lambda eqn: False) for ref, m in maps.items()}
    used = jaxprs.used_by([*jaxpr.eqns, *(eqn for eqns in live.values() for eqn in eqns)])
    places = lambda ref: [
        jaxpr.invars[ref],
        *(jaxprs.opened(m).invars[rank + ref] for m in maps.values() if ref < scalars),
    ]
    dropped = {ref for ref in candidates if used.isdisjoint(places(ref))}
    if not dropped:
        return call

    def filled(given: Sequence[Any], count: int) -> list[Any]:
        rest = iter(given)
        return [None if ref in dropped else next(rest) for ref in range(count)]

    def remapped(ref: int) -> Operand:
        old, structure = call.traced_index_map(ref)
        part = jaxprs.part(jaxprs.parameters(old), live[ref], jaxprs.opened(old).outvars)
        mapped = lambda *step: evaluate(
            part, [*jaxprs.constants(old), *step[:rank], *filled(step[rank:], scalars)]
        )
        return call.operands[ref].replace(index_map=lambda *step: structure(mapped(*step)))

    kept = [ref for ref in range(call.first_output) if ref not in dropped]
    return call.replace(
        prefetch=tuple(call.operands[ref] for ref in kept if ref < scalars),
        inputs=tuple(remapped(ref) for ref in kept if ref >= scalars),
        outputs=tuple(map(remapped, range(call.first_output, len(call.operands)))),
        aliases=tuple((kept.index(source), result) for source, result in call.aliases),
        body=lambda *refs: evaluate(jaxpr, filled(refs, len(jaxpr.invars))),
        compiler_params=without_input_fusion(call.compiler_params),
    ).around(before=lambda *args: [x for n, x in enumerate(args, -call.dynamic_sizes) if n not in dropped])


def without_input_fusion(params: Any) -> Any:
    """Drop `allow_input_fusion`, which has one entry for each input and so is wrong once the inputs change."""
    return params.replace(allow_input_fusion=None) if getattr(params, "allow_input_fusion", None) else params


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
        donor = next(source for source, result in call.aliases if result == output)
        result = changes.get(call.first_output + output, Change(call.outputs[output]))
        changes[donor] = Change(
            Operand.whole(call.operands[donor].name, result.operand, pl.ANY), relayout=result.relayout
        )
    return call, changes
