"""Each compat kernel serves all sizes from one graph."""

import jax
import pytest
import torch
from corpus.processes import run_python

from torch_pallas import compat


def half(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def whole(*shape):
    return torch.empty(shape, dtype=torch.int32, device="meta")


CONFIG = compat.SplashAttentionConfig().to_json()
CALLS = {
    "flash_attention": lambda n: (
        half(2, 4, n, 16).requires_grad_(),
        half(2, 4, n, 16),
        half(2, 4, n, 16),
        True,
    ),
    "splash_attention": lambda n: (half(2, 4, n, 16), half(2, 4, n, 16), half(2, 4, n, 16), CONFIG),
    "paged_attention": lambda n: (half(n, 4, 128), *[half(2, 9, 16, 128)] * 2, whole(n), whole(n, 3), 2),
    "multi_queries_paged_attention": lambda n: (
        half(5, n, 4, 128),
        *[half(2, 9, 16, 128)] * 2,
        whole(5),
        whole(5, 3),
        whole(5),
        2,
        8,
    ),
    "ragged_paged_attention": lambda n: (
        half(n, 4, 128),
        half(9, 16, 4, 128),
        whole(5),
        whole(5, 3),
        whole(6),
        whole(1),
    ),
    "gmm": lambda n: (half(n, 32), half(3, 32, 16), whole(3)),
    "tgmm": lambda n: (half(32, n), half(n, 16), whole(3)),
    "quantized_matmul_int8": lambda n: (half(n, 32), half(16, 32).to(torch.int8), half(16)),
}


def delta(n, batch):
    return *[half(batch, n, 1, 16)] * 2, half(batch, n, 2, 32), half(batch, n, 2), half(batch, n, 2)


CALLS |= {
    "gmm transposed": lambda n: (half(n, 32), half(3, 16, 32), whole(3), None, None, True),
    "tgmm of some groups": lambda n: (half(32, n), half(n, 16), whole(3), None, 1, 2),
    "chunk_gated_delta_rule with a state": lambda n: (*delta(n, 3), None, None, True),
}


@pytest.mark.parametrize("name", CALLS)
def test_one_graph_serves_every_size(name, compiled):
    graphs, kernel = [], getattr(compat, name.split()[0])
    function = compiled(
        lambda *args: kernel(*args), backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True
    )
    for size in (20, 131):
        found, expected = (
            jax.tree.map(torch.Tensor.size, run(*CALLS[name](size))) for run in (function, kernel)
        )
        assert found == expected
    (graph,) = graphs
    stated = [node.meta["example_value"].shape for node in graph.graph.output_node().args[0]]
    hints = [tuple(n if isinstance(n, int) else n.node.hint for n in shape) for shape in stated]
    assert hints == [x.shape for x in jax.tree.leaves(kernel(*CALLS[name](20)))]


class Attend(torch.nn.Module):
    def forward(self, q):
        return compat.flash_attention(q, q, q, True)


def test_an_export_with_a_dynamic_batch_runs_after_importing_compat(tmp_path):
    sizes = [{0: torch.export.Dim("batch", min=2, max=64)}]
    torch.export.save(
        torch.export.export(Attend(), (torch.ones(2, 1, 16, 16),), dynamic_shapes=sizes), tmp_path / "a.pt2"
    )
    code = "import sys, torch, torch_pallas.compat\n"
    code += "print(torch.export.load(sys.argv[1]).module()(torch.ones(3, 1, 16, 16)).sum())"
    assert "768." in run_python(code, tmp_path / "a.pt2")
