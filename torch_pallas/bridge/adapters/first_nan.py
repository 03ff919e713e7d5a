"""Under `tp.debug`, look at each call's results, and trace a NaN in them to where it came from."""

import bisect
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import jax
import numpy as np
import torch

from torch_pallas._private import kernels, meshes, xla_cpu
from torch_pallas._private.types import Array
from torch_pallas.backends.dtypes import TO_JAX
from torch_pallas.backends.place import Runner
from torch_pallas.errors import KernelError, UnsupportedError
from torch_pallas.executor import nans
from torch_pallas.executor.nans import CheckedOp, Controls, Sighting
from torch_pallas.ir.program import Program
from torch_pallas.ir.record import describe
from torch_pallas.ir.traits import ELEMENTWISE

# The program is all small operations, and is run a few dozen times at most.
_QUICKLY = {"xla_backend_optimization_level": 1} | (
    {"xla_cpu_use_fusion_emitters": False} if kernels.UPDATES_WHOLE_ROWS else {}
)


@dataclass(frozen=True)
class Watched:
    program: Program
    title: str  # "softmax", or "The backward of softmax"
    target: str
    inputs: Sequence[str]  # as the user calls them, as far as the user sees them
    results: Sequence[str]  # those that the caller gets. Residuals may hold anything
    tracing: Callable[[], AbstractContextManager[None]]


def _nans_in(tensor: torch.Tensor) -> torch.Tensor | None:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    mask = (tensor.float() if tensor.element_size() == 1 else tensor).isnan()
    return mask if mask.any() else None


def watching(run: Runner, watched: Watched) -> Runner:
    search = functools.cache(lambda: _Search(watched))

    def checked(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        before = [x.clone() if n in watched.program.donated else x for n, x in enumerate(tensors)]
        results = run(tensors)
        for position, name in enumerate(watched.results):
            if (mask := _nans_in(results[position])) is not None:
                first = torch.nonzero(mask.cpu())[0].tolist()
                seen = f"{int(mask.sum())} of the {mask.numel()} elements of {name} are NaN, the first at {first}"
                with watched.tracing(), jax.default_device(xla_cpu.device()):
                    raise search().explain(before, position, seen)
        return results

    return checked


def _as_array(tensor: torch.Tensor, dtype: np.dtype) -> np.ndarray:
    data = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().reshape(-1).view(torch.uint8)
    return data.numpy().view(TO_JAX[tensor.dtype]).reshape(tensor.shape).astype(dtype)


class _Search:
    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._sites: list[CheckedOp] = []
        program = watched.program
        function = nans.watched(program, self._sites)
        is_sharded = meshes.mesh_of(program.jaxpr) is not None
        self._function = (
            meshes.jit_on_cpus(function, program.jaxpr)
            if is_sharded
            else jax.jit(function, compiler_options=_QUICKLY)
        )

    def explain(self, tensors: Sequence[torch.Tensor], position: int, seen: str) -> KernelError:
        watched = self._watched
        arrays = [_as_array(x, aval.dtype) for x, aval in zip(tensors, watched.program.in_avals)]
        try:
            error = self._origin(arrays, position)
        except UnsupportedError as refusal:
            error = self._error("gives NaN, and cannot be traced on the CPU", None, refusal.summary)
        error.details += (seen,)
        return error

    def _origin(self, arrays: list[np.ndarray], position: int) -> KernelError:
        def run(inputs: Sequence[np.ndarray], **controls: float) -> tuple[bool, Sighting]:
            typed = [np.asarray(controls.get(name, x), type(x)) for name, x in Controls()._asdict().items()]
            results, count = self._function(*typed, *inputs), len(Sighting._fields)
            return bool(np.isnan(np.asarray(results[count + position])).any()), Sighting(*results[:count])

        has_nan, whole = run(arrays)
        if not has_nan:
            remedy = "Look for padding or unwritten memory that it uses, or a product that overflows there."
            return self._error(
                f"gives NaN on {self._watched.target}, and none in its meaning on the CPU", None, remedy
            )
        times = range(int(whole.time) + 2)
        clean = [np.where(np.isnan(x), np.ones_like(x), x) if nans.is_inexact(x.dtype) else x for x in arrays]
        for n in (n for n, x in enumerate(arrays) if nans.is_inexact(x.dtype) and np.isnan(x).any()):
            reaches, sighting = run(
                [*clean[:n], arrays[n], *clean[n + 1 :]], blank=0, last_birth=0, sees_loads=True
            )
            if reaches:
                name = (
                    self._watched.inputs[n]
                    if n < len(self._watched.inputs)
                    else "a saved value or a gradient"
                )
                first = np.argwhere(np.isnan(arrays[n]))[0].tolist()
                return self._error(
                    f"is given a NaN in {name}, at {first}", sighting, "Look at what computed it."
                )
        if run(clean, last_birth=0)[0]:
            # The last load that the NaN needs is one of memory that no NaN was stored to.
            after = bisect.bisect(
                times, False, key=lambda time: not run(clean, last_birth=0, first_load=time)[0]
            )
            if after == len(times):
                remedy = (
                    "Write every element of an output, or start it from an input with input_output_aliases."
                )
                return self._error(
                    "gives NaN where it writes nothing, or copies unwritten memory", None, remedy
                )
            loads = functools.partial(run, clean, last_birth=0, first_load=nans.NEVER, sees_loads=True)
            sighting = loads(site=int(loads(from_time=after - 1)[1].site))[1]
            remedy = "Write it before it is read, or drop the padding with jnp.where: 0 * NaN is NaN."
            return self._error(
                "uses padding or memory that nothing has written, which holds NaN", sighting, remedy
            )
        birth = bisect.bisect(times, False, key=lambda time: run(clean, last_birth=time)[0])
        return self._error("makes a NaN", run(clean, from_time=birth)[1], None, is_birth=True)

    def _error(
        self, what: str, sighting: Sighting | None, remedy: str | None, is_birth: bool = False
    ) -> KernelError:
        program, title = self._watched.program, self._watched.title
        if sighting is None or sighting.site < 0:
            return KernelError(f"{title} {what}.", location=program.location, remedy=remedy)
        site = self._sites[int(sighting.site)]
        result, refs = site.eqn.outvars[0].aval, ", ".join(f"`{name}`" for name in site.sources)
        element = (
            [int(i) for i in np.unravel_index(int(sighting.element), result.shape)] if result.size else []
        )
        if is_birth:
            details = [f"{_operation(site, sighting.operands)} gives NaN at {element} of {describe(result)}"]
            details += [f"its operands come from {refs}"] * bool(refs)
        else:
            details = [f"it loads NaN from {refs or 'a scoped ref'}, at {element} of {describe(result)}"]
        if site.call is None:
            where = ", outside its kernels" if program.calls else ""
        else:
            step = tuple(np.asarray(sighting.step)[: len(site.call.grid)].tolist())
            where = f"; it is read at grid step {step}" if not is_birth else f" at grid step {step}"
            where = where if step else ""
        location = site.location or (site.call.location if site.call else program.location)
        return KernelError(f"{title} {what}{where}.", location=location, details=details, remedy=remedy)


def _operation(site: CheckedOp, operands: Array) -> str:
    name = site.eqn.primitive.name
    shown = [f"{x:g}" for x in np.asarray(operands)[: len(site.eqn.invars)].tolist()]
    text = f"{name}({', '.join(shown)})" if name in ELEMENTWISE else name
    return text if site.function in (None, name, "true_divide") else f"in {site.function}, {text}"
