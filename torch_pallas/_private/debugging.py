"""`pl.debug_check` and `pl.debug_print`, taken apart, and our own switches for debugging.

The switches are settings of JAX's, so that they key every cache and reach a backward as its other settings do.
"""

import contextlib
import string
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas
import numpy as np
from jax._src import config, debugging
from jax.experimental import io_callback

from torch_pallas._private.types import Equation

NANS = "torch_pallas_trace_nans"
TRACES_NANS = config.bool_state(NANS, False, "Set by tp.debug.")
OUT_OF_BOUNDS = config.enum_state(
    "torch_pallas_out_of_bounds", ["poison", "warn", "raise"], "poison", "Set by tp.simulate."
)
_CHECKS = config.config_states["jax_pallas_enable_debug_checks"]


def checks_enabled(enabled: bool) -> contextlib.AbstractContextManager[Any]:
    return _CHECKS(enabled)


def is_active_check(eqn: Equation) -> bool:
    """Whether it is a `checkify.check`, or a `pl.debug_check` while those are turned on."""
    return eqn.primitive.name == "check" and (not eqn.params["debug"] or bool(_CHECKS.value))


def decode_check(eqn: Equation, args: Sequence[Any]) -> tuple[Any, str]:
    """Return the operand that says whether the check fails, and its message."""
    error = jax.tree.unflatten(eqn.params["err_tree"], args)
    (fails,), (kind,), (payload,) = error._pred.values(), error._metadata.values(), error._payload.values()
    exception = jax.tree.unflatten(kind, payload)
    return fails, str(getattr(exception, "fmt_string", type(exception).__name__))


class Field(NamedTuple):
    """Some text, and the operand that is printed after it."""

    text: str
    operand: int | None = None
    spec: str = ""  # as `.2f` in `{:.2f}`


def formatted(fields: Sequence[Field], operands: Sequence[Any]) -> str:
    return "".join(text + ("" if n is None else format(operands[n], spec)) for text, n, spec in fields)


def print_in_order(eqn: Equation, *args: Any) -> list[Any]:
    """Print from the host. XLA may run the callbacks that JAX itself makes in any order."""
    fields, is_alone = decode_print(eqn), jax.sharding.get_abstract_mesh().size <= 1

    def show(*values: Any) -> None:
        sys.stdout.write(formatted(fields, list(map(np.asarray, values))) + "\n")

    io_callback(show, None, *args, ordered=is_alone)
    return []


class _Operand(NamedTuple):
    position: int


def decode_print(eqn: Equation) -> list[Field]:
    """Return what a `debug_print` prints, in order. Values that are known when it is traced become text."""
    params, operands = eqn.params, [_Operand(n) for n in range(len(eqn.invars))]
    args, kwargs = operands, {}
    if "in_tree" in params:
        merge = debugging.merge_callback_args  # type: ignore[attr-defined, unused-ignore]
        args, kwargs = merge(params["in_tree"], operands, params["static_args"])
    formatter, parts, numbers = string.Formatter(), [], iter(range(len(args) + 1))
    if not params["has_placeholders"]:
        parts = [(params["fmt"], None, ""), *((" ", arg, "") for arg in args)]
    for text, name, spec, _ in formatter.parse(params["fmt"]) if params["has_placeholders"] else ():
        value = None if name is None else formatter.get_field(name or str(next(numbers)), args, kwargs)[0]
        parts.append((text, value, spec or ""))
    fields, waiting = [], ""
    for text, value, spec in parts:
        if isinstance(value, _Operand):
            fields.append(Field(waiting + text, value.position, spec))
            waiting = ""
        else:
            waiting += text + ("" if value is None else format(value, spec))
    return [*fields, Field(waiting)] if waiting or not fields else fields
