"""Keep a key that a query cannot see out of that query's result and gradients, even if it holds NaN.

Zero times NaN is NaN. So what is not finite is taken out of q, k and v, and put back into the rows that see it.
"""

import jax.numpy as jnp
import numpy as np

from torch_pallas._private.types import Array
from torch_pallas.compat.attention.kernel import Term, TileRules, attend
from torch_pallas.compat.attention.tiles import Tiles


def attend_safely(q: Array, k: Array, v: Array, tiles: Tiles, scale: float, rules: TileRules) -> Array:
    hides_by_data = any(rule is not None and rule.terms for rule in (rules.score, rules.mask))
    if not hides_by_data and (tiles.ahead, tiles.behind) == (None, None):
        return attend(q, k, v, tiles, scale, rules).out
    q_faults, k_faults, v_faults = (~jnp.isfinite(x).all(-1) for x in (q, k, v))
    as_row = lambda faults: jnp.where(faults, np.float32("nan"), np.float32(0))[:, :, None]
    if hides_by_data:
        rules = rules._replace(kv_faults=Term(as_row(k_faults | v_faults), ".k"))
    else:
        q_faults |= jnp.repeat(_sees(k_faults | v_faults, tiles), q.shape[1] // k.shape[1], 1)
    q, k, v = (jnp.where(jnp.isfinite(x), x, 0) for x in (q, k, v))
    return attend(q, k, v, tiles, scale, rules._replace(q_faults=Term(as_row(q_faults), ".q"))).out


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
