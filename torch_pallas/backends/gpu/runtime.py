"""Run programs on CUDA tensors. This is the only code that needs a GPU."""

import collections
import functools
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import torch

from torch_pallas.backends.gpu import compiler
from torch_pallas.backends.gpu.kernel import Kernel
from torch_pallas.backends.gpu.plugin import Exchange
from torch_pallas.backends.host.card import Tensors
from torch_pallas.backends.host.running import runner
from torch_pallas.backends.place import Job, Runner
from torch_pallas.errors import KernelWarning, Location, MissingPackageError, UnsupportedError
from torch_pallas.ir.program import Program
from torch_pallas.targets import KIB, TARGETS, GpuTarget

# Triton unloads a kernel that is collected, and a CUDA graph may outlive the program that launched it.
_LOADED: dict[tuple[str, int, int, int], Any] = {}
# Likewise the constants that a CUDA graph reads. Nothing says when a graph ends, so they stay for good.
_CAPTURED: dict[int, Tensors] = {}
# Results in JAX's memory, each with the event after which torch's stream has finished copying them.
_BORROWED: collections.deque[tuple[Any, Tensors]] = collections.deque()


@functools.cache
def _target_of(index: int) -> GpuTarget:
    card = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        name = card.gcnArchName.partition(":")[0]
        # torch 2.9 does not give the size on ROCm, and every AMD chip has this much.
        shared = getattr(card, "shared_memory_per_block", 64 * KIB)
        detected = GpuTarget(name, "gpu", "rocm", name, card.warp_size, shared)
    else:
        arch = 10 * card.major + card.minor
        detected = GpuTarget(f"sm{arch}", "gpu", "cuda", arch, 32, card.shared_memory_per_block_optin)
    known = TARGETS.get(detected.name)
    return known if isinstance(known, GpuTarget) else detected


def _index_of(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index


def target_of(device: torch.device) -> GpuTarget:
    return _target_of(_index_of(device))


def load(job: Job) -> Runner:
    return runner(job.repaired(), CudaCard(job.device))


class CudaCard:
    def __init__(self, device: torch.device) -> None:
        self._index, self.target = _index_of(device), target_of(device)
        self.device = torch.device(device.type, self._index)

    def _is_capturing(self) -> bool:
        if torch.cuda.current_device() == self._index:
            return bool(torch.cuda.is_current_stream_capturing())
        with torch.cuda.device(self._index):
            return bool(torch.cuda.is_current_stream_capturing())

    def _require_no_capture(self, why: str, location: Location | None, remedy: str) -> None:
        if self._is_capturing():
            raise UnsupportedError(
                f"{why}, which a CUDA graph cannot capture.", location=location, remedy=remedy
            )

    def keep(self, constants: Tensors) -> list[torch.Tensor]:
        if not constants:
            return []
        why = "The first call of this kernel copies constants to the card"
        self._require_no_capture(why, None, "Call the kernel once before capturing it.")
        # While inductor warms a graph up, this thread's memory comes from a pool that replays overwrite.
        with ThreadPoolExecutor(1) as other_thread:
            return list(other_thread.map(lambda tensor: tensor.to(self.device), constants))

    def note_use(self, constants: Tensors) -> None:
        if self._is_capturing():
            _CAPTURED[id(constants)] = constants

    def launcher(self, kernel: Kernel) -> Callable[[Tensors], None]:
        # The worker compiles first, so that an abort is an error. Triton's cache then serves this process.
        compiler.report_on(kernel, self.target)
        from torch_pallas._private.triton_worker import compile_text

        index = self._index
        key = (kernel.text, kernel.num_warps, kernel.num_stages, index)
        with torch.cuda.device(index):
            if key not in _LOADED:
                _LOADED[key] = compile_text(**compiler.request_for(kernel, self.target))
            start = _LOADED[key][kernel.programs, 1, 1]

        def launch(tensors: Tensors) -> None:
            # Triton launches on the current stream of the current device.
            if torch.cuda.current_device() == index:
                start(*[tensor.data_ptr() for tensor in tensors])
            else:
                with torch.cuda.device(index):
                    start(*[tensor.data_ptr() for tensor in tensors])

        return launch

    def reader(self, what: str, location: Location | None) -> Callable[[torch.Tensor], int]:
        def read(scalar: torch.Tensor) -> int:
            why = f"{what} around a kernel, so the host waits for the card"
            self._require_no_capture(why, location, "Move it into the kernel, as a pl.when or a loop.")
            return int(scalar)

        return read

    def through_jax(self, program: Program, what: str, location: Location | None) -> Runner:
        try:
            devices = jax.local_devices(backend=self.target.platform)
            device = next(device for device in devices if device.local_hardware_id == self._index)
        except (RuntimeError, StopIteration) as error:
            raise MissingPackageError(
                f"{what} that needs JAX's own GPU plugin, and JAX does not see {self.device}.",
                location=location,
                details=[str(error)],
                remedy=f"Install `jax[{self.target.platform}]` and do not leave it out of JAX_PLATFORMS, "
                "or do that operation in torch.",
            ) from None
        exchange = Exchange(program, device)
        warnings.warn(
            f"{location}: {what} that runs through JAX's GPU plugin, which costs a copy and cannot be captured in "
            "a CUDA graph. Do that operation in torch to avoid it.",
            KernelWarning,
            stacklevel=2,
        )

        def run(tensors: Tensors) -> list[torch.Tensor]:
            why = f"{what} that runs on JAX's stream"
            self._require_no_capture(why, location, "Do that operation in torch or inside the kernel.")
            with torch.cuda.device(self._index):
                return _taken_over(exchange.borrow(tensors))

        return run


def _taken_over(borrowed: Tensors) -> list[torch.Tensor]:
    """Copy results into torch's memory. JAX reuses its own as soon as the last reference goes."""
    copies, copied = [tensor.clone() for tensor in borrowed], torch.cuda.Event()
    copied.record()
    _BORROWED.append((copied, borrowed))
    for _ in range(len(_BORROWED)):
        try:
            event, lent = _BORROWED.popleft()
        except IndexError:  # another thread took it
            break
        if not event.query():
            _BORROWED.append((event, lent))
    return copies
