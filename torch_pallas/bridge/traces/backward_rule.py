"""`@kernel.backward`: attach the user's backward to a program, and check what it returns."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from torch_pallas._private.interception import intercepted
from torch_pallas.autograd import is_inexact
from torch_pallas.bridge.adapters import four_bits
from torch_pallas.bridge.keys import trees
from torch_pallas.bridge.keys.definition import location_of
from torch_pallas.bridge.keys.signature import Signature
from torch_pallas.bridge.traces.leniency import lenient_call
from torch_pallas.bridge.traces.mistakes import explained
from torch_pallas.bridge.traces.tracing import Traced, arguments_of
from torch_pallas.errors import GradientError
from torch_pallas.ir.program import Program
from torch_pallas.ir.record import describe


def with_rule(signature: Signature, traced: Traced) -> Program:
    """Return the traced program with the user's backward as its `jax.custom_vjp`."""
    program, rule = traced.program, signature.definition.rule
    if rule is None:
        return program
    if traced.as_written is not None:
        written, order = traced.as_written
        return with_rule(signature, written).in_order(order)

    def forward(*arrays: jax.Array) -> tuple[list[Any], Any]:
        results = program(*arrays)
        return results, (arrays, results)

    def backward(
        saved: tuple[Sequence[jax.Array], Sequence[jax.Array]], cotangents: Sequence[jax.Array]
    ) -> tuple[Any, ...]:
        arrays, results = saved
        # A complex gradient in torch is the conjugate of JAX's, and the rule speaks torch's.
        grads = (jnp.conj(grad) if is_inexact(result) else None for grad, result in zip(cotangents, results))
        args, kwargs = arguments_of(signature, arrays)
        grad = trees.rebuild(traced.results, grads)
        out = trees.rebuild(traced.results, map(four_bits.unpacked, results, traced.dtypes))
        failures = explained(f"Tracing the backward of {program.name}", location_of(rule), kind=GradientError)
        with failures, intercepted(lenient_call):
            returned = rule(grad, out, *args, **kwargs)
        gradients = _for_each_tensor(signature, returned)
        return tuple(_checked(signature, *each) for each in zip(signature.names, arrays, gradients))

    function = jax.custom_vjp(lambda *arrays: program(*arrays))
    function.defvjp(forward, backward)
    return program.retrace(function)


def _for_each_tensor(signature: Signature, returned: Any) -> list[Any]:
    """Line up what the backward returned with the call's tensors."""
    entries = list(returned) if type(returned) in (tuple, list) else [returned]
    holding = [name for name, (_, positions) in signature.arguments.items() if positions]
    for names in _spellings(signature, holding):
        # One argument's gradient need not be wrapped in a tuple, even where it is one itself.
        for candidate in (entries, [returned]):
            matched = (
                _matched(signature, dict(zip(names, candidate))) if len(candidate) == len(names) else None
            )
            if matched is not None:
                return matched
    raise _wrong(
        signature,
        f"returned {len(entries)} {'entry' if len(entries) == 1 else 'entries'}, which "
        f"{'does' if len(entries) == 1 else 'do'} not match its {len(holding)} tensor arguments "
        f"({', '.join(signature.names)})",
        "Return one entry for each tensor argument, with that argument's structure, or None for no gradient.",
    )


def _spellings(signature: Signature, holding: list[str]) -> list[list[str]]:
    """The arguments that the entries may stand for: an optional tensor that is None may have one too."""
    parameters, passed = signature.definition.signature.parameters, signature.arguments

    def is_none(name: str) -> bool:
        return passed[name][0] == trees.NONE if name in passed else parameters[name].default is None

    optional = [name for name in parameters if name in holding or is_none(name)]
    shorter = [optional[:count] for count in range(len(optional), 0, -1)]
    return [
        names for names in (holding, *shorter, list(passed), list(parameters)) if set(holding) <= set(names)
    ]


def _matched(signature: Signature, entries: dict[str, Any]) -> list[Any] | None:
    by_position: dict[int, Any] = {}
    for name, (tree, positions) in signature.arguments.items():
        if not positions:
            continue
        leaves: list[Any] = []
        given = trees.flatten(entries[name], (*trees.ARRAYS, int, float, type(None)), leaves)
        by_path = dict(zip(trees.leaf_paths(given), leaves))
        if tree.kind != "leaf" and entries[name] is not None and "" in by_path:
            return None
        paths = trees.leaf_paths(tree)
        if any(leaf is not None and path not in paths for path, leaf in by_path.items()):
            return None
        if not all(any(path.startswith(prefix) for prefix in by_path) for path in paths):
            return None
        by_position.update(zip(positions, (by_path.get(path) for path in paths)))
    return [by_position[position] for position in range(len(by_position))]


def _checked(signature: Signature, name: str, array: jax.Array, grad: jax.Array | None) -> jax.Array | None:
    if grad is None or not is_inexact(array):
        return None
    grad = jnp.asarray(grad)
    if grad.shape != array.shape:
        raise _wrong(
            signature,
            f"returned {describe(grad)} as the gradient of `{name}`, which is {describe(array)}",
            "A gradient has its argument's shape: sum over any broadcast axes, and keep the arguments' order.",
        )
    return jnp.conj(grad).astype(array.dtype)


def _wrong(signature: Signature, fault: str, remedy: str) -> GradientError:
    definition = signature.definition
    assert definition.rule is not None
    return GradientError(
        f"The backward of {definition.name} {fault}.", location=location_of(definition.rule), remedy=remedy
    )
