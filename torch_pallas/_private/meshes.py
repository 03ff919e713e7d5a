"""Programs that hold a `shard_map`: trace them with no devices, and run them on CPU stand-ins."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax._src import config, core
from jax._src import mesh as mesh_lib
from jax._src.lib import xla_client
from jax._src.lib.mlir import ir

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.jaxprs import Equation, Jaxpr


def abstract_mesh(sizes: Mapping[Any, int]) -> Any:
    """Return a mesh with these axes, of the chip that is being traced for."""
    chip = mesh_lib.get_abstract_mesh().abstract_device
    kinds = (jax.sharding.AxisType.Auto,) * len(sizes)
    return jax.sharding.AbstractMesh(tuple(sizes.values()), tuple(sizes), kinds, abstract_device=chip)


def with_abstract_mesh(shard_map: Callable[..., Any], function: Any, *, mesh: Any, **options: Any) -> Any:
    """Call `shard_map` with only the shape of its mesh, on the chip that is being traced for."""
    if isinstance(mesh, jax.sharding.Mesh | jax.sharding.AbstractMesh) and not mesh.manual_axes:
        mesh = abstract_mesh(mesh.shape)
    return shard_map(function, mesh=mesh, **options)


def mesh_of(jaxpr: Jaxpr) -> Any:
    """Return the largest mesh that the program is mapped over, or None."""
    meshes = [eqn.params["mesh"] for eqn in jaxprs.equations(jaxpr) if eqn.primitive.name == "shard_map"]
    return max(meshes, key=lambda mesh: mesh.size, default=None)


def device_count(jaxpr: Jaxpr) -> int:
    mesh = mesh_of(jaxpr)
    return 1 if mesh is None else int(mesh.size)


def axes_named_by(eqn: Equation) -> frozenset[Any]:
    """Return the mesh axes of a collective or an `axis_index`. Any other equation has none."""
    named = eqn.params.get("axes" if eqn.primitive.name in ("psum", "pmax", "pmin") else "axis_name", ())
    return frozenset(named if isinstance(named, tuple) else (named,))


def has_remote_copies(jaxpr: Jaxpr) -> bool:
    copies = (eqn for eqn in jaxprs.equations(jaxpr) if eqn.primitive.name == "dma_start")
    return any(refs.decode_copy(eqn, eqn.invars).device is not None for eqn in copies)


def has_device_aware_kernel(jaxpr: Jaxpr) -> bool:
    """Whether a kernel's own body asks which device it is on, or addresses another."""
    bodies = [eqn.params["jaxpr"] for eqn in jaxprs.equations(jaxpr) if eqn.primitive.name == "pallas_call"]
    names = {eqn.primitive.name for body in bodies for eqn in jaxprs.equations(body)}
    return bool(names & {"axis_index", "device_id", "get_barrier_semaphore"}) or has_remote_copies(jaxpr)


def set_partitions(module: Any, count: int) -> None:
    """Say how many devices an MLIR module is for. JAX cannot tell from an abstract mesh."""
    with module.context:
        kind = ir.IntegerType.get_signless(32)
        module.operation.attributes["mhlo.num_partitions"] = ir.IntegerAttr.get(kind, count)


def with_axes(sizes: Mapping[Any, int]) -> contextlib.AbstractContextManager[Any]:
    """A context in which these axes can be named outside any `shard_map`."""
    return core.extend_axis_env_nd(list(sizes.items()))


def as_gspmd() -> contextlib.AbstractContextManager[Any]:
    """A context in which shardings are lowered in the older form, the only one that torch_xla reads."""
    return config.use_shardy_partitioner(False)


def jit_on_cpus(function: Callable[..., Any], jaxpr: Jaxpr) -> Callable[..., Any]:
    """`jax.jit`, on as many CPU devices as the meshes in `jaxpr` need. Arguments and results are whole."""
    mesh = mesh_of(jaxpr)
    if mesh is None:
        return jax.jit(function)
    if isinstance(mesh, jax.sharding.AbstractMesh):
        mesh = jax.sharding.Mesh(np.array(cpus(mesh.size)).reshape(mesh.axis_sizes), mesh.axis_names)
    jitted = jax.jit(function, out_shardings=jax.sharding.NamedSharding(mesh, jax.P()))
    return lambda *arrays: [np.array(result) for result in jitted(*map(np.asarray, arrays))]


@functools.cache
def cpus(count: int) -> list[Any]:
    """Return `count` CPU devices. JAX's own count is fixed at startup, so extra ones come from a separate client."""
    own = jax.local_devices(backend="cpu")
    return own[:count] if count <= len(own) else xla_client.make_cpu_client(num_devices=count).local_devices()
