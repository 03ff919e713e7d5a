"""Typical mistakes of kernel authors. Each error must point at the line marked `# here` and say what to do."""

import functools
import math
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import torch_pallas as tp

MISTAKES = []
ROWS = pl.BlockSpec((8, 128), lambda i: (i, 0))
WEIGHT = torch.ones(128)


def mistake(*advice):
    """Add a function of an f32[32, 128], whose remedy must hold each piece of `advice`."""

    def add(function):
        MISTAKES.append(pytest.param(function, advice, id=function.__name__))
        return function

    return add


def in_body(*advice):
    """The same for a body, which gets blocks of (8, 128)."""

    def add(body):
        function = lambda x: pl.pallas_call(body, like(x), grid=(4,), in_specs=[ROWS], out_specs=ROWS)(x)
        MISTAKES.append(pytest.param(function, advice, id=body.__name__))
        return body

    return add


def like(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def copy(x, out):
    out[...] = x[...]


# The call.


@mistake("BlockSpec(block_shape, index_map)")
def old_block_spec_order(x):
    spec = pl.BlockSpec(lambda i: (i, 0), (8, 128))  # here
    return pl.pallas_call(copy, like(x), grid=(4,), in_specs=[spec], out_specs=spec)(x)  # here


@mistake("one argument for each grid axis")
def index_map_with_too_few_arguments(x):
    return pl.pallas_call(copy, like(x), grid=(4, 1), in_specs=[ROWS], out_specs=ROWS)(x)  # here


@mistake("one argument for each grid axis")
def grid_left_out(x):
    return pl.pallas_call(copy, like(x), in_specs=[ROWS], out_specs=ROWS)(x)  # here


@mistake("one argument for each grid axis")
def named_index_map_without_the_prefetch_ref(x):
    def rows(i):
        return i, 0

    spec = pl.BlockSpec((8, 128), rows)
    grid = pltpu.PrefetchScalarGridSpec(1, grid=(4,), in_specs=[spec], out_specs=spec)
    return pl.pallas_call(lambda n, x, out: None, like(x), grid_spec=grid)(jnp.arange(4), x)  # here


@mistake("one entry for each dimension")
def index_map_with_too_few_results(x):
    spec = pl.BlockSpec((8, 128), lambda i: (i,))
    return pl.pallas_call(copy, like(x), grid=(4,), in_specs=[spec], out_specs=spec)(x)  # here


@mistake("one entry for each dimension")
def block_of_the_wrong_rank(x):
    spec = pl.BlockSpec((8,), lambda i: (i,))
    return pl.pallas_call(copy, like(x), grid=(4,), in_specs=[spec], out_specs=spec)(x)  # here


@mistake("(128,)")
def block_shape_without_a_comma(x):
    spec = pl.BlockSpec((128), lambda i: (i,))  # here
    return pl.pallas_call(copy, like(x[0]), grid=(1,), in_specs=[spec], out_specs=spec)(x[0])  # here


@mistake("block numbers")
def index_map_returns_offsets(x):
    spec = pl.BlockSpec((8, 128), lambda i: (i * 8, 0))
    return pl.pallas_call(copy, like(x), grid=(4,), in_specs=[spec], out_specs=spec)(x)  # here


@mistake("//")
def index_map_returns_a_float(x):
    spec = pl.BlockSpec((8, 128), lambda i: (i / 2, 0))
    return pl.pallas_call(copy, like(x), grid=(4,), in_specs=[spec], out_specs=ROWS)(x)  # here


@mistake("//")
def grid_is_a_float(x):
    return pl.pallas_call(copy, like(x), grid=(len(x) / 8,), in_specs=[ROWS], out_specs=ROWS)(x)  # here


@mistake("PrefetchScalarGridSpec")
def index_map_closes_over_an_array(x):
    order = jnp.argsort(x[:4, 0])
    spec = pl.BlockSpec((8, 128), lambda i: (order[i], 0))
    return pl.pallas_call(copy, like(x), grid=(4,), in_specs=[spec], out_specs=ROWS)(x)  # here


@mistake("one BlockSpec for each input")
def too_few_in_specs(x):
    return pl.pallas_call(copy, like(x), grid=(4,), in_specs=[ROWS], out_specs=ROWS)(x, x)  # here


@mistake("in_specs=[")
def in_specs_is_not_a_list(x):
    return pl.pallas_call(copy, like(x), grid=(4,), in_specs=ROWS, out_specs=ROWS)(x)  # here


@mistake("each entry of out_shape")
def one_out_spec_for_two_outputs(x):
    return pl.pallas_call(copy, [like(x)] * 2, grid=(4,), in_specs=[ROWS], out_specs=[ROWS])(x)  # here


@mistake("pl.BlockSpec(")
def spec_is_a_bare_shape(x):
    return pl.pallas_call(copy, like(x), grid=(4,), in_specs=[(8, 128)], out_specs=ROWS)(x)  # here


@mistake("jax.ShapeDtypeStruct(")
def out_shape_is_a_bare_shape(x):
    return pl.pallas_call(copy, out_shape=x.shape)(x)  # here


@mistake("jax.ShapeDtypeStruct(")
def out_shape_left_out(x):
    return pl.pallas_call(copy)(x)  # here


@mistake("pltpu.VMEM(")
def scratch_is_a_shape_struct(x):
    return pl.pallas_call(lambda x, out, total: None, like(x), scratch_shapes=[like(x)])(x)  # here


@mistake("a ref for each")
def body_lacks_the_scratch_ref(x):
    return pl.pallas_call(copy, like(x), scratch_shapes=[pltpu.VMEM((8, 128), x.dtype)])(x)  # here


@mistake("a ref for each", "functools.partial")
def body_takes_a_static_that_is_not_bound(x):
    def body(x, out, *, scale):
        out[...] = x[...] * scale

    return pl.pallas_call(body, like(x))(x)  # here


@mistake("by keyword")
def static_is_bound_by_position(x):
    def body(x, out, scale):
        out[...] = x[...] * scale  # here

    return pl.pallas_call(functools.partial(body, 2.0), like(x))(x)


@mistake("same shape and dtype")
def alias_of_another_shape(x):
    return pl.pallas_call(lambda x, out: None, like(x[:8]), input_output_aliases={0: 0})(x)  # here


@mistake("not both")
def grid_beside_grid_spec(x):
    grid = pltpu.PrefetchScalarGridSpec(0, grid=(4,))
    return pl.pallas_call(copy, like(x), grid=(4,), grid_spec=grid)(x)  # here


@mistake("return pl.pallas_call(body, ...)(x)")
def call_is_never_applied(x):  # here
    return pl.pallas_call(copy, like(x))


@mistake("return nothing")
def body_returns_its_result(x):
    return pl.pallas_call(lambda x, out: x[...], like(x))(x)  # here


@mistake("Python number")
def shape_depends_on_values(x):
    return jnp.zeros((x > 0).sum())  # here


@mistake("jnp.where")
def boolean_indexing(x):
    return x[x > 0]  # here


@mistake("inside the body")
def program_id_outside_the_body(x):
    return x + pl.program_id(0)  # here


# Torch where JAX is needed.


@mistake("as an argument")
def captured_tensor(x):
    return x * WEIGHT  # here


@mistake("as an argument")
def captured_tensor_on_the_left(x):
    return WEIGHT * x  # here


@mistake("as an argument")
def captured_tensor_given_to_jnp(x):
    return jnp.multiply(x, WEIGHT)  # here


@mistake("as an argument")
def captured_tensor_given_to_the_call(x):
    return pl.pallas_call(copy, like(x[0]))(WEIGHT)  # here


@mistake("jax.numpy")
def torch_function(x):
    return torch.exp(x)  # here


@mistake("jnp.float32")
def torch_dtype(x):
    return pl.pallas_call(copy, jax.ShapeDtypeStruct(x.shape, torch.float32))(x)  # here


@mistake("jnp.float32")
def torch_dtype_in_a_cast(x):
    return x.astype(torch.bfloat16)  # here


@mistake("astype")
def torch_method(x):
    return x.float()  # here


@mistake("x.shape[0]")
def torch_size(x):
    return x.size(0)  # here


@mistake("axis=")
def torch_keyword(x):
    return x.sum(dim=1, keepdim=True)  # here


@mistake("reshape")
def torch_view(x):
    return x.view(-1, 64)  # here


# The body.


@in_body("astype(out.dtype)")
def wrong_dtype_stored(x, out):
    out[...] = x[...].astype(jnp.bfloat16)  # here


@in_body("astype(out.dtype)")
def integer_stored_to_floats(x, out):
    out[...] = jnp.ones(out.shape, jnp.int32)  # here


@in_body("shape of")
def wrong_shape_stored(x, out):
    out[...] = x[...].sum(axis=1)  # here


@in_body("jnp.zeros")
def scalar_stored_to_a_block(x, out):
    out[...] = 0.0  # here


@in_body("read it first")
def arithmetic_on_a_ref(x, out):
    out[...] = x * 2  # here


@in_body("read it first")
def two_refs_added(x, out):
    out[...] = x + x  # here


@in_body("read it first")
def ref_given_to_jnp(x, out):
    out[...] = jnp.exp(x)  # here


@in_body("read it first")
def ref_given_to_dot(x, out):
    out[...] = jnp.dot(x, jnp.ones((128, 128)))  # here


@in_body("read it first")
def method_of_a_ref(x, out):
    out[...] = x.astype(out.dtype)  # here


@in_body("read it first")
def ref_stored_to_a_ref(x, out):
    out[...] = x  # here


@in_body("read it first")
def accumulating_into_the_name(x, out):
    out += x[...]  # here


@in_body(".at[")
def value_is_assigned_to(x, out):
    tile = x[...]
    tile[0] = 1.0  # here


@in_body("pl.when")
def python_if_on_the_program_id(x, out):
    if pl.program_id(0) == 0:  # here
        out[...] = x[...]


@in_body("&")
def python_and_of_conditions(x, out):
    out[...] = jnp.where(x[...] > 0 and x[...] < 1, x[...], 0)  # here


@in_body("lax.fori_loop")
def python_loop_to_a_computed_bound(x, out):
    for _ in range(pl.program_id(0)):  # here
        out[...] = x[...]


@in_body("pl.ds(start, size)")
def slice_with_a_computed_start(x, out):
    i = pl.program_id(0)
    out[...] = x[:, i : i + 128]  # here


@in_body("pl.ds(start, size)")
def slice_of_a_value_with_a_computed_start(x, out):
    i = pl.program_id(0)
    out[...] = x[...][:, i : i + 128]  # here


@in_body("size")
def slice_with_a_computed_size(x, out):
    out[...] = x[pl.ds(0, pl.program_id(0)), :]  # here


@in_body("one block")
def slice_beyond_the_block(x, out):
    out[...] = x[pl.ds(8, 8), :]  # here


@in_body("one block")
def too_many_indices(x, out):
    out[...] = x[0, :, :]  # here


@in_body("grid")
def program_id_of_a_missing_axis(x, out):
    out[...] = x[...] + pl.program_id(1)  # here


@in_body("jax.numpy")
def numpy_function(x, out):
    out[...] = np.exp(x[...])  # here


@in_body("jax.numpy")
def math_function(x, out):
    out[...] = x[...] / math.sqrt(x[0, 0])  # here


@in_body("keepdims")
def reduction_without_keepdims(x, out):
    out[...] = x[...] - x[...].max(axis=1)  # here


@in_body("contract")
def dot_without_a_transpose(x, out):
    out[...] = x[...] @ x[...]  # here


@in_body("astype")
def lax_on_mixed_dtypes(x, out):
    out[...] = lax.add(x[...], x[...].astype(jnp.bfloat16))  # here


@in_body("first value")
def carry_changes_shape(x, out):
    out[...] = lax.fori_loop(0, 4, lambda i, total: total + x[...], 0.0)  # here


@in_body("both branches")
def branches_differ(x, out):
    out[...] = lax.cond(pl.program_id(0) == 0, lambda: x[...], lambda: 0.0)  # here


@in_body("scalar")
def when_on_an_array(x, out):
    @pl.when(x[...] > 0)  # here
    def _():
        out[...] = x[...]


@mistake("store it to a ref")
def value_escapes_from_when(x):
    def body(x, out):
        found = []
        pl.when(x[0, 0] > 0)(lambda: found.append(x[...]))
        out[...] = found[0]

    return pl.pallas_call(body, like(x))(x)  # here


def is_removed(module, name):
    with warnings.catch_warnings(action="ignore"):
        return not hasattr(module, name)


if is_removed(pl, "load"):

    @in_body("ref[index]")
    def removed_load(x, out):
        out[...] = pl.load(x, (slice(None), slice(None)))  # here


if is_removed(pltpu, "TPUCompilerParams"):

    @mistake("pltpu.CompilerParams")
    def compiler_params_by_their_old_name(x):
        return pl.pallas_call(copy, like(x), compiler_params=pltpu.TPUCompilerParams())(x)  # here


@pytest.mark.parametrize(("function", "advice"), MISTAKES)
def test_the_error_names_the_line_and_the_remedy(function, advice):
    with pytest.raises(tp.KernelError) as raised:
        tp.kernel(function)(torch.ones(32, 128))
    error = raised.value
    assert error.location.file == __file__ and error.location.source.endswith("# here"), str(error)
    assert all(piece in (error.remedy or "") for piece in advice), str(error)
    assert tp.__path__[0] not in str(error)


def test_rebinding_the_output_name_warns():
    def body(x, out):
        out = x[...]  # noqa: F841

    with pytest.warns(tp.KernelWarning, match="`out` are never written"):
        tp.kernel(lambda x: pl.pallas_call(body, like(x))(x))(torch.ones(8, 128))


def test_a_backward_with_the_wrong_parameters():
    kernel = tp.kernel(lambda x: pl.pallas_call(copy, like(x))(x))
    kernel.backward(lambda grad, x: grad)
    with pytest.raises(tp.GradientError, match=r"def _\(grad, out, x"):
        kernel(torch.ones(8, 128, requires_grad=True)).sum().backward()


def test_a_kernels_own_error_keeps_its_type_and_gets_no_guess():
    def picky(x):
        raise ValueError("rows must be even")

    with pytest.raises(ValueError, match="rows must be even") as raised:
        tp.kernel(picky)(torch.ones(3))
    assert isinstance(raised.value, tp.KernelError) and raised.value.remedy is None
