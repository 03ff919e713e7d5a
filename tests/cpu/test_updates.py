"""`mutates=` on CPU tensors writes only what changed, and gives what a copy would."""

import mmap
import resource

import jax
import jax.numpy as jnp
import pytest
import torch
from corpus.case import like
from cpu.support import native_kernels
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import torch_pallas as tp

ANY = pl.BlockSpec(memory_space=pl.ANY)
SLOTS = torch.tensor([5, 2047, 5, 6, 0, 700], dtype=torch.int32)


def copies_the_cache(kernel, cache, *others):
    """Whether a call on a cache whose pages are still untouched takes a fault for many of them."""
    kernel(cache, *others)
    memory = mmap.mmap(-1, cache.nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    untouched = torch.frombuffer(memory, dtype=cache.dtype).view(cache.shape)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    kernel(untouched, *others)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before > cache.nbytes / mmap.PAGESIZE / 2


def data(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(8, (n, 128), generator=generator).to(dtype) for n in (2048, len(SLOTS))]


def assigned(cache, rows, slots=SLOTS):
    expected = cache.float().clone()
    for slot, row in zip(slots, rows.float()):
        expected[slot] = row
    return expected


def call(body, cache, slots, rows, grid, cache_spec, rows_spec=ANY, scratch=()):
    layout = pltpu.PrefetchScalarGridSpec(1, grid, [cache_spec, rows_spec], cache_spec, scratch)
    return pl.pallas_call(body, like(cache), grid_spec=layout, input_output_aliases={1: 0})(
        slots, cache, rows
    )


def by_blocks(cache, slots, rows):
    def body(slots, cache, row, out):
        out[...] = row[...]

    place, row = (pl.BlockSpec((None, 128), f) for f in (lambda i, s: (s[i], 0), lambda i, s: (i, 0)))
    return call(body, cache, slots, rows, (len(slots),), place, row)


def by_pages(cache, slots, rows):
    def body(slots, page, rows, out):
        i = pl.program_id(0)
        chosen = lax.broadcasted_iota(jnp.int32, out.shape, 0) == slots[i] % 8
        out[...] = jnp.where(chosen, rows[pl.ds(i, 1), :], page[...])

    page = pl.BlockSpec((None, 8, 128), lambda i, s: (s[i] // 8, 0, 0))
    whole = pl.BlockSpec(rows.shape, lambda i, s: (0, 0))
    return call(body, cache.reshape(-1, 8, 128), slots, rows, (len(slots),), page, whole).reshape(cache.shape)


@jax.jit
def by_copies(cache, slots, rows):
    def body(slots, cache, rows, out, done):
        @pl.loop(0, slots.shape[0])
        def _(i):
            pltpu.async_copy(rows.at[pl.ds(i, 1)], out.at[pl.ds(slots[i], 1)], done).wait()

    return call(body, cache, slots, rows, (1,), ANY, scratch=[pltpu.SemaphoreType.DMA])


def by_stores_of_two_sizes(cache, slots, rows):
    def body(slots, cache, rows, out):
        i = pl.program_id(0)
        out[slots[i], :100] = rows[i, :100]
        out[slots[i], 90:] = jnp.concatenate([out[slots[i], 90:100], rows[i, 100:]])

    whole = lambda x: pl.BlockSpec(x.shape, lambda i, s: (0, 0))
    return call(body, cache, slots, rows, (len(slots),), whole(cache), whole(rows))


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (by_blocks, torch.float32),
        (by_blocks, torch.float8_e4m3fn),
        (by_pages, torch.bfloat16),
        (by_copies, torch.bfloat16),
        (by_stores_of_two_sizes, torch.int32),
    ],
)
def test_only_the_written_boxes_reach_the_tensor(function, dtype):
    cache, rows = data(dtype)
    expected = assigned(cache, rows)
    kernel = tp.kernel(mutates=("cache",))(function)
    assert native_kernels(kernel, cache, SLOTS, rows)
    assert copies_the_cache(tp.kernel(function), cache, SLOTS, rows)
    assert not copies_the_cache(kernel, cache, SLOTS, rows)
    assert torch.equal(cache.float(), expected)


def test_a_cache_that_is_reshaped_beside_other_code_is_not_copied():
    @tp.kernel(mutates=("cache",))
    def step(cache, slots, rows):
        slots = jnp.sort(slots)
        pages = cache.reshape(16, 128, 128).reshape(cache.shape)
        return jnp.tanh(rows), by_blocks(pages, slots // 2, rows)

    cache, rows = data()
    expected = assigned(cache, rows, SLOTS.sort().values // 2)
    assert not copies_the_cache(step, cache, SLOTS, rows)
    assert torch.equal(cache, expected)


def test_later_code_reads_the_updated_caches():
    @tp.kernel(mutates=("keys", "values"))
    def step(keys, values, slots, rows):
        before = keys[5]
        keys = by_blocks(keys, slots, rows)
        values = by_copies(values, slots, rows + keys[5])
        return keys, values, (keys * values).sum(0) + before

    keys, rows = data()
    values, before, new_keys = keys + 1, keys[5].clone(), assigned(keys, rows)
    new_values = assigned(values, rows + new_keys[5])
    assert torch.equal(step(keys, values, SLOTS, rows), (new_keys * new_values).sum(0) + before)
    assert torch.equal(keys, new_keys) and torch.equal(values, new_values)


def test_the_old_value_is_kept_for_code_that_needs_it():
    @tp.kernel(mutates=("cache",))
    def step(cache, slots, rows, view):
        return by_blocks(cache, slots, rows), view + 1

    @tp.kernel(mutates=("cache",))
    def difference(cache, slots, rows):
        new = by_blocks(cache, slots, rows)
        return new, new - cache

    cache, rows = data()
    old = cache.clone()
    assert torch.equal(step(cache, SLOTS, rows, cache[4:8]), old[4:8] + 1)
    assert torch.equal(difference(old.clone(), SLOTS, rows), cache - old)


def test_data_may_decide_how_much_is_written():
    @tp.kernel(mutates=("cache",))
    def count_up(cache, count, rows):
        def body(count, cache, rows, out):
            @pl.loop(1, count[0])
            def _(i):
                out[i] = out[i - 1] + 1

        return call(body, cache, count, rows, (1,), ANY)

    for count in (3, 100, 2048):
        cache, rows = data()
        expected = torch.cat([cache[:1] + torch.arange(count)[:, None], cache[count:]])
        count_up(cache, torch.tensor([count], dtype=torch.int32), rows)
        assert torch.equal(cache, expected)


def test_a_strided_cache_is_updated_too():
    cache, rows = data()
    strided = cache.T.contiguous().T
    tp.kernel(mutates=("cache",))(by_blocks)(strided, SLOTS, rows)
    assert torch.equal(strided, assigned(cache, rows))


def test_a_slot_out_of_range_is_named_and_nothing_is_written():
    kernel, (cache, rows) = tp.kernel(mutates=("cache",))(by_blocks), data()
    old = cache.clone()
    with pytest.raises(tp.KernelError, match=r"(?s)index map of `cache`.*out of range.*test_updates.py"):
        kernel(cache, SLOTS + 1, rows)
    assert torch.equal(cache, old)
    kernel(cache, SLOTS, rows)
    assert torch.equal(cache, assigned(old, rows))
