"""Answer a kernel's questions about the chip for the target, while JAX's own devices are CPUs.

The devices stay real, so that meshes and `device_put` take them. Only what they say of themselves changes, and not
to JAX's core, which has to know where it really computes.

    jax.devices()[0].device_kind        "cpu", and while tracing for a v5e, "TPU v5 lite"
"""

import contextlib
import contextvars
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch_pallas._private import patches
from torch_pallas.targets import GpuTarget, Target, TpuTarget

Devices = Callable[[], Sequence[Any]]


@dataclass
class Answers:
    target: Target
    attributes: Mapping[str, object]  # of a device. Any other is the real device's
    devices: Devices  # in place of JAX's own list, unless it gives none
    asked: set[str] = field(default_factory=set)


_ANSWERS: contextvars.ContextVar[Answers | None] = contextvars.ContextVar("answers", default=None)


@contextlib.contextmanager
def answering(target: Target, devices: Devices = list) -> Iterator[None]:
    attributes: dict[str, object] = {"platform": target.family, "device_kind": "cpu"}
    if isinstance(target, TpuTarget):
        attributes |= {"device_kind": target.device_kind, "num_cores": target.cores}
    elif isinstance(target, GpuTarget):
        attributes |= {"device_kind": target.device_kind, "compute_capability": target.compute_capability}
        attributes |= {"core_count": target.multiprocessors} if target.multiprocessors else {}
    token = _ANSWERS.set(Answers(target, attributes, devices))
    try:
        yield
    finally:
        _ANSWERS.reset(token)


def target() -> Target | None:
    """Return the target of the innermost `answering` context, if any."""
    answers = _ANSWERS.get()
    return None if answers is None else answers.target


def was_asked() -> bool:
    """Whether any code has asked about the chip in the innermost `answering`."""
    answers = _ANSWERS.get()
    return answers is not None and bool(answers.asked)


def install() -> None:
    for patch in (patches.DEVICE_KIND, patches.DEVICE_PLATFORM, patches.CLIENT_PLATFORM):
        patch.wrap(functools.partial(_attribute, patch.name))
    for patch in patches.DEVICE_EXTRAS:
        patch.add(_attribute(patch.name, None))
    for patch in patches.DEVICE_LISTS:
        patch.wrap(_listing)


def _attribute(name: str, original: property | None) -> property:
    def read(owner: object) -> object:
        answers = _ANSWERS.get()
        if answers is not None and not _is_asked_by_jax():
            answers.asked.add(name)
            if name in answers.attributes:
                return answers.attributes[name]
        if original is None:
            raise AttributeError(name)  # Python then asks the device's own `__getattr__`
        return original.__get__(owner)

    return property(read)


def _is_asked_by_jax() -> bool:
    frame = sys._getframe(2)
    if frame.f_code.co_name == "default_backend" and frame.f_globals["__name__"] == "jax._src.xla_bridge":
        frame = sys._getframe(3)
    module = frame.f_globals.get("__name__", "")
    return module.startswith(("jax._src.", "jaxlib.")) and not module.startswith("jax._src.pallas.mosaic.")


def _listing(original: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    position = list(inspect.signature(original).parameters).index("backend")

    @functools.wraps(original)
    def listed(*args: Any, **options: Any) -> list[Any]:
        answers, backend = _ANSWERS.get(), args[position] if len(args) > position else options.get("backend")
        if answers is None:
            return original(*args, **options)
        if backend in ("tpu", "gpu"):
            answers.asked.add("devices")
        if backend in (None, answers.attributes["platform"]):
            return list(answers.devices()) or original(backend="cpu")
        return original(*args, **options)

    return listed
