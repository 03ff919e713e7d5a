"""Kernels that are written as text, so that a table can hold many small ones."""

import jax
import jax.numpy as jnp
import numpy as np
from eager import floats, spec
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private import refs
from torch_pallas.ir.program import Program

SCOPE = {"jax": jax, "jnp": jnp, "lax": lax, "pl": pl, "pltpu": pltpu, "exp": jnp.exp, "where": jnp.where}
SCOPE |= {"sin": jnp.sin, "stop": lax.stop_gradient, "loop": lax.fori_loop, "ds": pl.ds}
SCOPE["take"] = lambda ref, at, mask: refs.masked_load(ref, at, mask, 0.0)
SCOPE["put"] = lambda ref, at, mask: refs.masked_store(
    ref, at, jnp.ones(ref.at[at].shape), jnp.broadcast_to(mask, ref.at[at].shape)
)
SCOPE["store"] = lambda ref, at, value, mask: refs.masked_store(
    ref, at, value, jnp.broadcast_to(mask, value.shape)
)
SCOPE["add_to"] = refs.add_at
SCOPE["swap"] = lambda ref, value: ref.swap(value)
SCOPE["when"] = lambda condition, *actions: pl.when(condition)(lambda: [act() for act in actions] and None)
SCOPE["each"] = lambda first, stop, act: lax.fori_loop(first, stop, lambda n, _: (act(n), None)[1], None)


class Data(int):
    """The size of a grid axis that the kernel gets as an argument."""


def halves(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def program(text, grid=(), scratch=None, aliases=None, table=None, params=None, **operands):
    """The body is `text`, with the grid's indices i, j and k. Each operand is a shape, a block and an index map.

    An operand whose name starts with `out` is an output. `table` is prefetched, and aliases count from it.
    """
    scratch, tables = scratch or {}, [] if table is None else [np.array(table, np.int32)]
    inputs, outputs = (
        [o for name, o in operands.items() if name.startswith("out") == kind] for kind in (0, 1)
    )
    typed = lambda shape: floats(*shape) if isinstance(shape, tuple) else shape
    specs = lambda group: [o[1] if isinstance(o[-1], pl.BlockSpec) else spec(*o[1:]) for o in group]

    def body(*given):
        ids = {name: pl.program_id(axis) for axis, name in enumerate("ijk"[: len(grid)])}
        exec(text, SCOPE | dict(zip([*["table"] * len(tables), *operands, *scratch], given)) | ids)

    def function(*args):
        layout = pltpu.PrefetchScalarGridSpec(
            len(tables),
            tuple(jnp.asarray(np.int32(n)) + 0 if isinstance(n, Data) else n for n in grid),
            specs(inputs),
            specs(outputs),
            [pltpu.VMEM(aval.shape, aval.dtype) for aval in map(typed, scratch.values())],
        )
        results = [typed(shape) for shape, *_ in outputs]
        options = {"input_output_aliases": aliases or {}, "compiler_params": params}
        return pl.pallas_call(body, results, grid_spec=layout, **options)(*tables, *args)

    return Program.trace(function, [typed(shape) for shape, *_ in inputs])
