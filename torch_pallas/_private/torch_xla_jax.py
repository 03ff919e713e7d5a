"""Keep torch_xla's own Pallas kernels and `call_jax` working on a TPU that JAX may not open.

They lower for JAX's default device. All of them enter `jax_env_context` first, so that is where we name the chip.
"""

import contextlib
import contextvars
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_pallas._private import meshes, mosaic, patches, torch_xla_api
from torch_pallas.errors import KernelError, KernelWarning
from torch_pallas.targets import TpuTarget, tpu_of_kind

_IS_INSIDE = contextvars.ContextVar("inside_torch_xla", default=False)


def install() -> None:
    patches.TORCH_XLA_CONTEXT.wrap_once_imported(_naming_the_chip)


def _naming_the_chip(original: Callable[[], contextlib.AbstractContextManager[None]]) -> Any:
    patches.DEFAULT_PLATFORM.wrap(_for_a_tpu)

    @contextlib.contextmanager
    def context() -> Iterator[None]:
        target = None if _IS_INSIDE.get() else _chip()
        with original(), contextlib.ExitStack() as stack:
            if target is not None:
                stack.enter_context(mosaic.on_chip(target, _devices))
                stack.callback(_IS_INSIDE.reset, _IS_INSIDE.set(True))
            yield

    return context


def _chip() -> TpuTarget | None:
    """Return the TPU target, or None. An unknown chip only warns, as `mark_sharding` and the profiler also get here."""
    try:
        kind = torch_xla_api.tpu_kind(torch.device("xla"))
        return None if kind is None else tpu_of_kind(kind)
    except KernelError as error:
        warnings.warn(
            f"torch_xla's own Pallas kernels cannot be lowered. {error}", KernelWarning, stacklevel=2
        )
        return None


def _devices() -> list[Any]:
    """Return one JAX device for each of torch_xla's, which looks them up by number."""
    return meshes.cpus(torch_xla_api.spmd_devices() or 1)


def _for_a_tpu(lower: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(lower)
    def lowered(traced: Any, *, lowering_platforms: tuple[str, ...] | None = None, **options: Any) -> Any:
        default = ("tpu",) if _IS_INSIDE.get() else None
        return lower(traced, lowering_platforms=lowering_platforms or default, **options)

    return lowered
