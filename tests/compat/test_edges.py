"""Lengths, windows and sizes on either side of each block's edge. Each kernel is traced or compiled once for many."""

import itertools

import pytest
import torch
from compat import test_flash, test_grouped, test_paged, test_splash
from compat.support import ints, with_numpy
from torch.testing import assert_close

import torch_pallas as tp
from torch_pallas import compat


def assert_nans_reach_only_those_who_see(kernel, plain, target, args, options, key):
    """The value at `key` is NaN. A query sees it if a large number there changes its result."""
    q, k, v, *rest = args
    expected = plain(*args, **options)
    sees = plain(q, k, v.index_fill(2, torch.tensor(key), 1e30), *rest, **options) != expected
    found = with_numpy(kernel, target, q, k, v.index_fill(2, torch.tensor(key), torch.nan), *rest, **options)
    assert_close(found, expected.masked_fill(sees, torch.nan), equal_nan=True, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("window", "causal"), [(0, True), (1, False), (126, True), (128, True), (129, False), (254, False)]
)
def test_a_sliding_window_on_a_tpu(window, causal):
    config = test_splash.WINDOW | test_splash.SMALL | {"slide_window_size": window}
    args, options = test_splash.call(383, head_dim=2, config=config, causal=causal)
    assert_nans_reach_only_those_who_see(compat.splash_attention, test_splash.plain, "v5e", args, options, 2)


@pytest.mark.parametrize(
    ("target", "q_len", "kv_len", "more"),
    [
        ("cpu", 129, 257, {"causal": True, "heads": (4, 2)}),
        ("cpu", 257, 130, {"causal": True, "ids": torch.int32, "bias": (1, 1, 1, 130), "sm_scale": 0.5}),
        ("sm90", 65, 129, {"batch": (2, 2), "bias": (1, 2, 1, 65, 129)}),
        ("v5e", 17, 1025, {"causal": True}),
    ],
)
def test_unequal_lengths_one_past_a_block(target, q_len, kv_len, more):
    args, options = test_flash.call(q_len, kv_len, dims=(2, 3), **more)
    if "batch" in more:
        assert_close(
            with_numpy(compat.flash_attention, target, *args, **options), test_flash.plain(*args, **options)
        )
    else:
        assert_nans_reach_only_those_who_see(
            compat.flash_attention, test_flash.plain, target, args, options, 16
        )


LENGTHS = [1, 3, 4, 5, 7, 8, 9, 12, 13]  # pages hold four keys, and a step takes two


def test_decoding_at_every_edge_of_a_page_and_a_step():
    kernel, plain, args, options = test_paged.paged([0, *LENGTHS], head_dim=2, page_size=4)
    assert_close(with_numpy(kernel, "cpu", *args, **options), plain(*args, **options))


def test_several_queries_in_several_tiles():
    kernel, plain, (*args, _), _ = test_paged.paged(
        LENGTHS, [1, 3, 2, 5, 5, 4, 1, 5, 3], head_dim=2, page_size=4
    )
    for use_kernel in True, False:
        assert_close(with_numpy(kernel, "cpu", *args, 2, use_kernel), plain(*args))


@pytest.mark.parametrize(
    "options",
    [{}, {"sliding_window": 3, "k_scale": 0.5, "v_scale": 3.0}, {"sliding_window": 17, "use_kernel": False}],
)
def test_ragged_sequences_at_every_edge_of_a_page_and_a_tile(options):
    sizes = {"num_kv_pages_per_block": 1, "num_queries_per_block": 4}
    lengths, q_lens = [16, 17, 9, 18, 33, 5, 32], [1, 5, 0, 1, 9, 5, 4]
    kernel, plain, args, options = test_paged.ragged(lengths, q_lens, head_dim=2, **sizes, **options)
    assert_close(with_numpy(kernel, "cpu", *args, **options), plain(*args, **options))


