import pytest
import torch
from compat.support import CHIPS, attention, cases, check, check_compiled, ints
from judges import judged
from torch.testing import assert_close

import torch_pallas as tp
from torch_pallas.compat import multi_queries_paged_attention, paged_attention, ragged_paged_attention


def attend(q, k, v, first, window=None, **options):
    """One sequence. `q` is [queries, heads, head_dim], and its first query is at position `first`."""
    behind = first + torch.arange(len(q))[:, None] - torch.arange(k.shape[1])
    visible = (behind >= 0) & (behind < (window or torch.inf))
    return attention(q.transpose(0, 1), k, v, visible, **options).transpose(0, 1)


def plain_multi(
    q, k_pages, v_pages, lengths, page_indices, q_lens, *blocks, attn_logits_soft_cap=None, **unused
):
    outs = []
    for queries, length, pages, count in zip(q, lengths, page_indices, q_lens):
        k, v = (x[:, pages[pages >= 0]].flatten(1, 2)[:, :length] for x in (k_pages, v_pages))
        outs.append(attend(queries, k, v, length - count, soft_cap=attn_logits_soft_cap))
    return torch.stack(outs)


def plain_paged(q, k_pages, v_pages, lengths, page_indices, pages, **options):
    return plain_multi(q[:, None], k_pages, v_pages, lengths, page_indices, [1] * len(q), **options)[:, 0]


def plain_ragged(
    q,
    kv_pages,
    lengths,
    table,
    starts,
    count,
    sm_scale=1.0,
    sliding_window=None,
    soft_cap=None,
    k_scale=1,
    v_scale=1,
    **unused,
):
    outs = []
    for length, pages, start, end in zip(lengths[:count], table, starts, starts[1:]):
        kv = kv_pages.float()[pages[pages >= 0]].flatten(0, 1)[:length].transpose(0, 1)
        k, v = kv[0::2] * k_scale, kv[1::2] * v_scale
        outs.append(
            attend(
                q[start:end], k, v, length - (end - start), sliding_window, scale=sm_scale, soft_cap=soft_cap
            )
        )
    return torch.cat([*outs, torch.zeros_like(q[starts[count] :])])


def page_table(lengths, page_size):
    """Shuffled pages, with -1 where a sequence has none."""
    width = -(-max(lengths) // page_size)
    table = torch.randperm(len(lengths) * width, dtype=torch.int32).view(-1, width)
    return table.masked_fill(torch.arange(width) * page_size >= ints(*lengths)[:, None], -1)


def paged(lengths, q_lens=None, heads=(4, 2), head_dim=128, page_size=16, dtype=torch.float32, **options):
    table = page_table(lengths, page_size)
    k, v = torch.randn(2, heads[1], table.numel(), page_size, head_dim, dtype=dtype)
    q = torch.randn(len(lengths), max(q_lens or [1]), heads[0], head_dim, dtype=dtype) * head_dim**-0.5
    if q_lens is None:
        k, v = (x.bfloat16().to(dtype) for x in (k, v))
        return paged_attention, plain_paged, (q[:, 0], k, v, ints(*lengths), table, 2), options
    return (
        multi_queries_paged_attention,
        plain_multi,
        (q, k, v, ints(*lengths), table, ints(*q_lens), 2, 8),
        options,
    )


def ragged(
    lengths,
    q_lens,
    heads=(4, 2),
    head_dim=128,
    dtype=torch.float32,
    pages_dtype=None,
    spare=3,
    page_size=16,
    **options,
):
    table = page_table([*lengths, 0], page_size)
    kv = torch.randn(table.numel(), page_size, 2 * heads[1], head_dim) * (1 if pages_dtype is None else 20)
    q = torch.randn(sum(q_lens) + spare, heads[0], head_dim, dtype=dtype)
    starts = ints(0, *ints(*q_lens).cumsum(0), 0)
    args = q, kv.to(pages_dtype or dtype), ints(*lengths, 0), table, starts, ints(len(lengths))
    return ragged_paged_attention, plain_ragged, args, {"sm_scale": head_dim**-0.5, **options}


def converted(case, old, new, factor=1):
    """Give `case` with its tensors of one dtype, but for the queries, in another."""
    kernel, plain, (q, *args), options = case
    args = [(x * factor).to(new) if getattr(x, "dtype", None) == old else x for x in args]
    return kernel, plain, (q / factor, *args), options


SCALES = {"k_scale": 0.05, "v_scale": 0.1}
CASES = {
    "decode": lambda: paged([0, 3, 0, 70], attn_logits_soft_cap=1.0, megacore_mode="batch"),
    "decode in bfloat16": lambda: paged(
        [32, 17], heads=(8, 1), dtype=torch.bfloat16, megacore_mode="kv_head"
    ),
    "decode with narrow heads": lambda: paged([9, 20], head_dim=64, page_size=4),
    "decode in float16": lambda: paged([9, 20], dtype=torch.float16),
    "decode with int64": lambda: converted(paged([9, 20]), torch.int32, torch.int64),
    "decode with int8 pages": lambda: converted(paged([9, 40], page_size=32), torch.float32, torch.int8, 4),
    "several queries with int64": lambda: converted(paged([9, 20], [2, 3]), torch.int32, torch.int64),
    "ragged with int64": lambda: converted(ragged([33, 5], [2, 5]), torch.int32, torch.int64),
    "several queries": lambda: paged([70, 11, 5], [11, 11, 2], attn_logits_soft_cap=1.0),
    "several queries in bfloat16": lambda: paged(
        [40, 9], [3, 3], heads=(3, 1), head_dim=64, dtype=torch.bfloat16
    ),
    "ragged": lambda: ragged([70, 9, 5, 40], [1, 0, 5, 37], sliding_window=20, soft_cap=2.0),
    "ragged in small blocks": lambda: ragged(
        [70, 20], [9, 20], dtype=torch.bfloat16, spare=0, num_kv_pages_per_block=2, num_queries_per_block=8
    ),
    "ragged with odd heads": lambda: ragged([33, 5], [2, 5], heads=(3, 3), head_dim=64),
    "ragged with int8 pages": lambda: ragged([33, 5], [2, 5], pages_dtype=torch.int8, **SCALES),
}


@cases(CASES, quick=[("decode", "cpu"), ("several queries", "sm90"), ("ragged", "cpu")])
def test_it_matches_torch(case, place):
    check(*case(), place)


@cases({str(dtype): dtype for dtype in (torch.float8_e5m2, torch.float8_e4m3fn)})
def test_pages_of_8_bit_floats(case, place):
    check(*ragged([33, 5], [2, 5], dtype=torch.bfloat16, pages_dtype=case, **SCALES), place, gradients=False)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["cpu", *CHIPS])
