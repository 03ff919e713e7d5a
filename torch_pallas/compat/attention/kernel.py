"""The attention kernel behind `flash_attention`, `splash_attention`, `flex_attention` and transformers' attention.

It is an online softmax over tiles of keys, and its backward is the derived one. The callers differ in their rules,
which change or hide a tile's scores, and in the tiles that they skip. A query that sees no key gives zeros.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private.types import Array, Ref
from torch_pallas.compat import blocks
from torch_pallas.compat.attention.tiles import Lists, Tiles, Walk
from torch_pallas.compat.blocks import LANES, padded
from torch_pallas.compat.derivatives import derived_from

_BY_ROWS = (((1,), (1,)), ((), ()))


class Place(NamedTuple):
    """The positions of a tile's scores, which broadcast to its shape."""

    batch: Array
    head: Array
    query: Array
    key: Array
    first_query: Array
    first_key: Array


@functools.partial(jax.tree_util.register_dataclass, data_fields=["array"], meta_fields=["axes"])
@dataclass(frozen=True)
class Term:
    """An array [batch, heads, rows, columns] that a rule reads. A dimension of size 1 is broadcast."""

    array: Any
    # What the dimensions after the heads run along: "q" the queries, "k" the keys, and "." nothing, so that every
    # tile sees them whole. One more may come first, "t", with an entry for each row of tiles.
    axes: str = "qk"


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["terms"], meta_fields=["apply", "may_be_undefined"]
)
@dataclass(frozen=True)
class TileRule:
    """A function of a tile: of its place, the refs of its terms' blocks, and its scores or weights."""

    apply: Callable[[Place, Sequence[Ref], Any], Array]
    terms: tuple[Term, ...] = ()
    may_be_undefined: bool = False  # whether it may have no derivative at a hidden key

    def __call__(self, place: Place, values: Array | None = None) -> Array:
        return self.apply(place, [term.array for term in self.terms], values)


class TileRules(NamedTuple):
    """What a call does besides softmax(scale * q @ k.T) @ v. Any may be None."""

    score: TileRule | None = None  # gives new scores
    mask: TileRule | None = None  # says which keys are seen, in the tiles that are not full
    weight: TileRule | None = None  # gives new weights after they are summed, as dropout does
    sinks: Term | None = None  # a score for each head that takes part in the softmax, and has no value
    q_faults: Term | None = None  # NaN for each query whose result is NaN, and else 0. See `faults.py`
    kv_faults: Term | None = None  # the same for each key, which spoils the queries that see it


class Attended(NamedTuple):
    out: Array
    lse: Array | None = None  # [batch, heads, queries], the logarithm of each sum of exp(score)
    peak: Array | None = None  # each query's highest score, which has no gradient


def attend(
    q: Array,
    k: Array,
    v: Array,
    tiles: Tiles,
    scale: float,
    rules: TileRules,
    *,
    states: Array | None = None,
    lists: Lists | None = None,
    statistics: bool = False,
) -> Attended:
    """`q` is [batch, heads, queries, head_dim]. `k` and `v` may have fewer heads, and a batch of 1.

    Either `states` or `lists` may say which tiles are empty, partial and full.
    """
    run = functools.partial(_run, tiles, scale, statistics)
    if lists is None and tiles.behind is None:
        return run(Walk(tiles, states), q, k, v, rules)

    # Alone, the forward has steps only for the tiles that it needs. Its backward would have to add up the keys'
    # gradients in HBM, so under differentiation each tile has a step of its own, which may be idle.
    def trained(short: Walk, *operands: Any) -> Attended:
        return run(
            Walk(tiles, short.states if short.lists is None else short.lists.states(tiles.grid[1])), *operands
        )

    return derived_from(trained, run, Walk(tiles, states, lists, is_short=True), q, k, v, rules)


