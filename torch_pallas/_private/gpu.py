"""What the GPU back end needs from JAX's internals. Pallas's own Triton lowering is not used."""

import contextlib
import dataclasses
import importlib.util
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax
from jax._src import mesh as mesh_lib
from jax._src.interpreters import mlir
from jax._src.lib.mlir import ir
from jax._src.pallas.core import CompilerParams

from torch_pallas._private import jaxprs, stablehlo
from torch_pallas._private.types import Equation, Jaxpr

TRITON_CALL = "__gpu$xla.gpu.triton"


@dataclasses.dataclass(frozen=True)
class _Device(mesh_lib.AbstractDevice):
    compute_capability: str = dataclasses.field(kw_only=True)


@contextlib.contextmanager
def compute_capability(version: str) -> Iterator[None]:
    """Add to the device that is being traced for what Mosaic GPU asks of it, such as "9.0"."""
    device = mesh_lib.get_abstract_mesh().abstract_device
    device = _Device(*dataclasses.astuple(device), compute_capability=version)
    with mesh_lib.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        yield


def platform_branch(eqn: Equation, platform: str) -> Jaxpr | None:
    """The branch that runs on `platform`, if this `cond` is a `lax.platform_dependent`."""
    pairs = zip(eqn.params.get("branches_platforms") or (), eqn.params["branches"])
    return next((branch for names, branch in pairs if names is None or platform in names), None)


def is_for_tpu_cores(eqn: Equation) -> bool:
    """Whether this is a `pl.core_map` or `pl.kernel` over a TPU's cores."""
    if eqn.primitive.name not in ("core_map", "mpmd_map"):
        return False
    meshes = eqn.params.get("meshes") or [eqn.params["mesh"]]
    return any("mosaic" in type(mesh).__module__.split(".") for mesh in meshes)


@dataclasses.dataclass(frozen=True)
class TritonParams(CompilerParams):
    """In place of `pallas.triton.CompilerParams`, which jax 0.12 lacks, for our own kernels."""

    BACKEND: ClassVar[str] = "triton"


def back_end_of(call: Any) -> str | None:
    """Return "triton" or "mosaic_gpu" if a `Call` names one: by keyword, parameters or memory spaces."""
    spaces = [getattr(var.aval, "memory_space", None) for var in call.jaxpr.invars]
    named = {part for kind in (call.compiler_params, *spaces) for part in type(kind).__module__.split(".")}
    named.add(getattr(call.compiler_params, "BACKEND", ""))
    return next(
        (name for name in ("triton", "mosaic_gpu") if name in (*named, call.options.get("backend"))), None
    )


def stays_mosaic_gpu(call: Any) -> bool:
    """Whether a `Call` is written for Mosaic GPU and this JAX still lowers a `pallas_call` with that."""
    if back_end_of(call) != "mosaic_gpu":
        return False
    name = "jax._src.pallas.mosaic_gpu.pallas_call_registration"
    if importlib.util.find_spec(name) is None:
        return False
    return hasattr(importlib.import_module(name), "pallas_call_lowering")


def is_left_in_gmem(memory_space: object) -> bool:
    return str(memory_space).lower().rpartition(".")[2] in ("gmem", "any")


def is_mosaic_gpu_operation(eqn: Equation) -> bool:
    """Whether it is one of Mosaic GPU's own, such as a `wgmma` or a copy to shared memory."""
    modules = [
        module for name, module in sys.modules.copy().items() if name.startswith("jax._src.pallas.mosaic_gpu")
    ]
    return any(value is eqn.primitive for module in modules for value in vars(module).values())


def bind_for_mosaic_gpu(eqn: Equation, args: Sequence[Any]) -> list[Any]:
    """Bind a `pallas_call` with Mosaic GPU named as its back end. Older JAX defaults to Triton."""
    return jaxprs.bind(eqn, *args, **({"backend": "mosaic_gpu"} if "backend" in eqn.params else {}))


def mosaic_gpu_text(serialized: bytes) -> str:
    from jax.experimental.mosaic import gpu as mosaic_gpu

    context = mlir.make_ir_context()
    mosaic_gpu.dialect.register_dialect(context)
    context.allow_unregistered_dialects = True
    with context:
        return str(ir.Module.parse(serialized).operation.get_asm(enable_debug_info=False))


def mosaic_gpu_payloads(module: Any) -> Iterator[bytes]:
    for target, attributes in stablehlo.custom_calls(module):
        if target.startswith("mosaic_gpu"):
            config = attributes.get("mhlo.backend_config") or attributes["backend_config"]
            yield bytes(ir.StringAttr(ir.DictAttr(config)["module"]).value_bytes)


def key_functions(dtype: Any) -> Any:
    """The functions behind a type of key (`seed`, `split`, `fold_in`, `random_bits`), if it is Threefry's."""
    implementation = getattr(dtype, "_impl", None)
    return implementation if getattr(implementation, "name", None) == "threefry2x32" else None


def triton_custom_call(
    context: Any, operands: Sequence[Any], aliases: Mapping[int, int], name: str, text: str, **numbers: int
) -> Sequence[Any]:
    """The StableHLO operation with which XLA compiles and launches Triton IR."""
    strings = {"name": ir.StringAttr.get(name), "ir": ir.StringAttr.get(text)}
    config = {
        **strings,
        **{key: mlir.i32_attr(n) for key, n in numbers.items()},
        "debug": ir.BoolAttr.get(False),
    }
    row_major = lambda avals: [list(reversed(range(aval.ndim))) for aval in avals]
    return mlir.custom_call(
        call_target_name=TRITON_CALL,
        result_types=[
            ir.RankedTensorType.get(a.shape, mlir.dtype_to_ir_type(a.dtype)) for a in context.avals_out
        ],
        operands=operands,
        backend_config=config,
        api_version=4,
        operand_layouts=row_major(context.avals_in),
        result_layouts=row_major(context.avals_out),
        operand_output_aliases=dict(aliases),
    ).results
