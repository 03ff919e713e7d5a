"""Kernels inside torch_xla's own tools."""

import copy

import jax.numpy as jnp
import pytest
import torch
from judges import judged
from torch.testing import assert_close
from workloads.kernels import rms_norm, rms_norm_in_torch

import torch_pallas as tp

pytestmark = pytest.mark.usefixtures("xla")


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(128))
        self.linear = torch.nn.Linear(128, 128)

    def forward(self, x):
        norm = rms_norm if x.device.type == "xla" else rms_norm_in_torch
        return x + self.linear(norm(x, self.weight)).tanh()


def check(run):
    """`run(layers, x)` on xla must give the results and gradients of the layers in turn on the CPU."""
    import torch_xla

    layers, x = torch.nn.Sequential(Layer(), Layer()), torch.randn(16, 128)
    outcomes = []
    for device, function in (("xla", run), ("cpu", lambda layers, x: layers(x))):
        moved, start = copy.deepcopy(layers).to(device), x.to(device, copy=True).requires_grad_()
        y = function(moved, start)
        y.sin().sum().backward()
        torch_xla.sync()  # or else each .cpu() compiles a graph of its own
        outcomes.append([y.cpu(), start.grad.cpu(), *(weight.grad.cpu() for weight in moved.parameters())])
    assert_close(*outcomes, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("is_pure", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_scan_layers(is_pure):
    from torch_xla.experimental.scan_layers import scan_layers

    check(lambda layers, x: scan_layers(layers, x, is_layer_pure=is_pure))


@pytest.mark.slow
def test_scan_layers_that_recompute():
    from functorch.compile import min_cut_rematerialization_partition
    from torch_xla.experimental.scan_layers import scan_layers

    check(lambda layers, x: scan_layers(layers, x, partition_fn=min_cut_rematerialization_partition))


def test_scan():
    from torch_xla.experimental.scan import scan

    def body(carry, weights):
        weight, matrix, bias = weights
        carry = carry + (rms_norm(carry, weight) @ matrix.T + bias).tanh()
        return carry, carry.sum()

    def run(layers, x):
        stacked = tuple(map(torch.stack, zip(*(layer.parameters() for layer in layers))))
        return scan(body, x, stacked)[0]

    check(run)


def test_a_scanned_step_compiles_for_a_tpu():
    from torch_xla.experimental.scan_layers import scan_layers

    layers, x = torch.nn.Sequential(Layer(), Layer()).to("xla"), torch.randn(16, 128).to("xla")
    lowered = tp.lower_step(lambda: scan_layers(layers, x).sum().backward())
    assert len(lowered.payloads) == 2 and "while" in lowered.stablehlo
    report = judged(lowered)
    assert report is None or "while" in report.text


def test_gradient_checkpointing():
    from torch_xla.utils.checkpoint import checkpoint

    def run(layers, x):
        for layer in layers:
            x = checkpoint(layer, x)
        return x

    check(run)


@pytest.mark.parametrize("compiled_region", [False, True])
def test_eager_mode(xla, compiled_region):
    with xla.experimental.eager_mode_context(True):
        check(lambda layers, x: (xla.compile(layers.forward) if compiled_region else layers)(x))


def test_no_graph_is_compiled_after_the_second_step(xla):
    from torch_xla.debug import metrics

    layers, counts, losses = torch.nn.Sequential(Layer(), Layer()).to("xla"), [], []
    optimizer = torch.optim.SGD(layers.parameters(), lr=0.1, momentum=0.9)
    for _ in range(6):
        optimizer.zero_grad()
        loss = layers(torch.randn(16, 128).to("xla")).square().mean()
        loss.backward()
        optimizer.step()
        xla.sync(wait=True)
        counts.append(metrics.metric_data("CompileTime")[0])
        losses.append(loss.item())
    assert counts[1] == counts[-1] and losses[-1] < losses[0]


def test_a_routine_that_only_jaxlib_has_is_refused_at_the_call():
    with pytest.raises(tp.UnsupportedError, match="lapack_"):
        tp.kernel(lambda x: jnp.linalg.eigvalsh(x))(torch.eye(4).to("xla"))
