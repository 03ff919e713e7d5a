"""What JAX's TPU interpreter lacks or gets wrong, in terms of what it gets right."""

import functools
import itertools
import types
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.jaxprs import Equation, Jaxpr
from torch_pallas.executor import generator, operations
from torch_pallas.executor.storage import Cell, Mode
from torch_pallas.executor.views import View
from torch_pallas.ir.interpret import Rules, evaluate

_OPERATIONS = ("roll", "repeat", "reciprocal", "bitcast", "pack_elementwise", "unpack_elementwise")


def uses_generator(body: Jaxpr) -> bool:
    return bool(generator.state_for(body))


def rules(checks: Rules, state: Any) -> Rules:
    """Return `checks` with the stand-ins. The interpreter's own random bits are all zero."""

    def run(jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
        return evaluate(jaxpr, args, found)

    def scan(eqn: Equation, *args: Any) -> Any:
        """The interpreter ignores `reverse`."""
        if not eqn.params["reverse"]:
            return NotImplemented
        fixed, carried = jaxprs.scan_counts(eqn)

        def step(carry: list[Any], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
            results = run(eqn.params["jaxpr"], [*args[:fixed], *carry, *inputs])
            return results[:carried], results[carried:]

        inputs = [jnp.flip(x, 0) for x in args[fixed + carried :]]
        carry, outputs = lax.scan(step, list(args[fixed : fixed + carried]), inputs, eqn.params["length"])
        return [*carry, *(jnp.flip(y, 0) for y in outputs)]

    def add(eqn: Equation, *args: Any) -> list[Any]:
        access = refs.decode_access(eqn, args)
        refs.view(access.ref, access.transforms)[...] += access.value
        return []

    def access(eqn: Equation, *args: Any) -> Any:
        """The interpreter cannot reshape or bitcast a ref, nor mask part of one: do it to the value."""
        old = refs.decode_access(eqn, args)
        plain = len(list(itertools.takewhile(lambda t: isinstance(t, refs.Indexer), old.transforms)))
        if plain == len(old.transforms) and old.mask is None:
            return checks[eqn.primitive.name](eqn, *args)
        window = refs.view(old.ref, old.transforms[:plain])
        cell = Cell(window[...])
        seen = View.of(cell, old.transforms[plain:], Mode(tuned=False))
        result = seen.get()
        if old.value is not None:
            seen.put(old.value, old.mask)
            window[...] = cell.value
        return result

    def on_machine(rule: Any, eqn: Equation, *args: Any) -> Any:
        result = rule(machine, eqn, *args)
        return [] if result is None else result

    machine = types.SimpleNamespace(hidden={"generator": generator.StateInRef(state)}, run=run)
    borrowed = {name: operations.RULES[name] for name in _OPERATIONS} | generator.RULES
    found: Rules = {
        **{name: functools.partial(on_machine, rule) for name, rule in borrowed.items()},
        **checks,
        **dict.fromkeys(refs.READS | refs.WRITES, access),
        "multiple_of": lambda eqn, index: index,
        "scan": scan,
        "addupdate": add,
        "*": lambda *_: NotImplemented,  # inlines calls: the interpreter enters only some kinds
    }
    return found
