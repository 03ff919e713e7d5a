"""Everything that the CUDA runtime does around a launch, on CPU tensors with a stand-in for the card."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from corpus.kernels import CASES
from corpus.small import apply
from gpu.support import SM90, traced
from jax import lax
from jax.experimental import pallas as pl

import torch_pallas as tp
from torch_pallas.backends import gpu
from torch_pallas.backends.dtypes import TO_JAX, TO_TORCH
from torch_pallas.backends.gpu.plugin import Exchange
from torch_pallas.backends.gpu.simulation import run_kernel
from torch_pallas.backends.host.running import runner
from torch_pallas.comparison import mismatch

QUICK = [case for case in CASES if "gpu" in case.families and "too_big" not in case.name][1::2]


def as_array(tensor):
    return tensor.reshape(-1).view(torch.uint8).numpy().view(TO_JAX[tensor.dtype]).reshape(tensor.shape)


class StandIn:
    device, target = torch.device("cpu"), SM90

    def __init__(self):
        self.pointers, self.left_to_jax = [], []

    def launcher(self, kernel):
        def launch(tensors):
            for tensor, argument in zip(tensors, (*kernel.operands, *kernel.results), strict=True):
                assert (tensor.shape, tensor.dtype) == (argument.shape, TO_TORCH[argument.dtype])
                assert tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
            for tensor, start in zip(tensors[len(kernel.operands) :], kernel.starts):
                if start is None:
                    as_array(tensor).reshape(-1).view(np.uint8)[:] = 0xFF
            self.pointers.append([tensor.data_ptr() for tensor in tensors])
            run_kernel(kernel, [as_array(tensor) for tensor in tensors])

        return launch

    def keep(self, constants):
        return list(constants)

    def note_use(self, constants):
        pass

    def reader(self, what, location):
        return int

    def through_jax(self, program, what, location):
        self.left_to_jax.append([eqn.primitive.name for eqn in program.jaxpr.eqns])
        exchange = Exchange(program, jax.devices("cpu")[0])
        return lambda tensors: [tensor.clone() for tensor in exchange.borrow(tensors)]


def run(function, *tensors, donated=()):
    program = traced(function, *(as_array(tensor.contiguous()) for tensor in tensors)).replace(
        donated=donated
    )
    card = StandIn()
    return runner(gpu.repair(program, SM90), card)(tensors), card


def doubled(x):
    return apply(lambda x: x * 2, x)


def bumped_in_place(x):
    def body(x, out):
        out[0] = x[0] + 1

    return pl.pallas_call(body, out_shape=x, input_output_aliases={0: 0})(x)


@pytest.mark.parametrize("case", QUICK, ids=lambda case: case.name)
def test_each_case_needs_only_launches_and_views_and_leaves_its_inputs(case):
    inputs, card = case.inputs(), StandIn()
    found = runner(tp.lower(tp.kernel(case.fn), inputs, target="sm90").module.program, card)(inputs)
    expected = case.reference(*inputs)
    for ours, theirs in zip(found, expected if isinstance(expected, tuple) else [expected], strict=True):
        assert mismatch(ours, theirs, case.tol) is None
    assert all(map(torch.equal, inputs, case.inputs()))
    assert (len(card.pointers), card.left_to_jax) == (1, [])


@pytest.mark.parametrize("name", ["rms_norm", "matmul_with_odd_sizes", "scalar_prefetch_lookup"])
def test_a_derived_backward_needs_no_jax_plugin(name):
    (case,) = (case for case in CASES if case.name == name)
    program = tp.lower(tp.kernel(case.fn), case.inputs(), target="sm90", backward=True).module.program
    card = StandIn()
    runner(program, card)([torch.ones(a.shape, dtype=TO_TORCH[a.dtype]) for a in program.in_avals])
    assert card.pointers and card.left_to_jax == []


def test_views_on_both_sides_cost_no_copy():
    x = torch.randn(2, 4, 8)
    (y,), card = run(lambda x: doubled(x.reshape(8, 8)).reshape(-1)[None], x)
    assert card.pointers == [[x.data_ptr(), y.data_ptr()]]
    assert y.shape == (1, 64) and y._base is None


@pytest.mark.parametrize("view", [lambda x: x.T, lambda x: x.view(-1)[1:], lambda x: x[0].expand(3, 8)])
def test_an_input_that_a_pointer_cannot_stand_for_is_copied(view):
    x = view(torch.randn(8, 8))
    assert torch.equal(run(doubled, x)[0][0], x * 2)


def test_every_result_has_memory_of_its_own():
    def function(x):
        y = doubled(x)
        return x, y, y, y.T, y[1:], x.reshape(-1), np.arange(3, dtype=np.int32), 1.5

    x = torch.randn(4, 4)
    results, _ = run(function, x)
    assert len({tensor.untyped_storage().data_ptr() for tensor in (x, *results)}) == 9
    assert all(tensor.is_contiguous() and not tensor.storage_offset() for tensor in results)
    assert torch.equal(results[3], x.T * 2)


def test_an_alias_takes_over_a_temporary_but_not_an_input_or_a_value_that_is_still_needed():
    x = torch.zeros(2, 4)
    (y,), card = run(lambda x: bumped_in_place(bumped_in_place(x)), x)
    assert not x.any() and y.tolist() == [[2] * 4, [0] * 4]
    assert card.pointers == [[y.data_ptr()] * 2] * 2

    def keeps_a_view(x):
        y = bumped_in_place(x)
        row = y[:1]
        return bumped_in_place(y)[:1] + row

    assert run(keeps_a_view, x)[0][0].tolist() == [[3] * 4]


def test_a_donated_input_is_updated_where_it_lies():
    x = torch.zeros(2, 4)
    (y,), card = run(lambda x: bumped_in_place(x.reshape(4, 2)).reshape(2, 4), x, donated=(0,))
    assert y is x and x.sum() == 2
    assert card.pointers == [[x.data_ptr()] * 2]


def test_an_input_that_is_a_view_of_a_donated_one_keeps_its_old_values():
    def shifted(cache, rows):
        def body(_, rows, out):
            out[pl.program_id(0) + 1] = rows[pl.program_id(0)]

        return pl.pallas_call(body, grid=(7,), out_shape=cache, input_output_aliases={0: 0})(cache, rows)

    x = torch.arange(32.0).reshape(8, 4)
    expected = torch.cat([x[:1], x[:7]])
    assert torch.equal(run(shifted, x, x[:7], donated=(0,))[0][0], expected)


def test_a_donated_input_never_backs_another_result():
    x = torch.zeros(2, 4)
    (new, other), _ = run(lambda x: (doubled(x) + 5, bumped_in_place(x)), x, donated=(0,))
    x.copy_(new)
    assert other.sum() == 4


def test_an_output_that_is_added_to_or_partly_written_starts_as_zeros_every_time():
    def function(x):
        def body(x, total, first):
            total[...] += x[...]
            first[0] = x[0]

        return pl.pallas_call(body, grid=(3,), out_shape=[x, x])(x)

    x = torch.ones(2, 4)
    call = runner(gpu.repair(traced(function, x.numpy()), SM90), StandIn())
    for _ in range(2):
        assert [tensor[:, 0].tolist() for tensor in call([x])] == [[3, 3], [1, 0]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torch_does_the_simple_operations_around_a_kernel_as_jax_would(dtype):
    def around(x):
        padded = lax.pad(x, x[0, 0], [(1, 2, 1), (0, 3, 0)])
        left, right = jnp.split(jnp.concatenate([x, -x], axis=1), [3], axis=1)
        masked = jnp.where((jnp.arange(6) > 1) & ~(x > 1), jnp.exp(x), 0)
        scaled = jnp.maximum(x / x.max(0), jax.nn.sigmoid(x) ** 2)
        return (
            padded,
            left.T,
            lax.slice_in_dim(right, 0, 4, 2),
            masked,
            x - x.sum(1, keepdims=True),
            scaled.astype(np.float32),
            x.view(f"int{8 * x.itemsize}"),
        )

    # Quarters add up exactly, so the order of a sum cannot show.
    x = (torch.randint(-8, 9, (4, 6)) / 4).to(dtype)
    found, card = run(lambda x: around(doubled(x)), x)
    assert card.left_to_jax == []
    for ours, theirs in zip(found, around(jnp.asarray(as_array(x * 2))), strict=True):
        assert as_array(ours).dtype == theirs.dtype
        np.testing.assert_allclose(
            *(np.float64(a) for a in (as_array(ours), theirs)), 4 * torch.finfo(dtype).eps
        )


def test_autocast_does_not_reach_the_operations_around_a_kernel():
    x = torch.randn(2, 4).bfloat16()
    with torch.autocast("cpu", torch.float16):
        (y,), _ = run(lambda x: doubled(jnp.concatenate([x, x])), x)
    assert torch.equal(y, torch.cat([x, x]) * 2)


def test_a_slice_that_data_places_is_clamped_and_needs_no_jax():
    def function(x, at):
        part = doubled(lax.dynamic_slice(x, (at[0], at[1]), (70, 80)))
        return lax.dynamic_update_slice(x, part, (at[1], at[0]))

    x, at = torch.randn(80, 90), torch.tensor([3, 50], dtype=torch.int32)
    (y,), card = run(function, x, at)
    assert torch.equal(y, tp.kernel(function)(x, at))
    assert (len(card.pointers), card.left_to_jax) == (1, [])


def test_torch_does_large_gathers_scatters_and_products_as_jax_would():
    def function(x, ids):
        y, rows = doubled(x), ids[:, 0]
        return (
            *(y.at[rows].get(mode=mode) for mode in ("clip", "fill")),
            jnp.take_along_axis(y, ids, 1),
            y[ids, ids],
            *(y.at[rows].add(x, mode=mode) for mode in ("clip", "drop")),
            y.at[5, ids].add(1.0),
            jnp.argsort(ids, 0),
            jnp.einsum("bij,kjb->bki", x.reshape(8, 10, 70), y.reshape(10, 70, 8)),
        )

    x, ids = torch.randint(-9, 9, (80, 70)).float(), torch.randint(-90, 90, (80, 60), dtype=torch.int32)
    found, card = run(function, x, ids)
    assert (len(card.pointers), card.left_to_jax) == (1, [])
    torch.testing.assert_close(found, list(tp.kernel(function)(x, ids)), rtol=0, atol=0, equal_nan=True)


def test_small_operations_that_torch_lacks_become_one_more_kernel():
    def function(table, sizes):
        ends = jnp.cumsum(sizes) // 2
        return doubled(table[ends[jnp.argsort(1 / sizes)]])

    table, sizes = torch.randn(900, 8), torch.tensor([5, 70, 9], dtype=torch.int32)
    (y,), card = run(function, table, sizes)
    assert torch.equal(y, table[[37, 42, 2]] * 2)
    assert (len(card.pointers), card.left_to_jax) == (2, [])


@pytest.mark.parametrize("start", [1.0, -3.0, 20.0])
def test_the_host_runs_branches_and_loops_around_kernels(start):
    def function(x):
        y = lax.while_loop(lambda y: abs(y).max() < 10, doubled, x)
        return y, lax.cond(y[0, 0] > 0, bumped_in_place, lambda y: y, y)

    x = torch.full((2, 4), start)
    found, card = run(function, x)
    assert all(map(torch.equal, found, tp.kernel(function)(x))) and card.left_to_jax == []
    assert len({tensor.data_ptr() for tensor in (x, *found)}) == 3


def test_jax_gets_only_what_torch_lacks():
    x = torch.randn(80, 60)
    kernel, card = tp.kernel(lambda x: (doubled(lax.sort(doubled(x.T))) + 1, lax.is_finite(x))), StandIn()
    y, flags = runner(tp.lower(kernel, (x,), target="sm90").module.program, card)([x])
    assert torch.equal(y, x.T.sort().values * 4 + 1) and flags.all()
    assert (len(card.pointers), card.left_to_jax) == (2, [["sort"], ["is_finite"]])


def test_a_scan_around_a_kernel_is_a_launch_for_each_turn():
    def function(state, rows):
        return lax.scan(lambda s, row: (bumped_in_place(s) + row, doubled(s)), state, rows, reverse=True)

    state, rows = torch.randn(2, 4), torch.randn(3, 2, 4)
    found, card = run(function, state, rows)
    assert (len(card.pointers), card.left_to_jax) == (6, [])
    assert all(map(torch.equal, found, tp.kernel(function)(state, rows)))
