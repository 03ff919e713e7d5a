"""Lower for a named TPU while JAX's only backend is the CPU."""

import base64
import contextlib
import contextvars
import functools
import importlib.metadata
import json
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax._src import core
from jax._src import mesh as mesh_lib
from jax._src.interpreters import mlir
from jax._src.lib import tpu as tpu_dialect
from jax._src.lib.mlir import ir, passmanager
from packaging.version import Version

from torch_pallas._private import chips, combinations, jaxprs, meshes, pallas, patches
from torch_pallas._private.jaxprs import Equation
from torch_pallas.targets import Target, TpuTarget, tpu_of_kind

STAND_IN = tpu_of_kind("TPU v5e")
_TARGET: contextvars.ContextVar[TpuTarget | None] = contextvars.ContextVar("tpu_target", default=None)

# The newest Mosaic version that these libtpu releases were seen to read.
_MOSAIC_VERSIONS = {Version("0.0.21"): 7, Version("0.0.27"): 8, Version("0.0.34"): 9, Version("0.0.42"): 15}
# From this release on, the version that JAX writes for a TPU that it cannot see is readable.
_READS_JAX_DEFAULT = Version("0.0.53")
# The first releases seen to follow the lenient rules of layouts/tpu/, and to compile for a generation.
_LENIENT = Version("0.0.42")
_FIRST_FOR_GENERATION = {7: Version("0.0.27")}
# Before this release, the function of a kernel had to be called `main`.
_TAKES_ANY_NAME = Version("0.0.42")


@functools.cache
def libtpu_version() -> Version | None:
    for name in ("libtpu", "libtpu-nightly"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return Version(importlib.metadata.version(name))
    return None


def readable_mosaic_version() -> int | None:
    """The newest Mosaic version that the installed libtpu is known to read. None: whatever JAX writes."""
    installed = libtpu_version()
    if installed is None or installed >= _READS_JAX_DEFAULT:
        return None
    older = [version for release, version in _MOSAIC_VERSIONS.items() if release <= installed]
    return max(older, default=min(_MOSAIC_VERSIONS.values()))


def is_lenient() -> bool:
    """Whether libtpu follows the lenient layout rules. Without one, the strict rules suit every release."""
    installed = libtpu_version()
    return installed is not None and installed >= _LENIENT


def first_libtpu_for(target: TpuTarget) -> Version | None:
    return _FIRST_FOR_GENERATION.get(target.generation)


def is_tensor_core_call(eqn: Equation) -> bool:
    """Whether a `pallas_call` is an ordinary one, and not for a SparseCore or a mesh of cores."""
    kind = getattr(pallas.compiler_params_of(eqn), "kernel_type", None)
    return eqn.params.get("mesh") is None and getattr(kind, "name", "TC") == "TC"


def dropped_results(eqn: Equation) -> list[int]:
    return [position for position, var in enumerate(eqn.outvars) if isinstance(var, core.DropVar)]


def equations_that_failed(error: BaseException) -> list[Equation]:
    """Return the equations of a kernel that Mosaic's lowering was in at `error`, outermost first."""
    kernels: list[Equation] = []
    cause: BaseException | None = error
    while cause is not None:
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            if frame.f_code.co_name == "jaxpr_subcomp" and "mosaic" in frame.f_code.co_filename:
                eqn = frame.f_locals.get("eqn")
                # Deeper equations that JAX's own rules made mean nothing to the user.
                if eqn is not None and (not kernels or any(eqn is e for e in _nested_in(kernels[-1]))):
                    kernels.append(eqn)
        cause = cause.__cause__
    return kernels


def _nested_in(eqn: Equation) -> list[Equation]:
    return [nested for inner in jaxprs.subjaxprs(eqn) for nested in jaxprs.equations(inner)]


class _StandIn(mesh_lib.AbstractDevice):
    """The abstract TPU for a CPU or GPU trace. It differs from the real one, so that `jax.jit` caches them apart."""


def on_chip(target: TpuTarget, devices: chips.Devices = list) -> contextlib.AbstractContextManager[None]:
    """Make JAX's and the kernel's questions about the chip get `target`'s answers, in this thread."""
    return _answering(target, target, mesh_lib.AbstractDevice, devices)


def off_chip(target: Target) -> contextlib.AbstractContextManager[None]:
    """The same for a CPU or a GPU. Pallas's TPU helpers need some TPU there too, and are told of `STAND_IN`."""
    return _answering(target, STAND_IN, _StandIn, list)


@contextlib.contextmanager
def _answering(target: Target, tpu: TpuTarget, kind: type, devices: chips.Devices) -> Iterator[None]:
    platform = ("tpu",) if "platform" in mesh_lib.AbstractDevice.__dataclass_fields__ else ()
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=kind(tpu.device_kind, tpu.cores, *platform))
    token = _TARGET.set(tpu)
    try:
        with mesh_lib.use_abstract_mesh(mesh), chips.answering(target, devices):
            yield
    finally:
        _TARGET.reset(token)


