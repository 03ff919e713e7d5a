"""Move rows by a gather, whose backward is a gather too. A TPU scatters one row at a time."""

import jax
import jax.numpy as jnp
import numpy as np


def run_of(items: jax.Array, starts: jax.Array) -> jax.Array:
    """Return the run that each item lies in, or the last one."""
    return (items[:, None] >= starts[1:-1]).sum(1, np.int32)


@jax.custom_vjp
def moved_rows(x: jax.Array, sources: jax.Array, uses: jax.Array) -> jax.Array:
    """Return `x[sources]`. `uses` is [len(x), copies], the rows of the result that each row of `x` becomes."""
    return x.at[sources].get(mode="clip")


def _backward(uses: jax.Array, grad: jax.Array) -> tuple[jax.Array, None, None]:
    parts = grad.at[uses].get(mode="clip")
    wide = jnp.promote_types(grad.dtype, np.float32)
    return parts[:, 0] if uses.shape[1] == 1 else parts.sum(1, wide).astype(grad.dtype), None, None


moved_rows.defvjp(lambda *args: (moved_rows(*args), args[2]), _backward)
