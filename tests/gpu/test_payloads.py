"""The public API on GPU targets: payloads, the real compiler, simulation with gradients, and refusals."""

import inspect
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
import torch
from corpus.features import cores
from corpus.kernels import CASES
from corpus.processes import run_python
from corpus.shipped import SHIPPED
from corpus.small import apply
from corpus.training import TRAINING
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.interpreters import mlir

import torch_pallas as tp
from torch_pallas.backends.gpu import compiler
from torch_pallas.backends.host.launches import kernels_in
from torch_pallas.comparison import mismatch
from torch_pallas.errors import KernelWarning

GPU_CASES = [case for case in (*CASES, *SHIPPED) if "gpu" in case.families]
OTHER_CASES = [case for case in (*CASES, *TRAINING, *SHIPPED) if case not in GPU_CASES]
BY_NAME = {case.name: case for case in GPU_CASES}
TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "bool": "i8", "int32": "i32", "int64": "i64"}


def each(cases, slow=()):
    return [
        pytest.param(c, id=c.name, marks=[pytest.mark.slow] * (slow is True or c.name in slow)) for c in cases
    ]


def results_and_gradients(function, case):
    inputs = case.inputs()
    leaves = [tensor.requires_grad_() for tensor in inputs if case.grad and tensor.is_floating_point()]
    results = jax.tree.leaves(function(*inputs))
    generator = torch.Generator().manual_seed(1)
    weights = [
        torch.randn(result.shape, generator=generator).to(result.dtype) for result in results if leaves
    ]
    grads = torch.autograd.grad(results, leaves, weights) if leaves else []
    return [tensor.detach() for tensor in (*results, *grads, *inputs)]


@pytest.mark.parametrize(
    "case", each(GPU_CASES, slow=["unblocked_elementwise_too_big"]) + each(OTHER_CASES, slow=True)
)
def test_simulated_results_and_gradients_match_the_reference(case):
    with tp.simulate("sm90"):
        found = results_and_gradients(tp.kernel(case.fn), case)
    expected = results_and_gradients(case.reference, case)
    assert [mismatch(*pair, case.tol) for pair in zip(found, expected, strict=True)] == [None] * len(found)


def check_compiles(case, target):
    pytest.importorskip("triton")
    for backward in {False, case.grad}:
        lowered = tp.lower(tp.kernel(case.fn), case.inputs(), target=target, backward=backward)
        report = lowered.compile()
        assert {payload.kind for payload in lowered.payloads} == {"triton"}
        assert lowered.stablehlo.count("__gpu$xla.gpu.triton") >= len(report.kernels) == len(lowered.payloads)
        assert report.on_chip_bytes <= lowered.target.shared_bytes
        for kernel, compiled in zip(kernels_in(lowered.module.program), report.kernels):
            assert compiled.binary.startswith(b"\x7fELF")
            assert {"sm80": "sm_80", "sm90": "sm_90", "sm100": "sm_100"}.get(
                target, target
            ) in compiled.assembly
            types = [f"*{TYPES[argument.dtype.name]}" for argument in (*kernel.operands, *kernel.results)]
            assert compiler.compiled(kernel, lowered.target)["signature"] == types


@pytest.mark.parametrize("case", each(GPU_CASES, slow=["loop_over_rows"]))
def test_forward_and_backward_compile_for_sm90(case):
    check_compiles(case, "sm90")


@pytest.mark.parametrize("target", ["sm80", "sm100", "gfx942"])
@pytest.mark.parametrize("case", each(GPU_CASES, slow=set(BY_NAME) - {"rms_norm", "matmul_with_odd_sizes"}))
def test_they_compile_for_the_other_targets(case, target):
    check_compiles(case, target)


def test_triton_itself_reads_the_text_of_a_payload(tmp_path):
    triton = pytest.importorskip("triton")
    case = BY_NAME["matmul_with_odd_sizes"]
    (payload,) = tp.lower(tp.kernel(case.fn), case.inputs(), target="sm80").payloads
    (tmp_path / "kernel.ttir").write_text(payload.text)
    target = triton.backends.compiler.GPUTarget("cuda", 80, 32)
    assert "mma.sync" in triton.compile(str(tmp_path / "kernel.ttir"), target=target).asm["ptx"]


def test_a_kernel_inside_a_branch_reaches_xla_as_ir_that_xla_can_read():
    dialect = pytest.importorskip("jaxlib.triton.dialect")

    def function(x):
        product = lambda x: apply(lambda x: jnp.cumsum(x @ x, 1)[::-1].at[jnp.argmax(x, 1)].add(x), x)
        return lax.cond(x[0, 0] > 0, product, jnp.sin, x)

    lowered = tp.lower(tp.kernel(function), (torch.ones(20, 20),), target="sm90")
    assert "__gpu$xla.gpu.triton" in lowered.stablehlo
    with mlir.make_ir_context() as context:
        dialect.register_dialect(context)
        context.load_all_available_dialects()
        assert mlir.ir.Module.parse(lowered.payloads[0].text).operation.verify()


def test_repairs_are_listed_with_their_lines():
    case = BY_NAME["matmul_with_odd_sizes"]
    (rewrite,) = tp.lower(tp.kernel(case.fn), case.inputs(), target="sm90").rewrites
    assert "powers of two" in rewrite.what and "f32[48, 40]" in rewrite.why
    assert rewrite.location.source == "out[...] = a[...] @ b[...]"
    plain = tp.kernel(lambda x: apply(jax.nn.softmax, x))
    assert tp.lower(plain, (torch.ones(8, 128),), target="sm90").rewrites == []


