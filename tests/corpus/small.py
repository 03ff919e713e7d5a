"""The least that makes a kernel, for tests whose subject is something else."""

import jax
from jax.experimental import pallas as pl


def apply(function, *arrays, **options):
    """Compute `function(*arrays)`, which returns one array, in a `pallas_call` with no grid."""

    def body(*refs):
        refs[-1][...] = function(*(ref[...] for ref in refs[:-1]))

    result = jax.eval_shape(function, *arrays)
    return pl.pallas_call(body, out_shape=jax.ShapeDtypeStruct(result.shape, result.dtype), **options)(
        *arrays
    )
