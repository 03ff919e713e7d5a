"""`tp.testing`, and the comparison under it."""

import jax
import jax.numpy as jnp
import pytest
import torch
from corpus.small import apply
from judges import HAS_LIBTPU, HAS_PASSES

import torch_pallas as tp
from torch_pallas.backends import gpu
from torch_pallas.comparison import mismatch

X = torch.randn(8, 128, generator=torch.Generator().manual_seed(0))


@tp.kernel
def scaled(x, by=2.0):
    return apply(lambda x: jnp.tanh(x) * by, x)


def torch_scaled(x, by=2.0):
    return x.tanh() * by


def faults(*args, **options):
    with pytest.raises(AssertionError) as raised:
        tp.testing.assert_matches(*args, **{"compile": False, **options})
    assert isinstance(raised.value, tp.KernelError)
    return [": ".join(detail.split(": ")[:2]) for detail in raised.value.details]


def test_a_right_kernel_passes_everywhere(device):
    x = X.to(device)
    backend, targets = ("aot_eager", ["sm80"]) if device == "cpu" else (True, [])
    tp.testing.assert_matches(scaled, torch_scaled, (x,), {"by": 3.0}, targets=targets, compile=backend)
    assert not x.requires_grad and x.grad is None


def test_a_tpu_target_says_who_judged_it(recwarn):
    if HAS_LIBTPU or HAS_PASSES:
        tp.testing.assert_matches(scaled, torch_scaled, (X,), targets="v5e", compile=False)
        assert any("layout passes" in str(warning.message) for warning in recwarn) != HAS_LIBTPU
    else:
        with pytest.raises(AssertionError, match="was only lowered"):
            tp.testing.assert_matches(scaled, torch_scaled, (X,), targets="v5e", compile=False)


def test_wrong_values_dtypes_and_counts():
    assert faults(scaled, torch.tanh, (X,)) == ["cpu: result", "cpu: gradient of `x`"]
    assert faults(scaled, lambda x: torch_scaled(x).double(), (X,), gradients=False) == ["cpu: result"]
    assert (
        "returns result and the reference result[0], result[1]" in faults(scaled, lambda x: (x, x), (X,))[0]
    )
    tp.testing.assert_matches(scaled, lambda x: x.tanh() * 2.01, (X,), compile=False, tolerance=0.01)


def test_a_wrong_backward_is_found_under_compile_too():
    kernel = tp.kernel(scaled)
    kernel.backward(lambda grad, out, x: grad)
    found = faults(kernel, torch_scaled, (X,), compile="aot_eager")
    assert found == ["cpu: gradient of `x`", "torch.compile: gradient of `x`"]
    tp.testing.assert_matches(kernel, torch_scaled, (X,), gradients=False, compile=False)


def test_a_reference_that_is_nan_checks_nothing():
    guarded = tp.kernel(lambda x: apply(lambda v: jnp.where(v > 0, jnp.sqrt(v), 0), x))
    with pytest.raises(AssertionError, match="gradient of `x`: the reference is NaN"):
        tp.testing.assert_matches(guarded, lambda x: torch.where(x > 0, x.sqrt(), 0), (X,), compile=False)
    root = tp.kernel(lambda x: apply(jnp.sqrt, x))
    with pytest.raises(AssertionError, match="result: the reference is NaN"):
        tp.testing.assert_matches(root, torch.sqrt, (-1 - X.abs(),), gradients=False, compile=False)


def test_the_random_gradient_is_not_the_input_again():
    norm = tp.kernel(lambda x: apply(lambda x: x / jnp.sqrt((x * x).sum(1, keepdims=True)), x))
    tp.testing.assert_matches(norm, lambda x: x / x.norm(dim=1, keepdim=True), (X,), compile=False)


def test_a_target_that_differs_or_does_not_compile(monkeypatch):
    def refuse(module, target):
        if target.name == "sm90":
            raise tp.CompileError("refused")

    monkeypatch.setattr(gpu, "compile", refuse)
    monkeypatch.setattr(gpu, "simulate", lambda program, target: lambda x: [x])
    found = faults(tp.kernel(scaled), torch_scaled, (X,), targets=["sm80", "sm90"], gradients=False)
    assert found == ["target sm80: result", "target sm90: CompileError"]


def test_updates_in_place_are_compared_and_the_callers_tensors_are_kept():
    @tp.kernel(mutates="total")
    def accumulate(total, x):
        return apply(lambda total, x: total * x, total, x)

    def reference(total, x):
        total.copy_(total.clone() * x)

    total = torch.full((8, 128), 2.0)
    tp.testing.assert_matches(accumulate, reference, (total, X), compile=False)
    assert "cpu: `total` after the call" in faults(accumulate, lambda total, x: None, (total, X))
    assert total.eq(2).all()


def test_pytrees_and_integers():
    @tp.kernel
    def both(inputs):
        x, shift = inputs["x"], inputs["shift"]
        return {
            "moved": apply(jnp.add, x, shift.astype(x.dtype)),
            "count": shift + 1,
            "flat": jax.lax.stop_gradient(x),
        }

    def reference(inputs):
        return {
            "flat": inputs["x"].detach(),
            "count": inputs["shift"] + 1,
            "moved": inputs["x"] + inputs["shift"],
        }

    tp.testing.assert_matches(both, reference, ({"x": X, "shift": X.int()},), compile=False)


@pytest.mark.parametrize(
    ("found", "expected", "differs"),
    [
        ([1.0, 100.001], [1.005, 100.0], False),
        ([1.0, 100.0], [1.1, 100.0], True),
        ([torch.nan, torch.inf], [torch.nan, torch.inf], False),
        ([torch.nan, 1.0], [0.0, 1.0], True),
        ([0.0, 1.0], [torch.nan, 1.0], True),
        ([-torch.inf, 1.0], [torch.inf, 1.0], True),
        ([2.0, -1e30], [1.0, -1e30], True),
        ([1.0, -1.00001e9], [1.0, -1e9], False),
        ([2**62], [2**62 + 1], True),
        ([True], [False], True),
        ([1j], [1.0 + 0j], True),
        ([1.0], [[1.0]], True),
        ([], [], False),
    ],
)
def test_mismatch(found, expected, differs):
    assert (mismatch(torch.tensor(found), torch.tensor(expected), 1e-4) is not None) == differs
