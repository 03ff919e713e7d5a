"""How attention's scores are cut into tiles, and which tiles each row of tiles visits."""

import functools
import operator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from torch_pallas._private.types import Array
from torch_pallas.compat import blocks
from torch_pallas.compat.blocks import LANES, ROWS, even_block

EMPTY, PARTIAL, FULL = 0, 1, 2  # the states of a tile


@dataclass(frozen=True)
class Tiles:
    """Query `i` sees at most the keys from `i - behind` to `i + ahead`. None is no limit."""

    rows: int
    columns: int
    q_len: int
    kv_len: int
    behind: int | None = None
    ahead: int | None = None

    @staticmethod
    def of(q: Array, v: Array, is_heavy: bool = False, most: tuple[int, int] | None = None) -> "Tiles":
        """`is_heavy` says that a step holds more than q, k, v and the scores. `most` bounds a TPU's tiles."""
        row_bytes, (q_len, kv_len) = (
            max(q.shape[-1], v.shape[-1]) * q.dtype.itemsize,
            (q.shape[2], v.shape[2]),
        )
        rows, columns = (128 if row_bytes <= 256 else 64, 64) if blocks.is_gpu() else (128, 128)
        if chip := blocks.tpu():
            side = 512 if is_heavy or row_bytes > 512 or chip.generation < 5 else 1024
            rows, columns = (side, side) if most is None else (min(most[0], side), min(most[1], side))
        rows = even_block(q_len, rows, ROWS if min(q_len, rows) < LANES else LANES)
        return Tiles(rows, even_block(kv_len, columns, min(columns, LANES)), q_len, kv_len)

    def for_long_rows(self) -> "Tiles":
        """Where a query sees most keys before it, wider tiles waste little, and rescale the sums less often."""
        is_wide = (
            (chip := blocks.tpu()) and chip.generation >= 6 and self.columns > 512 and self.kv_len >= 2**14
        )
        return replace(self, columns=even_block(self.kv_len, 2048)) if is_wide else self

    @property
    def grid(self) -> tuple[int, int]:
        return pl.cdiv(self.q_len, self.rows), pl.cdiv(self.kv_len, self.columns)

    @property
    def padded(self) -> tuple[int, int]:
        return self.grid[0] * self.rows, self.grid[1] * self.columns

    def first(self, i: Array) -> Any:
        """The first tile of keys that row `i` sees."""
        if self.behind is None:
            return 0
        return lax.div(jnp.maximum(i * self.rows - self.behind, 0), np.int32(self.columns))

    def last(self, i: Array) -> Any:
        if self.ahead is None:
            return self.grid[1] - 1
        reach = lax.div((i + 1) * self.rows - 1 + self.ahead, np.int32(self.columns))
        return jnp.minimum(reach, self.grid[1] - 1)

    def is_inside(self, i: Array, j: Array) -> Any:
        """Whether neither the limits nor the end of the keys hide any of the tile."""
        gap = i * self.rows - j * self.columns
        tests = [(j + 1) * self.columns <= self.kv_len] if self.kv_len % self.columns else []
        tests += [] if self.ahead is None else [self.columns - 1 - gap <= self.ahead]
        tests += [] if self.behind is None else [gap + self.rows - 1 <= self.behind]
        return functools.reduce(operator.and_, tests) if tests else True

    def masks(self, i: Array, j: Array) -> list[Array]:
        rows, columns = (lax.broadcasted_iota(np.int32, (self.rows, self.columns), axis) for axis in (0, 1))
        gap = i * self.rows - j * self.columns
        masks = [columns < self.kv_len - j * self.columns] if self.kv_len % self.columns else []
        masks += [] if self.ahead is None else [columns - rows <= gap + self.ahead]
        return masks + ([] if self.behind is None else [columns - rows >= gap - self.behind])

    def positions(self, i: Array, j: Array) -> tuple[Array, Array]:
        """Of the tile's queries and keys. The padding repeats the last real one."""
        found = []
        for axis, (tile, side, length) in enumerate(
            [(i, self.rows, self.q_len), (j, self.columns, self.kv_len)]
        ):
            at = tile * side + lax.broadcasted_iota(np.int32, (side, 1) if axis == 0 else (1, side), axis)
            found.append(jnp.minimum(at, length - 1) if length % side else at)
        return found[0], found[1]


class Lists(NamedTuple):
    """For each row of tiles, how many are partial and full, [batch, heads, rows], and which, [..., most]."""

    counts: Any
    indices: Any
    full_counts: Any = None  # where no tile is known to be full
    full_indices: Any = None

    @staticmethod
    def of(states: Array) -> "Lists":
        order = lambda state: jnp.argsort((states != state).astype(np.int32), stable=True).astype(np.int32)
        count = lambda state: jnp.sum(states == state, -1, np.int32)
        return Lists(count(PARTIAL), order(PARTIAL), count(FULL), order(FULL))

    def states(self, width: int) -> Array:
        """Return the state of every tile, [batch, heads, rows, `width`]."""
        states = _is_listed(self.counts, self.indices, width).astype(np.int32)
        return states if self.full_counts is None else jnp.where(_is_listed(*self[2:], width), FULL, states)


