"""What holds for every rewrite, and for the kernels that need none."""

import re

import jax
import jax.numpy as jnp
import pytest
import torch
from corpus.shipped import SHIPPED
from jax import lax, nn
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from judges import judged
from layouts.support import CHIPS
from rewrites.operations import OPERATIONS, decay
from rewrites.support import as_array, floats, inputs, lowered, one_step

import torch_pallas as tp
from torch_pallas._private import mosaic
from torch_pallas.errors import UnsupportedError
from torch_pallas.ir.program import Program
from torch_pallas.rewrites.registry import rewrite_for_tpu as rewrite
from torch_pallas.targets import find_target


def normalised(x):
    centred = x - x.mean(-1)[:, None]
    return centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5)


def halves(x):
    return jnp.concatenate([-x[:, 64:], x[:, :64]], 1)


EVERYDAY = [nn.softmax, nn.gelu, normalised, halves, jnp.tril, jnp.sum, lambda x: x @ x.T]


def calls_and_rewritten(function, tensors, chip):
    target = find_target(chip)
    with mosaic.on_chip(target):
        program = Program.trace(lambda *args: jax.tree.leaves(function(*args)), list(map(as_array, tensors)))
        return [(call, rewrite(call, target)) for call in program.calls]


@pytest.mark.parametrize("chip", CHIPS)
def test_everyday_operations_are_left_alone(chip):
    function = one_step(lambda x: [each(x) for each in EVERYDAY])
    ((call, rewritten),) = calls_and_rewritten(function, inputs([floats(16, 128)]), chip)
    assert rewritten is call


def test_a_bfloat16_softmax_is_left_alone():
    tensors = inputs([floats(16, 256, dtype=torch.bfloat16)])
    ((call, rewritten),) = calls_and_rewritten(one_step(nn.softmax), tensors, "v5e")
    assert rewritten is call


@pytest.mark.parametrize("case", [c for c in SHIPPED if "tpu" in c.families], ids=lambda case: case.name)
def test_shipped_kernels_are_left_alone(case):
    pairs = calls_and_rewritten(case.fn, case.inputs(), "v5e")
    assert pairs and [rewritten.rewrites for call, rewritten in pairs if rewritten is not call] == []


@pytest.mark.parametrize("name", ["nested scan", "float16", "reshapes", "rows by index"])
def test_a_second_pass_finds_nothing(name):
    function, *makers = OPERATIONS[name]
    ((call, rewritten),) = calls_and_rewritten(one_step(function), inputs(makers), "v4")
    with mosaic.on_chip(find_target("v4")):
        assert rewritten is not call and rewrite(rewritten, find_target("v4")) is rewritten


def test_a_rewrite_names_the_operation_and_its_line():
    def running_total(x):
        return jnp.cumsum(x, 1)

    jax.make_jaxpr(lambda x: jnp.cumsum(x, 1))(jnp.zeros((8, 128)))  # JAX caches this trace, with this line.
    note = lowered(running_total, [floats(8, 128)], "v5e").rewrites[0]
    assert note.what.startswith("cumsum of f32[8, 128]")
    assert (note.file, note.line) == (__file__, running_total.__code__.co_firstlineno + 1)


def test_a_refusal_names_the_operation_its_line_and_the_target():
    with pytest.raises(
        UnsupportedError, match=r"(?s)igamma of f32\[8, 128\] cannot run on v6e.*lax.igamma\(x, x\)"
    ):
        lowered(lambda x: lax.igamma(x, x), [floats(8, 128)], "v6e")


def test_a_scan_stays_a_loop():
    texts = [
        lowered(lambda x: lax.scan(decay, x[0], x), [floats(n, 128)], "v5e").payloads[0].text
        for n in (16, 512)
    ]
    assert "scf.for" in texts[0] and texts[0].count("\n") == texts[1].count("\n")


def test_a_scan_sees_its_input_as_it_was_loaded():
    def body(x, out):
        tile = x[...]
        x[...] = jnp.zeros_like(tile)
        out[...] = lax.scan(lambda carry, row: (carry, row), 0.0, tile)[1]

    kernel = tp.kernel(lambda x: pl.pallas_call(body, out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype))(x))
    x = torch.randn(8, 128)
    with tp.simulate("v5e"):
        assert torch.equal(kernel(x), x)


@pytest.mark.parametrize("name", ["rows by index", "segments", "float16", "integer products"])
def test_added_matmuls_ask_for_full_precision(name):
    function, *makers = OPERATIONS[name]
    products = re.findall(r"tpu\.matmul.*", lowered(function, makers, "v5e", optimize=False).payloads[0].text)
    assert products and all(re.search(r"precision\W+fp32", line) for line in products)


def test_the_body_of_a_pipeline_is_rewritten():
    def inner(x, out):
        out[...] = jnp.cumsum(x[...], 1) * pl.program_id(0)

    def body(x, out):
        rows = pl.BlockSpec((8, 128), lambda i: (i, 0))
        pltpu.emit_pipeline(inner, grid=(4,), in_specs=[rows], out_specs=[rows])(x, out)

    @tp.kernel
    def pipelined(x):
        anywhere, shape = pl.BlockSpec(memory_space=pl.ANY), jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pl.pallas_call(body, in_specs=[anywhere], out_specs=anywhere, out_shape=shape)(x)

    result = tp.lower(pipelined, (torch.empty(32, 128),), target="v5e")
    judged(result)
    assert any(note.what.startswith("cumsum") for note in result.rewrites)


def test_a_dynamic_slice_may_straddle_tiles():
    @tp.kernel
    def window(x, at):
        def body(x, at, out):
            out[...] = lax.dynamic_slice(x[...] + 1, (at[0], at[1]), out.shape)

        specs = [pl.BlockSpec(), pl.BlockSpec(memory_space=pltpu.SMEM)]
        return pl.pallas_call(body, jax.ShapeDtypeStruct((8, 128), x.dtype), in_specs=specs)(x, at)

    x = torch.randn(32, 512)
    with tp.simulate("v5e"):
        assert torch.equal(window(x, torch.tensor([5, 100], dtype=torch.int32)), x[5:13, 100:228] + 1)
