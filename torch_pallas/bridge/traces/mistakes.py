"""Turn what JAX raises while tracing the user's code into an error with their line and a remedy."""

import contextlib
import functools
import os
import re
import traceback
from collections.abc import Iterator, Sequence

import numpy as np

from torch_pallas._private import jaxprs, torch_state
from torch_pallas.bridge.traces.remedies import remedy_for
from torch_pallas.errors import KernelError, Location

_LIBRARIES = (torch_state.TORCH_FOLDER, os.path.dirname(np.__file__) + os.sep, "<frozen")
# JAX's accounts of its own tracing, which name our wrappers and add nothing to the user's line.
_NOISE = re.compile(
    r"\s+(The error occurred while tracing|If using `jit`|This typically means|Transforms:|See https:).*",
    re.DOTALL,
)


@contextlib.contextmanager
def explained(
    doing: str, fallback: Location | None, details: Sequence[str] = (), kind: type[KernelError] = KernelError
) -> Iterator[None]:
    """Re-raise any failure as `kind`. `doing` starts the message, as in "Tracing rms_norm"."""
    try:
        yield
    except KernelError:
        raise
    except Exception as error:  # the user's code may raise anything, and none of it is swallowed
        failure = f"{type(error).__name__}: {_NOISE.sub('', str(error).strip())}".removesuffix(": ")
        line = deepest_user_line(error)
        # Past tracing, a failure with none of the user's code under it is not one of their mistakes.
        is_users = line is not None or doing.startswith("Tracing")
        raise _also(kind, type(error))(  # type: ignore[arg-type]
            f"{doing} failed with {failure}",
            location=line or fallback,
            details=details,
            remedy=remedy_for(doing, failure, line.source if line else "") if is_users else None,
        ) from error


def deepest_user_line(error: BaseException) -> Location | None:
    frames = [Location(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    own = [at for at in frames if jaxprs.is_user_file(at.file) and not at.file.startswith(_LIBRARIES)]
    # Code that was generated, as a dataclass's __init__ is, has no source to show.
    return next((at for at in reversed(own) if at.source), own[-1] if own else None)


@functools.cache
def _also(kind: type[KernelError], raised: type[Exception]) -> type[KernelError]:
    """Return a subclass of both error types, so that `except ValueError` still catches a kernel's own error."""
    if raised not in (ValueError, TypeError, AssertionError, NotImplementedError, IndexError):
        return kind
    members = {"__module__": kind.__module__, "__reduce__": lambda self: (kind, self.args, vars(self))}
    return type(kind.__name__, (kind, raised), members)
