"""What is proved of a mask's tiles, against the mask at every score."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from torch_pallas.compat.attention import bounds
from torch_pallas.compat.attention.mods import Bound
from torch_pallas.compat.attention.tiles import EMPTY, FULL, Tiles
from torch_pallas.compat.attention.tracing import Mod, trace

IDS = (torch.arange(64) // 27).int()
# Each mask, the limits behind and ahead that it has, and how many of its 64 tiles the rest of it must prove empty.
MASKS = [
    (lambda q, kv: (kv <= q) & (kv > q - 9), (8, 0), 0),
    (lambda q, kv: (abs(q - kv) < 5) & (q >= 0), (4, 4), 0),
    (lambda q, kv: (kv < q) & (q + 3 >= kv), (None, 3), 28),
    (lambda q, kv: (IDS[q] == IDS[kv]) | (kv < 8), (None, None), 24),
    (lambda q, kv: ~((q + IDS[0] - kv).abs() > 8) & (q + kv >= 30), (None, None), 44),
    (lambda q, kv: (q * kv % 3 == 0) & (q // 16 == kv // 16), (None, None), 48),
    (lambda q, kv: (kv <= q + 20) & (kv <= q + 3) & (q - kv < 30) & (q - kv <= 11), (11, 3), 0),
    (lambda q, kv: q + kv >= 0, (None, None), 0),
    (lambda q, kv: q + kv <= 70, (None, None), 15),
    (lambda q, kv: 2 * kv <= q + 5, (None, None), 36),
    (lambda q, kv: q - 2 * kv + 9 >= 0, (None, None), 30),
    (lambda q, kv: q + kv - 1 >= 0, (None, None), 0),
    (lambda q, kv: abs(q - kv - 9) <= 4, (None, None), 40),
    (lambda q, kv: kv <= q + 62, (None, 62), 0),
    (lambda q, kv: kv >= q - 62, (62, None), 0),
    (lambda q, kv: kv <= q + 63, (None, None), 0),
]


@pytest.mark.parametrize(("mask", "limits", "empty"), MASKS)
def test_limits_and_states_agree_with_the_mask(mask, limits, empty):
    mod = trace(lambda b, h, q, kv: mask(q, kv), torch.device("cpu"))
    bound = Bound(Mod(mod.steps, tuple(jnp.asarray(x.numpy()) for x in mod.tensors)), (1, 1, 64, 64))
    tiles, rest = bounds.limited(Tiles(8, 8, 64, 64), bound.steps)
    assert (tiles.behind, tiles.ahead) == limits
    q, kv = torch.arange(64)[:, None], torch.arange(64)
    behind, ahead = (64 if limit is None else limit for limit in limits)
    states = np.asarray(bounds.states_of(bound, tiles, rest))[0, 0] if rest else np.full((8, 8), FULL)
    of_each = torch.tensor(states)[q // 8, kv // 8]
    is_seen, is_within = mask(q, kv), (q - kv <= behind) & (kv - q <= ahead)
    assert not is_seen[(of_each == EMPTY) | ~is_within].any() and is_seen[(of_each == FULL) & is_within].all()
    assert (states == EMPTY).sum() >= empty
