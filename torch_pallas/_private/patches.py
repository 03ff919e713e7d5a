"""Every upstream attribute that we replace: why, for how long, and what happens if it is absent.

Other modules patch through these rows alone. This file imports neither torch nor JAX.
"""

import contextlib
import functools
import importlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from torch_pallas.errors import KernelError

TABLE: list["Patch"] = []

_FOR_GOOD = "for good"
_WHILE_TRACING = "for good, and it acts only in a thread that is tracing or lowering for a target"
_IN_TORCH_XLA = "for good, and it acts only inside torch_xla's own JAX helpers, on a TPU"
_WHILE_SIMULATING = "during a TPU simulation"


@dataclass(frozen=True)
class Patch:
    owner: str  # a module. In a package, whichever of its modules has the attribute
    attribute: str  # a name, or Class.name
    why: str
    lasts: str
    if_absent: str | None  # what goes wrong. None where nothing does: that version has no need of the patch

    def __post_init__(self) -> None:
        TABLE.append(self)

    def __str__(self) -> str:
        return f"{self.owner}.{self.attribute}"

    @property
    def name(self) -> str:
        return self.attribute.rpartition(".")[2]

    def holder(self) -> Any:
        """Return the module or class in which the attribute belongs, or None."""
        try:
            owner = importlib.import_module(self.owner)
        except ModuleNotFoundError:
            return None
        first, is_member, _ = self.attribute.partition(".")
        inner = (module for name, module in list(sys.modules.items()) if name.startswith(f"{self.owner}."))
        home = owner if hasattr(owner, first) else next((m for m in inner if hasattr(m, first)), owner)
        return getattr(home, first, None) if is_member else home

    def wrap(self, make: Callable[[Any], Any]) -> None:
        """Replace the attribute by `make(original)`. An absent one is left to `missing` to report."""
        holder = self.holder()
        if hasattr(holder, self.name):
            setattr(holder, self.name, make(getattr(holder, self.name)))

    def add(self, value: Any) -> None:
        """Give the holder an attribute that upstream does not define."""
        setattr(self.holder(), self.name, value)

    @contextlib.contextmanager
    def wrapped(self, make: Callable[[Any], Any]) -> Iterator[None]:
        holder = self.holder()
        if not hasattr(holder, self.name):
            raise KernelError(self.complaint(), remedy="Run `torch-pallas doctor`.")
        original = getattr(holder, self.name)
        setattr(holder, self.name, make(original))
        try:
            yield
        finally:
            setattr(holder, self.name, original)

    def wrap_once_imported(self, make: Callable[[Any], Any]) -> None:
        """Wrap now or whenever the user imports the owner, which we must not do for them."""
        once_imported(self.owner, functools.partial(self.wrap, make))

    def complaint(self) -> str:
        return f"{self}, which torch_pallas patches, is not in the installed version, so {self.if_absent}."


def missing(load: bool = False) -> list[Patch]:
    """The absent ones that matter, in the modules that are imported or, with `load`, in the packages that are."""
    in_use = lambda patch: (patch.owner.partition(".")[0] if load else patch.owner) in sys.modules
    return [p for p in TABLE if p.if_absent and in_use(p) and not hasattr(p.holder(), p.name)]


def once_imported(module: str, then: Callable[[], None]) -> None:
    if module in sys.modules:
        then()
    else:
        sys.meta_path.insert(0, _AfterImport(module, then))


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, module: str, then: Callable[[], None]) -> None:
        self._module, self._then = module, then

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == self._module else None
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                self._then()

            loader.exec_module = execute_and_patch
        return spec


_LOWERING, _CUSTOM_CALL = "jax._src.pallas.mosaic.lowering", "jax._src.tpu_custom_call"
_INTERPRETER, _JAXLIB = "jax._src.pallas.mosaic.interpret", "jaxlib.xla_client"
_TOLD_CPU = "a kernel that asks which chip it is on is told of the CPU"

# startup.py
TPU_FACTORY = Patch(
    "jax._src.xla_bridge",
    "_backend_factories",
    "beside a GPU plugin JAX opens every platform that it has, and the TPU belongs to torch",
    _FOR_GOOD,
    "JAX may open the TPU, and torch would then hang",
)

# interception.py
PALLAS_CALL = Patch(
    "jax._src.pallas.pallas_call",
    "_pallas_call",
    "to see a call's arguments before Pallas rejects what we can mend",
    _WHILE_TRACING,
    "bodies that close over arrays, and other calls that Pallas rejects, are not mended",
)
COST_CHECK = Patch(
    "jax.experimental.pallas",
    "CostEstimate.__post_init__",
    "it refuses the symbolic sizes with which result shapes are traced",
    _WHILE_TRACING,
    None,
)
SYMBOLIC_BOUNDS = Patch(
    "jax._src.export.shape_poly_decision",
    "_DecisionByElimination.combine_term_with_existing",
    "reasoning about symbolic sizes can take for ever, so its steps are counted",
    _WHILE_TRACING,
    "torch.compile may not return where sizes are dynamic",
)
COPY_STEPS = [
    Patch(
        "jax._src.pallas.mosaic.primitives",
        f"AsyncCopyDescriptor.{name}",
        "a copy whose end is a `pl.select_ref` becomes a branch with a copy for each ref, as it does in Mosaic",
        _WHILE_TRACING,
        None,
    )
    for name in ("start", "wait_read", "wait_write")
]

