"""int64 gives the same values on every target, and costs little where it only labels or indexes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from corpus.case import like
from corpus.features import SMEM
from corpus.small import apply
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from judges import judged
from layouts.support import meta

import torch_pallas as tp

EDGES = [
    0,
    1,
    -1,
    7,
    -9,
    2**31 - 1,
    2**31,
    -(2**31),
    -(2**31) - 1,
    2**32,
    2**32 + 5,
    10**9,
    2**53 + 1,
    -(2**62),
    2**63 - 1,
    -(2**63),
]
A = torch.tensor(EDGES)[:, None].repeat(1, 128)
B = torch.tensor(EDGES).repeat(16, 8)
unsigned = lambda f: lambda a, b: f(a.astype(jnp.uint64), b.astype(jnp.uint64)).astype(jnp.int64)
OPERATIONS = {
    "sums": lambda a, b: (a + 2_000_000_000 - b) ^ abs(b),
    "products": lambda a, b: a * b + a**3,
    "order": lambda a, b: jnp.where(a < b, jnp.maximum(a, 5), jnp.clip(b, -3, 9)) + (a == b) + jnp.sign(a),
    "shifts": lambda a, b: (a << (b & 63)) ^ (a >> (b & 63)) ^ lax.shift_right_logical(a, b & 63),
    "small divisors": lambda a, b: a // 8 + b % 1000 + a // 70001,
    "any divisor": lambda a, b: lax.div(a, b) ^ lax.rem(a, b),
    "unsigned": unsigned(lambda a, b: jnp.minimum(a, b) // 3 + (a >> 33) + (a > b).astype(jnp.uint64)),
    "to float": lambda a, b: (a + b).astype(jnp.float32),
    "from float": lambda a, b: (a.astype(jnp.float32) * 1.5).astype(jnp.int64),
    "reductions": lambda a, b: (
        a.sum(0, keepdims=True) + b.max(1, keepdims=True) + a.argmin(0, keepdims=True) + jnp.cumsum(b, 1)
    ),
    "bits": lambda a, b: lax.clz(a) * 100 + lax.population_count(b),
    "a loop": lambda a, b: lax.fori_loop(0, 3, lambda i, total: total * 5 + b + i, a),
}


def assert_same_on_a_tpu(function, *tensors):
    kernel = tp.kernel(function)
    expected = kernel(*tensors)
    with tp.simulate("v5e"):
        found = kernel(*tensors)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    judged(tp.lower(kernel, tensors))
    return found


@pytest.mark.parametrize("name", OPERATIONS)
def test_arithmetic_is_exact(name):
    assert_same_on_a_tpu(lambda a, b: apply(OPERATIONS[name], a, b), A, B)


def test_so_is_the_code_around_a_kernel():
    around = lambda a, b: (
        jnp.sort(b, 1),
        a[jnp.argsort(b[0, :16])],
        a.at[b[0, :3]].set(2**40),
        a.view(jnp.int32),
    )
    assert_same_on_a_tpu(lambda a, b: around(apply(jnp.negative, a), b), A, B)


@pytest.mark.parametrize("seed", [3, 2**40 + 3])
def test_random_numbers_from_an_int64_seed(seed):
    def dropout(seed, x):
        key = jax.random.key(seed[0])
        return apply(
            lambda x, keep: jnp.where(keep, x, 0), x, jax.random.bernoulli(key, 0.5, x.shape)
        ) + jax.random.normal(key, x.shape)

    assert 0.3 < assert_same_on_a_tpu(dropout, torch.tensor([seed]), torch.ones(8, 128)).mean() < 0.7


def ring(cache, row, position):
    """`lax.rem` refuses these two types together, so this traces only with JAX's 32-bit defaults."""

    def body(position, old, row, out):
        out[pl.ds(lax.rem(position[0], np.int32(7)), 1), :] = row[...]

    specs = [SMEM, pl.BlockSpec(), pl.BlockSpec()]
    return pl.pallas_call(body, like(cache), in_specs=specs, input_output_aliases={1: 0})(
        position, cache, row
    )


def test_a_function_that_traces_only_in_32_bits_is_exact_too(device):
    cache, position = torch.ones(8, 128, device=device), 2**33 + 2
    tp.kernel(ring, mutates="cache")(
        cache, torch.zeros(1, 128, device=device), torch.tensor([position]).to(device)
    )
    assert cache.cpu()[:, 0].tolist() == [row != position % 7 for row in range(8)]
    offsets = tp.kernel(lambda pages: apply(lambda pages: lax.add(pages * 4096, np.int32(1)), pages))
    assert torch.equal(offsets((A >> 20).to(device)).cpu(), (A >> 20) * 4096 + 1)


def picked(scores, labels):
    def body(scores, labels, out):
        is_label = lax.broadcasted_iota(labels.dtype, scores.shape, 1) == labels[...]
        out[...] = (
            jnp.where(is_label, scores[...], jnp.zeros(scores.shape)).sum(1, keepdims=True).astype(out.dtype)
        )

    rows = lambda width: pl.BlockSpec((64, width), lambda i: (i, 0))
    specs = {"grid": (len(scores) // 64,), "in_specs": [rows(scores.shape[1]), rows(1)], "out_specs": rows(1)}
    return pl.pallas_call(body, like(scores, len(scores), 1), **specs)(scores, labels[:, None])


def looked_up(table, ids):
    chosen, own = (
        pl.BlockSpec((None, 8, 128), f) for f in (lambda i, ids: (ids[i], 0, 0), lambda i, ids: (i, 0, 0))
    )
    spec = pltpu.PrefetchScalarGridSpec(1, (len(ids),), [chosen], own)
    return pl.pallas_call(lambda ids, x, out: out.set(x[...]), like(table, len(ids), 8, 128), grid_spec=spec)(
        ids, table
    )


@pytest.mark.parametrize(("function", "shape"), [(picked, (4096, 4096)), (looked_up, (99, 8, 128))])
def test_labels_and_ids_cost_what_int32_does(function, shape):
    wide, narrow = (
        tp.lower(tp.kernel(function), (meta(*shape), meta(4096, dtype=dtype)))
        for dtype in (torch.int64, torch.int32)
    )
    assert wide.estimate().seconds < 1.05 * narrow.estimate().seconds
    assert wide.payloads[0].text.count("memref<") == narrow.payloads[0].text.count("memref<")


@pytest.mark.parametrize("target", ["cpu", "v5e", "sm90"])
def test_a_label_that_would_wrap_into_range_matches_nothing(target):
    scores, labels = (
        torch.randn(64, 128, requires_grad=True),
        torch.arange(64) + 2**32 * (torch.arange(64) % 2),
    )
    with tp.simulate(target):
        (gradient,) = torch.autograd.grad(tp.kernel(picked)(scores, labels).sum(), scores)
    assert torch.equal(gradient, (torch.arange(128) == labels[:, None]).float())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a: a.prod(0), "`reduce_prod` of 64-bit integers"),
        (lambda a: (a / 3).astype(jnp.int64), "all the bits of a float64"),
    ],
)
def test_what_cannot_be_computed_is_refused(function, message):
    assert tp.kernel(function)(A).dtype == torch.int64
    with pytest.raises(tp.UnsupportedError, match=message):
        tp.lower(tp.kernel(function), (A,))
