"""Keep a key that a query cannot see out of that query's result and gradients, even if it holds NaN.

Zero times NaN is NaN. So what is not finite is taken out of q, k and v, and put back into the rows that see it.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from torch_pallas._private.types import Array, Ref
from torch_pallas.compat import blocks
from torch_pallas.compat.attention.kernel import Term, TileRules, attend
from torch_pallas.compat.attention.tiles import Tiles

Cleaned = tuple[Array, Array]


def attend_safely(q: Array, k: Array, v: Array, tiles: Tiles, scale: float, rules: TileRules) -> Array:
    hides_by_data = any(rule is not None and rule.terms for rule in (rules.score, rules.mask))
    if not hides_by_data and (tiles.ahead, tiles.behind) == (None, None):
        return attend(q, k, v, tiles, scale, rules).out
    if not blocks.is_gpu():
        cleaned = tuple(map(_cleaned, (q, k, v)))
    else:
        cleaned = (_all_in_kernels if rules.score else _values_alone)(q, k, v)
    (q, q_faults), (k, k_faults), (v, v_faults) = cleaned
    as_row = lambda faults: jnp.where(faults, np.float32("nan"), np.float32(0))[:, :, None]
    if hides_by_data:
        rules = rules._replace(kv_faults=Term(as_row(k_faults | v_faults), ".k"))
    else:
        q_faults |= jnp.repeat(_sees(k_faults | v_faults, tiles), q.shape[1] // k.shape[1], 1)
    return attend(q, k, v, tiles, scale, rules._replace(q_faults=Term(as_row(q_faults), ".q"))).out


def _cleaned(x: Array) -> Cleaned:
    """Return `x` with zeros for what is not finite, and which of its rows had any."""
    return jnp.where(jnp.isfinite(x), x, 0), ~jnp.isfinite(x).all(-1)


def _cleaned_in_one_pass(x: Array) -> Cleaned:
    def body(x: Ref, out: Ref, faults: Ref) -> None:
        out[...], faults[...] = _cleaned(x[...])

    flat = x.reshape(-1, x.shape[-1])
    shapes = [jax.ShapeDtypeStruct(flat.shape, x.dtype), jax.ShapeDtypeStruct(flat.shape[:1], bool)]
    out, faults = pl.pallas_call(body, shapes, name="finite_part")(flat)
    return out.reshape(x.shape), faults.reshape(x.shape[:-1])


@jax.custom_jvp
def _all_in_kernels(*arrays: Array) -> tuple[Cleaned, ...]:
    return tuple(map(_cleaned_in_one_pass, arrays))


@jax.custom_jvp
def _values_alone(q: Array, k: Array, v: Array) -> tuple[Cleaned, ...]:
    """A pass costs a seventh of the kernel's time. A mask replaces any score, so only gradients need all three."""
    return *((x, jnp.zeros(x.shape[:-1], bool)) for x in (q, k)), _cleaned_in_one_pass(v)


@_values_alone.defjvp
@_all_in_kernels.defjvp
def _with_tangents(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> Any:
    """Gradients need no pass of their own: only a row whose result is NaN gives one to what was taken out."""
    return _all_in_kernels(*primals), tuple((t, np.zeros(t.shape[:-1], jax.dtypes.float0)) for t in tangents)


def _sees(faults: Array, tiles: Tiles) -> Array:
    """Whether each query has a faulty key within its limits."""
    if tiles.behind is None:
        first = jnp.where(faults, jnp.arange(tiles.kv_len, dtype=np.int32), np.int32(2**30)).min(
            -1, keepdims=True
        )
        return first <= jnp.arange(tiles.q_len, dtype=np.int32) + (tiles.ahead or 0)
    counts = jnp.pad(jnp.cumsum(faults, -1, np.int32), ((0, 0), (0, 0), (1, 0)))
    ends, at = (
        (-tiles.behind, tiles.kv_len if tiles.ahead is None else tiles.ahead + 1),
        np.arange(tiles.q_len, dtype=np.int32),
    )
    low, high = (counts[..., np.clip(at + end, 0, tiles.kv_len)] for end in ends)
    return high > low
