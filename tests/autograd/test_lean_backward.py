"""The backward that recomputes: its values, and what it saves, repeats, fetches and leaves parallel."""

import contextlib

import jax
import jax.numpy as jnp
import pytest
import torch
from corpus import online_softmax as ways
from corpus import training
from corpus.case import like
from corpus.online_softmax import in_loops, on_grid
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from judges import judged

import torch_pallas as tp
from torch_pallas._private import jaxprs
from torch_pallas.comparison import mismatch

pytestmark = pytest.mark.filterwarnings("error::torch_pallas.KernelWarning")

WAYS = {
    "plain": on_grid(),
    "base two": on_grid(ways.base_two),
    "two levels": on_grid(ways.two_levels),
    "in all lanes": on_grid(ways.in_all_lanes, lanes=128),
    "sum in the output": on_grid(in_output=True),
    "a guard for empty rows": on_grid(finish=lambda peak, mass, total: total / jnp.where(mass == 0, 1, mass)),
    "loop with an epsilon": in_loops(finish=lambda peak, mass, total: total / (mass + 1e-9)),
    "loop": in_loops(),
    "two loops": in_loops(loops=2),
    "loop over refs": in_loops(in_refs=True),
}


def normal(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(shape, generator=generator) * 0.3).requires_grad_() for shape in shapes]


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


def assert_same_gradients(function, reference, args):
    leaves = [arg for arg in args if arg.requires_grad]
    ours, theirs = function(*args), reference(*args)
    weights = torch.randn(theirs.shape, generator=torch.Generator().manual_seed(1))
    found, expected = (torch.autograd.grad(result, leaves, weights) for result in (ours, theirs))
    assert [mismatch(*pair, 1e-4) for pair in zip(found, expected)] == [None] * len(leaves)


def backward(function, *args, target="v5e", optimize=True):
    return tp.lower(tp.kernel(function, optimize=optimize), args, target=target, backward=True)


def products(lowered):
    calls = [call for call in lowered.program.calls if call.name.endswith("backward")]
    return sum(eqn.primitive.name == "dot_general" for call in calls for eqn in jaxprs.equations(call.jaxpr))


def semantics(lowered):
    return [call.compiler_params.dimension_semantics for call in lowered.program.calls]


def quick(values, *chosen):
    """The others run only with --slow."""
    return [value if value in chosen else pytest.param(value, marks=pytest.mark.slow) for value in values]


@pytest.mark.parametrize("way", quick(WAYS, "loop"))
def test_an_online_softmax_gets_the_five_products_of_flash_attention(way):
    args = normal(*[(2, 384, 32)] * 3)
    assert_same_gradients(tp.kernel(WAYS[way]), ways.reference, args)
    lowered = backward(WAYS[way], *[meta(2, 4096, 128, dtype=torch.float32)] * 3)
    assert products(lowered) == (10 if way == "two loops" else 5)
    assert lowered.estimate().temp_bytes <= 3 * 2 * 4096 * 128 * 4
    judged(lowered)


@pytest.mark.parametrize("target", quick(["v5e", "v4"], "v5e"))
@pytest.mark.parametrize("parallel", quick([False, True], False))
def test_causal_attention_with_shared_keys_on_a_simulated_tpu(parallel, target):
    kernel = tp.kernel(on_grid(causal=True, parallel=parallel), optimize=True)
    args = normal((4, 384, 128), (2, 384, 128), (2, 384, 128))
    with tp.simulate(target):
        assert_same_gradients(kernel, lambda *args: ways.reference(*args, causal=True), args)


def _stale(scores, v, peak, mass, total):
    higher, mass, _ = ways.plain(scores, v, peak, mass, total)
    return higher, mass, total + jnp.exp(scores - higher) @ v


def _wrong_rate(scores, v, peak, mass, total):
    higher, _, total = ways.plain(scores, v, peak, mass, total)
    return higher, jnp.exp2(peak - higher) * mass + jnp.exp(scores - higher).sum(1, keepdims=True), total


def _across_rows(scores, v, peak, mass, total):
    higher, _, total = ways.plain(scores, v, peak, mass, total)
    return higher, jnp.exp(peak - higher) * mass + jnp.exp(scores - higher).T.sum(1, keepdims=True), total


