"""The parameters of a `pallas_call` equation, the same on every JAX version."""

from collections.abc import Mapping
from typing import Any

from jax import tree_util
from jax._src import config
from jax._src.pallas import core as pallas_core
from jax._src.pallas import utils

from torch_pallas._private.jaxprs import opened
from torch_pallas._private.types import Equation, Jaxpr

_PASSED_ON = ("cost_estimate", "backend", "debug")


def grid_of(eqn: Equation) -> tuple[int | None, ...]:
    """Return the grid, with None for each size that is an operand."""
    grid = eqn.params["grid_mapping"].grid
    return tuple(None if size is pallas_core.dynamic_grid_dim else int(size) for size in grid)


def array_of(mapping: Any) -> Any:
    """Return the shape and dtype of the whole array behind a block mapping."""
    return mapping.array_aval if hasattr(mapping, "array_aval") else mapping.array_shape_dtype


def memory_space_of(mapping: Any) -> Any:
    """Return the memory space that the user named for a block, or None."""
    aval = getattr(mapping, "transformed_block_aval", None) or mapping.block_aval
    return None if str(aval.memory_space) == "default" else aval.memory_space


def index_map_of(mapping: Any) -> tuple[Jaxpr, Any]:
    """Return an index map's jaxpr, and the function that gives its flat results their structure."""
    tree = mapping.index_map_out_tree
    return mapping.index_map_jaxpr, lambda flat: tuple(tree_util.tree_unflatten(tree, flat))


def compiler_params_of(eqn: Equation) -> Any:
    """Return the `CompilerParams` that the user passed, or None."""
    params = eqn.params["compiler_params"]
    if not isinstance(params, Mapping):
        return params
    return params.get("mosaic_tpu") or next(iter(params.values()), None)


def options_of(eqn: Equation) -> dict[str, Any]:
    """Return the keyword arguments of `pl.pallas_call` that we only pass on."""
    options = {key: eqn.params[key] for key in _PASSED_ON if eqn.params.get(key)}
    if eqn.params.get("metadata") is not None:
        options["metadata"] = dict(eqn.params["metadata"])
    return options


def name_of(eqn: Equation) -> str:
    return str(eqn.params.get("name") or opened(eqn.params["jaxpr"]).debug_info.func_name)


def ref_names_of(eqn: Equation) -> list[str]:
    """Return the name of each of the body's parameters."""
    body = opened(eqn.params["jaxpr"])
    names = list(body.debug_info.arg_names or ())
    if len(names) != len(body.invars):
        names = [""] * len(body.invars)
    return [name or f"ref {position}" for position, name in enumerate(names)]


def erf_inv(x: Any) -> Any:
    """The function in plain arithmetic, as XLA computes it."""
    return utils.erf_inv_lowering_helper(x)


def unchecked_variance() -> Any:
    """A context in which `pallas_call` does not ask how its outputs vary across a mesh."""
    return config._check_vma(False)
