"""Kernels that people write a custom kernel for, written as for a TPU, each beside the same mathematics in torch."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import torch_pallas as tp
from torch_pallas import compat

B, F32, BF16 = pl.BlockSpec, torch.float32, torch.bfloat16
BY_ROWS = (((1,), (1,)), ((), ()))


def like(x, *shape, dtype=None):
    return jax.ShapeDtypeStruct(shape or x.shape, dtype or x.dtype)


def wide(ref):
    return ref[...].astype(jnp.float32)


def product(a, b, dims=(((1,), (0,)), ((), ()))):
    return lax.dot_general(a, b, dims, preferred_element_type=jnp.float32)


def scratch(*shapes):
    return [pltpu.VMEM(shape, jnp.float32) for shape in shapes]


# The kernels, written as for a TPU.


def rms_norm(x, weight):
    def body(x, weight, out):
        rows = wide(x)
        scale = lax.rsqrt(jnp.mean(rows * rows, axis=1, keepdims=True) + 1e-6)
        out[...] = (rows * scale * weight[...]).astype(out.dtype)

    rows, whole = B((32, x.shape[1]), lambda i: (i, 0)), B(weight.shape, lambda i: (0,))
    return pl.pallas_call(body, like(x), grid=(len(x) // 32,), in_specs=[rows, whole], out_specs=rows)(
        x, weight
    )


def swiglu(gate, up):
    def body(gate, up, out):
        out[...] = (jax.nn.silu(wide(gate)) * wide(up)).astype(out.dtype)

    rows = B((32, gate.shape[1]), lambda i: (i, 0))
    return pl.pallas_call(body, like(gate), grid=(len(gate) // 32,), in_specs=[rows] * 2, out_specs=rows)(
        gate, up
    )


def softmax(x):
    def body(x, out):
        weights = jnp.exp(x[...] - x[...].max(axis=1, keepdims=True))
        out[...] = weights / weights.sum(axis=1, keepdims=True)

    rows = B((32, x.shape[1]), lambda i: (i, 0))
    return pl.pallas_call(body, like(x), grid=(len(x) // 32,), in_specs=[rows], out_specs=rows)(x)


def rope(x, cos, sin):
    heads, length, depth = x.shape

    def body(x, cos, sin, out):
        low, high = x[:, : depth // 2], x[:, depth // 2 :]
        out[...] = jnp.concatenate(
            [low * cos[...] - high * sin[...], high * cos[...] + low * sin[...]], axis=1
        )

    tile, angles = B((None, 256, depth), lambda h, i: (h, i, 0)), B((256, depth // 2), lambda h, i: (i, 0))
    specs = {"in_specs": [tile, angles, angles], "out_specs": tile}
    return pl.pallas_call(body, like(x), grid=(heads, length // 256), **specs)(x, cos, sin)


def softmax_step(scores, values, peak, mass, total):
    higher = jnp.maximum(peak[...], scores.max(axis=1, keepdims=True))
    weights, fade = jnp.exp(scores - higher), jnp.exp(peak[...] - higher)
    mass[...] = fade * mass[...] + weights.sum(axis=1, keepdims=True)
    total[...] = fade * total[...] + product(weights.astype(values.dtype), values)
    peak[...] = higher


def softmax_start(peak, mass, total):
    peak[...], mass[...], total[...] = jnp.full_like(peak, -1e30), jnp.zeros_like(mass), jnp.zeros_like(total)


def attention(q, k, v, window=None, block=128):
    """Causal. With `window`, a query sees only that many keys."""
    heads, length, depth = q.shape

    def body(q, k, v, out, *state):
        i, j = pl.program_id(1), pl.program_id(2)
        pl.when(j == 0)(lambda: softmax_start(*state))

        @pl.when(j <= i if window is None else (j <= i) & ((i - j - 1) * block + 1 < window))
        def _():
            scores = product(q[...], k[...], BY_ROWS) * depth**-0.5
            row, column = (lax.broadcasted_iota(jnp.int32, scores.shape, axis) for axis in (0, 1))
            behind = (i - j) * block + row - column
            seen = behind >= 0 if window is None else (behind >= 0) & (behind < window)
            softmax_step(jnp.where(seen, scores, -1e30), v[...], *state)

        @pl.when(j == pl.num_programs(2) - 1)
        def _():
            out[...] = (state[2][...] / state[1][...]).astype(out.dtype)

    mine = B((None, block, depth), lambda h, i, j: (h, i, 0))
    theirs = B((None, block, depth), lambda h, i, j: (h, j, 0))
    return pl.pallas_call(
        body,
        like(q),
        grid=(heads, length // block, length // block),
        in_specs=[mine, theirs, theirs],
        out_specs=mine,
        scratch_shapes=scratch((block, 1), (block, 1), (block, depth)),
    )(q, k, v)


def window_attention(q, k, v):
    return attention(q, k, v, window=256)


def matmul_gelu(a, b, bias):
    def body(a, b, bias, out, total):
        @pl.when(pl.program_id(2) == 0)
        def _():
            total[...] = jnp.zeros_like(total)

        total[...] += product(a[...], b[...])

        @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
        def _():
            out[...] = jax.nn.gelu(total[...] + wide(bias)).astype(out.dtype)

    (m, k), n, tile = a.shape, b.shape[1], (256, 256)
    return pl.pallas_call(
        body,
        like(a, m, n),
        grid=(m // 256, n // 256, k // 256),
        in_specs=[
            B(tile, lambda i, j, r: (i, r)),
            B(tile, lambda i, j, r: (r, j)),
            B((256,), lambda i, j, r: (j,)),
        ],
        out_specs=B(tile, lambda i, j, r: (i, j)),
        scratch_shapes=scratch(tile),
    )(a, b, bias)


def linear_cross_entropy(x, weight, labels):
    def body(x, weight, labels, out, peak, mass, picked):
        j = pl.program_id(1)
        pl.when(j == 0)(lambda: softmax_start(peak, mass, picked))
        logits = product(x[...], weight[...], BY_ROWS)
        higher = jnp.maximum(peak[...], logits.max(axis=1, keepdims=True))
        mass[...] = jnp.exp(peak[...] - higher) * mass[...] + jnp.exp(logits - higher).sum(
            axis=1, keepdims=True
        )
        peak[...] = higher
        word = j * 256 + lax.broadcasted_iota(jnp.int32, logits.shape, 1)
        picked[...] += jnp.where(word == labels[...], logits, 0).sum(axis=1, keepdims=True)

        @pl.when(j == pl.num_programs(1) - 1)
        def _():
            out[...] = peak[...] + jnp.log(mass[...]) - picked[...]

    (tokens, depth), column = x.shape, B((256, 1), lambda i, j: (i, 0))
    return pl.pallas_call(
        body,
        like(x, tokens, 1),
        grid=(tokens // 256, len(weight) // 256),
        in_specs=[B((256, depth), lambda i, j: (i, 0)), B((256, depth), lambda i, j: (j, 0)), column],
        out_specs=column,
        scratch_shapes=scratch(*[(256, 1)] * 3),
    )(x, weight, labels[:, None])[:, 0]


def selective_scan(x, dt, a, b, c):
    """Mamba's: x and dt are [batch, time, channels], a is [states, channels], b and c are [batch, time, states]."""
    (batch, length, channels), states = x.shape, len(a)

    def body(x, dt, a, b, c, out, state):
        @pl.when(pl.program_id(2) == 0)
        def _():
            state[...] = jnp.zeros_like(state)

        def step(t, h):
            h = jnp.exp(dt[t][None] * a[...]) * h + (dt[t] * x[t])[None] * b[t][:, None]
            out[t] = (h * c[t][:, None]).sum(axis=0)
            return h

        state[...] = lax.fori_loop(0, 64, step, state[...])

    tile, narrow = (
        B((None, 64, 256), lambda n, d, t: (n, t, d)),
        B((None, 64, states), lambda n, d, t: (n, t, 0)),
    )
    return pl.pallas_call(
        body,
        like(x),
        grid=(batch, channels // 256, length // 64),
        in_specs=[tile, tile, B((states, 256), lambda n, d, t: (0, d)), narrow, narrow],
        out_specs=tile,
        scratch_shapes=scratch((states, 256)),
    )(x, dt, a, b, c)


def grouped_matmul(x, experts, owners):
    """Each 128 rows go to the expert that `owners` names."""

    def body(owners, x, expert, out):
        out[...] = product(x[...], expert[...]).astype(out.dtype)

    (m, k), n = x.shape, experts.shape[2]
    layout = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(m // 128, n // 256),
        in_specs=[
            B((128, k), lambda i, j, owners: (i, 0)),
            B((None, k, 256), lambda i, j, owners: (owners[i], 0, j)),
        ],
        out_specs=B((128, 256), lambda i, j, owners: (i, j)),
    )
    return pl.pallas_call(body, like(x, m, n), grid_spec=layout)(owners, x, experts)


def paged_decode(q, k_pages, v_pages, lengths, table):
    (batch, heads, depth), (kv_heads, _, page, _) = q.shape, k_pages.shape
    group = heads // kv_heads

    def body(lengths, table, q, k, v, out, *state):
        length, p = lengths[pl.program_id(0)], pl.program_id(2)
        pl.when(p == 0)(lambda: softmax_start(*state))

        @pl.when(p * page < length)
        def _():
            scores = product(q[...], k[...], BY_ROWS)
            key = p * page + lax.broadcasted_iota(jnp.int32, scores.shape, 1)
            softmax_step(jnp.where(key < length, scores, -1e30), v[...], *state)

        @pl.when(p == pl.num_programs(2) - 1)
        def _():
            out[...] = (state[2][...] / state[1][...]).astype(out.dtype)

    mine = B((None, None, group, depth), lambda n, h, p, *_: (n, h, 0, 0))
    paged = B((None, None, page, depth), lambda n, h, p, lengths, table: (h, table[n, p], 0, 0))
    layout = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=2,
        grid=(batch, kv_heads, table.shape[1]),
        in_specs=[mine, paged, paged],
        out_specs=mine,
        scratch_shapes=scratch((group, 1), (group, 1), (group, depth)),
    )
    grouped = q.reshape(batch, kv_heads, group, depth)
    out = pl.pallas_call(body, like(grouped), grid_spec=layout)(lengths, table, grouped, k_pages, v_pages)
    return out.reshape(q.shape)


