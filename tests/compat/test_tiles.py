"""The attention kernel on tiles of a few scores, so that every limit falls on every edge. It runs with NumPy."""

import itertools

import numpy as np
import pytest
import torch
from compat.support import with_numpy
from torch.testing import assert_close

from torch_pallas.compat.attention import bounds
from torch_pallas.compat.attention.faults import attend_safely
from torch_pallas.compat.attention.kernel import TileRules, _run
from torch_pallas.compat.attention.mods import Bound
from torch_pallas.compat.attention.tiles import EMPTY, FULL, Lists, Tiles, Walk
from torch_pallas.compat.attention.tracing import trace

LIMITS = [(None, 0), (None, 4), (0, 0), (2, 1), (3, 5), (4, None), (5, 0)]


def seen_by(tiles):
    gap = torch.arange(tiles.kv_len) - torch.arange(tiles.q_len)[:, None]
    behind, ahead = (99 if limit is None else limit for limit in (tiles.behind, tiles.ahead))
    return (gap >= -behind) & (gap <= ahead)


def plain(q, k, v, seen):
    return (q @ k.mT).masked_fill(~seen, -torch.inf).softmax(-1).nan_to_num() @ v


@pytest.mark.parametrize("behind, ahead", LIMITS)
def test_the_tiles_that_a_row_visits(behind, ahead):
    """Exactly those that hold a score which is seen. A step past them keeps a block that is in range."""
    for rows, columns, q_len, kv_len in (2, 3, 12, 12), (4, 2, 8, 11), (3, 3, 6, 13):
        tiles = Tiles(rows, columns, q_len, kv_len, behind, ahead)
        seen = torch.nn.functional.pad(seen_by(tiles), (0, tiles.padded[1] - kv_len))
        cut = seen.reshape(-1, rows, tiles.grid[1], columns).transpose(1, 2).flatten(2)
        i, j = torch.meshgrid(*map(torch.arange, tiles.grid), indexing="ij")

        def facts(i, j, tiles=tiles):
            inside = np.ones(i.shape, bool) & tiles.is_inside(i, j)
            return Walk(tiles).visit(0, 0, i, j)[1], inside, Walk(tiles).fetched(0, 0, i, j)

        is_seen, is_inside, fetched = with_numpy(facts, "v5e", i, j)
        assert_close((is_seen, is_inside), (cut.any(2), cut.all(2)))
        assert_close(fetched[is_seen], j[is_seen].int())
        assert cut.any(2).gather(1, fetched.long()).all()
        assert cut.any(2).sum(1).max() <= Walk(tiles, is_short=True).steps() <= tiles.grid[1]


@pytest.mark.parametrize("behind, ahead", LIMITS)
def test_a_nan_reaches_the_queries_within_the_limits(behind, ahead):
    tiles, (q, k, v) = Tiles(2, 3, 9, 11, behind, ahead), (torch.randn(2, 1, n, 2) for n in (9, 11, 11))
    expected, spoiled = plain(q, k, v, seen_by(tiles)), v.clone()
    for member, key in enumerate((0, 6)):
        spoiled[member, 0, key, 1], expected[member, 0, seen_by(tiles)[:, key]] = torch.nan, torch.nan
    found = with_numpy(lambda *qkv: attend_safely(*qkv, tiles, 1, TileRules()), "cpu", q, k, spoiled)
    assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize(
    "shared, as_lists", itertools.product([(1, 1), (2, 1), (1, 3), (2, 3)], [False, True])
)
def test_each_head_and_batch_reads_its_own_row_of_the_tables(shared, as_lists):
    tiles, (q, k, v) = Tiles(2, 2, 4, 6), (torch.randn(2, 3, n, 2) for n in (4, 6, 6))
    states = torch.randint(0, 3, (*shared, 2, 3), dtype=torch.int32)

    def attend(states, *qkv):
        walk = Walk(tiles, lists=Lists.of(states), is_short=True) if as_lists else Walk(tiles, states)
        return _run(tiles, 1, False, walk, *qkv, TileRules()).out, Lists.of(states).states(3)

    seen = (states != EMPTY).repeat_interleave(2, 2).repeat_interleave(2, 3)
    assert_close(with_numpy(attend, "cpu", states, q, k, v), [plain(q, k, v, seen), states])


def test_a_tpu_turns_long_lists_into_states():
    states = torch.randint(0, 3, (1, 2, 3, 65), dtype=torch.int32)
    assert_close(with_numpy(lambda states: Lists.of(states).states(65), "v5e", states), states)


IDS = torch.tensor([0, 0, 0, 1, 1, 1, 1, 1, 2, 2, 3, 3], dtype=torch.int32)


@pytest.mark.parametrize(
    "mask, limits, is_exact",
    [
        (lambda q, kv: kv < q + 3, (None, 2), True),
        (lambda q, kv: (q - kv).abs() <= 2, (2, 2), True),
        (lambda q, kv: (-kv + 4 > -q) & (q >= kv - 1) & (kv + 5 >= q), (5, 1), True),
        (lambda q, kv: (q >= 0) & (kv <= 11) & q.new_ones((), dtype=torch.bool), (None, None), True),
        (lambda q, kv: kv < q, (None, None), True),
        (lambda q, kv: kv <= 10, (None, None), True),
        (lambda q, kv: q >= 1, (None, None), True),
        (lambda q, kv: kv + kv <= q + q, (None, None), True),
        (lambda q, kv: q + kv >= 9, (None, None), True),
        (lambda q, kv: kv <= 2 * q, (None, None), True),
        (lambda q, kv: (q - kv).abs() > 3, (None, None), True),
        (lambda q, kv: (q - kv).long() + 2 >= 0, (None, None), True),
        (lambda q, kv: ~(q < kv) | (kv > 9), (None, None), False),
        (lambda q, kv: ((q > kv + 2) & (kv < 4)) | (q < 0), (None, None), True),
        (lambda q, kv: IDS[q] == IDS[kv], (None, None), True),
        (lambda q, kv: ((q - kv) & 4).bool(), (None, None), False),
        (lambda q, kv: (q - kv).to(torch.uint8) < 9, (None, None), False),
        (lambda q, kv: (q - kv) * 0.5 < 1, (None, None), False),
        (lambda q, kv: q.new_zeros((), dtype=torch.bool), (None, None), True),
    ],
)
def test_what_is_proved_of_a_mask_holds(mask, limits, is_exact):
    mod = trace(lambda b, h, q, kv: mask(q, kv), IDS.device)
    seen = mask(*torch.meshgrid(*[torch.arange(12)] * 2, indexing="ij")).expand(12, 12)
    tiles, rest = bounds.limited(Tiles(2, 3, 12, 12), Bound(mod, (1, 1, 12, 12)).steps)
    assert (tiles.behind, tiles.ahead) == limits
    if not rest:
        assert_close(seen_by(tiles), seen)
        return
    states = with_numpy(lambda mod: bounds.states_of(Bound(mod, (1, 1, 12, 12)), tiles, rest), "cpu", mod)[
        0, 0
    ]
    cut = seen.reshape(6, 2, 4, 3).transpose(1, 2).flatten(2)
    assert cut.all(2)[states == FULL].all() and not cut.any(2)[states == EMPTY].any()
    assert not is_exact or torch.equal(states, cut.all(2).int() + cut.any(2).int())
