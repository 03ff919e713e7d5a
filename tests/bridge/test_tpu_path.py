"""What a torch_xla graph holds when its device is a TPU, as far as that can be seen with none."""

import importlib.util
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
import torch
from bridge.hardware import kernels_behind, pretend_to_be_on
from corpus.kernels import CASES
from corpus.processes import run_python
from corpus.small import apply
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from judges import HAS_LIBTPU, judged

import torch_pallas as tp


@pytest.fixture
def on_chip(xla, monkeypatch):
    yield lambda kind: pretend_to_be_on(kind, monkeypatch.setattr)
    # The CPU device could not run what is left of these graphs at a later test's sync.
    xla._XLAC._clear_pending_irs(str(xla.device()))


@pytest.mark.parametrize("name", ["vector_with_t128_blocks", "rms_norm"])
def test_the_runtime_puts_the_payload_of_tp_lower_in_the_graph(name, on_chip):
    on_chip("TPU v5 lite")
    (case,) = (case for case in CASES if case.name == name)
    kernel, inputs = tp.kernel(case.fn), case.inputs()
    found = kernels_behind(*jax.tree.leaves(kernel(*(tensor.to("xla") for tensor in inputs))))
    assert [payload.text for payload in found] == [tp.lower(kernel, inputs, target="v5e").payloads[0].text]


@pytest.mark.parametrize(("kind", "target"), [("TPU v4", "v4"), ("TPU v5", "v5p"), ("TPU v6 lite", "v6e")])
def test_a_kernel_and_its_backward_are_in_the_graph(kind, target, on_chip):
    on_chip(kind)
    x, kernel = torch.ones(8, 128).to("xla").requires_grad_(), tp.kernel(lambda x: apply(jnp.sin, x))
    y = kernel(x)
    found = {payload.text for payload in kernels_behind(y, *torch.autograd.grad(y.sum(), x))}
    lowerings = [tp.lower(kernel, (x,), target=target, backward=backward) for backward in (False, True)]
    assert len(found) == 2 and found == {payload.text for each in lowerings for payload in each.payloads}


def test_torch_xlas_own_kernels_still_lower_for_the_chip(xla, on_chip):
    from torch_xla.core.xla_builder import call_jax
    from torch_xla.experimental import custom_kernel

    graph, q = xla._XLAC._get_xla_tensors_hlo, torch.ones(1, 2, 128, 128).to("xla")
    assert call_jax(jnp.exp, (q,)).cpu()[0, 0, 0, 0] == pytest.approx(2.71828, 1e-4)
    on_chip("TPU v6 lite")
    kinds = []

    def sine(x):
        kinds.append(jax.devices()[0].device_kind)
        return apply(jnp.sin, x)

    made = custom_kernel.make_kernel_from_pallas(sine, lambda x: [(x.shape, x.dtype)])
    for result in (custom_kernel.flash_attention(q, q, q), made(q), call_jax(sine, (q[0],))):
        assert "tpu_custom_call" in graph([result])
    assert kinds == ["TPU v6 lite"] * 2 and jax.devices()[0].device_kind == "cpu"


def test_a_chip_that_we_do_not_know_stops_only_kernels(xla, on_chip):
    from torch_xla._internal.jax_workarounds import maybe_get_jax

    on_chip("TPU v99")
    with pytest.warns(tp.KernelWarning, match="TPU v99"):
        assert maybe_get_jax() is jax  # as mark_sharding does
    x = torch.ones(8).to("xla")
    with pytest.raises(tp.KernelError, match="TPU v99, is not one"):
        tp.kernel(lambda x: apply(jnp.sin, x))(x)


