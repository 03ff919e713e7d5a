"""The kernels that ship with JAX, unmodified, each with small inputs and a torch reference.

`grad` marks those that bring a backward of their own. The Triton ones are listed only where JAX ships them.
"""

import importlib.util

import jax.numpy as jnp
import torch
import torch.nn.functional as F
from jax.experimental.pallas.ops.tpu import flash_attention as flash
from jax.experimental.pallas.ops.tpu import matmul as tpu_matmul
from jax.experimental.pallas.ops.tpu import megablox
from jax.experimental.pallas.ops.tpu import paged_attention as paged
from jax.experimental.pallas.ops.tpu import ragged_paged_attention as ragged
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from corpus.case import GPU, TPU, Case, collect, normal

SHIPPED: list[Case] = []
case = collect(SHIPPED)
SCALE = 128**-0.5


def given(*values):
    return lambda g: torch.tensor(values, dtype=torch.int32)


def shuffled(*shape):
    return lambda g: torch.randperm(torch.Size(shape).numel(), generator=g).view(shape).int()


def attend(q, k, v, keep=None, bias=0):
    """Attention on [..., heads, length, depth], where several query heads may share a key head."""
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], dim=-3).float() for x in (k, v))
    scores = (q.float() @ k.mT + bias) * SCALE
    scores = scores if keep is None else scores.masked_fill(~keep, -torch.inf)
    return (scores.softmax(-1) @ v).to(q.dtype)


def causal(q, k, v, window=None):
    gap = torch.arange(q.shape[-2], device=q.device)[:, None] - torch.arange(k.shape[-2], device=q.device)
    gap = gap + k.shape[-2] - q.shape[-2]
    return attend(q, k, v, gap >= 0 if window is None else (gap >= 0) & (gap <= window))


@case(causal, *[normal(2, 2, 256, 128)] * 3, on=TPU, grad=True)
def flash_attention(q, k, v):
    return flash.flash_attention(q, k, v, causal=True, sm_scale=SCALE)


@case(attend, *[normal(1, 2, 256, 128, dtype=torch.bfloat16)] * 3, on=TPU, grad=True, tol=2e-2)
def flash_attention_bf16(q, k, v):
    return flash.flash_attention(q, k, v, sm_scale=SCALE)


@case(
    lambda q, k, v, bias, ids: attend(q, k, v, ids[:, None, :, None] == ids[:, None, None, :], bias),
    *[normal(1, 2, 256, 128)] * 3,
    normal(1, 2, 256, 256),
    lambda g: (torch.arange(256)[None] // 100).int(),
    on=TPU,
    grad=True,
)
def flash_attention_with_bias_and_segments(q, k, v, bias, ids):
    return flash.flash_attention(q, k, v, bias, flash.SegmentIds(ids, ids), sm_scale=SCALE)


def _splash(mask, q, k, v):
    heads = splash.MultiHeadMask([mask] * len(q))
    return splash.make_splash_mha(heads, head_shards=1, q_seq_shards=1)(q * SCALE, k, v)


@case(causal, *[normal(2, 384, 128)] * 3, on=TPU, grad=True)
def splash_attention(q, k, v):
    return _splash(splash.CausalMask((384, 384)), q, k, v)


@case(
    lambda q, k, v: causal(q, k, v, window=100),
    normal(4, 384, 128),
    *[normal(2, 384, 128)] * 2,
    on=TPU,
    grad=True,
)
def splash_attention_local_grouped(q, k, v):
    return _splash(splash.LocalMask((384, 384), (100, 0), 0), q, k, v)


def _paged(q, k_pages, v_pages, lengths, pages):
    k, v = (x[:, pages.long()].flatten(2, 3).transpose(0, 1) for x in (k_pages, v_pages))
    keep = torch.arange(k.shape[2], device=q.device) < lengths[:, None, None, None]
    return attend(q[:, :, None], k, v, keep)[:, :, 0]


@case(
    _paged,
    normal(3, 8, 128),
    *[normal(2, 24, 16, 128)] * 2,
    given(5, 128, 70),
    shuffled(3, 8),
    on=TPU,
    tol=2e-2,
)
def paged_attention(q, k_pages, v_pages, lengths, pages):
    """The kernel rounds keys and values to bfloat16."""
    return paged.paged_attention(q * SCALE, k_pages, v_pages, lengths, pages, pages_per_compute_block=4)


def _ragged_paged(q, kv_pages, lengths, pages, starts, count):
    results = []
    for n in range(int(count[0])):
        kv = kv_pages[pages[n].long()].flatten(0, 1)[: int(lengths[n])].transpose(0, 1)
        queries = q[int(starts[n]) : int(starts[n + 1])].transpose(0, 1)
        results.append(causal(queries, kv[0::2], kv[1::2]).transpose(0, 1))
    return torch.cat(results)


def _ragged_inputs(dtype):
    tables = given(40, 128, 77), shuffled(3, 8), given(0, 20, 21, 48), given(3)
    return normal(48, 8, 128, dtype=dtype), normal(24, 16, 4, 128, dtype=dtype), *tables


@case(_ragged_paged, *_ragged_inputs(torch.float32), on=TPU)
def ragged_paged_attention(*arrays):
    sizes = {"num_kv_pages_per_block": 4, "num_queries_per_block": 16}
    return ragged.ragged_paged_attention(*arrays, sm_scale=SCALE, **sizes)


@case(_ragged_paged, *_ragged_inputs(torch.bfloat16), on=TPU, tol=2e-2)
def ragged_paged_attention_bf16(*arrays):
    return ragged_paged_attention(*arrays)


def _grouped(x, weights, sizes):
    return torch.cat([rows @ weight for rows, weight in zip(x.split(sizes.tolist()), weights)])


@case(_grouped, normal(384, 256), normal(4, 256, 128), given(100, 0, 200, 84), on=TPU, grad=True)
def megablox_gmm(x, weights, sizes):
    return megablox.gmm(x, weights, sizes, jnp.float32, (128, 128, 128))


@case(torch.matmul, normal(256, 512), normal(512, 256), on=TPU)
def shipped_matmul(a, b):
    return tpu_matmul.matmul(a, b, block_shape=(128, 128))


if importlib.util.find_spec("jax.experimental.pallas.ops.gpu.attention"):
    from jax.experimental.pallas.ops.gpu import attention, layer_norm, rms_norm, softmax

    @case(
        lambda *qkv: causal(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2),
        *[normal(1, 256, 2, 128)] * 3,
        on=GPU,
        grad=True,
    )
    def triton_attention(q, k, v):
        return attention.mha(q, k, v, None, sm_scale=SCALE, causal=True)

    @case(lambda x: x.softmax(-1), normal(3, 20, 300), on=GPU)
    def triton_softmax(x):
        return softmax.softmax(x)

    _NORM_INPUTS = normal(2, 24, 192), normal(192), normal(192)

    @case(lambda x, w, b: F.layer_norm(x, w.shape, w, b), *_NORM_INPUTS, on=GPU, grad=True)
    def triton_layer_norm(x, weight, bias):
        return layer_norm.layer_norm(x, weight, bias)

    @case(lambda x, w, b: F.rms_norm(x, w.shape, w, 1e-5) + b, *_NORM_INPUTS, on=GPU, grad=True)
    def triton_rms_norm(x, weight, bias):
        return rms_norm.rms_norm(x, weight, bias)
