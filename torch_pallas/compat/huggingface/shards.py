"""What the kernels of a model have in common: its shards, its dtype, and lengths that share a program."""

from dataclasses import dataclass
from typing import Any

import torch

from torch_pallas.bridge.kernel import Kernel
from torch_pallas.compat import meshes
from torch_pallas.compat.checks import Check
from torch_pallas.sharding.axes import axes_of, is_device_mesh
from torch_pallas.sharding.sharded import sharded

_FOR_HEADS = ("model", "tensor", "tp")


@dataclass(frozen=True, eq=False)
class Sharding:
    """With no mesh, kernels run on whole tensors."""

    mesh: Any = None
    batch: meshes.Entry = None
    heads: meshes.Entry = None
    makes_dtensors: bool = False

    @staticmethod
    def of(mesh: Any, spec: meshes.Spec | None) -> "Sharding":
        if mesh is None and spec is None:
            return Sharding()
        check = Check("register_with_transformers")
        mesh = meshes.given_or_global(check, mesh)
        axes = axes_of(mesh)
        if spec is None:
            spec = [
                tuple(n for n, name in enumerate(axes.names) if (name in _FOR_HEADS) == is_head) or None
                for is_head in (False, True)
            ]
            spec = (*spec, None, None)
        batch, heads, *_ = meshes.attention_spec(check, "partition_spec", spec, 4, axes)
        return Sharding(mesh, batch, heads, is_device_mesh(mesh) and mesh.device_type != "xla")

    def call(self, kernel: Kernel[Any], layouts: str, arguments: dict[str, Any], **statics: Any) -> Any:
        """`layouts` is as "b. . -> b.", with a word for each of `arguments` and each result.

        A word has a letter for each dimension: "b" is split as the batch is, "h" as the heads are, and "." is whole.
        "-" leaves all of an argument whole, and "B" and "H" a dimension of size 1 too.
        """
        if self.mesh is None:
            return kernel(**arguments, **statics)
        given, made = (side.split() for side in layouts.split("->"))
        specs = {name: self._spec(word, x) for (name, x), word in zip(arguments.items(), given)}
        results = tuple([self._spec(word, word) for word in made])
        found = sharded(
            kernel, self.mesh, in_specs=specs, out_specs=results if len(made) > 1 else results[0]
        )(**arguments, **statics)
        if not self.makes_dtensors or any(hasattr(x, "full_tensor") for x in arguments.values()):
            return found
        return (
            tuple([x if x is None else x.full_tensor() for x in found])
            if len(made) > 1
            else found.full_tensor()
        )

    def _spec(self, word: str, x: Any) -> Any:
        if word == "-" or x is None:
            return None
        entries = {"b": self.batch, "h": self.heads, ".": None}
        return tuple(
            [
                None if letter.isupper() and x.shape[dim] == 1 else entries[letter.lower()]
                for dim, letter in enumerate(word)
            ]
        )


def shared_length(length: int) -> int:
    """Round up, so that nearby lengths share a program: to 128 tokens, and from 4,096 on by a sixteenth at most."""
    unit = 1 if length == 1 else 128
    while length > 32 * unit:
        unit *= 2
    return (length + unit - 1) // unit * unit


def in_compute_dtype(x: torch.Tensor, otherwise: torch.dtype) -> torch.Tensor:
    device = x.device.type
    is_cast = device != "meta" and torch.is_autocast_enabled(device)
    return x.to(torch.get_autocast_dtype(device) if is_cast else otherwise)