SPMD = """
    import numpy, torch, torch_pallas as tp, torch_xla, torch_xla.distributed.spmd as xs
    from bridge.hardware import pretend_to_be_on
    from torch_xla.experimental.splash_attention import SplashAttentionConfig, splash_attention
    from workloads.kernels import rms_norm

    torch_xla.runtime.use_spmd()
    mesh = xs.Mesh(numpy.arange(4), (2, 2), ("data", "fsdp"))
    x, weight, q = (torch.ones(shape).to("xla") for shape in ((64, 128), (128,), (4, 2, 128, 128)))
    pretend_to_be_on("the binding raises before it could say this")
    norm = tp.sharded(rms_norm, mesh, in_specs=(("data", None), (None,)), out_specs=("data", None))
    config = SplashAttentionConfig(mesh=str(mesh)).to_json()
    for result in (rms_norm(x, weight), norm(x, weight), splash_attention(q, q, q, config)):
        print("tpu_custom_call" in torch_xla._XLAC._get_xla_tensors_hlo([result]))
    print(tp.backends.xla.target_of(x.device))
"""


def test_spmd_mode_where_torch_xla_names_no_chip(xla):
    printed = run_python(SPMD, CPU_NUM_DEVICES=4, TPU_ACCELERATOR_TYPE="v6e-4")
    assert printed.split() == ["True", "True", "True", "v6e"]


REPLICA = """
    import os, jax.numpy as jnp, torch, torch_pallas as tp, torch_xla
    from bridge.hardware import kernels_behind, pretend_to_be_on
    from corpus.small import apply

    pretend_to_be_on("TPU v3")
    x = torch.ones(8, 128).to("xla:1")
    y = tp.kernel(lambda x: apply(jnp.sin, x), fallback=True)(x)
    print(y.device, len(kernels_behind(y)), torch_xla._XLAC._get_graph_hash([y]).hex())
"""


@pytest.mark.slow
def test_every_process_builds_the_same_graph_for_a_kernel_with_a_fallback(xla):
    """torch_xla's persistent cache goes by this hash. A process on a v3 has two devices."""
    first, second = (run_python(REPLICA, CPU_NUM_DEVICES=2).split() for _ in range(2))
    assert first == second and first[:2] == ["xla:1", "1"]


@pytest.mark.parametrize(
    ("switch", "refused", "taken"),
    [
        ("XLA_USE_BF16", torch.float32, torch.bfloat16),
        ("XLA_DOWNCAST_BF16", torch.float32, torch.bfloat16),
        ("XLA_USE_32BIT_LONG", torch.int64, torch.int32),
    ],
)
def test_a_switch_that_narrows_tensors_is_refused_by_name(switch, refused, taken, xla, monkeypatch):
    kernel = tp.kernel(lambda x: apply(lambda v: v + 1, x))
    # torch_xla reads each switch once, so it must have done that before we set it.
    [
        (torch.ones(1, dtype=dtype).to("xla") + 1).cpu()
        for dtype in (torch.float32, torch.float64, torch.int64)
    ]
    wide, narrow = (torch.ones(8, dtype=dtype).to("xla") for dtype in (refused, taken))
    monkeypatch.setenv(switch, "1")
    with pytest.raises(tp.UnsupportedError, match=f"Unset {switch}"):
        kernel(wide)
    assert kernel(narrow).tolist() == [2] * 8
    monkeypatch.setenv(switch, "0")
    assert kernel(wide).tolist() == [2] * 8


def test_a_pipeline_is_lowered_for_the_target_and_not_for_the_default_device():
    @tp.kernel
    def doubled(x):
        def inner(x, out):
            out[...] = 2 * x[...]

        spec, anywhere = pl.BlockSpec((8, 128), lambda i: (i, 0)), pl.BlockSpec(memory_space=pl.ANY)

        def body(x, out):
            pltpu.emit_pipeline(inner, grid=(4,), in_specs=[spec], out_specs=[spec])(x, out)

        shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pl.pallas_call(body, in_specs=[anywhere], out_specs=anywhere, out_shape=shape)(x)

    x = torch.randn(32, 128)
    lowered = tp.lower(doubled, (x,), target="v6e")
    report = judged(lowered)
    assert "tpu_custom_call" in (report.text if report else lowered.stablehlo)
    torch.testing.assert_close(doubled(x), 2 * x)