def install() -> None:
    """Wrap the functions that ask the default backend. Outside `on_chip` they behave as before."""
    chips.install()
    for patch in patches.LIBTPU_DATE:
        _answer(patch, lambda *args, **kwargs: False)
    for patch in patches.LIBTPU_RELEASE:
        _answer(patch, _is_libtpu_at_least)
    _answer(patches.TPU_GENERATION, lambda target, original: target.generation)
    _answer(patches.MOSAIC_VERSION, _ir_version)
    _answer(patches.KERNEL_NAME, _with_readable_name)
    _answer(patches.ARRAY_SHARDING, _without_empty_mesh)
    _answer(patches.SHARD_MAP, lambda target, *args, **options: meshes.with_abstract_mesh(*args, **options))


def _answer(patch: patches.Patch, answer: Callable[..., Any]) -> None:
    def wrapping(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            target = _TARGET.get()
            return original(*args, **kwargs) if target is None else answer(target, original, *args, **kwargs)

        return wrapper

    patch.wrap(wrapping)


def _without_empty_mesh(
    target: TpuTarget, original: Callable[..., object], sharding: jax.NamedSharding | None, shape: object
) -> object:
    return original(None if sharding is None or sharding.mesh.empty else sharding, shape)


def _is_libtpu_at_least(target: TpuTarget, original: Callable[[str], bool], version_str: str) -> bool:
    """Answer as a TPU VM with these packages would. With no libtpu, assume the one that this JAX asks for."""
    release = libtpu_version() or combinations.libtpu_for(importlib.metadata.requires("jax") or ())
    return original(version_str) if release is None else release >= Version(version_str)


def _ir_version(target: TpuTarget, original: Callable[..., int | None], context: Any) -> int | None:
    written, readable = original(context), readable_mosaic_version()
    # None stands for JAX's own newest version, which is 8 in the oldest JAX that we support.
    return written if readable is None else min(written or 8, readable)


def _with_readable_name(target: TpuTarget, original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    installed = libtpu_version()
    is_old = installed is not None and installed < _TAKES_ANY_NAME
    return original(*args, **({**options, "name": "main"} if is_old else options))


@functools.cache
def has_layout_passes() -> bool:
    """Whether jaxlib ships the passes that split a kernel's vectors into registers."""
    with ir.Context() as context:
        tpu_dialect.register_dialect(context)
        try:
            passmanager.PassManager.parse("builtin.module(func.func(tpu-apply-vector-layout))")
        except ValueError:
            return False
    return True


def read_config(backend_config: str) -> tuple[str, dict[str, Any]]:
    """Split a `tpu_custom_call`'s configuration into the serialized module and all that goes with it."""
    # jax 0.7 leaves this key of each compiler flag unquoted, which XLA's parser allows.
    options = json.loads(backend_config.replace('", value: {', '", "value": {'))
    options |= options.pop("custom_call_config")
    return options.pop("body"), options


def payload_text(serialized: str) -> str:
    """Return a serialized Mosaic module as text."""
    context = mlir.make_ir_context()
    tpu_dialect.register_dialect(context)
    context.allow_unregistered_dialects = True
    with context:
        module = ir.Module.parse(base64.b64decode(serialized))
        passmanager.PassManager.parse("builtin.module(mosaic-serde{serialize=false})").run(module.operation)
        return str(module.operation.get_asm(enable_debug_info=False))
