"""`tp.sharded`."""

import dataclasses
from typing import Any, ParamSpec

from torch.compiler import is_dynamo_compiling

from torch_pallas.bridge.kernel import Kernel, definition_of
from torch_pallas.bridge.keys.signature import caller
from torch_pallas.bridge.keys.statics import Static
from torch_pallas.caches.memory import Memo
from torch_pallas.errors import KernelError
from torch_pallas.sharding.axes import axes_of, is_device_mesh
from torch_pallas.sharding.mapped import mapped_function
from torch_pallas.sharding.specs import Specs

P = ParamSpec("P")


class ShardedKernel(Kernel[P]):
    """A kernel that takes and returns whole tensors, and runs another on each of their shards."""

    def __init__(self, kernel: Kernel[P], mesh: Any, specs: Specs) -> None:
        inner = dataclasses.replace(kernel.definition, op_name=f"{kernel.definition.op_name}_sharded")
        super().__init__(inner.wrapped_in(mapped_function(inner, specs)))
        self._made_of = kernel, mesh, specs.inputs, specs.outputs
        self._on_dtensors = None
        # On xla, a DeviceMesh is another way to write an SPMD mesh.
        if is_device_mesh(mesh) and mesh.device_type != "xla":
            from torch_pallas.sharding.dtensors import OnDeviceMesh

            self._on_dtensors = OnDeviceMesh(inner, specs, mesh)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        runner = self._on_dtensors
        if runner is None:
            return super().__call__(*args, **kwargs)
        if is_dynamo_compiling():
            from torch_pallas.sharding import capture

            return capture.call(runner, args, kwargs)
        return runner(args, kwargs)

    def backward(self, rule: Any) -> Any:
        raise KernelError(
            f"{self.definition.name} takes its backward from the kernel that it runs on each shard.",
            location=caller(),
            remedy="Give that kernel the backward, before passing it to tp.sharded.",
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _sharded, self._made_of


_MADE: Memo[ShardedKernel[Any]] = Memo(256)


def sharded(kernel: Kernel[P], mesh: Any, *, in_specs: Any, out_specs: Any) -> Kernel[P]:
    """Run `kernel` on each shard of its tensors.

        norm = tp.sharded(rms_norm, mesh, in_specs=(("data", None), (None,)), out_specs=("data", None))
        y = norm(x, weight)

    The gradient of a replicated argument is summed over the shards.

    Args:
        mesh: a `torch_xla.distributed.spmd.Mesh`, a `DeviceMesh` for DTensors, or a JAX mesh.
        in_specs: a spec for each argument, in order or in a dict by name, written as for `mark_sharding`.
        out_specs: a spec for each result, in the results' structure.
    """
    if is_dynamo_compiling():
        from torch_pallas.bridge.calls.constants import constant

        return constant(_sharded, kernel, mesh, in_specs, out_specs)
    return _sharded(kernel, mesh, in_specs, out_specs)


def _sharded(kernel: Kernel[Any], mesh: Any, in_specs: Any, out_specs: Any) -> ShardedKernel[Any]:
    """Pickles name this function. Equal requests share a kernel, so one may be made in every step."""
    definition, axes = definition_of(kernel, "tp.sharded"), axes_of(mesh)
    # Equal DeviceMeshes may belong to different process groups.
    key = definition, axes, is_device_mesh(mesh) and id(mesh), Static(in_specs), Static(out_specs)
    return _MADE.get(key, lambda: ShardedKernel(kernel, mesh, Specs(axes, in_specs, out_specs)))