def test_a_lowered_step_takes_effect_like_any_other(xla):
    kernel, weight = tp.kernel(lambda x: apply(jnp.exp, x)), torch.zeros(8, 128).to("xla")
    lowered = tp.lower_step(lambda: weight.add_(kernel(weight)).sum(), target="v5e")
    report = judged(lowered)
    assert len(lowered.payloads) == 1
    assert report is None or report.text.count('custom_call_target="tpu_custom_call"') == 1
    assert lowered.result.item() == 1024 and weight[0, 0].item() == 1
    with pytest.raises(tp.KernelError, match="ran its graph before it ended"):
        tp.lower_step(lambda: kernel(weight).sum().item())


def test_a_cut_graph_names_the_line_that_cut_it(xla):
    def step(x):
        return x + 1 if (x > 0).all() else x

    with pytest.raises(tp.KernelError, match=r"if \(x > 0\).all"):
        tp.lower_step(step, torch.ones(8, device="xla"))


def test_solves_need_no_lapack_on_torch_xlas_cpu(xla):
    def solve(a):
        return jax.scipy.linalg.solve_triangular(
            jnp.linalg.cholesky(a), jnp.linalg.solve(a, a + 1), lower=True
        )

    a = torch.randn(8, 8)
    a = a @ a.T + torch.eye(8)
    expected = torch.linalg.solve_triangular(
        torch.linalg.cholesky(a), torch.linalg.solve(a, a + 1), upper=False
    )
    torch.testing.assert_close(tp.kernel(lambda a: apply(solve, a))(a.to("xla")).cpu(), expected)


def test_a_step_is_lowered_beside_a_stale_view_of_a_parameter(xla):
    kernel, weight = tp.kernel(lambda x: apply(jnp.exp, x)), torch.ones(8, 128).to("xla").requires_grad_()
    with torch.no_grad():
        view = weight.t()  # openxla keeps such views
        weight.sub_(1)
    assert len(tp.lower_step(kernel, torch.ones(8, 128, device="meta")).payloads) == 1
    tp.lower_step(lambda: kernel(2 * weight).sum().backward())
    assert weight.grad.cpu().eq(2).all() and torch.equal(view.detach().cpu(), torch.zeros(128, 8))


@pytest.mark.parametrize("updates_base", [False, True])
def test_a_step_on_meta_tensors_keeps_the_views_of_other_tensors(updates_base, xla):
    base = torch.zeros(8, 128).to("xla")
    view, repeated = base[2], base.expand(2, 8, 128)
    base.add_(1)
    step = lambda x: (base.add_(x), view + 1)[1] if updates_base else x + 1
    tp.lower_step(step, torch.ones(8, 128, device="meta"))
    assert torch.equal(view.cpu(), torch.ones(128)) and torch.equal(base.cpu(), torch.ones(8, 128))
    base.add_(1)
    assert torch.equal(view.cpu(), torch.full((128,), 2.0)) and repeated.sum().item() == 4096


def test_a_missing_package_is_named(monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *a: None if name == "torch_xla" else find_spec(name, *a)
    )
    with pytest.raises(tp.MissingPackageError, match="torch_xla"):
        tp.lower_step(lambda: None)


def test_the_demo_trains_and_compiles_its_whole_step(xla):
    printed = run_python(Path(__file__).parents[2] / "examples" / "train_transformer.py", "--steps", 3)
    losses = [float(line.split()[-1]) for line in printed.splitlines() if line.startswith("step")]
    assert losses[-1] < losses[0]
    assert all(f"_flash_attention{part}_kernel" in printed for part in ("", "_dq", "_dkv"))
    assert ("compiled by libtpu" if HAS_LIBTPU else "layout passes") in printed
    assert ("compiled" in printed) == HAS_LIBTPU
