"""Fit a torch `BlockMask` to the attention kernel's tiles.

A TPU's tile covers many of the mask's blocks. It is empty or full if they all are. In any other, each block keeps its
own meaning: at every key, the kernel gets a bit for each block of queries that is seen, and one for each that is full.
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
from torch_pallas.ir.operands import round_up


def tiles_for(tiles: Tiles, block: tuple[int, int]) -> Tiles:
    if not blocks.tpu() and all(side in (32, 64, 128) for side in block):
        return replace(tiles, rows=min(block[0], round_up(tiles.q_len, ROWS)), columns=block[1])
    most = max(15 * block[0], ROWS)  # so that the states of a tile's blocks fit in 32 bits
    return replace(tiles, rows=min(tiles.rows, most - most % (LANES if most >= LANES else ROWS)))


def fitted(tiles: Tiles, lists: Lists, block: tuple[int, int], rules: TileRules) -> tuple[TileRules, Lists]:
    """Return the rules and lists for the tiles. `lists` name blocks of the size `block`."""
    lengths, mask = (tiles.q_len, tiles.kv_len), rules.mask
    assert mask is not None
    counts = tuple(-(-length // side) for length, side in zip(lengths, block))
    lists = Lists(*(None if x is None else x[:, :, : counts[0]] for x in lists))
    down, across = map(_overlapping, (tiles.rows, tiles.columns), block, lengths)
    if down.shape[1] == across.shape[1] == 1 and counts == tiles.grid:
        return rules, lists
    within = lists.states(counts[1])[
        :, :, down
    ]  # [batch, heads, rows of tiles, blocks in a tile, blocks of keys]
    lowest, highest = within.min(3)[..., across].min(-1), within.max(3)[..., across].max(-1)
    states = jnp.where(highest == EMPTY, EMPTY, jnp.where(lowest == FULL, FULL, PARTIAL)).astype(np.int32)
    if down.shape[1] == across.shape[1] == 1:
        return rules, Lists.of(states)
    bits = (1 << np.arange(down.shape[1])).astype(np.int32)[:, None]
    words = [jnp.where(within >= least, bits, 0).sum(3, np.int32) for least in (PARTIAL, FULL)]
    keys = jnp.repeat(words[0] | words[1] << 16, min(block[1], tiles.kv_len), -1)[..., None, : tiles.kv_len]
    side = np.int32(min(block[0], tiles.q_len))

    def apply(place: Place, refs: Sequence[Ref], _: None) -> Array:
        rows = lax.rem(place.first_query, side) + lax.broadcasted_iota(np.int32, (tiles.rows, 1), 0)
        own = np.int32(1) << jnp.minimum(lax.div(rows, side), down.shape[1] - 1)
        return jnp.where(mask.apply(place, refs[1:], None), refs[0][...], refs[0][...] >> 16) & own != 0

    return rules._replace(mask=TileRule(apply, (Term(keys, "t.k"), *mask.terms))), Lists.of(states)


def _overlapping(tile: int, block: int, length: int) -> np.ndarray:
    """For each tile, the blocks that it overlaps. A tile with fewer than the others repeats its last."""
    starts = np.arange(0, length, tile)
    first, last = starts // block, (np.minimum(starts + tile, length) - 1) // block
    return np.minimum(first[:, None] + np.arange((last - first).max() + 1), last[:, None]).astype(np.int32)