def test_decoding_rounds_the_pages_on_every_device(place):
    kernel, plain, (q, k, v, *rest), _ = paged([9, 20])
    check(
        kernel,
        lambda *_: plain(q, k, v, *rest),
        (q, k * 1.001, v * 1.001, *rest),
        None,
        place,
        gradients=False,
    )


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["batch", "kv_head"])
@pytest.mark.parametrize("lengths", [[20, 3, 40, 9], [0, 3, 40, 0], [20, 3, 9]])
def test_two_cores_share_the_work(mode, lengths):
    check(*paged(lengths, megacore_mode=mode), "v5p", gradients=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["decode", "several queries", "ragged"])
def test_it_compiles(name, device):
    check_compiled(*CASES[name](), device)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["several queries", "ragged"])
def test_without_the_kernel(name):
    kernel, plain, args, options = CASES[name]()
    assert not tp.lower(kernel, args, {**options, "use_kernel": False}).payloads
    rows = 43 if name == "ragged" else None
    assert_close(kernel(*args, **options, use_kernel=False), plain(*args, **options)[:rows])


@pytest.mark.slow
@pytest.mark.parametrize("target", ["v4", "v5p", "v6e", "v7x", "sm80", "gfx942"])
@pytest.mark.parametrize("name", ["decode in bfloat16", "several queries", "ragged"])
def test_other_chips_take_it(name, target):
    kernel, _, args, options = CASES[name]()
    judged(tp.lower(kernel, args, options, target=target))


def test_large_pages_are_taken_few_enough_at_a_time_to_fit():
    shapes = (64, 8, 128), (256, 256, 16, 128)
    tables = (torch.empty(shape, dtype=torch.int32, device="meta") for shape in (2, (2, 128), 3, 1))
    args = *(torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes), *tables
    assert "memref<2x16x256x16x128xbf16" in tp.lower(ragged_paged_attention, args).payloads[0].text


@pytest.mark.parametrize(
    ("name", "position", "change", "message"),
    [
        ("decode", 1, lambda k: k[..., :64], r"`k_pages` must have shape \[.*head_dim=128\]"),
        ("decode", 3, lambda lengths: lengths.float(), "`lengths` must be int32 or int64"),
        ("decode", 5, lambda _: 0, "`pages_per_compute_block` must be an integer of at least 1"),
        ("several queries", 0, lambda q: q[:, 0], r"`q` must have shape \[batch, q_len, heads, head_dim\]"),
        ("ragged", 1, lambda kv: kv[:, :, :3], "keys and values for each head"),
        ("ragged", 4, lambda starts: starts[1:], r"`cu_q_lens` must have shape \[max_seqs\+1=6\]"),
    ],
)
def test_mistakes_are_named(name, position, change, message):
    kernel, _, args, options = CASES[name]()
    with pytest.raises(tp.KernelError, match=message):
        kernel(*args[:position], change(args[position]), *args[position + 1 :], **options)


def test_a_window_whose_first_key_is_the_last_of_a_step():
    check(*ragged([35], [1], sliding_window=20, num_kv_pages_per_block=1), "cpu", gradients=False)
