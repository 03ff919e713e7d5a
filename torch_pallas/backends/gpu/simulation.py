"""Run a repaired program on the CPU, with each payload's own IR interpreted by NumPy."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from torch_pallas._private import jaxprs
from torch_pallas._private.types import Equation
from torch_pallas.backends.gpu.codegen.memory import stored_as
from torch_pallas.backends.gpu.kernel import Kernel
from torch_pallas.backends.gpu.ttir import machine, tensors
from torch_pallas.backends.host.launches import LAUNCH, Argument
from torch_pallas.errors import KernelError, UnsupportedError
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.program import Program
from torch_pallas.ir.regions import KERNELS
from torch_pallas.targets import GpuTarget


def _unchanged(eqn: Equation, *operands: Any) -> Any:
    results = [jnp.reshape(x, var.aval.shape) for x, var in zip(operands, eqn.outvars)]
    return results if eqn.primitive.multiple_results else results[0]


_COLLECTIVES = (
    "psum psum_invariant pmax pmin pvary ppermute all_gather all_gather_invariant all_to_all reduce_scatter"
)
_ALONE = {**dict.fromkeys(_COLLECTIVES.split(), _unchanged), "axis_index": lambda eqn: np.int32(0)}


def run_kernel(kernel: Kernel, arrays: Sequence[np.ndarray], seed: int = 0) -> None:
    """Do what a launch does, given a contiguous array for each operand and result."""
    pairs = zip((*kernel.operands, *kernel.results), arrays, strict=True)
    machine.run(
        kernel.code,
        kernel.programs,
        [(a.name, x.reshape(-1).view(stored_as(a.dtype))) for a, x in pairs],
        seed,
    )


def _uninitialised(argument: Argument) -> np.ndarray:
    dtype = argument.dtype
    return np.full(
        argument.shape,
        np.nan if tensors.is_float(dtype) else True if dtype.kind == "b" else np.iinfo(dtype).max,
        dtype,
    )


def simulate(repaired: Program, target: GpuTarget) -> Callable[..., Sequence[Any]]:
    """The function takes concrete arrays. Each launch gets another order of programs, the same in every run."""
    for eqn in (eqn for eqn in jaxprs.equations(repaired.jaxpr) if eqn.primitive.name in KERNELS):
        raise UnsupportedError(
            f"{repaired.name} cannot be simulated for {target}: it holds a kernel for Mosaic GPU, which has no "
            "simulator here.",
            location=jaxprs.location_of(eqn) or repaired.location,
            remedy="Outside tp.simulate, CPU tensors give the kernel's meaning, which says nothing of the GPU.",
        )

    def run(*args: Any) -> Sequence[Any]:
        seeds = itertools.count()

        def launch(eqn: Equation, *operands: Any) -> list[Any]:
            kernel = eqn.params["kernel"]
            given = [np.asarray(operand, a.dtype, order="C") for operand, a in zip(operands, kernel.operands)]
            pairs = zip(kernel.results, kernel.starts)
            results = [_uninitialised(a) if start is None else given[start].copy() for a, start in pairs]
            run_kernel(kernel, [*given, *results], next(seeds))
            return [jnp.asarray(result) for result in results]

        def on_one_device(eqn: Equation, *operands: Any) -> Any:
            """On a mesh of one, a shard is the whole array and a collective changes nothing."""
            if eqn.params["mesh"].size > 1:
                raise KernelError(
                    f"{repaired.name} cannot be simulated for {target} on a mesh of several devices.",
                    location=jaxprs.location_of(eqn),
                    remedy="Simulate the kernel on one shard, outside shard_map.",
                )
            return evaluate(eqn.params["jaxpr"], operands, rules | _ALONE)

        rules = {LAUNCH.name: launch, "shard_map": on_one_device}
        # Without jit, loops and branches around a launch run in Python.
        with jaxprs.x64(repaired.x64), jax.disable_jit():
            return evaluate(repaired.jaxpr, args, rules)

    return run
