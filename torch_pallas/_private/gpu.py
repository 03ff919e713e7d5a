"""What the GPU back end needs from JAX's internals. Pallas's own Triton lowering is not used."""

from collections.abc import Mapping, Sequence
from typing import Any

from jax._src.interpreters import mlir
from jax._src.lib.mlir import ir

TRITON_CALL = "__gpu$xla.gpu.triton"


def back_end_of(compiler_params: Any, options: Mapping[str, Any]) -> str | None:
    """Return "triton" or "mosaic_gpu" if the user's call names one of them, by keyword or by its parameters."""
    module = type(compiler_params).__module__.split(".")
    return next(
        (name for name in ("triton", "mosaic_gpu") if name in (*module, options.get("backend"))), None
    )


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
