"""The jobs, with their sizes."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from jax.experimental import pallas as pl

import torch_pallas as tp

from . import other_kernels as other
from .kernels import (
    attention_for_gpu,
    attention_for_tpu,
    linear_cross_entropy,
    lookup,
    matmul_for_gpu,
    matmul_for_tpu,
    recurrence,
    rms_norm,
    softmax,
    sort_rows,
    swiglu,
    top_8,
)
from .peers import (
    peer_cross_entropy,
    peer_flash,
    peer_gmm,
    peer_lookup_back,
    peer_matmul,
    peer_matmul_back,
    peer_paged,
    peer_ragged,
    peer_recurrence,
    peer_rms,
    peer_rms_back,
    peer_softmax,
    peer_sort,
    peer_swiglu,
    peer_top_8,
)


@dataclass(frozen=True)
class Floats:
    shape: tuple[int, ...]
    dtype: torch.dtype


def bf16(*shape):
    return Floats(shape, torch.bfloat16)


def f32(*shape):
    return Floats(shape, torch.float32)


def i32(values):
    return torch.as_tensor(np.asarray(values), dtype=torch.int32)


@dataclass(frozen=True)
class Row:
    name: str
    kernel: Callable
    peer: Callable
    args: tuple  # Floats, or real integer tensors: loops and branches depend on those
    grad: Floats | None = None  # the result's gradient, in a row for the backward
    kwargs: dict = field(default_factory=dict)


def rows(small=False):
    """At a Llama 3 8B's or a Mixtral's sizes, or else `small` enough for Triton's interpreter."""
    size, draw = lambda large, little: little if small else large, np.random.default_rng(0)
    tokens, hidden, inner, words = size(16384, 256), size(4096, 256), size(14336, 512), size(128256, 1024)
    x, heads = bf16(tokens, hidden), bf16(*size((4, 32, 4096, 128), (1, 2, 256, 128)))
    half = tokens // size(2, 1)
    product, causal = (bf16(half, hidden), bf16(hidden, inner)), {"causal": True, "sm_scale": 128**-0.5}
    shares = draw.multinomial(tokens, draw.dirichlet([8] * 8))
    vocabulary = size(131072, 1024)
    loss = bf16(half, hidden), bf16(vocabulary, hidden), i32(draw.integers(vocabulary, size=(half, 1)))
    state = f32(*size((8, 4096, 2560), (1, 64, 64)))

    def paged(sequences, length, most):
        """A cache holds just the pages in use, so that its size is what must be read."""
        used = pl.cdiv(length, 16)
        table = draw.permutation(sequences * used).reshape(sequences, used)
        return table.size, i32(np.pad(table, ((0, 0), (0, most // 16 - used))))

    def decode(batch, length, most):
        count, table = paged(batch, length, most)
        pages = bf16(size(8, 2), count, 16, 128)
        return bf16(batch, size(32, 8), 128), pages, pages, i32([length] * batch), table

    def mixed(q_lens, kv_lens, most):
        count, table = paged(len(q_lens), max(kv_lens), most)
        q, cache = bf16(sum(q_lens), size(32, 8), 128), bf16(count, 16, size(16, 4), 128)
        return q, cache, i32(kv_lens), table, i32(np.cumsum([0, *q_lens])), i32([len(q_lens)])

    compat, pages = tp.compat, {"pages_per_compute_block": 8}
    serving = size(([1] * 62 + [993] * 2, [2048] * 64, 8192), ([1, 1, 40], [70, 33, 90], 128))
    return [
        Row("swiglu", swiglu, peer_swiglu, (bf16(tokens, inner),) * 2),
        Row("rms_norm", rms_norm, peer_rms, (x, bf16(1, hidden))),
        Row("rms_norm backward", rms_norm, peer_rms_back, (x, bf16(1, hidden)), x),
        Row("softmax 32k", softmax, peer_softmax, (bf16(*size((4096, 32768), (8, 512))),)),
        Row("softmax 128k", softmax, peer_softmax, (bf16(*size((4096, 128256), (8, 20000))),)),
        Row("matmul, TPU style", matmul_for_tpu, peer_matmul, product),
        Row("matmul, TPU style, backward", matmul_for_tpu, peer_matmul_back, product, bf16(half, inner)),
        Row("matmul, GPU style", matmul_for_gpu, peer_matmul, product),
        Row("attention, TPU style", attention_for_tpu, peer_flash, (heads,) * 3),
        Row("attention, TPU style, backward", attention_for_tpu, peer_flash, (heads,) * 3, heads),
        Row("attention, GPU style", attention_for_gpu, peer_flash, (heads,) * 3),
        Row("attention, GPU style, backward", attention_for_gpu, peer_flash, (heads,) * 3, heads),
        Row("compat.flash_attention", compat.flash_attention, peer_flash, (heads,) * 3, None, causal),
        Row("compat.flash_attention backward", compat.flash_attention, peer_flash, (heads,) * 3, heads, causal),
        Row("compat.gmm", compat.gmm, peer_gmm, (x, bf16(8, hidden, inner), i32(shares))),
        Row("compat.paged_attention 64 x 2k", compat.paged_attention, peer_paged,
            decode(*size((64, 2048, 8192), (2, 40, 64))), None, pages),
        Row("compat.paged_attention 1 x 32k", compat.paged_attention, peer_paged,
            decode(*size((1, 32768, 32768), (1, 200, 256))), None, pages),
        Row("compat.ragged_paged_attention", compat.ragged_paged_attention, peer_ragged, mixed(*serving)),
        Row("linear cross-entropy", linear_cross_entropy, peer_cross_entropy, loss),
        Row("linear cross-entropy backward", linear_cross_entropy, peer_cross_entropy, loss, f32(half, 1)),
        Row("recurrence", recurrence, peer_recurrence, (state, state)),
        Row("recurrence backward", recurrence, peer_recurrence, (state, state), state),
        Row("lookup backward", lookup, peer_lookup_back,
            (i32(draw.integers(words, size=tokens)), f32(words, hidden)), f32(tokens, hidden)),
        Row("top 8 of 256", top_8, peer_top_8, (f32(size(16384, 128), 256),)),
        Row("sort of 1024", sort_rows, peer_sort, (f32(*size((4096, 1024), (8, 32))),)),
    ]  # fmt: skip


def on_meta(arg):
    return torch.empty(arg.shape, dtype=arg.dtype, device="meta")


def other_rows(small=False):
    """Rows with another kernel for the same job."""
    first = {row.name: row for row in rows(small)}

    def like(model, name, kernel, **kwargs):
        return replace(first[model], name=name, kernel=kernel, kwargs=kwargs)

    def flex(model, name):
        heads = first[model].args
        args = *heads, *other.causal_tables(heads[0].shape[2])
        peer = lambda *given: peer_flash(*given[:3], *given[len(args) :])
        return replace(like(model, name, other.flex_attention), args=args, peer=peer)

    matmul, attention = "matmul, TPU style", "attention, TPU style"
    return [
        like("swiglu", "swiglu in one step", other.swiglu_in, block=None),
        like("swiglu", "swiglu in blocks of 8 x 128", other.swiglu_in, block=(8, 128)),
        like("rms_norm", "rms_norm in a loop", other.rms_norm_in_a_loop),
        like("rms_norm backward", "rms_norm in a loop, backward", other.rms_norm_in_a_loop),
        like("rms_norm backward", "rms_norm by rows, backward", other.rms_norm_by_rows),
        like(matmul, "matmul in blocks of 32", other.matmul_in, block=(32, 32, 32), start="when"),
        like(matmul, "matmul started by a where", other.matmul_in, block=(512, 512, 512), start="where"),
        like(matmul, "matmul in one step", other.matmul_at_once),
        like(f"{matmul}, backward", "matmul in one step, backward", other.matmul_at_once),
        like(matmul, "matmul in loops", other.matmul_in_loops),
        like(f"{matmul}, backward", "matmul, GPU style, backward", matmul_for_gpu),
        like(attention, "attention in a loop", other.attention_in_a_loop),
        like(f"{attention}, backward", "attention in a loop, backward", other.attention_in_a_loop),
        like(attention, "attention in lanes", other.attention_in_lanes),
        like(f"{attention}, backward", "attention in lanes, backward", other.attention_in_lanes),
        flex(attention, "compat.flex_attention"),
        flex(f"{attention}, backward", "compat.flex_attention backward"),
        like("linear cross-entropy", "cross-entropy in a loop", other.cross_entropy_in_a_loop),
        like("recurrence", "recurrence as a scan", other.recurrence_as_a_scan),
        like("recurrence", "recurrence on the grid", other.recurrence_on_the_grid),
        like("recurrence backward", "recurrence on the grid, backward", other.recurrence_on_the_grid),
        like("lookup backward", "lookup in a loop, backward", other.lookup_in_a_loop),
    ]
