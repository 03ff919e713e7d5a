"""Turn what JAX raises while tracing the user's code into an error with their line and a remedy."""

import contextlib
import functools
import re
import traceback
from collections.abc import Iterator, Sequence

from torch_pallas._private import jaxprs
from torch_pallas.errors import KernelError, Location

_REMEDIES = {
    r"Invalid dtype for `?(swap|addupdate)": "Cast the value before storing it: `out[...] = value.astype(out.dtype)`.",
    r"Invalid shape for `?(swap|addupdate)": "The value must have the shape of the block that it is stored to. "
    "Check the BlockSpec, keepdims= and any reshape.",
    r"'function' object is not iterable|object of type 'function' has no len|'tuple' object is not callable"
    r"|Expected a callable|is not a callable": "If this is a BlockSpec, the order is "
    "`pl.BlockSpec(block_shape, index_map)`; older JAX had it the other way round.",
    r"captures constants": "Pallas does not let a body close over an array. Pass it to pallas_call as an input.",
    r"must not capture constants": "Pass the array through pltpu.PrefetchScalarGridSpec, so that index maps get it.",
    r"should return None": "Store results in the output ref, as in `out[...] = value`, and return nothing.",
    r"must return \d+ values|same number of dimensions": "A BlockSpec's block shape and index map each have one "
    "entry for each dimension of the array.",
    r"<lambda>\(\) (takes|missing)": "An index map takes one argument for each grid axis, then one for each "
    "scalar prefetch array.",
    r"\(\) (takes|missing) .*positional argument": "If this is the kernel's body, it takes a ref for each scalar "
    "prefetch array, input, output and scratch buffer, in that order.",
    r"Pytree for `?(in|out)_specs": "Give one BlockSpec for each input, and one for each entry of out_shape.",
    r"boolean conversion of traced|TracerBoolConversionError": "Python's `if` cannot see a tensor's values. Use "
    "pl.when, jnp.where or lax.cond, or pass the value as a Python number.",
    r"Shapes must be 1D sequences of concrete|__index__\(\) method was called|Abstract tracer value": "Shapes and "
    "grids must be known when tracing. Pass this value as a Python number, not as a tensor.",
    r"Slice entries must be static|Array slice indices must have static": "Use `ref[pl.ds(start, size)]` for a "
    "slice whose start is computed in the kernel.",
    r"torch\.Tensor|'Tensor'|must be Tensor|torch\.[a-z]*(float|int)\d+|torch\.dtype": "Inside the function, arrays "
    "and dtypes are JAX's. Use jax.numpy, and pass every torch tensor as an argument.",
    r"Ref\b.*(not a valid JAX type|requires ndarray)|unsupported operand.*(Ref|Tracer)|got Ref|AbstractRef": "A ref is "
    "not an array: read it first, as in `x[...]`.",
    r"does not support item assignment|immutable": "Only refs can be stored to. For a value, use `x.at[i].set(y)`.",
}


@contextlib.contextmanager
def explained(
    doing: str, fallback: Location | None, details: Sequence[str] = (), kind: type[KernelError] = KernelError
) -> Iterator[None]:
    """Re-raise any failure as `kind`. `doing` starts the message, as in "Tracing rms_norm"."""
    try:
        yield
    except KernelError:
        raise
    except Exception as error:
        text = str(error).strip()
        searched = f"{type(error).__name__} {text}"
        remedy = next((remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, searched)), None)
        raise _also(kind, type(error))(
            f"{doing} failed with {type(error).__name__}: {text}",
            location=_deepest_user_line(error) or fallback,
            details=details,
            remedy=remedy,
        ) from error


def _deepest_user_line(error: BaseException) -> Location | None:
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return next((Location(*frame) for frame in reversed(frames) if jaxprs.is_user_file(frame[0])), None)


@functools.cache
def _also(kind: type[KernelError], raised: type[Exception]) -> type[KernelError]:
    """A kernel's own `raise ValueError` or `assert` can still be caught as what it was."""
    if raised not in (ValueError, TypeError, AssertionError, NotImplementedError, IndexError):
        return kind
    members = {"__module__": kind.__module__, "__reduce__": lambda self: (kind, self.args, vars(self))}
    return type(kind.__name__, (kind, raised), members)
