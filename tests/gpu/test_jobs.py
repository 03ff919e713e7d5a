"""The jobs of the GPU races, at sizes that get the schedules of real ones, against the interpreter and the CPU."""

import pytest
import torch
from fuzz.schedules import interpreted
from gpu import ptx
from gpu.support import SM90, traced

import torch_pallas as tp
from benchmarks.gpu_races import kernels, other_kernels
from torch_pallas.backends.gpu import compiler, simulation, tiling

HEADS, ROWS, SQUARE = [(1, 1, 1024, 128)] * 3, [(256, 512), (1, 512)], [(512, 768), (768, 512)]
LOSS, STATE = [(256, 1024), (2048, 1024), 2048], [(2, 512, 256)] * 2
slow = lambda *job: pytest.param(*job, marks=pytest.mark.slow)

# A kernel, the shapes of its floats, its options, and some of what the schedules of its two passes do.
JOBS = [
    (kernels.rms_norm, ROWS, {}, "looped over dimension 0"),
    (kernels.matmul_for_tpu, SQUARE, {}, "looped over dimension"),
    (kernels.attention_for_tpu, HEADS, {}, "looped over dimension 0"),
    (kernels.linear_cross_entropy, LOSS, {}, "wrote out the result of a product"),
    (kernels.recurrence, STATE, {}, "split a dimension of 256"),
    (other_kernels.rms_norm_in_a_loop, ROWS, {}, "a loop of 32 turns"),
    (other_kernels.matmul_in, SQUARE, {"block": (256, 256, 256), "start": "where"}, "started a total"),
    (other_kernels.matmul_at_once, [(1024, 1024)] * 2, {}, "in a kernel of its own"),
    (other_kernels.attention_in_lanes, HEADS, {}, "equal columns"),
    (other_kernels.recurrence_as_a_scan, [(2, 32, 256)] * 2, {}, "stored each row"),
    slow(kernels.matmul_for_gpu, SQUARE, {}, ""),
    slow(kernels.attention_for_gpu, HEADS, {}, ""),
    slow(other_kernels.swiglu_in, [(512, 1024)] * 2, {"block": (2, 128)}, "one larger block"),
    slow(other_kernels.rms_norm_by_rows, [(2048, 512), (1, 512)], {}, "added up"),
    slow(other_kernels.matmul_in, SQUARE, {"block": (64, 16, 64), "start": "when"}, "one longer reduction"),
    slow(other_kernels.matmul_in_loops, SQUARE, {}, "a loop of 3 turns"),
    slow(other_kernels.attention_in_a_loop, HEADS, {}, "a loop of 2 turns"),
    slow(other_kernels.cross_entropy_in_a_loop, LOSS, {}, "a loop of 2 turns"),
    slow(other_kernels.recurrence_on_the_grid, [(2, 64, 256)] * 2, {}, "split a dimension of 256"),
]


@pytest.fixture(autouse=True)
def small_arrays_count(monkeypatch):
    monkeypatch.setattr(tiling, "_LEAST_SHARED", 0)


def arguments(shapes, dtype=torch.float32):
    """A number stands for a label below it in each row of the first array."""
    return [
        torch.randint(shape, (shapes[0][0], 1), dtype=torch.int32)
        if isinstance(shape, int)
        else (torch.randn(shape) / 4).to(dtype).requires_grad_()
        for shape in shapes
    ]


def with_gradients(kernel, args, options):
    out = kernel(*args, **options)
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out.dtype)
    return [out, *torch.autograd.grad(out, [x for x in args if x.requires_grad], grad)]


def assert_near(found, expected, tolerance):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.float() - theirs.float()).abs().max() <= tolerance * theirs.float().abs().max()


name_of = lambda value: getattr(value, "__name__", "")


@pytest.mark.parametrize(("kernel", "shapes", "options", "done"), JOBS, ids=name_of)
def test_results_and_gradients_in_simulation(kernel, shapes, options, done):
    args, function = arguments(shapes), kernel.__wrapped__
    with tp.simulate("sm90"):
        found = with_gradients(kernel, args, options)
    arrays = [x.detach().numpy() for x in args]
    (expected,) = interpreted(traced(lambda *xs: function(*xs, **options), *arrays), arrays)
    assert_near(found[:1], [torch.tensor(expected)], 2e-5)
    assert_near(found, with_gradients(kernel, args, options), 2e-5)
    both = (tp.lower(kernel, tuple(args), options, target="sm90", backward=back) for back in (False, True))
    assert any(done in rewrite.what for lowered in both for rewrite in lowered.rewrites)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "shapes"),
    [
        (kernels.attention_for_tpu, [(1, 1, 512, 128)] * 3),
        (kernels.attention_for_gpu, [(1, 1, 640, 128)] * 3),
        (other_kernels.attention_in_lanes, [(1, 1, 512, 128)] * 3),
        (kernels.rms_norm, ROWS),
    ],
    ids=name_of,
)
def test_results_and_gradients_as_ptx(kernel, shapes, monkeypatch):
    pytest.importorskip("triton")
    args = arguments(shapes, torch.bfloat16)
    expected = with_gradients(kernel, args, {})
    launch = lambda kernel, arrays, _: ptx.run(compiler.report_on(kernel, SM90), kernel.programs, arrays)
    monkeypatch.setattr(simulation, "run_kernel", launch)
    with tp.simulate("sm90"):
        assert_near(with_gradients(kernel, args, {}), expected, 2e-2)