@pytest.mark.parametrize("build", quick([on_grid, in_loops], on_grid))
@pytest.mark.parametrize(
    "changes",
    [
        {"update": _stale},
        pytest.param({"update": _wrong_rate}, marks=pytest.mark.slow),
        pytest.param({"update": _across_rows}, marks=pytest.mark.slow),
        {"finish": lambda peak, mass, total: total / (mass + 1)},
        pytest.param({"finish": lambda peak, mass, total: total / mass + peak}, marks=pytest.mark.slow),
    ],
    ids=["a sum that never fades", "another rate", "across rows", "an offset", "the maximum is shown"],
)
def test_a_result_that_depends_on_the_maximum_has_its_gradient(build, changes):
    tp.check_backward(tp.kernel(build(**changes)), normal(*[(1, 384, 16)] * 3))


@pytest.mark.parametrize("target", quick([None, "v5e", "sm90"], None))
def test_two_blocks_that_tie_share_the_gradient_of_a_maximum_that_is_shown(target):
    q, k, v = normal(*[(1, 384, 16)] * 3)
    k.data[:, 256:] = k.data[:, :128]
    shown = lambda q, k, v: ways.reference(q, k, v) + (q @ k.mT).amax(2, keepdim=True)
    attention = on_grid(
        ways.in_all_lanes, lambda peak, mass, total: total / mass[:, :1] + peak[:, :1], lanes=128
    )
    with tp.simulate(target) if target else contextlib.nullcontext():
        assert_same_gradients(tp.kernel(attention, optimize=True), shown, (q, k, v))
    assert products(backward(attention, q, k, v)) == 5


@pytest.mark.slow
def test_a_softmax_that_divides_at_every_step_is_made_again_one_head_at_a_time():
    attention = on_grid(ways.always_divided, lambda peak, mass, total: total, block=32)
    assert_same_gradients(tp.kernel(attention), ways.reference, normal(*[(2, 384, 16)] * 3))
    large = on_grid(ways.always_divided, lambda peak, mass, total: total, block=256)
    x = meta(8, 8192, 128)
    # With the result's gradient, three times the operands.
    assert backward(large, x, x, x).estimate().temp_bytes + x.nbytes <= 3 * 3 * x.nbytes


