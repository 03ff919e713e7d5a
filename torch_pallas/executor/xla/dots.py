"""The forms of `dot_general` that XLA's CPU compiler refuses."""

import jax.numpy as jnp
from jax import lax

from torch_pallas._private import jaxprs, kernels
from torch_pallas._private.types import Equation
from torch_pallas.ir.program import Program

_ON_CPU = (
    *("DEFAULT", "F16_F16_F16", "F32_F32_F32", "F64_F64_F64"),
    *("BF16_BF16_F32", "BF16_BF16_F32_X3", "BF16_BF16_F32_X6"),
)


def with_known_algorithms(program: Program) -> Program:
    """Use full precision for a matmul that names a GPU's algorithm, such as TF32."""
    in_full = lambda eqn, *args: jaxprs.bind(eqn, *args, precision=(lax.Precision.HIGHEST,) * 2)
    return program.replacing(_is_refused, in_full)


def _is_refused(eqn: Equation) -> bool:
    asked = eqn.params.get("precision") if eqn.primitive.name == "dot_general" else None
    return (
        isinstance(asked, lax.DotAlgorithm | lax.DotAlgorithmPreset)
        and getattr(asked, "name", "") not in _ON_CPU
    )


def with_supported_dots(program: Program) -> Program:
    """Older XLA refuses most products of bfloat16 into float32. Widening their operands is exact."""
    widened = lambda eqn, *args: jaxprs.bind(eqn, *(jnp.asarray(x, jnp.float32) for x in args))
    return program if kernels.HAS_MIXED_DOTS else program.replacing(_is_mixed, widened)


def _is_mixed(eqn: Equation) -> bool:
    is_product = eqn.primitive.name == "dot_general" and eqn.outvars[0].aval.dtype == jnp.float32
    return is_product and any(atom.aval.dtype == jnp.bfloat16 for atom in eqn.invars)