def test_only_a_default_precision_product_uses_tf32():
    def text(**options):
        kernel = tp.kernel(lambda x: apply(lambda x: jnp.dot(x, x, **options), x))
        return tp.lower(kernel, (torch.ones(32, 32),), target="sm90").payloads[0].text

    assert "inputPrecision = tf32" in text() and "inputPrecision = ieee" in text(precision="highest")


def pipelined(x):
    def inner(x, out):
        out[...] = x[...] * 2 + pl.program_id(0)

    def body(x, out):
        block = pl.BlockSpec((8, 128), lambda step: (step, 0))
        pltpu.emit_pipeline(inner, grid=(3,), in_specs=[block], out_specs=[block])(x, out)

    anywhere = pl.BlockSpec(memory_space=pl.ANY)
    return pl.pallas_call(body, in_specs=[anywhere], out_specs=anywhere, out_shape=x)(x)


def dropout_seeded_once(x):
    def body(x, out):
        pl.when(pl.program_id(0) == 0)(lambda: pltpu.prng_seed(7))
        pl.debug_check(x[0, 0] < 100, "too large")
        out[...] = jnp.where(pltpu.prng_random_bits(x.shape) > 0, x[...], 0)

    block = pl.BlockSpec((8, 128), lambda step: (step, 0))
    return pl.pallas_call(body, grid=(3,), in_specs=[block], out_specs=block, out_shape=x)(x)


def with_a_branch_for_tpus(x):
    return lax.platform_dependent(x, tpu=bessel, default=lambda x: apply(jnp.negative, x))


@pytest.mark.parametrize("function", [pipelined, dropout_seeded_once, with_a_branch_for_tpus])
def test_what_is_written_for_a_tpu_gives_what_it_gives_on_the_cpu(function):
    kernel, x = tp.kernel(function), torch.randn(24, 128)
    with tp.simulate("sm90"):
        found = kernel(x)
    assert torch.equal(found, kernel(x))


@pytest.mark.skipif(not hasattr(pl, "kernel"), reason="needs pl.kernel")
def test_a_mesh_of_tpu_cores_becomes_a_grid_or_else_is_refused_or_run_as_plain_jax():
    def halves(x, out):
        rows = pl.ds(4 * lax.axis_index("core"), 4)
        pltpu.sync_copy(x.at[rows], out.at[rows])

    def on_cores(x):
        return pl.kernel(halves, jax.ShapeDtypeStruct(x.shape, x.dtype), mesh=cores(2))(x)

    function, x = jax.custom_jvp(on_cores), torch.randn(8, 128)
    function.defjvp(lambda primals, tangents: (*primals, *tangents))
    lowered = tp.lower(tp.kernel(on_cores), (x,), target="sm90")
    assert len(lowered.compile().kernels) == 1 and "mesh of cores" in lowered.rewrites[0].what
    with tp.simulate("sm90"):
        assert torch.equal(tp.kernel(on_cores)(x), x)
        with pytest.raises(tp.KernelError, match="over a TPU's cores"):
            tp.kernel(function)(x)
        with pytest.warns(KernelWarning, match="plain JAX"):
            assert torch.equal(tp.kernel(function, fallback=True)(x), x)


def bessel(x):
    return apply(lambda x: lax.bessel_i0e(x), x)


def test_an_operation_that_triton_lacks_is_refused_with_its_line_or_run_as_plain_jax():
    x = torch.rand(8)
    with pytest.raises(tp.KernelError, match="cannot run on sm90: .*bessel_i0e") as caught:
        tp.lower(tp.kernel(bessel), (x,), target="sm90")
    assert "lax.bessel_i0e" in caught.value.location.source
    forgiving = tp.kernel(bessel, fallback=True)
    with pytest.warns(KernelWarning, match="plain JAX"):
        lowered = tp.lower(forgiving, (x,), target="sm90")
        with tp.simulate("sm90"):
            torch.testing.assert_close(forgiving(x), torch.special.i0e(x))
    assert lowered.payloads == [] and "plain JAX" in lowered.rewrites[0].what


@pytest.mark.filterwarnings("ignore::torch_pallas.errors.KernelWarning")
def test_a_mosaic_gpu_kernel_keeps_its_own_payload():
    plgpu = pytest.importorskip("jax.experimental.pallas.mosaic_gpu")
    keyword = "out_type" if "out_type" in inspect.signature(plgpu.kernel).parameters else "out_shape"

    def body(x, out):
        window = pl.ds(lax.axis_index("blocks") * 128, 128)
        out[window] = x[window] + 1

    @tp.kernel
    def add_one(x):
        shape = {keyword: jax.ShapeDtypeStruct(x.shape, x.dtype)}
        return plgpu.kernel(body, grid=(2,), grid_names=("blocks",), **shape)(x)

    x = torch.randn(256)
    lowered = tp.lower(add_one, (x,), target="sm90")
    assert {payload.kind for payload in lowered.payloads} == {"mosaic_gpu"}
    assert "addf" in lowered.payloads[-1].text
    with pytest.raises(tp.KernelError, match="CUDA plugin"):
        lowered.compile()
    with tp.simulate("sm90"), pytest.raises(tp.UnsupportedError, match="no simulator"):
        add_one(x)
    assert torch.equal(add_one(x), x + 1)


@pytest.mark.skipif(
    torch.cuda.is_available() or not shutil.which("gcc"), reason="needs gcc and no real driver"
)
def test_a_launch_reaches_the_driver_with_its_grid_pointers_and_stream(tmp_path):
    pytest.importorskip("triton")
    names = ["float16_operands", "matmul_with_odd_sizes", "rms_norm", "scalar_prefetch_lookup"]
    printed = run_python(
        Path(__file__).with_name("fake_driver.py"), tmp_path, *names, TRITON_CACHE_DIR=tmp_path / "cache"
    )
    assert printed.splitlines() == [f"sm89 {name}" for name in names]
