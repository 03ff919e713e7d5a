"""Estimates for a v5e, with no device: the derived backward's memory, and its time beside one written by hand.

python benchmarks/backward_on_tpu.py
"""

import functools

import backward
import jax
import jax.numpy as jnp
import torch
from backward import by_hand, clear_at_first, contract, like
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import flash_attention, megablox
from timing import duration, markdown

import torch_pallas as tp
from torch_pallas import costs

B = pl.BlockSpec
ROWS = 256  # of each block of the loss


def semantics(*kinds):
    return pltpu.CompilerParams(dimension_semantics=kinds)


def at_last(axis):
    return pl.when(pl.program_id(axis) == pl.num_programs(axis) - 1)


def start_softmax(axis, peak, *sums):
    clear_at_first(axis, *sums)

    @pl.when(pl.program_id(axis) == 0)
    def _():
        peak[...] = jnp.full(peak.shape, -1e30, peak.dtype)


# A linear layer and its cross-entropy, whose logits exist one block at a time.


def _loss_specs(x, order=lambda i, j: (i, j)):
    at = lambda place: lambda *ids: place(*order(*ids))
    rows, words = (
        B((ROWS, x.shape[1]), at(lambda i, j: (i, 0))),
        B((x.shape[1], ROWS), at(lambda i, j: (0, j))),
    )
    return rows, words, B((ROWS, 1), at(lambda i, j: (i, 0)))


def _is_label(labels, j):
    return j * ROWS + lax.broadcasted_iota(jnp.int32, (ROWS, ROWS), 1) == labels[...]


