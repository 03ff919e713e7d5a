"""Fit a torch `BlockMask` to the attention kernel's tiles.

A TPU's tile covers many of the mask's blocks. It is empty or full if they all are. In any other, each block keeps its
own meaning: the kernel gets two bits for each block of queries, at every key.
"""

from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_pallas._private.types import Array, Ref
from torch_pallas.compat import blocks
from torch_pallas.compat.attention.kernel import Place, Term, TileRule, TileRules
from torch_pallas.compat.attention.tiles import EMPTY, FULL, PARTIAL, Lists, Tiles
from torch_pallas.compat.blocks import LANES, ROWS


def tiles_for(tiles: Tiles, block: tuple[int, int]) -> Tiles:
    if not blocks.tpu() and all(side in (32, 64, 128) for side in block):
        return replace(tiles, rows=min(block[0], blocks.round_up(tiles.q_len, ROWS)), columns=block[1])
    most = max(15 * block[0], ROWS)  # so that the states of a tile's blocks fit in 32 bits
    return replace(tiles, rows=min(tiles.rows, most - most % (LANES if most >= LANES else ROWS)))


def fitted(
    tiles: Tiles, lists: Lists, block: tuple[int, int], rules: TileRules
) -> tuple[TileRules, Array, Lists]:
    """Return the rules, states and lists for the tiles. `lists` name blocks of the size `block`."""
    lengths, mask = (tiles.q_len, tiles.kv_len), rules.mask
    assert mask is not None
    counts = tuple(-(-length // side) for length, side in zip(lengths, block))
    lists = Lists(*(None if x is None else x[:, :, : counts[0]] for x in lists))
    fine = _states(lists, counts[1])
    down, across = map(_overlapping, (tiles.rows, tiles.columns), block, lengths)
    if down.shape[1] == across.shape[1] == 1 and counts == tiles.grid:
        return rules, fine, lists
    within = fine[:, :, down]  # [batch, heads, rows of tiles, blocks in a tile, blocks of keys]
    lowest, highest = within.min(3)[..., across].min(-1), within.max(3)[..., across].max(-1)
    states = jnp.where(highest == EMPTY, EMPTY, jnp.where(lowest == FULL, FULL, PARTIAL)).astype(np.int32)
    if down.shape[1] == across.shape[1] == 1:
        return rules, states, Lists.of(states)
    words = (within * (4 ** np.arange(down.shape[1])).astype(np.int32)[:, None]).sum(3, np.int32)
    keys = blocks.padded(
        jnp.repeat(words, min(block[1], tiles.kv_len), -1)[..., : tiles.kv_len], {3: tiles.padded[1]}
    )

    side = np.int32(min(block[0], tiles.q_len))

    def apply(place: Place, refs: Sequence[Ref], _: None) -> Array:
        own = lax.div(place.query, side) - lax.div(place.first_query, side)
        state = lax.shift_right_logical(*jnp.broadcast_arrays(refs[0][...], 2 * own)) & 3
        return state + mask.apply(place, refs[1:], None).astype(np.int32) >= FULL

    rule = TileRule(apply, (Term(keys.reshape(*keys.shape[:2], 1, -1), ".t"), *mask.terms))
    return rules._replace(mask=rule), states, Lists.of(states)


def _overlapping(tile: int, block: int, length: int) -> np.ndarray:
    """For each tile, the blocks that it overlaps. A tile with fewer than the others repeats its last."""
    starts = np.arange(0, length, tile)
    first, last = starts // block, (np.minimum(starts + tile, length) - 1) // block
    return np.minimum(first[:, None] + np.arange((last - first).max() + 1), last[:, None]).astype(np.int32)


def _states(lists: Lists, width: int) -> Array:
    """Return the state of every block, [batch, heads, blocks of queries, `width`]."""

    def is_listed(counts: Array, indices: Array) -> Array:
        is_used = jnp.arange(indices.shape[-1], dtype=np.int32) < counts[..., None]
        if blocks.tpu():  # which scatters one element at a time
            return (jnp.where(is_used, indices, -1)[..., None] == jnp.arange(width, dtype=np.int32)).any(-2)
        rows = jnp.arange(counts.size, dtype=np.int32).reshape(*counts.shape, 1)
        at = rows * width + jnp.clip(indices, 0, width - 1)
        found = jnp.zeros(counts.size * width, np.int32).at[at.ravel()].add(is_used.astype(np.int32).ravel())
        return found.reshape(*counts.shape, width) > 0

    states = is_listed(lists.counts, lists.indices).astype(np.int32)
    return states if lists.full_counts is None else jnp.where(is_listed(*lists[2:]), FULL, states)