def int8_matmul(x, weight, scale):
    def body(x, weight, scale, out):
        out[...] = (product(x[...], weight[...].astype(x.dtype), BY_ROWS) * wide(scale)).astype(out.dtype)

    (m, k), n = x.shape, len(weight)
    specs = [B((m, k), lambda j: (0, 0)), B((128, k), lambda j: (j, 0)), B((128,), lambda j: (j,))]
    out = B((m, 128), lambda j: (0, j))
    return pl.pallas_call(body, like(x, m, n), grid=(n // 128,), in_specs=specs, out_specs=out)(
        x, weight, scale
    )


# The same mathematics in torch.


def torch_rope(x, cos, sin):
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def torch_causal(q, k, v):
    return F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)[0]


def in_window(batch, head, query, key):
    return (key <= query) & (query - key < 256)


@functools.cache
def window_mask(length):
    return in_window(0, 0, torch.arange(length)[:, None], torch.arange(length))


def torch_window(q, k, v):
    return F.scaled_dot_product_attention(q[None], k[None], v[None], window_mask(q.shape[1]))[0]


def torch_window_in_chunks(q, k, v):
    """What a careful user writes: each 128 queries meet only the keys that they can see."""
    mask, parts = window_mask(q.shape[1]), []
    for start in range(0, q.shape[1], 128):
        rows, keys = slice(start, start + 128), slice(max(start - 256, 0), start + 128)
        parts.append(
            F.scaled_dot_product_attention(
                q[None, :, rows], k[None, :, keys], v[None, :, keys], mask[rows, keys]
            )
        )
    return torch.cat(parts, 2)[0]


