"""Which values of a jaxpr are computed from which others."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.jaxprs import Equation, Jaxpr, Var

Labels = frozenset[Hashable]
Transfer = Callable[[Equation, Labels], Labels]
NONE: Labels = frozenset()


def propagate(jaxpr: Jaxpr, inputs: Sequence[Labels], transfer: Transfer | None = None) -> list[Labels]:
    """Return the labels that reach each output, given those on each input.

    Labels pass through refs, control flow and `pallas_call`s, regardless of the order of operations.
    `transfer(eqn, labels of its operands)` gives the labels of a first-order equation's results.
    """
    inner = jaxprs.opened(jaxpr)
    env = dict(zip(inner.invars, inputs, strict=True))
    _settle(inner, env, transfer or (lambda eqn, labels: labels))
    return [_read(env, atom) for atom in inner.outvars]


def _read(env: dict[Var, Labels], atom: Any) -> Labels:
    return NONE if jaxprs.is_literal(atom) else env.get(atom, NONE)


def _add(env: dict[Var, Labels], atom: Any, labels: Labels) -> None:
    if labels and not jaxprs.is_literal(atom):
        env[atom] = env.get(atom, NONE) | labels


def _settle(jaxpr: Jaxpr, env: dict[Var, Labels], transfer: Transfer) -> None:
    """Repeat until no ref gains a label: a later store reaches an earlier load on the next step."""
    held = [var for var in jaxprs.parameters(jaxpr) if refs.is_ref(var.aval)]
    while True:
        before = [_read(env, var) for var in held]
        for eqn in jaxpr.eqns:
            (_nested if jaxprs.subjaxprs(eqn) else _first_order)(eqn, env, transfer)
        if before == [_read(env, var) for var in held]:
            return


def _first_order(eqn: Equation, env: dict[Var, Labels], transfer: Transfer) -> None:
    labels = transfer(eqn, NONE.union(*(_read(env, atom) for atom in eqn.invars)))
    written = [] if eqn.primitive.name in refs.READS else [a for a in eqn.invars if refs.is_ref(a.aval)]
    for atom in (*eqn.outvars, *written):
        _add(env, atom, labels)


def _nested(eqn: Equation, env: dict[Var, Labels], transfer: Transfer) -> None:
    name = eqn.primitive.name
    control = _read(env, eqn.invars[0]) if name == "cond" else NONE
    for inner, operands in jaxprs.bindings(eqn):
        local = {var: _read(env, atom) for var, atom in operands.items()}
        results = _results(eqn, inner)
        for source, result in eqn.params.get("input_output_aliases", ()):
            _add(local, results[result], local[inner.invars[source]])
        carried = _carried(eqn, inner)
        while True:
            _settle(inner, local, transfer)
            if all(_read(local, result) <= _read(local, var) for var, result in carried):
                break
            for var, result in carried:
                _add(local, var, _read(local, result))
        if name == "while" and not carried:
            control = _read(local, inner.outvars[0])
            continue
        for var, result in zip(eqn.outvars, results):
            _add(env, var, control | _read(local, result))
        for var, start in zip(eqn.outvars, (var for var, _ in carried)):
            _add(env, var, _read(local, start))
        for var, atom in operands.items():
            if refs.is_ref(atom.aval):
                _add(env, atom, control | _read(local, var))


def _results(eqn: Equation, inner: Jaxpr) -> list[Any]:
    if eqn.primitive.name != "pallas_call":
        return list(inner.outvars)
    mapping = eqn.params["grid_mapping"]
    return list(inner.invars[mapping.num_index_operands + mapping.num_inputs :][: mapping.num_outputs])


def _carried(eqn: Equation, inner: Jaxpr) -> list[tuple[Var, Any]]:
    """Pair each carried variable of a loop's body with the result that replaces it."""
    if eqn.primitive.name == "scan":
        fixed, carried = jaxprs.scan_counts(eqn)
        return list(zip(inner.invars[fixed : fixed + carried], inner.outvars))
    if eqn.primitive.name == "while" and inner is jaxprs.opened(eqn.params["body_jaxpr"]):
        return list(zip(inner.invars[eqn.params["body_nconsts"] :], inner.outvars))
    return []
