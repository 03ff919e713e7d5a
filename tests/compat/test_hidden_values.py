"""Unused memory, hidden keys and future keys reach no result and no gradient, and bad tables are refused."""

import contextlib

import pytest
import torch
from compat.support import attention, ints

import torch_pallas as tp
from torch_pallas import compat

PLACES = pytest.mark.parametrize("place", ["cpu", "v5e", "sm90"])
IDS = (torch.arange(40) >= 25).int()[None]
CONFIG = compat.SplashAttentionConfig(attentiontype_local_sliding=True, slide_window_size=9)
# Each hides the keys from 25 on from the queries before 25.
HIDING = {
    "causal": lambda q, k, v: compat.flash_attention(q, k, v, True),
    "segments": lambda q, k, v: compat.flash_attention(q, k, v, False, IDS, IDS),
    "bias": lambda q, k, v: compat.flash_attention(
        q, k, v, ab=(IDS[0, :, None] == IDS).float().log()[None, None]
    ),
    "window": lambda q, k, v: compat.splash_attention(q, k, v, CONFIG),
}


def on(place):
    return contextlib.nullcontext() if place == "cpu" else tp.simulate(place)


def with_gradients(function, tensors, rows):
    leaves = [x.clone().requires_grad_() for x in tensors]
    out = function(*leaves)
    return out, torch.autograd.grad(out[rows].sum(), leaves)


@pytest.mark.parametrize(
    ("name", "place"),
    [*((name, "cpu") for name in HIDING), ("causal", "v5e"), ("segments", "sm90"), ("causal", "sm90")],
)
def test_a_hidden_nan_reaches_only_the_queries_that_see_it(name, place):
    clean, rows = torch.randn(3, 1, 2, 40, 16), (..., slice(25), slice(None))
    spoiled = clean.clone()
    spoiled[0, ..., 39, :], spoiled[1, ..., 30:, :], spoiled[2, ..., 25:, :] = torch.nan, torch.inf, torch.nan
    with on(place):
        (out, grads), (expected, wanted) = (with_gradients(HIDING[name], x, rows) for x in (spoiled, clean))
        alone = HIDING[name](*spoiled)
    torch.testing.assert_close((out[rows], alone[rows], grads), (expected[rows], expected[rows], wanted))
    assert out[..., 25:, :].isnan().all() and alone[..., 25:, :].isnan().all()


@PLACES
def test_a_query_with_no_key_gives_zeros(place):
    q, k, v = torch.randn(3, 1, 2, 40, 16)
    with on(place):
        out = compat.flash_attention(q, k, v, True, torch.ones_like(IDS), IDS)
    assert out[:, :, :25].eq(0).all()
    torch.testing.assert_close(
        out[:, :, 25:], attention(*(x[:, :, 25:] for x in (q, k, v)), torch.ones(15, 15).tril() > 0)
    )


@PLACES
def test_the_rest_of_a_page_is_ignored(place):
    (k, v), q = torch.randn(2, 1, 2, 16, 128).bfloat16().float(), 0.1 * torch.randn(1, 2, 128)
    expected = (q @ k[0, 0, :5].T).softmax(-1) @ v[0, 0, :5]
    for pages in (k, v):
        pages.view(32, 128)[5:] = torch.nan
    with on(place):
        out, grads = with_gradients(
            lambda *x: compat.paged_attention(*x, ints(5), ints(0, 1)[None], 2), (q, k, v), ...
        )
    torch.testing.assert_close(out, expected, atol=1e-4, rtol=1e-4)
    assert all(grad.isfinite().all() for grad in grads)


@PLACES
def test_freed_pages_behind_a_window_are_ignored(place):
    q, pages = torch.randn(8, 2, 128), torch.randn(3, 16, 2, 128)
    tables = ints(44), ints(0, 1, 2)[None], ints(0, 8), ints(1)
    expected = compat.ragged_paged_attention(q, pages, *tables, sliding_window=8, sm_scale=0.1)
    pages[0], pages[2, 12:] = torch.nan, torch.nan
    with on(place):
        torch.testing.assert_close(
            compat.ragged_paged_attention(q, pages, *tables, sliding_window=8, sm_scale=0.1),
            expected,
            atol=1e-4,
            rtol=1e-4,
        )


def test_rows_of_no_group_reach_no_gradient():
    lhs, rhs = torch.randn(32, 16), torch.randn(3, 16, 8)
    lhs[20:], rhs[1] = torch.nan, torch.nan
    out, grads = with_gradients(lambda *x: compat.gmm(*x, ints(12, 0, 8)), (lhs, rhs), ...)
    assert all(x.isfinite().all() for x in (out, *grads))


Q, PAGES, BOTH = torch.ones(1, 2, 128), torch.ones(1, 2, 16, 128), torch.ones(2, 16, 2, 128)
ragged = lambda *tables: compat.ragged_paged_attention(Q, BOTH, *tables)
REFUSED = {
    r"`page_indices\[0, 0\]` is 99": lambda: compat.paged_attention(
        Q, PAGES, PAGES, ints(5), ints(99, 1)[None], 2
    ),
    r"`lengths\[0\]` is 33": lambda: compat.paged_attention(Q, PAGES, PAGES, ints(33), ints(0, 1)[None], 2),
    "`effective_q_lens": lambda: compat.multi_queries_paged_attention(
        Q[None], PAGES, PAGES, ints(5), ints(0, 1)[None], ints(2), 1, 1
    ),
    r"`page_indices\[0, 1\]` is -1": lambda: ragged(ints(17), ints(0, -1)[None], ints(0, 1), ints(1)),
    r"`cu_q_lens\[1\]` is 2": lambda: ragged(ints(5), ints(0, 1)[None], ints(0, 2), ints(1)),
    "`num_seqs": lambda: ragged(ints(5), ints(0, 1)[None], ints(0, 1), ints(2)),
    "adds up to 9": lambda: compat.gmm(torch.ones(8, 8), torch.ones(2, 8, 8), ints(5, 4)),
    r"`group_sizes\[0\]` is -1": lambda: compat.tgmm(torch.ones(8, 8), torch.ones(8, 8), ints(-1, 4)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_values_out_of_range_are_refused_on_the_cpu(message):
    with pytest.raises(tp.KernelError, match=message):
        REFUSED[message]()


def test_an_unused_entry_of_a_table_may_hold_anything():
    assert compat.paged_attention(Q, PAGES, PAGES, ints(5), ints(1, -1)[None], 2).eq(1).all()
