"""`quantized_matmul_int8`. JAX ships no such kernel, so this one is ours."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private.types import Ref
from torch_pallas.compat import blocks
from torch_pallas.compat.blocks import ROWS, even_block, padded
from torch_pallas.compat.checks import FLOATS, Check
from torch_pallas.compat.defining import own_kernel
from torch_pallas.compat.derivatives import differentiated_as
from torch_pallas.ir.operands import round_up

_BY_ROWS = (((1,), (1,)), ((), ()))


@own_kernel(lambda x, w, *_, **__: (x.shape[0], w.shape[0]))
def quantized_matmul_int8(
    x: jax.Array,
    w: jax.Array,
    scalar: jax.Array,
    zero_point: jax.Array | None = None,
    quant_block_size: jax.Array | None = None,
    quantize_activation: bool = False,
    batch_block_size: int | None = None,
    out_block_size: int | None = None,
    in_block_size: int | None = None,
) -> jax.Array:
    """Return `x @ w.T * scalar` in the dtype of `x`, for int8 weights with a scale for each output feature.

    Args:
        x: [batch, in_features].
        w: int8 [out_features, in_features].
        scalar: [out_features].
        zero_point, quant_block_size: must be None. torch_xla gives them no meaning either.
        quantize_activation: round each row of `x` to int8 too. Gradients pass straight through the rounding.
    """
    check = Check("quantized_matmul_int8")
    check.tensor("x", x, "batch in_features", FLOATS)
    check.tensor("w", w, "out_features in_features", ("int8",))
    check.tensor("scalar", scalar, "out_features", FLOATS)
    for name, value in (("zero_point", zero_point), ("quant_block_size", quant_block_size)):
        if value is not None:
            check.fail(
                f"`{name}` is not supported, here or by torch_xla's kernel",
                "Quantize the weights symmetrically, with one scale for each output feature.",
            )
    rounds = check.flag("quantize_activation", quantize_activation)
    (m, k), n = x.shape, len(w)
    if not m * k * n:
        return jnp.zeros((m, n), x.dtype)
    tm, tn, tk = (64, 128, 64) if blocks.is_gpu() else _blocks(m, n, k, x.dtype.itemsize)
    tm = check.count_or(tm, "batch_block_size", batch_block_size)
    tn = check.count_or(tn, "out_block_size", out_block_size)
    tk = check.count_or(tk, "in_block_size", in_block_size)
    fast = functools.partial(_matmul, rounds, min(tm, m), min(tn, n), min(tk, k))
    return differentiated_as(functools.partial(_plain, rounds), fast, x, w, scalar)


def _vmem_limit() -> int | None:
    chip = blocks.tpu()
    return chip.vmem_bytes * 3 // 4 if chip and chip.vmem_bytes > chip.vmem_limit else None


def _blocks(m: int, n: int, k: int, itemsize: int) -> tuple[int, int, int]:
    if blocks.is_cpu():  # whole rows of weights lie together in memory, and nothing is padded
        return even_block(m, 256, ROWS), 128, k
    if _vmem_limit() is None:
        return even_block(m, 512), even_block(n, 1024), even_block(k, 2048 // itemsize)
    if m <= 512 and k <= 4096:
        # All of `x` stays on the chip, and narrow blocks of weights let the first product start early.
        return m, 256 if m <= 64 else 512, k
    return even_block(m, 1024), even_block(n, 2048), even_block(k, 1024)


def _row_scale(x: jax.Array) -> jax.Array:
    largest = jnp.abs(x).max(1, keepdims=True).astype(jnp.float32)
    return jnp.where(largest == 0, 1, largest / 127)


def _rounded(x: jax.Array, scale: jax.Array) -> jax.Array:
    """Return whole numbers from -127 to 127."""
    return jnp.round(x.astype(jnp.float32) / scale)


def _plain(rounds: bool, x: jax.Array, w: jax.Array, scalar: jax.Array) -> jax.Array:
    if rounds:
        scale = _row_scale(x)
        x = x + jax.lax.stop_gradient(_rounded(x, scale) * scale - x).astype(x.dtype)
    product = jax.lax.dot_general(x, w.astype(x.dtype), _BY_ROWS, preferred_element_type=jnp.float32)
    return (product * scalar).astype(x.dtype)


def _matmul(
    rounds: bool, tm: int, tn: int, tk: int, x: jax.Array, w: jax.Array, scalar: jax.Array
) -> jax.Array:
    (m, k), n, dtype = x.shape, len(w), x.dtype
    scales = [(scalar.astype(jnp.float32)[None], pl.BlockSpec((1, tn), lambda i, j, step: (0, j)))]
    if rounds:
        scales.append((_row_scale(x), pl.BlockSpec((tm, 1), lambda i, j, step: (i, 0))))
        # A TPU's vector unit rounds each block while the matrix unit works, which saves a pass over HBM.
        x = x if blocks.tpu() else _rounded(x, scales[1][0]).astype(jnp.int8)

    def quantized_matmul(x_ref: Ref, w_ref: Ref, *refs: Ref) -> None:
        *scale_refs, out_ref, sum_ref = refs

        @pl.when(pl.program_id(2) == 0)
        def _() -> None:
            sum_ref[...] = jnp.zeros_like(sum_ref)

        rows = x_ref[...]
        if rounds and rows.dtype != jnp.int8:
            rows = _rounded(rows, scale_refs[1][...]).astype(jnp.int8)
        weights = w_ref[...].astype(rows.dtype)
        sum_ref[...] += jax.lax.dot_general(rows, weights, _BY_ROWS, preferred_element_type=sum_ref.dtype)

        @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
        def _() -> None:
            total = sum_ref[...].astype(jnp.float32)
            for scale_ref in scale_refs:
                total *= scale_ref[...]
            out_ref[...] = total.astype(dtype)

    return pl.pallas_call(
        quantized_matmul,
        out_shape=jax.ShapeDtypeStruct((m, n), dtype),
        grid=(pl.cdiv(m, tm), pl.cdiv(n, tn), pl.cdiv(k, tk)),
        in_specs=[
            pl.BlockSpec((tm, tk), lambda i, j, step: (i, step)),
            pl.BlockSpec((tn, tk), lambda i, j, step: (j, step)),
            *(spec for _, spec in scales),
        ],
        out_specs=pl.BlockSpec((tm, tn), lambda i, j, step: (i, j)),
        scratch_shapes=[pltpu.VMEM((tm, tn), jnp.int32 if rounds else jnp.float32)],
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary"), vmem_limit_bytes=_vmem_limit()
        ),
        # The weights are not copied to pad them: whatever integers lie past their edge meet these zeros.
    )(padded(x, {1: round_up(k, tk)}), w, *(scale for scale, _ in scales))
