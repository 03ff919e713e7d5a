"""Chains of slices and indices, held against NumPy. The derived backward composes the same chains in its own terms."""

import itertools
import random

import jax.numpy as jnp
import numpy as np
import pytest
from eager import Eager, drawn, floats
from jax.experimental import pallas as pl

from torch_pallas._private import refs
from torch_pallas.autograd import pullback
from torch_pallas.executor import run_program
from torch_pallas.executor.indices import TRACED
from torch_pallas.ir import window
from torch_pallas.ir.analyses.boxes import boxes_of
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.grid.per_step import PerStep
from torch_pallas.ir.program import Program
from torch_pallas.ir.window import Span, Window


def parts_of(size):
    """Each index and slice that fits in `size` elements, from the start and from the end, beside NumPy's."""
    yield from ((index, index) for index in range(-size, size))
    for start, count, stride in itertools.product(range(size), range(1, size + 1), (1, 2, 3)):
        if (last := start + (count - 1) * stride) < size:
            yield from (
                (pl.Slice(s, count, stride), slice(start, last + 1, stride)) for s in (start, start - size)
            )


def elements(span):
    return (span.start + span.stride * np.arange(span.size)).tolist()


def whole(size):
    return Window.whole([size], TRACED).spans[0]


def test_a_chain_of_two_reaches_what_numpy_reaches():
    for outer, first in ((part, own) for part, own in parts_of(7) if isinstance(own, slice)):
        seen = np.arange(7)[first]
        for inner, second in parts_of(len(seen)):
            span = whole(7).narrow(outer, TRACED).narrow(inner, TRACED)
            assert elements(span) == np.atleast_1d(seen[second]).tolist()
            assert (span.squeezed, span.loose) == (isinstance(second, int), False)
            assert span.reach == np.ptp(seen[second]) + 1
            assert span.is_whole == (span.size == 7)


@pytest.mark.parametrize(
    ("part", "masked", "expected", "is_loose"),
    [
        (pl.Slice(3, 2), False, [6, 8], False),
        (pl.Slice(2, 2, 2), False, [4, 8], False),
        (9, False, [8], False),
        (-9, False, [2], False),
        (pl.Slice(3, 2), True, [8, 10], True),
        (pl.Slice(-1, 2), True, [0, 2], True),
        (-1, True, [8], True),
        (pl.Slice(-1, 5), False, [0, 2, 4, 6, 8], True),
        (pl.Slice(0, 3, 2), False, [2, 6, 10], True),
        (pl.Slice(1, 0), False, [], False),
    ],
)
def test_a_part_that_sticks_out_is_moved_in_unless_it_is_masked_or_too_long(part, masked, expected, is_loose):
    span = Span(2, 4, 2).narrow(part, TRACED, masked)
    assert (elements(span), span.loose) == (expected, is_loose)
    assert not expected or span.narrow(0, TRACED).loose == is_loose


def test_what_is_not_surely_all_of_a_dimension_is_not_whole():
    parts = (pl.Slice(0, 1), True), (0, False), (pl.Slice(0, 1, 2), False)
    assert not any(whole(1).narrow(part, TRACED, masked).is_whole for part, masked in parts)
    assert not Span(0, 4).narrow(pl.Slice(0, 4), TRACED).is_whole
    assert Span(0, 0, 3).reach == 0


@pytest.mark.parametrize(("start", "stride", "bound"), [(0, 1, 7), (2, 1, 5), (2, 2, 3), (1, 3, 2)])
def test_a_size_from_data_is_bounded_by_the_room_after_its_start(start, stride, bound):
    span = whole(7).narrow(pl.Slice(start, count := jnp.int32(2), stride), TRACED)
    assert (span.start, span.size, span.loose, span.is_whole) == (start, bound, True, False)
    assert span.count == count
    assert span.narrow(pl.Slice(1, bound), TRACED).start == start + stride


def indexer(shape, *parts):
    return refs.Indexer(parts, shape, ())


def test_only_the_last_indexer_of_a_chain_is_masked():
    chain = indexer((3, 8, 5), 1, pl.Slice(-4, 4), pl.Slice(0, 5)), indexer((4, 5), pl.Slice(-1, 3), 2)
    view, last = Window.whole((3, 8, 5), TRACED).through(chain, TRACED, masked=True)
    assert (view.shape, last.shape) == ((4, 5), (3,))
    assert list(map(elements, last.spans)) == [[1], [3, 4, 5], [2]]
    assert list(map(elements, view.limited((2, 1)).spans)) == [[1], [4, 5], [0]]


@pytest.mark.parametrize(
    ("parts", "covers"),
    [
        ((pl.Slice(0, 4), 0), True),
        ((pl.Slice(0, 3), 0), False),
        ((0, 0), False),
    ],
)
def test_which_indexers_cover_a_ref(parts, covers):
    everything = indexer((4, 1), pl.Slice(0, 4), pl.Slice(0, 1))
    assert window.covers([everything, indexer((4, 1), *parts)]) == covers


def test_arrays_of_indices_are_not_plain_and_cover_nothing():
    arrays = refs.Indexer((np.zeros(2, np.int32),), (1,), (2,))
    assert not window.covers([arrays]) and not window.is_plain(arrays) and window.is_plain(indexer((1,), 0))
    at_zero = lambda _: PerStep.of(0)
    assert boxes_of([arrays], at_zero) == [] and boxes_of([indexer((1,), 0)], at_zero) == [((0, 1),)]


@pytest.mark.parametrize(
    ("rows", "is_filled"), [(lambda: slice(0, 2), True), (lambda: jnp.arange(2) * 0, False)]
)
def test_a_store_at_an_array_of_indices_is_not_taken_for_a_box(rows, is_filled):
    def body(x, out):
        out[rows()], out[2:] = x[:2], x[2:]

    (call,) = Program.trace(lambda x: [pl.pallas_call(body, floats(4, 2))(x)], [floats(4, 2)]).calls
    assert analyse(call).usages[1].overwrites.all() == is_filled


@pytest.mark.parametrize("seed", range(12))
def test_a_view_at_indices_from_the_grid_is_read_written_and_differentiated(seed):
    rng, seen, chain = random.Random(seed), np.arange(12), []
    for is_last in False, False, True:
        options = [(p, own) for p, own in parts_of(len(seen)) if is_last or np.size(seen[own]) > 2]
        part, own = rng.choice(options)
        chain, seen = [*chain, part], seen[own]

    def body(x, out):
        out[...], zero = 3 * x[...], pl.program_id(0)
        for part in chain:
            moved = part + zero if isinstance(part, int) else pl.ds(part.start + zero, part.size, part.stride)
            x, out = x.at[moved], out.at[moved]
        out[...] = x[...] ** 2

    program = Program.trace(lambda x: [pl.pallas_call(body, floats(12, 2), grid=(1,))(x)], [floats(12, 2)])
    (x, grad), is_seen = drawn([floats(12, 2)] * 2), np.isin(np.arange(12), seen)[:, None]
    np.testing.assert_allclose(Eager()(run_program(program), x)[0], np.where(is_seen, x**2, 3 * x))
    found = Eager()(pullback(program, (True,), (True,)), x, grad)[0]
    np.testing.assert_allclose(found, grad * np.where(is_seen, 2 * x, 3), 1e-6)
