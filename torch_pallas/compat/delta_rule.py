"""`chunk_gated_delta_rule`: flash-linear-attention's signature. Its backward is the derived one.

A token does `state = exp(g) * state`, then `state += beta * outer(k, v - k @ state)`, and gives `q @ state`. Within a
chunk, the corrections `v - k @ state` depend on each other through a triangular system, which is inverted by products.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private.types import Array, Ref
from torch_pallas.compat import blocks, values
from torch_pallas.compat.blocks import padded
from torch_pallas.compat.checks import FLOATS, Check
from torch_pallas.compat.defining import own_kernel
from torch_pallas.compat.rows import moved_rows, run_of
from torch_pallas.ir.operands import round_up

F32 = np.float32


def _blank(*args: Any, **kwargs: Any) -> tuple[jax.Array, jax.Array | None]:
    """The results of sequences with no tokens."""
    given = chunk_gated_delta_rule.definition.signature.bind(*args, **kwargs).arguments
    q, v, starts, state = given["q"], given["v"], given.get("cu_seqlens"), given.get("initial_state")
    sides = (q.shape[3], v.shape[3])[:: -1 if given.get("state_v_first") else 1]
    shape = q.shape[0] if starts is None else starts.shape[0] - 1, v.shape[2], *sides
    state = jnp.zeros(shape, F32) if state is None else state.astype(F32)
    return jnp.zeros(v.shape, q.dtype), state if given.get("output_final_state") else None


@own_kernel(validate=values.of_delta_rule, blank=_blank)
def chunk_gated_delta_rule(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    g: jax.Array,
    beta: jax.Array,
    scale: float | None = None,
    initial_state: jax.Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: jax.Array | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: jax.Array | None = None,
    dt_bias: jax.Array | None = None,
    chunk_size: int = 64,
) -> tuple[jax.Array, jax.Array | None]:
    """Return the linear attention of Gated DeltaNet and Qwen3-Next, and the final state or None.

        out, state = chunk_gated_delta_rule(q, k, v, g, beta, initial_state=state, output_final_state=True)

    Args:
        q, k: [batch, length, heads, key_dim].
        v: [batch, length, value_heads, value_dim], where `heads` divides `value_heads`.
        g: [batch, length, value_heads], the logarithm of each token's decay.
        beta: the same shape, how strongly each token writes.
        scale: of `q`, by default `key_dim ** -0.5`.
        initial_state: [sequences, value_heads, key_dim, value_dim]. The final one is float32.
        use_qk_l2norm_in_kernel: scale each query and key to length 1 first.
        use_beta_sigmoid_in_kernel: take `sigmoid(beta)`, or with `allow_neg_eigval` twice that.
        state_v_first: the states have `value_dim` before `key_dim`.
        cu_seqlens: [sequences + 1], where each sequence starts in a batch of 1. Tokens of none give zeros.
        use_gate_in_kernel: take `-exp(A_log) * softplus(g + dt_bias)` for `g`. Those two are [value_heads].
        chunk_size: 16, 32 or 64 tokens.
    """
    check = Check("chunk_gated_delta_rule")
    batch, length, heads, key_dim = check.tensor("q", q, "batch length heads key_dim", FLOATS).shape
    check.tensor("k", k, "batch length heads key_dim", (q.dtype.name,))
    *_, value_heads, value_dim = check.tensor(
        "v", v, "batch length value_heads value_dim", (q.dtype.name,)
    ).shape
    g, beta = (
        check.tensor(name, x, "batch length value_heads", FLOATS).astype(F32)
        for name, x in (("g", g), ("beta", beta))
    )
    check.not_empty("heads", "key_dim")
    if value_heads % heads:
        check.fail(f"the {value_heads} value heads are not a multiple of the {heads} query and key heads")
    if chunk_size not in (16, 32, 64):
        check.fail(f"`chunk_size` must be 16, 32 or 64, but is {chunk_size!r}")
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        check.fail("`allow_neg_eigval` needs `use_beta_sigmoid_in_kernel`")
    starts = None if cu_seqlens is None else check.indices("cu_seqlens", cu_seqlens, "sequences+1")
    if starts is not None and (batch != 1 or len(starts) < 2):
        check.fail(
            f"with `cu_seqlens` the batch must be 1 and hold a sequence, but is {batch} and holds {len(starts) - 1}",
            "Join the sequences along the length.",
        )
    check.sizes["sequences"] = batch if starts is None else len(starts) - 1
    turned = (lambda x: x.mT) if check.flag("state_v_first", state_v_first) else lambda x: x
    if initial_state is not None:
        sides = "value_dim key_dim" if state_v_first else "key_dim value_dim"
        check.tensor("initial_state", initial_state, f"sequences value_heads {sides}", FLOATS)
    if use_gate_in_kernel:
        g = g if dt_bias is None else g + check.tensor("dt_bias", dt_bias, "value_heads").astype(F32)
        g = -jnp.exp(check.tensor("A_log", A_log, "value_heads").astype(F32)) * jax.nn.softplus(g)
    if use_beta_sigmoid_in_kernel:
        beta = jax.nn.sigmoid(beta) * (2 if allow_neg_eigval else 1)
    if not v.size:
        return _blank(
            q,
            k,
            v,
            g,
            beta,
            None,
            initial_state,
            output_final_state,
            state_v_first=state_v_first,
            cu_seqlens=starts,
        )

    tokens, chunks = [q, k, v, g, beta], None if starts is None else _Chunks.of(starts, length, chunk_size)
    tokens = [
        padded(x, {1: round_up(length, chunk_size)}) if chunks is None else chunks.spread(x) for x in tokens
    ]
    scale = key_dim**-0.5 if scale is None else check.number("scale", scale)
    step = functools.partial(_step, scale, check.flag("use_qk_l2norm_in_kernel", use_qk_l2norm_in_kernel))
    first = None if initial_state is None else turned(initial_state).astype(F32)
    count = check.sizes["sequences"] if check.flag("output_final_state", output_final_state) else None
    out, last = _scan(step, chunk_size, None if chunks is None else chunks.sequence, tokens, first, count)
    return out[:, :length] if chunks is None else chunks.joined(out), None if last is None else turned(last)


class _Chunks(NamedTuple):
    """Sequences laid out so that each starts a chunk and has at least one. Spare chunks go to the last sequence."""

    sequence: Array  # of each chunk
    tokens: Array  # for each place in the chunks, the token that is there
    is_used: Array  # and whether there is one
    places: Array  # the same for each token
    is_real: Array

    @staticmethod
    def of(starts: Array, length: int, size: int) -> "_Chunks":
        starts = jnp.clip(starts, 0, length)
        lengths = jnp.maximum(jnp.diff(starts), 0)
        firsts = jnp.pad(jnp.cumsum(jnp.maximum(-(-lengths // size), 1), dtype=np.int32), (1, 0))
        chunk, token = (
            jnp.arange(length // size + len(lengths), dtype=np.int32),
            jnp.arange(length, dtype=np.int32),
        )
        sequence = run_of(chunk, firsts)
        within = ((chunk - firsts[sequence]) * size)[:, None] + jnp.arange(size, dtype=np.int32)
        tokens, is_used = starts[sequence, None] + within, within < lengths[sequence, None]
        places = token + (firsts * size - starts)[run_of(token, starts)]
        return _Chunks(
            sequence, tokens.ravel(), is_used.ravel(), places, (token >= starts[0]) & (token < starts[-1])
        )

    def spread(self, x: Array) -> Array:
        return _only(self.is_used, moved_rows(_only(self.is_real, x[0]), self.tokens, self.places[:, None]))[
            None
        ]

    def joined(self, x: Array) -> Array:
        return _only(self.is_real, moved_rows(_only(self.is_used, x[0]), self.places, self.tokens[:, None]))[
            None
        ]


def _only(rows: Array, x: Array) -> Array:
    return jnp.where(rows.reshape(-1, *[1] * (x.ndim - 1)), x, 0)


def _scan(
    step: Any,
    size: int,
    sequence: Array | None,
    tokens: Sequence[Array],
    first: Array | None,
    count: int | None,
) -> tuple[Array, Array | None]:
    """`count` is the number of final states to return."""
    q, k, v, g, beta = tokens
    (batch, length, heads, key_dim), (value_heads, value_dim) = q.shape, v.shape[2:]
    group = np.int32(value_heads // heads)
    keys = pl.BlockSpec(
        (None, size, key_dim), lambda b, h, c, _: (b, c, lax.div(h, group) if group > 1 else h)
    )
    vals = pl.BlockSpec((None, size, value_dim), lambda b, h, c, _: (b, c, h))
    row = pl.BlockSpec((None, None, None, 1, size), lambda b, h, c, _: (b, h, c, 0, 0))
    state = pl.BlockSpec(
        (None, None, key_dim, value_dim), lambda b, h, c, table: (b if table is None else table[c], h, 0, 0)
    )
    flat, rows = (
        [x.reshape(batch, length, -1) for x in (q, k, v)],
        [x.mT.reshape(batch, value_heads, -1, 1, size) for x in (g, beta)],
    )
    last = [] if count is None else [jax.ShapeDtypeStruct((count, value_heads, key_dim, value_dim), F32)]
    out, *states = pl.pallas_call(
        step,
        [jax.ShapeDtypeStruct(flat[2].shape, q.dtype), *last],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(batch, value_heads, length // size),
            in_specs=[keys, keys, vals, row, row, None if first is None else state],
            out_specs=[vals, *[state] * len(last)],
            scratch_shapes=[pltpu.VMEM((key_dim, value_dim), F32)],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
        name="gated_delta_rule",
    )(sequence, *flat, *rows, first)
    return out.reshape(v.shape), states[0] if states else None


def _step(
    scale: float,
    normalizes: bool,
    sequence: Ref | None,
    q_ref: Ref,
    k_ref: Ref,
    v: Ref,
    g: Ref,
    beta: Ref,
    first: Ref | None,
    out: Ref,
    *rest: Ref,
) -> None:
    *last, state = rest
    chunk, final, size = pl.program_id(2), pl.num_programs(2) - 1, out.shape[0]
    is_first, is_last = chunk == 0, chunk == final
    if sequence is not None:
        is_first |= sequence[chunk] != sequence[jnp.maximum(chunk - 1, 0)]
        is_last |= sequence[chunk] != sequence[jnp.minimum(chunk + 1, final)]

    @pl.when(is_first)
    def _() -> None:
        state[...] = jnp.zeros_like(state) if first is None else first[...]

    def product(spec: str, x: Array, y: Array) -> Array:
        return jnp.einsum(spec, x.astype(out.dtype), y.astype(out.dtype), preferred_element_type=F32)

    q, k, before = q_ref[...].astype(F32), k_ref[...].astype(F32), state[...]
    if normalizes:
        q, k = (x * lax.rsqrt((x * x).sum(1, keepdims=True) + 1e-6) for x in (q, k))
    i, j = (lax.broadcasted_iota(np.int32, (size, size), axis) for axis in (0, 1))
    strength = jnp.where(i == j, beta[...], 0).sum(1, keepdims=True)
    # The logarithm of the decay from the chunk's start to each token, from there to its end, and between tokens.
    since, until = (jnp.where(part, g[...], 0).sum(1, keepdims=True) for part in (j <= i, j > i))
    fade = jnp.exp(jnp.where(j <= i, since - jnp.where(i == j, since, 0).sum(0, keepdims=True), -np.inf))

    inverse = _inverse(jnp.where(j < i, strength * product("id,jd->ij", k, k) * fade, 0))
    errors = v[...].astype(F32) - jnp.exp(since) * product("id,de->ie", k, before)
    writes = product("ij,je->ie", inverse, strength * errors)
    recalled = product("ij,je->ie", product("id,jd->ij", q, k) * fade, writes)
    out[...] = (scale * (jnp.exp(since) * product("id,de->ie", q, before) + recalled)).astype(out.dtype)
    after = jnp.exp(g[...].sum(1, keepdims=True)) * before + product("id,ie->de", k * jnp.exp(until), writes)
    state[...] = after
    for ref in last:
        pl.when(is_last)(functools.partial(ref.__setitem__, ..., after))


def _exact_dot(x: Array, y: Array) -> Array:
    """A TPU would round float32 to bfloat16. A GPU's TF32 is what flash-linear-attention solves in."""
    return jnp.dot(x, y, precision="highest" if blocks.tpu() else None)


@jax.custom_jvp
def _inverse(lower: Array) -> Array:
    """Invert the identity plus a strictly lower triangle, doubling the inverted diagonal blocks in each round.

    The series 1 - A + A @ A - ... takes as many products, but its terms grow huge where keys are alike.
    """
    i, j = (lax.broadcasted_iota(np.int32, lower.shape, axis) for axis in (0, 1))
    found = jnp.where(i == j, F32(1), jnp.where(i ^ j == 1, -lower, 0))
    for level in range(1, len(lower).bit_length() - 1):
        corners = jnp.where((i ^ j) >> level == 1, lower, 0)
        found -= _exact_dot(_exact_dot(found, corners), found)
    return found


_inverse.defjvps(lambda change, found, _: -_exact_dot(_exact_dot(found, change), found))
