"""What the executor must know about Pallas's primitives and types, the same on every JAX version."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import tree_util
from jax._src import dtypes
from jax._src.interpreters import mlir
from jax._src.pallas import core as pallas_core
from jax._src.pallas import hlo_interpreter

from torch_pallas._private import refs
from torch_pallas._private.jaxprs import is_key
from torch_pallas._private.types import Equation

_INTERPRETER = hlo_interpreter.pallas_call_hlo_interpret.__code__
# Newer interpreters show an aliased input what earlier steps wrote to its output. Older ones keep two arrays.
ALIASES_SEE_WRITES = "alias_input_written" in (*_INTERPRETER.co_varnames, *_INTERPRETER.co_cellvars)

# Whether XLA's CPU fusion emitters pass over a whole row, or vector, to update a part of it.
UPDATES_WHOLE_ROWS = jax.__version_info__ < (0, 8)
# Whether its runtime multiplies bfloat16 into float32 for every arrangement of dimensions.
HAS_MIXED_DOTS = jax.__version_info__ >= (0, 12)


def bits_of(dtype: Any) -> int:
    measure = getattr(dtypes, "itemsize_bits", None) or dtypes.bit_width
    return int(measure(np.dtype(dtype)))


def is_semaphore(dtype: Any) -> bool:
    return isinstance(dtype, pallas_core.AbstractSemaphoreTy)


def has_tensor_cores(mesh: Any) -> bool:
    return type(mesh).__name__ == "TensorCoreMesh"


def has_plain_lowering(eqn: Equation) -> bool:
    """Whether the primitive means something outside a kernel, or may once JAX has expanded it."""
    primitive = eqn.primitive
    if primitive in mlir._lowerings or primitive in mlir._platform_specific_lowerings["cpu"]:
        return True
    return getattr(primitive, "to_lojax", None) is not None and not any(
        refs.is_ref(atom.aval) for atom in eqn.invars
    )


def transform_kind(transform: Any) -> str:
    """Return "reshape", "bitcast", "transpose", "hint" (it changes no value) or the class's own name."""
    name = type(transform).__name__
    kinds = {"Reshape": "reshape", "Bitcast": "bitcast", "Transpose": "transpose"}
    kinds |= {"MemorySpaceCast": "hint", "AccessAssumption": "hint"}
    return next((kind for part, kind in kinds.items() if part in name), name)


def semaphore_arguments(eqn: Equation, args: Sequence[Any]) -> list[Any]:
    """Return the semaphore, its transforms and the operation's other arguments."""
    return list(tree_util.tree_unflatten(eqn.params["args_tree"], args))


def chip_generator(dtype: Any) -> Any:
    """Return the implementation behind a key that stands for a TPU's own generator, or else None."""
    return dtype._impl if is_key(dtype) and "pallas" in dtype._impl.name else None


def key_of_words(words: Any, impl: Any) -> Any:
    return jax.random.wrap_key_data(words.reshape(impl.key_shape), impl=impl.name)


def expand_pipeline(eqn: Equation) -> Any:
    """Return the copies and loops that an `emit_pipeline` equation stands for, as a jaxpr."""
    from jax._src.pallas.mosaic import pipeline

    mapping = eqn.params["grid_mapping"]
    expand: Callable[..., Any] = pipeline.emit_pipeline_to_jaxpr
    avals = [atom.aval for atom in eqn.invars]
    return expand(avals, grid_names=mapping.grid_names, grid_sizes=mapping.grid, **eqn.params)


def pipeline_body_arguments(eqn: Equation, args: Sequence[Any]) -> list[Any]:
    """Return what the variables of a `pipeline_body` equation's jaxpr start as."""
    step, constants, blocks = eqn.params["in_tree"].unflatten(args)
    return [*constants, *tree_util.tree_leaves(step), *blocks]
