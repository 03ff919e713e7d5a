"""What to do about each typical mistake, by what JAX raises for it. docs/errors.md has examples."""

import re

_READ_FIRST = "A ref is not an array: read it first, as in `x[...]`. Store with `out[...] = value`."
_DYNAMIC_SLICE = "For a slice whose start is computed, index the ref with `ref[pl.ds(start, size)]`."
_INDEX_MAP = "index map takes one argument for each grid axis, then one for each scalar prefetch array."
_BODY = (
    "A body takes a ref for each scalar prefetch array, input, output and scratch buffer, in that order. "
    "Bind any other parameter by keyword, with functools.partial."
)
_OUT_SHAPE = "Pass `out_shape=jax.ShapeDtypeStruct(shape, dtype)`, or a list of those for several outputs."

# Searched in "<doing>\n<exception type>: <message>\n>>> <the user's line>". The first match wins.
_REMEDIES = {
    # Torch where JAX is needed.
    r"Cannot interpret 'torch\.|torch\.dtype": "Inside the function, dtypes are JAX's, such as jnp.float32.",
    r"must be Tensor|invalid combination of arguments|expected Tensor": "Inside the function, arrays are "
    "JAX's: use jax.numpy in place of torch.",
    r"torch\.Tensor|torch\.nn\.parameter|'Tensor'|'Parameter'": "The function uses a torch tensor that it was "
    "not given. Pass that tensor to the kernel as an argument, and make constants with jax.numpy.",
    r"Tracer.* has no attribute '?(float|half|bfloat16|double|int|long|bool|to|type_as)\b": "Inside the "
    "function, arrays are JAX's: cast with `x.astype(jnp.float32)`.",
    r"'int' object is not callable.*>>>.*\.size\(": "Inside the function, arrays are JAX's: use `x.shape[0]`.",
    r"unexpected keyword argument '(dim|keepdim)'": "JAX spells these `axis=` and `keepdims=`.",
    r"(view|data type).*>>>.*\.view\(": "JAX's `view` changes the dtype. For the shape, use `x.reshape(...)`.",
    r"AbstractRef' object has no|got a Ref|pass a Ref|store a Ref|got Ref": _READ_FIRST,
    r"requires ndarray or scalar arguments, got <class '[\w.]*Tracer'>": _READ_FIRST,
    r"Tracer.* has no attribute": "Inside the function, arrays are JAX's and lack torch's methods. Use "
    "jax.numpy, as in `jnp.exp(x)` or `x[:, None]`.",
    # The call.
    r"'function' object is not iterable": "The order is `pl.BlockSpec(block_shape, index_map)`. Older JAX "
    "had it the other way round.",
    r"'int' object is not iterable.*>>>.*(BlockSpec|pallas_call)": "A shape is a tuple: for one dimension, "
    "write `(128,)`.",
    r"must return integer scalars|Grid must be a tuple of integers": "Grids and index maps need integers: "
    "divide with `//` or pl.cdiv.",
    r"must return \d+ values|same number of dimensions as the array": "A BlockSpec's block shape and index "
    "map each have one entry for each dimension of the array.",
    r"must not capture constants": "Pass the array as a scalar prefetch operand, through "
    "pltpu.PrefetchScalarGridSpec. Index maps then get it as their last argument.",
    r"`in_specs` must be a tuple or a list": "Write `in_specs=[spec]`, also for one input.",
    r"`(in|out)_specs` is a <class '\w+'> but .* is a pytree leaf": "Give each array one "
    "`pl.BlockSpec(block_shape, index_map)`. A single output's is not put in a list.",
    r"Pytree for `(in|out)_specs": "Give one BlockSpec for each input, and one for each entry of out_shape.",
    r"Invalid out_shape|argument: 'out_shape'": _OUT_SHAPE,
    r"has no attribute 'get_ref_aval'": "Describe scratch with its memory, as in `pltpu.VMEM(shape, dtype)`.",
    r"input_output_aliases": "Map an input's position to that of an output with the same shape and dtype. "
    "Scalar prefetch arrays count as inputs.",
    r"If `grid_spec` is specified": "Give the grid, the specs and the scratch either in grid_spec or as "
    "keywords of pallas_call, not both.",
    r"no attribute 'TPU(CompilerParams|MemorySpace)'": "JAX has renamed these to pltpu.CompilerParams and "
    "pltpu.MemorySpace.",
    r"no attribute 'TritonCompilerParams'": "JAX has renamed it to CompilerParams.",
    r"pallas' has no attribute '(load|store|swap)'": "JAX has removed it. Use `ref[index]` and "
    "`ref[index] = value`, and jnp.where for a mask.",
    r"^Tracing the backward.*\(\) (takes|missing|got an unexpected)": "A backward takes the result's "
    "gradient, the result, and then all of the kernel's own arguments: `def _(grad, out, x, eps=1e-6)`.",
    r"<lambda>\(\) (takes|missing)": f"An {_INDEX_MAP} Check grid= too.",
    r"\(\) (takes|missing) [^\n]* argument": f"{_BODY} An {_INDEX_MAP}",
    r"'(float|int|bool)' object (is not subscriptable|does not support item)": "If this should be a ref: "
    "the refs come first, so bind the body's other parameters by keyword.",
    # The body.
    r"captures constants": "A value cannot leave a pl.when or a loop's body: store it to a ref. If it comes from "
    "outside the kernel, pass it to pallas_call as an input.",
    r"should return None": "Store results in the output ref, as in `out[...] = value`, and return nothing.",
    r"Invalid dtype for `?(swap|addupdate)": "Cast the value before storing it: "
    "`out[...] = value.astype(out.dtype)`.",
    r"Invalid shape for `?(swap|addupdate).*Value shape: \(\)": "A store does not broadcast. Use "
    "`jnp.zeros(out.shape, out.dtype)`, jnp.full or jnp.broadcast_to.",
    r"Invalid shape for `?(swap|addupdate)": "The value must have the shape of the block that it is stored "
    "to. Check the BlockSpec, keepdims= and any reshape.",
    r"Out of bound|must not be longer than `shape`": "A ref is one block, not the whole array: indices "
    "count from the block's start, and a dimension whose block size is None is left out.",
    r"is out of bounds for grid|AssertionError\n>>>.*(program_id|num_programs)": "pl.program_id(axis) works "
    "inside the body, for an axis of the call's grid.",
    r"slice indices must have static|Slice entries must be static": _DYNAMIC_SLICE,
    r"TracerBoolConversionError.*>>> (?!.*\b(if|elif|while|and|or|not|assert|min|max)\b).*\[.*:": _DYNAMIC_SLICE,
    r"(Shapes must be 1D|DShapedArray|non-shaped array).*>>>.*\.(ds|dslice)\(": "The size of a slice must be a Python "
    "number. Take a fixed size, and mask the rest with jnp.where.",
    r"truth value of an array": "Combine masks with `&`, `|` and `~`, and choose with jnp.where.",
    r"TracerBoolConversionError": "Python's `if`, `and`, `min` and `max` cannot see a computed value. Use "
    "pl.when, jnp.where, `&` or jnp.minimum, or pass the value as a Python number.",
    r"TracerIntegerConversionError.*>>>.*range\(": "For a loop whose bound is computed, use lax.fori_loop.",
    r"TracerArrayConversionError|ConcretizationTypeError.*>>>.*\b(math|np)\.": "NumPy and math cannot compute "
    "on traced values: use jax.numpy.",
    r"NonConcreteBooleanIndexError": "A shape cannot depend on values: use `jnp.where(mask, x, 0)`.",
    r"Shapes must be 1D sequences|TracerIntegerConversionError|ConcretizationTypeError": "This must be known "
    "when tracing. Pass it as a Python number, not as a tensor.",
    r"arrays are immutable": "Only refs can be stored to. For a value, use `x = x.at[i].set(y)`.",
    r"[Ii]ncompatible shapes for broadcasting": "Shapes are matched from their last dimension, and a body "
    "sees blocks. After a reduction, use keepdims=True.",
    r"requires contracting dimensions": "A product contracts the first operand's last dimension with the "
    "second's first. Check the two block shapes, or transpose as in `q @ k.T`.",
    r"requires arguments to have the same dtypes": "Cast one operand with `.astype(...)`.",
    r"carry input and carry output must have": "A loop's first value needs the shape and dtype that its body "
    "returns, as in `jnp.zeros(shape, jnp.float32)`.",
    r"branches must have equal output types": "Return the same shapes and dtypes from both branches.",
    r"Pred must be a scalar": "pl.when and lax.cond take a scalar. To choose by element, use jnp.where.",
    r"UnexpectedTracerError": "A value cannot leave a pl.when or a loop's body: store it to a ref.",
}


def remedy_for(doing: str, failure: str, source: str) -> str | None:
    searched = f"{doing}\n{failure}\n>>> {source}"
    matching = (remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, searched, re.DOTALL))
    return next(matching, None)