def test_a_mask_value_of_the_callers_own_lets_hidden_keys_count():
    kernel, _, args, options = test_paged.ragged(
        [20], [6], head_dim=2, heads=(1, 1), spare=0, mask_value=-1.0
    )
    q, pages, _, table, *_ = args
    k, v = pages[table[0]].flatten(0, 1)[:20].unbind(1)
    scores = q[:, 0] @ k.T * options["sm_scale"] - torch.ones(6, 20).triu(15)
    assert_close(with_numpy(kernel, "cpu", *args, **options)[:, 0], scores.softmax(1) @ v)


def test_pages_whose_heads_end_inside_a_word_lower_for_a_tpu():
    options = {"pages_dtype": torch.int8, "k_scale": 0.05, "v_scale": 0.05}
    kernel, _, args, options = test_paged.ragged([20], [2], heads=(3, 3), **options)
    assert tp.lower(kernel, args, options, target="v5e").payloads


def test_the_tpus_ragged_kernel_with_an_empty_sequence_and_a_window():
    kernel, plain, args, options = test_paged.ragged([9, 35, 17], [0, 1, 3], heads=(1, 1), sliding_window=20)
    with tp.simulate("v5e"):
        assert_close(kernel(*args, **options), plain(*args, **options), atol=1e-4, rtol=1e-4)


def test_groups_at_every_edge_of_a_block_with_an_offset():
    lhs, rhs = torch.randn(33, 4, requires_grad=True), torch.randn(2, 4, 4, requires_grad=True)
    for sizes, offset in itertools.product([(16, 16, 1), (0, 15, 17), (17, 0, 3), (0, 0, 33)], (0, 1)):
        args = lhs, rhs, ints(*sizes), (16, 4, 4), ints(offset), True
        outs = compat.gmm(*args), test_grouped.plain_gmm(*args)
        assert_close(*outs)
        assert_close(
            *(torch.autograd.grad(out.sin().sum(), (lhs, rhs)) for out in outs), atol=1e-4, rtol=1e-4
        )


def test_tgmm_of_some_groups_and_its_gradients():
    lhs, rhs = torch.randn(4, 20, requires_grad=True), torch.randn(20, 4, requires_grad=True)
    args = lhs, rhs, ints(3, 14, 2), (16, 4, 4), 1, 2
    outs = compat.tgmm(*args), test_grouped.plain_tgmm(*args)
    assert_close(*outs)
    assert_close(*(torch.autograd.grad(out.sin().sum(), (lhs, rhs)) for out in outs), atol=1e-4, rtol=1e-4)


def ragged_call():
    return test_paged.ragged([20, 5], [2, 3], spare=1)[::2]


def multi_call():
    return test_paged.paged([20, 5], [2, 3])[::2]


def gmm_call():
    return compat.gmm, (torch.ones(8, 4), torch.ones(2, 4, 4), ints(2, 3, 1), None, ints(0))


@pytest.mark.parametrize(
    ("make", "position", "index", "last", "beyond"),
    [
        (multi_call, 3, 0, 32, 33),
        (multi_call, 3, 1, 16, 17),  # which would reach a page that the sequence does not have
        (multi_call, 3, 1, 0, -1),
        (multi_call, 4, (0, 1), 3, 4),
        (multi_call, 4, (1, 0), 0, -1),
        (multi_call, 5, 0, 3, 4),
        (ragged_call, 2, 0, 32, 33),
        (ragged_call, 4, 2, 6, 7),
        (ragged_call, 4, 2, 2, 1),
        (ragged_call, 4, 0, 0, 1),
        (ragged_call, 5, 0, 0, -1),
        (gmm_call, 2, 0, 4, 5),
        (gmm_call, 2, 0, 0, -1),
        (gmm_call, 4, 0, 1, 2),
    ],
)
def test_the_last_value_in_range_is_taken_and_the_next_is_refused(make, position, index, last, beyond):
    kernel, args = make()
    args[position][index] = last
    kernel.definition.validate(*args)
    args[position][index] = beyond
    with pytest.raises(tp.KernelError):
        kernel.definition.validate(*args)