def _is_listed(counts: Array, indices: Array, width: int) -> Array:
    is_used = jnp.arange(indices.shape[-1], dtype=np.int32) < counts[..., None]
    if blocks.tpu():  # which scatters one element at a time, so each list becomes a set of bits
        is_in_word = is_used[..., None, :] & (
            indices[..., None, :] >> 5 == np.arange(pl.cdiv(width, 32), dtype=np.int32)[:, None]
        )
        bits = jnp.where(is_in_word, np.int32(1) << (indices[..., None, :] & 31), 0)
        words = lax.reduce(bits, np.int32(0), lax.bitwise_or, (bits.ndim - 1,))
        return (words[..., None] >> np.arange(32, dtype=np.int32) & 1).reshape(*counts.shape, -1)[
            ..., :width
        ] != 0
    rows = jnp.arange(counts.size, dtype=np.int32).reshape(*counts.shape, 1)
    at = rows * width + jnp.clip(indices, 0, width - 1)
    found = jnp.zeros(counts.size * width, np.int32).at[at.ravel()].add(is_used.astype(np.int32).ravel())
    return found.reshape(*counts.shape, width) > 0


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Walk:
    """Which tile of keys each step of a row takes. In the kernel, the arrays are flat refs in SMEM.

    A short walk has steps only for the tiles that its lists name, or that lie within the limits.
    """

    tiles: Tiles = field(metadata={"static": True})
    states: Array | None = None  # [batch, heads, *tiles.grid]
    lists: Lists | None = None
    is_short: bool = field(default=False, metadata={"static": True})
    shared: tuple[int, ...] = field(default=(), metadata={"static": True})  # the tables' batch and heads

    def flattened(self) -> "Walk":
        tables = jax.tree.leaves(self)
        return replace(jax.tree.map(jnp.ravel, self), shared=tables[0].shape[:2]) if tables else self

    def steps(self) -> Any:
        tiles, most = self.tiles, self.tiles.grid[1]
        # A TPU clears the output of a grid whose size is data, so that pays only where many steps could be idle.
        if self.lists is not None and blocks.tpu() and most > 8:
            counts, _, full_counts, _ = self.lists
            return jnp.clip((counts if full_counts is None else counts + full_counts).max(), 1, most)
        if not self.is_short or tiles.behind is None or tiles.ahead is None:
            return most
        starts = np.arange(tiles.grid[0]) * tiles.rows
        spans = (starts + tiles.rows - 1 + tiles.ahead) // tiles.columns - (
            starts - tiles.behind
        ) // tiles.columns
        return int(np.clip(spans.max() + 1, 1, most))

    def _row(self, b: Array, h: Array, i: Array) -> Array:
        batch, heads = self.shared
        return ((b * heads if batch > 1 else 0) + (h if heads > 1 else 0)) * self.tiles.grid[0] + i

    def _listed(self, row: Array, step: Array) -> tuple[Array, Any, Any]:
        """The full tiles come first. A step past the end of the list stays at its last tile."""
        assert self.lists is not None
        counts, indices, full_counts, full_indices = self.lists

        def entry(table: Array, at: Array) -> Array:
            width = table.shape[0] // counts.shape[0]
            return table[row * width + jnp.clip(at, 0, width - 1)]

        full = 0 if full_counts is None else full_counts[row]
        count = counts[row] + full
        at = jnp.minimum(step, count - 1)
        j = entry(indices, at - full)
        if full_counts is not None:
            j = jnp.where(at < full, entry(full_indices, at), j)
        return jnp.clip(j, 0, self.tiles.grid[1] - 1), step < count, full_counts is not None and step < full

    def visit(self, b: Array, h: Array, i: Array, step: Array) -> tuple[Array, Any, Any]:
        """Return the step's tile, whether any of it is seen, and whether the mask's rule leaves it whole."""
        tiles = self.tiles
        if self.lists is not None:
            return self._listed(self._row(b, h, i), step)
        j = step + tiles.first(i) if self.is_short else step
        is_seen = (tiles.behind, tiles.ahead) == (None, None) or (j >= tiles.first(i)) & (j <= tiles.last(i))
        if self.states is None:
            return j, is_seen, False
        state = self.states[self._row(b, h, i) * tiles.grid[1] + jnp.minimum(j, tiles.grid[1] - 1)]
        return j, (state != EMPTY) if is_seen is True else is_seen & (state != EMPTY), state == FULL

    def fetched(self, b: Array, h: Array, i: Array, step: Array) -> Array:
        """The same tile, for an index map. An idle step keeps its neighbour's, and so copies nothing."""
        tiles = self.tiles
        if self.lists is not None:
            return self._listed(self._row(b, h, i), step)[0]
        if self.is_short:
            return jnp.minimum(step + tiles.first(i), tiles.last(i))
        if tiles.behind is not None and blocks.tpu():  # which alone copies blocks
            step = jnp.maximum(step, jnp.minimum(tiles.first(i), tiles.grid[1] - 1))
        return step if tiles.ahead is None or not blocks.tpu() else jnp.minimum(step, tiles.last(i))
