"""Side effects: which equations read or write a ref, and which others fix the order of a body's steps."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import jax

from torch_pallas._private import jaxprs, kernels, refs
from torch_pallas._private.types import Atom, Equation, Jaxpr, OpenJaxpr, Var
from torch_pallas.ir.record import Call
from torch_pallas.ir.regions import regions
from torch_pallas.ir.traits import is_ordered

COPIES = ("dma_start", "dma_wait")


def _uses(eqns: Iterable[Equation], ref: Var) -> Iterator[tuple[Equation, Var]]:
    """Yield each innermost equation that takes `ref`, with the variable that it has there."""
    for eqn in jaxprs.users(eqns, ref):
        inside = [(r.jaxpr, var) for r in regions(eqn) for var, atom in r.operands.items() if atom is ref]
        if not inside:
            yield eqn, ref
        for jaxpr, var in inside:
            yield from _uses(jaxpr.eqns, var)


def uses_of(jaxpr: Jaxpr, ref: Var) -> Iterator[Equation]:
    """Yield each equation that takes `ref`, looking through control flow and calls."""
    return (eqn for eqn, _ in _uses(jaxpr.eqns, ref))


def _changes(eqn: Equation, ref: Var) -> bool:
    if eqn.primitive.name not in COPIES:
        return eqn.primitive.name not in refs.READS
    destination = refs.split_view(refs.decode_copy(eqn, eqn.invars).destination)[0]
    return kernels.is_semaphore(ref.aval.dtype) or (eqn.primitive.name == "dma_start" and ref is destination)


def written_by(eqns: Sequence[Equation]) -> set[Var]:
    """Return the refs among the operands of `eqns` that they may change."""
    taken = {atom for eqn in eqns for atom in eqn.invars if refs.is_ref(atom.aval)}
    return {ref for ref in taken if any(_changes(*use) for use in _uses(eqns, ref))}


def writes(eqn: Equation) -> bool:
    return bool(written_by([eqn]))


def written_refs(body: OpenJaxpr) -> list[int]:
    """Return the numbers of the body's refs that it may change."""
    written = written_by(body.eqns)
    return [ref for ref, var in enumerate(body.invars) if var in written]


def used_refs(body: OpenJaxpr, eqns: Iterable[Equation]) -> set[int]:
    used = jaxprs.used_by(eqns)
    return {ref for ref, var in enumerate(body.invars) if var in used}


def is_remote(eqn: Equation) -> bool:
    """Whether it copies or signals to another device or core."""
    if eqn.primitive.name == "semaphore_signal":
        return bool(jax.tree.leaves(kernels.semaphore_arguments(eqn, eqn.invars)[3:]))
    return eqn.primitive.name in COPIES and refs.decode_copy(eqn, eqn.invars).device is not None


def has_ordered_effects(call: Call) -> bool:
    """Whether the body has an ordered effect other than a load or a store, such as a DMA or a print."""
    return any(map(is_ordered, jaxprs.primitives_in(call.jaxpr)))


def has_copies(call: Call) -> bool:
    return not jaxprs.primitives_in(call.jaxpr).isdisjoint(COPIES)


def talks_to_others(call: Call) -> bool:
    """Whether the body copies or signals to another device or core."""
    return any(map(is_remote, jaxprs.equations(call.jaxpr)))


def needed(
    eqns: Sequence[Equation], results: Iterable[Atom], acts: Callable[[Equation], object] = lambda eqn: False
) -> list[Equation]:
    """Return the equations that have effects, and those that they or `results` depend on."""
    used, kept = set(jaxprs.variables(results)), []
    for eqn in reversed(eqns):
        if acts(eqn) or not used.isdisjoint(eqn.outvars):
            used.update(jaxprs.variables(eqn.invars))
            kept.append(eqn)
    return kept[::-1]