# jax_config.py, on each setting
SETTING_HOOKS = [
    Patch(
        "jax._src.config",
        f"State.{hook}",
        "reading every setting would take half as long as a warm call",
        _FOR_GOOD,
        "a changed JAX setting would go unseen",
    )
    for hook in ("_update_global_hook", "_update_thread_local_hook")
]

# chips.py
_ASKED = "tuned kernels choose their blocks by it"
DEVICE_KIND = Patch(_JAXLIB, "Device.device_kind", _ASKED, _WHILE_TRACING, _TOLD_CPU)
DEVICE_PLATFORM = Patch(_JAXLIB, "Device.platform", _ASKED, _WHILE_TRACING, _TOLD_CPU)
CLIENT_PLATFORM = Patch(
    _JAXLIB, "Client.platform", "jax.default_backend() is this", _WHILE_TRACING, _TOLD_CPU
)
DEVICE_EXTRAS = [
    Patch(_JAXLIB, f"Device.{name}", "only the real chip's device has it", _WHILE_TRACING, None)
    for name in ("num_cores", "compute_capability", "core_count")
]
DEVICE_LISTS = [
    Patch("jax", name, 'it raises for "tpu", which is never open', _WHILE_TRACING, _TOLD_CPU)
    for name in ("devices", "local_devices")
]

# mosaic.py
LIBTPU_DATE = [
    Patch(
        owner,
        "is_cloud_tpu_older_than",
        "on a TPU VM it reads the CPU backend's build date, and concludes that libtpu is too old",
        _WHILE_TRACING,
        None,
    )
    for owner in ("jax._src.cloud_tpu_init", _LOWERING, _CUSTOM_CALL)
]
LIBTPU_RELEASE = [
    Patch(owner, "is_libtpu_at_least", "off a TPU VM it says yes to every release", _WHILE_TRACING, None)
    for owner in ("jax._src.cloud_tpu_init", _LOWERING, _CUSTOM_CALL)
]
TPU_GENERATION = Patch(
    "jax._src.pallas.mosaic.pipeline",
    "_get_tpu_generation",
    "emit_pipeline asks the default device, and needs a TPU's answer on every target",
    _WHILE_TRACING,
    None,
)
MOSAIC_VERSION = Patch(
    _CUSTOM_CALL,
    "get_ir_version",
    "JAX asks the TPU backend, which is never open, which version libtpu reads",
    _WHILE_TRACING,
    "payloads may be too new for the installed libtpu",
)
KERNEL_NAME = Patch(
    _LOWERING,
    "lower_jaxpr_into_pipelined_module",
    "newer JAX names a kernel's function, and libtpu before 0.0.42 looks for `main`",
    _WHILE_TRACING,
    None,
)
ARRAY_SHARDING = Patch(
    "jax._src.core",
    "get_sharding",
    "the empty mesh that names the chip gets into some types and not others, and custom_jvp needs them equal",
    _WHILE_TRACING,
    None,
)

# dynamo_operators.py
DYNAMO_INVERT = Patch(
    "torch._dynamo.variables.builtin",
    "BuiltinVariable.call_invert",
    "Dynamo could not trace `~` in a function that is given to flex_attention",
    _FOR_GOOD,
    None,
)

# meshes.py
SHARD_MAP = Patch(
    "jax._src.shard_map",
    "_shard_map",
    "a mesh of JAX's devices holds CPUs, and Pallas would lower the code in the map for those",
    _WHILE_TRACING,
    "a shard_map over JAX's own devices is not lowered for the target's chip",
)

# torch_xla_jax.py
TORCH_XLA_CONTEXT = Patch(
    "torch_xla._internal.jax_workarounds",
    "jax_env_context",
    "torch_xla's own Pallas kernels and call_jax lower for JAX's default device, which we keep on the CPU",
    _IN_TORCH_XLA,
    'torch_xla\'s own Pallas kernels fail on a TPU with "Only interpret mode is supported"',
)
DEFAULT_PLATFORM = Patch(
    "jax.stages", "Traced.lower", TORCH_XLA_CONTEXT.why, _IN_TORCH_XLA, TORCH_XLA_CONTEXT.if_absent
)

# tpu_interpreter.py
_NO_SIMULATION = "TPUs cannot be simulated"
SEMAPHORE_WAIT = Patch(
    _INTERPRETER, "Semaphore.wait", "it waits for ever in a deadlock", _WHILE_SIMULATING, _NO_SIMULATION
)
GRID_BARRIER = Patch(
    _INTERPRETER,
    "_update_clocks_for_device_barrier",
    "each device calls it before and after its grid, which shows who could still signal",
    _WHILE_SIMULATING,
    _NO_SIMULATION,
)
INTERPRETER_PRINT = Patch(
    _INTERPRETER, "print", "in each of its modules, since it only prints races", _WHILE_SIMULATING, None
)
CALLBACK_LOG = Patch(
    "jax._src.callback",
    "logger.disabled",
    "it logs the traceback of each error that we are about to explain",
    _WHILE_SIMULATING,
    _NO_SIMULATION,
)