def torch_matmul_gelu(a, b, bias):
    return F.gelu(torch.addmm(bias, a, b), approximate="tanh")


def torch_cross_entropy(x, weight, labels):
    return F.cross_entropy(x @ weight.T, labels.long(), reduction="none")


def scan_steps(h, x, dt, a, b, c):
    outs = []
    for x_t, dt_t, b_t, c_t in zip(*(t.unbind(1) for t in (x, dt, b, c))):
        h = torch.exp(dt_t[:, None] * a) * h + (dt_t * x_t)[:, None] * b_t[:, :, None]
        outs.append((h * c_t[:, :, None]).sum(1))
    return h, torch.stack(outs, 1)


def torch_scan(x, dt, a, b, c, steps=scan_steps):
    """Inductor would unroll all of time, so it is given eight steps."""
    h, outs = x.new_zeros(len(x), *a.shape).requires_grad_(x.requires_grad), []
    for x_t, dt_t, b_t, c_t in zip(*(t.split(8, 1) for t in (x, dt, b, c))):
        h, out = steps(h, x_t, dt_t, a, b_t, c_t)
        outs.append(out)
    return torch.cat(outs, 1)


def torch_groups(x, experts, sizes):
    return torch.cat([rows @ expert for rows, expert in zip(x.split(sizes), experts.unbind())])


