"""Which operations the installed Mosaic lowering and libtpu know."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import core
from jax.experimental.pallas import tpu as _  # noqa: F401  The lowering cannot be imported before this.
from packaging.version import Version

from torch_pallas._private import jaxprs, kernels
from torch_pallas._private.mosaic import libtpu_version


@functools.cache
def _tensor_core_rules() -> dict[Any, Any]:
    tables = importlib.import_module("jax._src.pallas.mosaic.lowering").lowering_rules
    return next(table for core, table in tables.items() if core.name == "TC")


def has_lowering(eqn: Any) -> bool:
    """Whether Mosaic's lowering has a rule for the equation, or JAX expands it before that."""
    if eqn.primitive in _tensor_core_rules():
        return True
    # Only newer JAX has high-level operations on arrays, and only its test takes the operands' types.
    try:
        return bool(eqn.primitive.is_high(*(atom.aval for atom in eqn.invars), **eqn.params))
    except TypeError:
        return False


@functools.cache
def is_early_stack() -> bool:
    """Whether to assume the limits of jax 0.7.1 with libtpu 0.0.21, which every later stack also runs."""
    libtpu = libtpu_version()
    return Version(jax.__version__).release < (0, 12) or (libtpu is not None and libtpu < Version("0.0.53"))


def key_functions(dtype: Any) -> Any:
    """Return the generator behind a type of key, or None for a TPU's own generator and for other types."""
    return dtype._impl if jaxprs.is_key(dtype) and kernels.chip_generator(dtype) is None else None


def retraced(jaxpr: Any, run: Callable[[Any, Sequence[Any]], Sequence[Any]]) -> Any:
    """Return `run(jaxpr, args)` as a jaxpr with the same constants and parameters, in the same order."""
    avals = [var.aval for var in (*jaxpr.constvars, *jaxpr.invars)]
    return core.ClosedJaxpr(jaxprs.trace(lambda *args: run(jaxpr, args), avals), jaxpr.consts)


def is_library_function(jaxpr: Any) -> bool:
    """Whether a called jaxpr is known to be one of JAX's own functions, and not the user's."""
    file = getattr(jaxpr.debug_info, "func_filename", None)
    return bool(file) and not jaxprs.is_user_file(str(file))