def _loss(x, w, labels, outputs):
    def body(x, w, labels, *refs):
        *results, peak, mass, picked = refs
        start_softmax(1, peak, mass, picked)
        logits = contract(x[...], w[...], 1, 0)
        higher = jnp.maximum(peak[...], logits.max(1, keepdims=True))
        mass[...] = mass[...] * jnp.exp(peak[...] - higher) + jnp.exp(logits - higher).sum(1, keepdims=True)
        peak[...] = higher
        picked[...] += jnp.where(_is_label(labels, pl.program_id(1)), logits, 0).sum(1, keepdims=True)

        @at_last(1)
        def _():
            total = peak[...] + jnp.log(mass[...])
            for result, value in zip(results, (total - picked[...], total)):
                result[...] = value

    specs = _loss_specs(x)
    return pl.pallas_call(
        body,
        [jax.ShapeDtypeStruct((len(x), 1), jnp.float32)] * outputs,
        grid=(len(x) // ROWS, w.shape[1] // ROWS),
        in_specs=specs,
        out_specs=[specs[2]] * outputs,
        scratch_shapes=[pltpu.VMEM((ROWS, 1), jnp.float32)] * 3,
    )(x, w, labels)


def linear_cross_entropy(x, w, labels):
    return _loss(x, w, labels, 1)[0]


def _loss_forward(x, w, labels):
    loss, logsumexp = _loss(x, w, labels, 2)
    return loss, (x, w, labels, logsumexp)


def _loss_backward(grad, x, w, labels, logsumexp):
    """One kernel for each gradient, each of which makes the logits again."""

    def gradient(side):
        order = lambda a, b: (b, a) if side else (a, b)

        def body(x, w, labels, logsumexp, grad, out, total):
            clear_at_first(1, total)
            chances = jnp.exp(contract(x[...], w[...], 1, 0) - logsumexp[...])
            pulled = (grad[...] * (chances - _is_label(labels, pl.program_id(1 - side)))).astype(x.dtype)
            total[...] += contract(x[...], pulled, 0, 0) if side else contract(pulled, w[...], 1, 1)

            @at_last(1)
            def _():
                out[...] = total[...].astype(out.dtype)

        specs = _loss_specs(x, order)
        return pl.pallas_call(
            body,
            like((x, w)[side]),
            grid=order(len(x) // ROWS, w.shape[1] // ROWS),
            in_specs=[*specs, specs[2], specs[2]],
            out_specs=specs[side],
            scratch_shapes=[pltpu.VMEM(specs[side].block_shape, jnp.float32)],
        )(x, w, labels, logsumexp, grad)

    return gradient(0), gradient(1), None


# Attention with its keys on the grid.


def attention(q, k, v, block=512, causal=True, dropout=False, params=None):
    def body(q, k, v, out, peak, mass, total):
        h, i, j = map(pl.program_id, range(3))
        start_softmax(2, peak, mass, total)

        @pl.when(j <= i if causal else True)
        def _():
            scores = contract(q[...], k[...], 1, 1)
            if causal:
                row, column = (lax.broadcasted_iota(jnp.int32, scores.shape, axis) for axis in (0, 1))
                scores = jnp.where(i * block + row >= j * block + column, scores, -1e30)
            higher = jnp.maximum(peak[...], scores.max(1, keepdims=True))
            weights, fade = jnp.exp(scores - higher), jnp.exp(peak[...] - higher)
            mass[...], peak[...] = fade * mass[...] + weights.sum(1, keepdims=True), higher
            if dropout:
                pltpu.prng_seed((h * 1024 + i) * 1024 + j)
                kept = pltpu.prng_random_bits(scores.shape).astype(jnp.int32) & 7 > 0
                weights = jnp.where(kept, weights * 8 / 7, 0)
            total[...] = fade * total[...] + contract(weights.astype(v.dtype), v[...], 1, 0)

        @at_last(2)
        def _():
            out[...] = (total[...] / mass[...]).astype(out.dtype)

    (heads, length, depth), group = q.shape, len(q) // len(k)
    mine = B((None, block, depth), lambda h, i, j: (h, i, 0))
    theirs = B((None, block, depth), lambda h, i, j: (h // group, jnp.minimum(i, j) if causal else j, 0))
    return pl.pallas_call(
        body,
        like(q),
        grid=(heads, length // block, length // block),
        in_specs=[mine, theirs, theirs],
        out_specs=mine,
        scratch_shapes=[pltpu.VMEM((block, width), jnp.float32) for width in (1, 1, depth)],
        compiler_params=params,
    )(q, k, v)


def shipped_attention(q, k, v):
    names = [
        "q",
        "k_major",
        "k",
        "q_major_dkv",
        "k_major_dkv",
        "k_dkv",
        "q_dkv",
        "k_major_dq",
        "k_dq",
        "q_dq",
    ]
    sizes = flash_attention.BlockSizes(block_b=1, **{f"block_{name}": 512 for name in names})
    k, v = (jnp.repeat(x, len(q) // len(x), 0) for x in (k, v))
    return flash_attention.flash_attention(q[None], k[None], v[None], causal=True, block_sizes=sizes)[0]


# A product in which a table chooses the weights of each block of rows.


def grouped_matmul(groups, x, w, block=512):
    def body(groups, x, w, out, total):
        clear_at_first(2, total)
        total[...] += contract(x[...], w[...], 1, 0)

        @at_last(2)
        def _():
            out[...] = total[...].astype(out.dtype)

    tile, (_, depth, width) = (block, block), w.shape
    return pl.pallas_call(
        body,
        like(x, len(x), width),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            1,
            (len(x) // block, width // block, depth // block),
            [B(tile, lambda i, j, k, _: (i, k)), B((None, *tile), lambda i, j, k, groups: (groups[i], k, j))],
            B(tile, lambda i, j, k, _: (i, j)),
            [pltpu.VMEM(tile, jnp.float32)],
        ),
        compiler_params=semantics("parallel", "parallel", "arbitrary"),
    )(groups, x, w)


def shipped_grouped_matmul(groups, x, w):
    """This one needs the groups in order."""
    sizes = jnp.bincount(groups, length=len(w)).astype(jnp.int32) * (len(x) // len(groups))
    return megablox.gmm(x, w, sizes, x.dtype, (512, 512, 512))


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


f32, i32 = (functools.partial(meta, dtype=dtype) for dtype in (torch.float32, torch.int32))
WRITTEN = {name: (derived, ruled) for name, derived, ruled, _ in backward.CASES}
PARALLEL = semantics("parallel", "parallel", "arbitrary")
# A name, the kernel, the same with a backward written by hand, and the arguments.
CASES = [
    ("rms_norm", *WRITTEN["rms_norm"], [f32(32768, 1024), f32(1, 1024)]),
    ("matmul", *WRITTEN["matmul"], [meta(4096, 4096)] * 2),
    (
        "linear cross-entropy",
        linear_cross_entropy,
        by_hand(linear_cross_entropy, _loss_forward, _loss_backward),
        [meta(8192, 2048), meta(2048, 131072), i32(8192, 1)],
    ),
    ("attention, keys in a loop", *WRITTEN["attention, keys in a loop"], [f32(8, 2048, 128)] * 3),
    ("causal attention", attention, shipped_attention, [meta(8, 4096, 128)] * 3),
    (
        "grouped-query attention",
        functools.partial(attention, params=PARALLEL),
        shipped_attention,
        [meta(8, 4096, 128), *[meta(2, 4096, 128)] * 2],
    ),
    (
        "attention with dropout",
        functools.partial(attention, block=256, causal=False, dropout=True),
        None,
        [meta(8, 8192, 128)] * 3,
    ),
    (
        "grouped matmul",
        grouped_matmul,
        shipped_grouped_matmul,
        [i32(64), meta(32768, 2048), meta(8, 2048, 2048)],
    ),
]


def estimated(function, args, optimize):
    """The backward's seconds, and what it and the forward hold beyond operands and gradients, over the operands."""
    lowered = tp.lower(tp.kernel(function, optimize=optimize), args, target="v5e", backward=True)
    alone = lowered.plan.derived("backward", tuple(arg.requires_grad for arg in args), (True,))
    with alone.tracing():
        seconds = costs.estimate_program(alone.repaired, lowered.target).seconds
    both, operands = lowered.estimate(), sum(arg.nbytes for arg in args)
    return seconds, (both.temp_bytes + max(both.argument_bytes - operands, 0)) / operands


def measure():
    rows = []
    for name, function, ruled, args in CASES:
        (default, held), (lean, _) = (estimated(function, args, optimize) for optimize in (None, True))
        written = ruled and estimated(ruled, args, optimize=True)[0]
        rows.append(
            {
                "Kernel": name,
                "Operands": f"{sum(arg.nbytes for arg in args) / 2**20:.0f} MiB",
                "Memory (≤ 3×)": f"{held:.2f}×",
                "Time": duration(default),
                "With optimize": duration(lean),
                "By hand": duration(written) if ruled else "",
                "Ratio (≤ 1.2)": f"{lean / written:.2f}" if ruled else "",
            }
        )
    return rows


if __name__ == "__main__":
    print(markdown(measure()))