def _run(
    tiles: Tiles, scale: float, statistics: bool, walk: Walk, q: Array, k: Array, v: Array, rules: TileRules
) -> Attended:
    (batch, heads, q_len, _), value_dim = q.shape, v.shape[-1]
    sides, ends = {"q": tiles.rows, "k": tiles.columns, "t": None}, dict(zip("qk", tiles.padded))
    is_term, wide = lambda x: isinstance(x, Term), jnp.promote_types(q.dtype, np.float32)

    def axes_of(term: Term) -> str:
        return "".join(
            "." if size == 1 and axis != "t" else axis for axis, size in zip(term.axes, term.array.shape[2:])
        )

    def whole_tiles(term: Term) -> Term:
        """The padding repeats the last position, at which the rules are defined."""
        widths = [(0, ends.get(axis, size) - size) for axis, size in zip(axes_of(term), term.array.shape[2:])]
        is_whole = widths == [(0, 0)] * len(widths)
        return term if is_whole else replace(term, array=jnp.pad(term.array, [(0, 0)] * 2 + widths, "edge"))

    def spec(term: Term) -> pl.BlockSpec:
        shape, axes = term.array.shape, axes_of(term)

        def index(b: Array, h: Array, i: Array, step: Array, walk: Walk) -> tuple[Any, ...]:
            j = walk.fetched(b, h, i, step) if "k" in axes else 0
            head = h if shape[1] == heads else 0 if shape[1] == 1 else lax.div(h, np.int32(heads // shape[1]))
            return b if shape[0] > 1 else 0, head, *({"q": i, "t": i, "k": j}.get(axis, 0) for axis in axes)

        return pl.BlockSpec((None, None, *map(sides.get, axes, shape[2:])), index)

    q, k, v = padded(q, {2: ends["q"]}), padded(k, {2: ends["k"]}), padded(v, {2: ends["k"]})
    rules = jax.tree.map(whole_tiles, rules, is_leaf=is_term)
    outs = [Term(jax.ShapeDtypeStruct((batch, heads, ends["q"], value_dim), q.dtype), "q.")]
    outs += [Term(jax.ShapeDtypeStruct((batch, heads, 1, ends["q"]), wide), ".q")] * (2 * statistics)
    lanes = LANES if blocks.tpu() and walk.is_short else 1  # the derived backward needs a sum for each row
    # With one core no axis need stay parallel, and one kernel can then make every gradient.
    semantics = None if (chip := blocks.tpu()) and chip.cores == 1 else (*["parallel"] * 3, "arbitrary")
    out, *rows = pl.pallas_call(
        functools.partial(_step, scale),
        [term.array for term in outs],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(batch, heads, tiles.grid[0], walk.steps()),
            in_specs=[
                *map(spec, (Term(q, "q."), Term(k, "k."), Term(v, "k."))),
                jax.tree.map(lambda term: replace(term, array=spec(term)), rules, is_leaf=is_term),
            ],
            out_specs=list(map(spec, outs)),
            scratch_shapes=[pltpu.VMEM((tiles.rows, width), wide) for width in (1, lanes, 1, value_dim)],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=semantics),
        name="attention",
    )(walk.flattened(), q, k, v, rules)
    lse, peak = [row[:, :, 0, :q_len] for row in rows] or (None, None)
    return Attended(out[:, :, :q_len], lse, lax.stop_gradient(peak))


def _step(scale: float, walk: Walk, q: Ref, k: Ref, v: Ref, rules: TileRules, out: Ref, *rest: Ref) -> None:
    *statistics, peak, mass, faults, sums = rest
    b, h, i, step = map(pl.program_id, range(4))
    tiles, wide = walk.tiles, peak.dtype
    # A TPU's exponential has the base 2, so the scale takes over that multiplication.
    unit, exp = (math.log2(math.e), jnp.exp2) if blocks.tpu() and rules.score is None else (1, jnp.exp)
    j, is_seen, is_full = walk.visit(b, h, i, step)

    is_bare = is_inside = tiles.is_inside(i, j)
    if rules.mask is not None:
        is_bare = is_full is not False and is_inside & is_full
    has_two_branches = blocks.tpu() or (blocks.is_cpu() and rules.mask is not None)
    may_be_full = is_full is not False and not (has_two_branches and is_inside is True)

    @pl.when(step == 0)
    def _() -> None:
        start = jnp.finfo(wide).min if rules.sinks is None else rules.sinks.array[...] * unit
        peak[...] = jnp.broadcast_to(jnp.asarray(start, wide), peak.shape)
        for total, first in ((mass, (rules.sinks is not None) / mass.shape[1]), (faults, 0), (sums, 0)):
            total[...] = jnp.full_like(total, first)

    def scored(scores: Array, is_masked: bool) -> Array:
        place = Place(b, h, *tiles.positions(i, j), i * tiles.rows, j * tiles.columns)
        masks = tiles.masks(i, j) if is_masked else []
        if is_masked and rules.mask is not None:
            masks += [rules.mask(place) | is_full if may_be_full else rules.mask(place)]
        hidden: Callable[[Array, float], Array] = lambda x, filler: (
            jnp.where(functools.reduce(operator.and_, masks), x, filler) if masks else x
        )
        if rules.score is not None:
            changed = rules.score(place, hidden(scores, 0) if rules.score.may_be_undefined else scores)
            scores = jnp.broadcast_to(changed, scores.shape)
        return hidden(scores, -np.inf)

    def update(is_masked: bool) -> None:
        scores = lax.dot_general(q[...], k[...], _BY_ROWS, preferred_element_type=wide)
        scores = scored(scores if scale * unit == 1 else scores * (scale * unit), is_masked)
        top = lax.stop_gradient(jnp.maximum(peak[...], scores.max(1, keepdims=True)))
        weights, fade = exp(scores - top), exp(peak[...] - top)
        peak[...], mass[...] = top, fade * mass[...] + _by_lane(weights, mass.shape[1])
        if rules.weight is not None:
            weights = rules.weight(
                Place(b, h, *tiles.positions(i, j), i * tiles.rows, j * tiles.columns), weights
            )
        sums[...] = fade * sums[...] + jnp.dot(weights.astype(v.dtype), v[...], preferred_element_type=wide)

    if isinstance(is_bare, bool):
        pl.when(is_seen)(lambda: update(not is_bare))
    elif has_two_branches:
        pl.when(is_seen & ~is_bare)(lambda: update(True))
        pl.when(is_seen & is_bare)(lambda: update(False))
    else:  # a GPU cannot overlap the loads with a product that is in a branch
        pl.when(is_seen)(lambda: update(True))

    if rules.kv_faults is not None:
        kv_faults = rules.kv_faults.array

        @pl.when(is_seen & jnp.isnan(kv_faults[...].sum()))
        def note_faults() -> None:
            is_visible = scored(jnp.zeros((tiles.rows, tiles.columns), wide), True) > -np.inf
            faults[...] += jnp.where(is_visible, kv_faults[...], 0).sum(1, keepdims=True)

    @pl.when(step == pl.num_programs(3) - 1)
    def _() -> None:
        total = mass[...] if mass.shape[1] == 1 else mass[...].sum(1, keepdims=True)
        is_blind, total = total == 0, jnp.where(total == 0, 1, total)
        result = sums[...] * (1 / total)
        if rules.q_faults is not None:
            result += jnp.where(is_blind, 0, faults[...] + rules.q_faults.array[...].T)
        out[...] = result.astype(out.dtype)
        for ref, value in zip(
            statistics, (peak[...] / unit + jnp.log(total), peak[...] / unit) if statistics else ()
        ):
            ref[...] = jnp.where(is_blind, -np.inf, value).T


def _by_lane(weights: Array, lanes: int) -> Array:
    """Sum each row. A TPU sums across lanes slowly, so there each lane keeps a total of its own until the last step."""
    if lanes == 1:
        return weights.sum(1, keepdims=True)
    return functools.reduce(operator.add, jnp.split(weights, weights.shape[1] // lanes, 1))
