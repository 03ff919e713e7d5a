"""torch_xla's partition specs and meshes, as `tp.sharded` takes them."""

import ast
import math
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import torch

from torch_pallas.bridge.kernel import Kernel
from torch_pallas.compat.checks import Check
from torch_pallas.sharding.axes import Axes, axes_of
from torch_pallas.sharding.sharded import sharded

Entry = str | int | Sequence[str | int] | None
Spec = Sequence[Entry]
Array: TypeAlias = jax.Array | torch.Tensor


def given_or_global(check: Check, mesh: object) -> Any:
    if mesh is None and "torch_xla.distributed.spmd" in sys.modules:
        mesh = sys.modules["torch_xla.distributed.spmd"].get_global_mesh()
    if mesh is None:
        check.fail("`partition_spec` needs a mesh", "Pass mesh=, or call torch_xla's set_global_mesh.")
    return mesh


def sharded_attention(
    attend: Kernel[Any], q: Array, bias: Array | None, spec: Spec, mesh: object
) -> Kernel[Any]:
    mesh = given_or_global(Check("flash_attention"), mesh)
    shapes = q.ndim, None if bias is None else tuple(bool(size == 1) for size in bias.shape)
    if torch.compiler.is_dynamo_compiling():
        from torch_pallas.bridge.calls.constants import constant

        return constant(_sharded_attention, attend, *shapes, spec, mesh)
    return _sharded_attention(attend, *shapes, spec, mesh)


def _sharded_attention(
    attend: Kernel[Any], rank: int, is_broadcast: Sequence[bool] | None, spec: Spec, mesh: object
) -> Kernel[Any]:
    check = Check("flash_attention")
    spec = attention_spec(check, "partition_spec", spec, rank, axes_of(mesh))
    ids = (*spec[:-3], None)
    bias = (
        None
        if is_broadcast is None
        else tuple(None if one else entry for entry, one in zip(spec, is_broadcast))
    )
    specs = {"q": spec, "k": spec, "v": spec, "q_segment_ids": ids, "kv_segment_ids": ids, "ab": bias}
    return sharded(attend, mesh, in_specs=specs, out_specs=spec)


def attention_spec(check: Check, name: str, spec: Spec, rank: int, axes: Axes) -> tuple[Entry, ...]:
    """Return `spec` for [..., length, head_dim], of which each shard must hold the last two whole."""
    if isinstance(spec, jax.sharding.PartitionSpec):
        spec = (*spec, *[None] * (rank - len(spec)))
    if not isinstance(spec, tuple | list) or len(spec) != rank:
        check.fail(f"`{name}` must have an entry for each of the {rank} dimensions of `q`, but is {spec!r}")
    sizes: dict[str | int, int] = {
        key: size for i, size in enumerate(axes.sizes) for key in (i, axes.names[i])
    }
    for entry in spec[-2:]:
        named = () if entry is None else (entry,) if isinstance(entry, str | int) else entry
        if any(sizes.get(axis) != 1 for axis in named):
            check.fail(
                f"`{name}` splits the length or head_dim over {entry!r}, so no shard would see all the keys",
                "Split only the batch and the heads.",
            )
    return (*spec[:-2], None, None)


def axes_from_text(check: Check, text: str) -> Axes:
    """Read what `str` gives for torch_xla's `Mesh`."""
    try:
        fields = ast.literal_eval(text)
        sizes, devices = tuple(fields["mesh_shape"]), tuple(fields["device_ids"])
        names = tuple(map(str, fields["axis_names"] or range(len(sizes))))
        is_mesh = len(names) == len(sizes) and math.prod(sizes) == len(devices)
    except (ValueError, SyntaxError, KeyError, TypeError):
        is_mesh = False
    if not is_mesh:
        check.fail(
            f"the config's `mesh` is {text!r}, which describes no mesh", "Pass mesh=str(mesh), or None."
        )
    return Axes(names, sizes, devices)
