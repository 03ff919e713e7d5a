"""Fit a program to torch_xla's SPMD mode, where one graph is partitioned over every device."""

import warnings
from typing import Any

import numpy as np

from torch_pallas._private import jaxprs, meshes, partitioning, torch_state, torch_xla_api
from torch_pallas.backends.family import Module
from torch_pallas.errors import KernelWarning, UnsupportedError
from torch_pallas.ir.program import Program

# The devices that the user's tensors are split over, by the shape of the mesh. Any others give the same
# result, but the shards would then have to move.
_PREFERRED: dict[tuple[Any, ...], np.ndarray] = {}


def prefer(mesh: Any, devices: np.ndarray) -> None:
    """Row `i` of `devices` lists those that hold shard `i` of a map over `mesh`."""
    _PREFERRED[mesh.shape_tuple, devices.size] = devices


def devices_for(program: Program) -> np.ndarray | None:
    """Return the devices of each of the program's shards, or None outside SPMD mode."""
    mesh, count = meshes.mesh_of(program.jaxpr), torch_xla_api.spmd_devices()
    shards = 1 if mesh is None else mesh.size
    if count is None and shards == 1:
        return None
    if count is None:
        raise UnsupportedError(
            f"{program.name} is split over {shards} devices, but torch_xla is not in SPMD mode.",
            location=program.location,
            remedy="Call torch_xla.runtime.use_spmd() before making any tensor.",
        )
    # Such a kernel works out its position from the device's own number.
    is_fixed = shards > 1 and meshes.has_device_aware_kernel(program.jaxpr)
    if count % shards or (is_fixed and count != shards):
        raise UnsupportedError(
            f"{program.name} is split over {shards} devices, and torch_xla has {count}.",
            location=program.location,
            remedy=f"Use a mesh of {count} devices. On a CPU, CPU_NUM_DEVICES sets how many there are.",
        )
    in_order = np.arange(count).reshape(shards, -1)
    return in_order if mesh is None or is_fixed else _PREFERRED.get((mesh.shape_tuple, count), in_order)


def fit(module: Module, devices: np.ndarray | None) -> Any:
    """Edit the module's `lowered` for these devices, and return it."""
    if devices is None or devices.size == 1:
        return module.lowered
    if len(devices) == 1:
        # The partitioner cannot split a Mosaic kernel, and refuses one that it is not told to leave alone.
        partitioning.replicate(module.lowered.compiler_ir())
        return module.lowered
    _refuse_unmapped_kernels(module.program)
    if devices.tolist() != [[position] for position in range(devices.size)]:
        partitioning.place(module.lowered.compiler_ir(), devices)
    return module.lowered


def _refuse_unmapped_kernels(program: Program) -> None:
    maps = [eqn for eqn in jaxprs.equations(program.jaxpr) if eqn.primitive.name == "shard_map"]
    mapped = {id(inner) for eqn in maps for inner in jaxprs.equations(eqn.params["jaxpr"])}
    for call in program.calls:
        if id(call.original) not in mapped:
            raise UnsupportedError(
                f"{program.name} has a pallas_call outside its shard_map, and XLA cannot split one over devices.",
                location=call.location,
                remedy="Move it into a shard_map, or into a kernel of its own under tp.sharded.",
            )


def warn_of_gathering(program: Program) -> None:
    warnings.warn(
        f"{jaxprs.caller_location((torch_state.TORCH_FOLDER,))}: {program.name} was given a sharded tensor, so "
        "every device gathers all of it and repeats the whole kernel. Run it on each shard with "
        "tp.sharded(kernel, mesh, in_specs=..., out_specs=...).",
        KernelWarning,
        stacklevel=2,
    )