@pytest.mark.slow
def test_a_fused_loss_keeps_no_logits():
    labels = torch.randint(384, (256, 1), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    loss = lambda x, w, y: torch.nn.functional.cross_entropy(x @ w, y[:, 0].long(), reduction="none")[:, None]
    assert_same_gradients(tp.kernel(ways.linear_cross_entropy), loss, [*normal((256, 32), (32, 384)), labels])
    large = meta(8192, 2048), meta(2048, 32768), meta(8192, 1, dtype=torch.int32)
    lowered = backward(ways.linear_cross_entropy, *large)
    assert lowered.estimate().temp_bytes < 8192 * 2048
    judged(lowered)


@pytest.mark.slow
def test_a_tpu_gets_the_lean_form_unasked_only_where_the_other_would_not_fit():
    def temporary(words):
        args = meta(8192, 2048), meta(2048, words), meta(8192, 1, dtype=torch.int32)
        return backward(ways.linear_cross_entropy, *args, optimize=False).estimate().temp_bytes

    assert temporary(2**18) < 2**24 < temporary(2**15)


@pytest.mark.slow
def test_dropout_is_drawn_again_and_not_saved():
    attention = on_grid(ways.with_dropout)
    tp.check_backward(tp.kernel(attention), normal(*[(2, 256, 16)] * 3))
    lowered = backward(attention, *[meta(2, 4096, 128)] * 3)
    assert lowered.estimate().temp_bytes <= 3 * 2 * 4096 * 128 * 2
    judged(lowered)


@pytest.mark.parametrize("seeded", ["in each iteration", "in each step", "once"])
def test_a_gradient_has_the_mask_that_the_forward_drew(seeded):
    def dropout(x):
        def body(x, out):
            def rows(n, _):
                if seeded == "in each iteration":
                    pltpu.prng_seed(pl.program_id(0), n)
                kept = pltpu.prng_random_bits((8, 128)).astype(jnp.int32) & 1 == 0
                out[pl.ds(n * 8, 8), :] = jnp.where(kept, x[pl.ds(n * 8, 8), :], 0)

            if seeded == "in each iteration":
                lax.fori_loop(0, 2, rows, None)
            else:
                pl.when(pl.program_id(0) == 0 if seeded == "once" else True)(
                    lambda: pltpu.prng_seed(pl.program_id(0))
                )
                rows(0, None), rows(1, None)

        block = pl.BlockSpec((16, 128), lambda i: (i, 0))
        return pl.pallas_call(body, like(x), grid=(3,), in_specs=[block], out_specs=block)(x)

    x = torch.ones(48, 128, requires_grad=True)
    result = tp.kernel(dropout)(x)
    result.sum().backward()
    assert torch.equal(x.grad, result) and 0.4 < result.mean() < 0.6
    judged(backward(dropout, x, optimize=False))


@pytest.mark.slow
def test_heads_that_share_keys_leave_groups_and_key_blocks_parallel():
    lowered = backward(on_grid(causal=True, parallel=True), meta(8, 2048, 128), *[meta(2, 2048, 128)] * 2)
    assert lowered.program.calls[-1].grid == (2, 16, 4, 16)
    assert [kinds.count("parallel") for kinds in semantics(lowered)] == [3, 3, 3, 2]
    assert not any("in order" in rewrite.what for rewrite in lowered.rewrites)
    judged(lowered)


@pytest.mark.slow
def test_a_skipped_step_fetches_nothing():
    def fetched(causal):
        estimate = backward(on_grid(causal=causal, parallel=True), *[meta(1, 8192, 128)] * 3).estimate()
        return [part.hbm_bytes for part in estimate.kernels if part.is_kernel][-2:]

    assert all(some < 0.56 * every for some, every in zip(fetched(True), fetched(False)))


def grouped_matmul(groups, x, w):
    def body(groups, x, w, out):
        training.clear_at_first(2, out)
        out[...] += x[...] @ w[...]

    left = pl.BlockSpec((128, 128), lambda i, j, k, groups: (i, k))
    right = pl.BlockSpec((None, 128, 128), lambda i, j, k, groups: (groups[i], k, j))
    made = pl.BlockSpec((128, 128), lambda i, j, k, groups: (i, j))
    grid = (len(x) // 128, w.shape[2] // 128, w.shape[1] // 128)
    return pl.pallas_call(
        body,
        jax.ShapeDtypeStruct((len(x), w.shape[2]), x.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(1, grid, [left, right], made),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
    )(groups, x, w)


@pytest.mark.slow
def test_a_grouped_matmul_is_serial_only_along_its_table():
    groups = torch.tensor([2, 0, 0, 2], dtype=torch.int32)
    args = [groups, *normal((512, 256), (3, 256, 256))]
    reference = lambda groups, x, w: (x.view(4, 128, 256) @ w[groups.long()]).view(512, 256)
    assert_same_gradients(tp.kernel(grouped_matmul), reference, args)
    with tp.simulate("v4"):
        assert_same_gradients(tp.kernel(grouped_matmul, optimize=True), reference, args)
    lowered = backward(grouped_matmul, meta(32, dtype=torch.int32), meta(4096, 1024), meta(8, 1024, 1024))
    assert semantics(lowered) == [("parallel", "parallel", "arbitrary")] * 2
    judged(lowered)


def _by_rows(function):
    def kernel(x):
        def body(x, out):
            out[...] = function(x[...])

        return pl.pallas_call(body, like(x))(x)

    return kernel


def _sums_of_each_half(x):
    """Each iteration has a maximum of its own, so the two sums are not in one scale."""

    def step(n, sums):
        part = jnp.where(lax.broadcasted_iota(jnp.int32, x.shape, 1) % 2 == n, x, -9.0)
        weights = jnp.exp(part - part.max(1, keepdims=True))
        return sums[0] + weights, sums[1] + weights.sum(1, keepdims=True)

    return jnp.divide(*lax.fori_loop(0, 2, step, (jnp.zeros_like(x), jnp.zeros_like(x[:, :1]))))


@pytest.mark.parametrize(
    ("function", "cancels"),
    [
        (lambda x: (w := jnp.exp(x - x.max(1, keepdims=True))) / w.sum(1, keepdims=True), True),
        (lambda x: (w := jnp.exp(x - x.max(1, keepdims=True))) / w.sum(0, keepdims=True), False),
        (lambda x: jnp.exp(x - x.max(1, keepdims=True)), False),
        (_sums_of_each_half, False),
    ],
)
def test_no_gradient_passes_through_a_maximum_that_cancels(function, cancels):
    args = normal((8, 128))
    tp.check_backward(tp.kernel(_by_rows(function)), args)
    body = backward(_by_rows(function), *args).program.calls[-1].jaxpr
    assert ("eq" not in jaxprs.primitives_in(body)) == cancels


def _assert_gradients_on_a_tpu(function, reference, *args):
    with tp.simulate("v5e"):
        assert_same_gradients(tp.kernel(function), reference, [arg.requires_grad_() for arg in args])


def test_a_gradient_whose_blocks_two_inner_axes_move():
    def function(x, w):
        def body(x, w, out):
            out[...] = jnp.tanh(x[...] * w[...])

        rows, tile = (
            pl.BlockSpec((8, 128), lambda n, i, j: (n, 0)),
            pl.BlockSpec((8, 128), lambda n, i, j: (i, j)),
        )
        out = pl.BlockSpec((None, 8, 128), lambda n, i, j: (n, i, j))
        return pl.pallas_call(
            body, like(w, 3, *w.shape), grid=(3, 2, 3), in_specs=[rows, tile], out_specs=out
        )(x, w)

    reference = lambda x, w: (x.view(3, 8, 128).repeat(1, 2, 3) * w).tanh()
    _assert_gradients_on_a_tpu(function, reference, torch.randn(24, 128), torch.randn(16, 384))


def test_an_input_that_two_branches_read_is_fetched_for_both():
    def function(x):
        def body(x, out):
            out[...] = jnp.zeros_like(out)
            pl.when(pl.program_id(0) == 1)(lambda: out.set(jnp.tanh(x[...])))
            pl.when(pl.program_id(0) == 3)(lambda: out.set(jnp.sin(x[...])))

        rows = pl.BlockSpec((8, 128), lambda i: (i, 0))
        return pl.pallas_call(body, like(x), grid=(5,), in_specs=[rows], out_specs=rows)(x)

    step = torch.arange(40)[:, None] // 8
    _assert_gradients_on_a_tpu(
        function, lambda x: x.tanh() * (step == 1) + x.sin() * (step == 3), torch.randn(40, 128)
    )


def test_a_maximum_that_is_detached_between_steps_passes_a_gradient_to_the_last_block_alone():
    def function(x):
        def body(x, out, peak, mass):
            @pl.when(pl.program_id(0) == 0)
            def _():
                peak[...], mass[...] = jnp.full_like(peak, -1e9), jnp.zeros_like(mass)

            old = lax.stop_gradient(peak[...])
            top = jnp.maximum(old, x[...].max(1, keepdims=True))
            still = lax.stop_gradient(top)
            mass[...] = mass[...] * jnp.exp(old - still) + jnp.exp(x[...] - still).sum(1, keepdims=True)
            peak[...] = top
            pl.when(pl.program_id(0) == 2)(lambda: out.set(peak[...] + jnp.log(mass[...])))

        specs = {
            "in_specs": [pl.BlockSpec((8, 128), lambda k: (0, k))],
            "scratch_shapes": [pltpu.VMEM((8, 1), jnp.float32)] * 2,
        }
        return pl.pallas_call(body, like(x, 8, 1), grid=(3,), **specs)(x)

    def reference(x):
        top = torch.maximum(x[:, :256].amax(1, True).detach(), x[:, 256:].amax(1, True))
        return top + (x - top.detach()).exp().sum(1, True).log()

    _assert_gradients_on_a_tpu(function, reference, torch.randn(8, 384))
