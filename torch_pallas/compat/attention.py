"""The attention kernel behind `flash_attention` and `splash_attention`. Its backward is the derived one.

It is an online softmax over blocks of keys. A key that a query cannot see has no effect on that query's result or
gradients, even if it holds NaN, and a query that sees no key gives zeros.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private.types import Array, Ref
from torch_pallas.compat import blocks
from torch_pallas.compat.blocks import LANES, ROWS, even_block, padded, round_up

_LOWEST = float(np.finfo(np.float32).min)
_BY_ROWS = (((1,), (1,)), ((), ()))


@dataclass(frozen=True)
class Pattern:
    """Query `i` sees the keys from `i - behind` to `i + ahead`. None is no limit."""

    behind: int | None = None
    ahead: int | None = None
    scale: float = 1.0
    soft_cap: float | None = None


class Extras(NamedTuple):
    """Arrays or refs that a call may leave out."""

    bias: Any = None  # [batch, heads, queries, keys], of which any may be 1. It is added before the scale
    q_ids: Any = None  # [batch, queries]. A query sees the keys of its own segment
    kv_ids: Any = None
    q_faults: Any = None  # NaN for each query that is not finite, or is known to see such a key, and else 0
    kv_faults: Any = None  # the same for each key and its value, where data decides which queries see it


@dataclass(frozen=True)
class _Tiles:
    pattern: Pattern
    rows: int
    columns: int
    q_len: int
    kv_len: int

    def first(self, i: Array) -> Any:
        """The first block of keys that block `i` of the queries sees."""
        behind = self.pattern.behind
        return (
            0 if behind is None else lax.div(jnp.maximum(i * self.rows - behind, 0), np.int32(self.columns))
        )

    def last(self, i: Array) -> Any:
        ahead, end = self.pattern.ahead, pl.cdiv(self.kv_len, self.columns) - 1
        reach = None if ahead is None else lax.div((i + 1) * self.rows - 1 + ahead, np.int32(self.columns))
        return end if reach is None else jnp.minimum(reach, end)

    def is_partial(self, i: Array, j: Array) -> Any:
        """Whether positions hide some of the block."""
        gap, (behind, ahead) = i * self.rows - j * self.columns, (self.pattern.behind, self.pattern.ahead)
        edges = [(j + 1) * self.columns > self.kv_len] if self.kv_len % self.columns else []
        edges += [] if ahead is None else [self.columns - 1 - gap > ahead]
        edges += [] if behind is None else [gap + self.rows - 1 > behind]
        return functools.reduce(jnp.logical_or, edges) if edges else False

    def masks(self, i: Array, j: Array) -> list[Array]:
        rows, columns = (lax.broadcasted_iota(np.int32, (self.rows, self.columns), axis) for axis in (0, 1))
        gap, (behind, ahead) = i * self.rows - j * self.columns, (self.pattern.behind, self.pattern.ahead)
        masks = [columns < self.kv_len - j * self.columns] if self.kv_len % self.columns else []
        masks += [] if ahead is None else [columns - rows <= gap + ahead]
        return masks + ([] if behind is None else [columns - rows >= gap - behind])


def attend(
    q: Array, k: Array, v: Array, pattern: Pattern, extras: Extras, most: tuple[int, int] | None = None
) -> Array:
    """`q` is [batch, heads, queries, head_dim]. `k` and `v` may have fewer heads. `most` bounds a TPU's blocks."""
    (batch, heads, q_len, _), (kv_heads, kv_len, value_dim) = q.shape, v.shape[1:]
    most_q, most_k = _largest_blocks(
        max(q.shape[-1], value_dim) * q.dtype.itemsize, extras.bias is not None, most
    )
    rows = even_block(q_len, most_q, ROWS if min(q_len, most_q) < LANES else LANES)
    tiles = _Tiles(pattern, rows, even_block(kv_len, most_k, min(most_k, LANES)), q_len, kv_len)
    queries, keys = round_up(q_len, rows), round_up(kv_len, tiles.columns)
    if (pattern.ahead, pattern.behind) != (None, None) or any(x is not None for x in extras):
        # Zero times NaN is NaN, so what is not finite is taken out, and put back into the rows that see it.
        extras = _with_faults(extras, pattern, q, k, v, queries, keys)
        q, k, v = (jnp.where(jnp.isfinite(x), x, 0) for x in (q, k, v))
    if extras.q_ids is not None:
        q_ids, kv_ids = blocks.padded_segments(extras.q_ids, extras.kv_ids, queries, keys)
        extras = extras._replace(q_ids=q_ids[:, None, :, None], kv_ids=kv_ids[:, None, None, :])
    if (bias := extras.bias) is not None:
        extras = extras._replace(
            bias=padded(bias, {a: n for a, n in ((2, queries), (3, keys)) if bias.shape[a] > 1})
        )

    def spec(x: Array, axes: str) -> pl.BlockSpec:
        """`axes` says of the last two dimensions whether each runs along the queries or the keys, or is whole."""
        axes = "".join("." if size == 1 else axis for axis, size in zip(axes, x.shape[2:]))
        sides = [{"q": rows, "k": tiles.columns}.get(axis, size) for axis, size in zip(axes, x.shape[2:])]

        def index(b: Array, h: Array, i: Array, j: Array) -> tuple[Any, ...]:
            # A step that is skipped keeps the block of its neighbour, and so copies nothing. A CPU copies no blocks.
            if pattern.behind is not None and not blocks.is_cpu():
                j = jnp.maximum(j, jnp.minimum(tiles.first(i), keys // tiles.columns - 1))
            if pattern.ahead is not None and not blocks.is_cpu():
                j = jnp.minimum(j, tiles.last(i))
            head = (
                h
                if x.shape[1] == heads
                else 0
                if x.shape[1] == 1
                else lax.div(h, np.int32(heads // kv_heads))
            )
            return b if len(x) > 1 else 0, head, *({"q": i, "k": j}.get(axis, 0) for axis in axes)

        return pl.BlockSpec((None, None, *sides), index)

    q, k, v = padded(q, {2: queries}), padded(k, {2: keys}), padded(v, {2: keys})
    out = jax.ShapeDtypeStruct((batch, heads, queries, value_dim), q.dtype)
    specs = Extras(
        *(None if x is None else spec(x, axes) for x, axes in zip(extras, ("qk", "q.", ".k", ".q", ".k")))
    )
    return pl.pallas_call(
        functools.partial(_step, tiles),
        out,
        grid=(batch, heads, queries // rows, keys // tiles.columns),
        in_specs=[spec(q, "q."), spec(k, "k."), spec(v, "k."), specs],
        out_specs=spec(out, "q."),
        scratch_shapes=[pltpu.VMEM((rows, width), np.float32) for width in (1, 1, 1, value_dim)],
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "parallel", "arbitrary")
        ),
        name="attention",
    )(q, k, v, extras)[:, :, :q_len]


def _with_faults(
    extras: Extras, pattern: Pattern, q: Array, k: Array, v: Array, queries: int, keys: int
) -> Extras:
    q_faults, k_faults, v_faults = (~jnp.isfinite(x).all(-1) for x in (q, k, v))
    as_row = lambda faults, size: padded(
        jnp.where(faults, np.float32("nan"), np.float32(0))[:, :, None], {3: size}
    )
    if extras.bias is not None or extras.q_ids is not None:
        return extras._replace(
            q_faults=as_row(q_faults, queries), kv_faults=as_row(k_faults | v_faults, keys)
        )
    (q_len, kv_len), at = (q.shape[2], k.shape[2]), jnp.arange(k.shape[2], dtype=np.int32)
    if pattern.behind is None:
        first = jnp.where(k_faults | v_faults, at, np.int32(2**30)).min(-1, keepdims=True)
        sees = first <= jnp.arange(q_len, dtype=np.int32) + (pattern.ahead or 0)
    else:
        counts = jnp.pad(jnp.cumsum(k_faults | v_faults, -1, np.int32), ((0, 0), (0, 0), (1, 0)))
        ends = -pattern.behind, kv_len if pattern.ahead is None else pattern.ahead + 1
        low, high = (counts[..., np.clip(np.arange(q_len, dtype=np.int32) + end, 0, kv_len)] for end in ends)
        sees = high > low
    return extras._replace(q_faults=as_row(q_faults | jnp.repeat(sees, q.shape[1] // k.shape[1], 1), queries))


def _largest_blocks(row_bytes: int, has_bias: bool, most: tuple[int, int] | None) -> tuple[int, int]:
    if blocks.is_gpu():
        return (128 if row_bytes <= 256 else 64), 64
    if (chip := blocks.tpu()) is None:
        return 128, 128
    side = 512 if has_bias or row_bytes > 512 or chip.generation < 5 else 1024
    return (side, side) if most is None else (min(most[0], side), min(most[1], side))


def _step(tiles: _Tiles, q: Ref, k: Ref, v: Ref, extras: Extras, out: Ref, *state: Ref) -> None:
    peak, mass, faults, sums = state
    i, j, pattern = pl.program_id(2), pl.program_id(3), tiles.pattern

    @pl.when(j == 0)
    def _() -> None:
        peak[...] = jnp.full_like(peak, _LOWEST)
        for total in (mass, faults, sums):
            total[...] = jnp.zeros_like(total)

    def hidden(x: Array, masks: list[Array], filler: float) -> Array:
        masks = masks if extras.q_ids is None else [*masks, extras.q_ids[...] == extras.kv_ids[...]]
        return jnp.where(functools.reduce(jnp.logical_and, masks), x, filler) if masks else x

    def update(masks: list[Array]) -> None:
        scores = lax.dot_general(q[...], k[...], _BY_ROWS, preferred_element_type=np.float32)
        if extras.bias is not None:
            scores += extras.bias[...].astype(np.float32)
        scores = scores if pattern.scale == 1 else scores * pattern.scale
        if pattern.soft_cap is not None:
            scores = pattern.soft_cap * jnp.tanh(scores / pattern.soft_cap)
        scores = hidden(scores, masks, -np.inf)
        top = lax.stop_gradient(jnp.maximum(peak[...], scores.max(1, keepdims=True)))
        weights, fade = jnp.exp(scores - top), jnp.exp(peak[...] - top)
        peak[...], mass[...] = top, fade * mass[...] + weights.sum(1, keepdims=True)
        sums[...] = fade * sums[...] + jnp.dot(
            weights.astype(v.dtype), v[...], preferred_element_type=np.float32
        )

    is_seen, is_partial = (j >= tiles.first(i)) & (j <= tiles.last(i)), tiles.is_partial(i, j)
    if is_partial is False:
        update([])
    elif not blocks.tpu():
        pl.when(is_seen)(lambda: update(tiles.masks(i, j)))
    else:  # a TPU's vector unit is the limit, so full blocks go without the mask
        pl.when(is_seen & is_partial)(lambda: update(tiles.masks(i, j)))
        pl.when(is_seen & ~is_partial)(lambda: update([]))

    if extras.kv_faults is not None:

        @pl.when(is_seen & jnp.isnan(extras.kv_faults[...].sum()))
        def note_faults() -> None:
            masks = tiles.masks(i, j) + (
                [] if extras.bias is None else [extras.bias[...].astype(np.float32) > -np.inf]
            )
            seen = hidden(jnp.broadcast_to(extras.kv_faults[...], (tiles.rows, tiles.columns)), masks, 0)
            faults[...] += seen.sum(1, keepdims=True)

    @pl.when(j == pl.num_programs(3) - 1)
    def _() -> None:
        result = sums[...] * (1 / jnp.where(mass[...] == 0, 1, mass[...]))
        if extras.q_faults is not None:
            result += jnp.where(mass[...] == 0, 0, faults[...] + extras.q_faults[...].T)
        out[...] = result.astype(out.dtype)
