"""compat's kernels for a GPU on drawn sizes, run with NumPy against plain torch."""

import random

import pytest
import torch
from compat.support import ints, with_numpy
from compat.test_delta_rule import recurrence, tokens, with_states
from compat.test_grouped import plain_gmm, plain_tgmm
from compat.test_paged import paged, ragged
from drawn_kernels import seeds
from torch.testing import assert_close

from torch_pallas import compat


@pytest.fixture
def rng(seed):
    torch.manual_seed(seed)
    return random.Random(seed)


@seeds(18, 200)
def test_paged_attention(seed, rng):
    lengths = rng.choices([1, 5, 63, 64, 65, 130, 300, 520], k=rng.choice([1, 2, 5]))
    q_lens = [min(length, rng.choice([1, 2, 16, 17, 40, 70])) for length in lengths]
    sizes = {"heads": rng.choice([(2, 2), (3, 1), (8, 1)]), "head_dim": 16}
    window = {"sliding_window": rng.choice([None, 1, 20, 64, 100])}
    draws = [(paged, lengths), (paged, lengths, q_lens), *[(ragged, lengths, q_lens)] * 2]
    make, *given = draws[seed % 4]
    kernel, plain, (q, *args), options = make(*given, **sizes | (window if make is ragged else {}))
    args = q * rng.choice([1, 80]), *args  # scores this large overflow without the right maximum
    found, expected = with_numpy(kernel, "sm90", *args, **options), plain(*args, **options)
    assert_close(found, expected, atol=1e-3, rtol=1e-3)


@seeds(8, 100)
def test_grouped_products(seed, rng):
    sizes = ints(*rng.choices([0, 1, 15, 16, 17, 33], k=rng.choice([3, 17])))
    count, transposed = rng.choice([len(sizes), 2]), seed % 2 == 1
    offset = rng.choice([int, torch.tensor])(rng.randint(0, len(sizes) - count))
    m, k, n = int(sizes.sum()) + rng.choice([0, 3]) or 1, rng.choice([16, 33, 64]), rng.choice([16, 17, 129])
    lhs, rhs, grad = torch.randn(m, k), torch.randn(count, k, n), torch.randn(m, n)
    args = lhs, rhs.mT if transposed else rhs, sizes, None, offset, transposed
    assert_close(with_numpy(compat.gmm, "sm90", *args), plain_gmm(*args), atol=1e-4, rtol=1e-4)
    args = lhs.T, grad, sizes, None, offset, count
    assert_close(with_numpy(compat.tgmm, "sm90", *args), plain_tgmm(*args), atol=1e-4, rtol=1e-4)


def test_tokens_outside_every_sequence_reach_no_result():
    options = with_states(2) | {"cu_seqlens": ints(2, 9, 18), "chunk_size": 16}
    args = tokens(1, 20)
    for x in args:
        x[:, :2] = x[:, 18:] = torch.nan
    found = with_numpy(compat.chunk_gated_delta_rule, "cpu", *args, **options)
    assert_close(found, list(recurrence(*args, **options)), atol=1e-4, rtol=1e-4)