def torch_paged(q, k_pages, v_pages, lengths, table):
    k, v = (
        pages.index_select(1, table.flatten()).view(len(pages), len(q), -1, q.shape[2])
        for pages in (k_pages, v_pages)
    )
    seen = torch.arange(k.shape[2]) < lengths[:, None]
    grouped = q.view(len(q), len(k), -1, q.shape[2])
    out = F.scaled_dot_product_attention(
        grouped, k.transpose(0, 1), v.transpose(0, 1), seen[:, None, None], scale=1.0
    )
    return out.reshape(q.shape)


def torch_paged_by_sequence(q, k_pages, v_pages, lengths, table):
    """Gathers only the pages in use, and one sequence's fit in the cache."""
    outs = []
    for query, length, pages in zip(q, lengths.tolist(), table):
        used = pages[: -(-length // k_pages.shape[2])]
        k, v = (cache.index_select(1, used).flatten(1, 2)[None, :, :length] for cache in (k_pages, v_pages))
        outs.append(
            F.scaled_dot_product_attention(query.view(1, len(k_pages), -1, q.shape[2]), k, v, scale=1.0)
        )
    return torch.cat(outs).view(q.shape)


def torch_int8(x, weight, scale):
    return F.linear(x, weight.to(x.dtype)) * scale


# The races.


def compiled(function):
    return functools.cache(lambda: torch.compile(lambda *args: function(*args), dynamic=False))


@dataclass(frozen=True)
class Race:
    name: str
    ours: Callable
    eager: Callable  # also the reference
    inputs: Callable[[], list[torch.Tensor]]
    flops: float = 0  # of the products that the mathematics needs, forward
    trained: tuple[int, ...] = ()  # with these, a second row takes the gradients of those arguments too
    inductor: Callable | bool = True  # makes the compiled peer; True compiles `eager`
    others: dict[str, Callable] = field(default_factory=dict)  # more eager peers
    peak: str | None = None  # "product" or "attention", where its share of the machine's peak has a target


def normal(*shape, dtype=F32, scale=1.0):
    return (torch.randn(shape) * scale).to(dtype)


def heads(*shape, dtype=F32):
    return lambda: [normal(*shape, dtype=dtype) for _ in range(3)]


def layer(m, k, n, dtype):
    return lambda: [
        normal(m, k, dtype=dtype),
        normal(k, n, dtype=dtype, scale=k**-0.5),
        normal(n, dtype=dtype),
    ]


def scan_inputs():
    x, dt = normal(2, 512, 1024), torch.rand(2, 512, 1024) * 0.1
    return [x, dt, -torch.rand(16, 1024) * 4, normal(2, 512, 16), normal(2, 512, 16)]


ALIGNED, RAGGED = [128, 512, 256, 128, 384, 256, 128, 256], [100, 540, 230, 0, 410, 290, 178, 300]
LENGTHS = [512 + 96 * n + n % 5 for n in range(16)]


def group_inputs(last):
    return lambda: [
        normal(2048, 512),
        normal(8, 512, 1024, scale=512**-0.5),
        torch.tensor(last, dtype=torch.int32),
    ]


def page_inputs():
    k, v = (normal(4, 512, 64, 128, dtype=BF16) for _ in range(2))
    table = torch.randperm(512, dtype=torch.int32).view(16, 32)
    return [
        normal(16, 16, 128, dtype=BF16, scale=128**-0.5),
        k,
        v,
        torch.tensor(LENGTHS, dtype=torch.int32),
        table,
    ]


def int8_inputs():
    weight = torch.randint(-127, 128, (8192, 4096), dtype=torch.int8)
    return [normal(8, 4096, dtype=BF16), weight, (torch.rand(8192) / 4096).to(BF16)]


def races():
    kernel, scan = tp.kernel, compiled(scan_steps)
    causal = {
        "eager": torch_causal,
        "inductor": False,
        "peak": "attention",
    }  # inductor calls the same operation
    paged = {"eager": torch_paged, "inputs": page_inputs, "others": {"by sequence": torch_paged_by_sequence}}
    paged |= {"flops": 4 * 16 * 128 * sum(LENGTHS)}
    int8 = {"eager": torch_int8, "inputs": int8_inputs, "flops": 2 * 8 * 4096 * 8192}
    int8 |= {"others": {"int8pack": torch._weight_int8pack_mm}}
    owners = [expert for expert, size in enumerate(ALIGNED) for _ in range(size // 128)]
    return [
        Race(
            "rms_norm f32",
            kernel(rms_norm),
            lambda x, w: F.rms_norm(x, w.shape, w, 1e-6),
            lambda: [normal(4096, 2048), normal(2048)],
            trained=(0, 1),
        ),
        Race(
            "swiglu bf16",
            kernel(swiglu),
            lambda gate, up: F.silu(gate) * up,
            lambda: [normal(2048, 4096, dtype=BF16) for _ in range(2)],
            trained=(0, 1),
        ),
        Race(
            "softmax f32", kernel(softmax), lambda x: x.softmax(1), lambda: [normal(4096, 2048)], trained=(0,)
        ),
        Race(
            "rope f32",
            kernel(rope),
            torch_rope,
            lambda: [normal(32, 2048, 128), normal(2048, 64), normal(2048, 64)],
        ),
        Race(
            "causal attention f32",
            kernel(attention),
            inputs=heads(8, 2048, 64),
            flops=2 * 8 * 2048**2 * 64,
            trained=(0, 1, 2),
            **causal,
        ),
        Race(
            "causal attention bf16",
            kernel(attention),
            inputs=heads(4, 2048, 128, dtype=BF16),
            flops=2 * 4 * 2048**2 * 128,
            **causal,
        ),
        Race(
            "window attention f32",
            kernel(window_attention),
            torch_window,
            heads(16, 2048, 64),
            4 * 16 * 64 * (2048 - 128) * 256,
            inductor=False,
            others={"in chunks": torch_window_in_chunks},
        ),
        Race(
            "matmul gelu f32",
            kernel(matmul_gelu),
            torch_matmul_gelu,
            layer(1024, 1024, 2048, F32),
            2 * 2**31,
            trained=(0, 1, 2),
            peak="product",
        ),
        Race(
            "matmul gelu bf16",
            kernel(matmul_gelu),
            torch_matmul_gelu,
            layer(2048, 1024, 2048, BF16),
            2 * 2**32,
            peak="product",
        ),
        Race(
            "linear cross-entropy f32",
            kernel(linear_cross_entropy),
            torch_cross_entropy,
            lambda: [
                normal(1024, 256),
                normal(8192, 256, scale=1 / 16),
                torch.randint(8192, (1024,), dtype=torch.int32),
            ],
            2 * 1024 * 256 * 8192,
            trained=(0, 1),
        ),
        Race(
            "selective scan f32",
            kernel(selective_scan),
            torch_scan,
            scan_inputs,
            trained=(0, 1, 2, 3, 4),
            inductor=lambda: functools.partial(torch_scan, steps=scan()),
        ),
        Race(
            "grouped matmul f32",
            kernel(grouped_matmul),
            lambda x, w, _: torch_groups(x, w, ALIGNED),
            group_inputs(owners),
            2 * 2048 * 512 * 1024,
            inductor=False,
        ),
        Race("paged decode bf16", kernel(paged_decode), **paged),
        Race("int8 matmul bf16", kernel(int8_matmul), **int8),
        Race(
            "compat flash_attention f32",
            lambda q, k, v: compat.flash_attention(q[None], k[None], v[None], causal=True, sm_scale=0.125)[0],
            inputs=heads(8, 2048, 64),
            flops=2 * 8 * 2048**2 * 64,
            trained=(0, 1, 2),
            **causal,
        ),
        Race(
            "compat gmm f32",
            compat.gmm,
            lambda x, w, _: torch_groups(x, w, RAGGED),
            group_inputs(RAGGED),
            2 * 2048 * 512 * 1024,
            inductor=False,
        ),
        Race("compat paged_attention bf16", lambda *args: compat.paged_attention(*args, 4), **paged),
        Race("compat quantized_matmul_int8 bf16", compat.quantized_matmul_int8, **int8),
    ]
