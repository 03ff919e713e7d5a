"""Run JAX functions through the GPU back end and through Pallas's own interpreter."""

import jax
import numpy as np
from jax.experimental import pallas as pl

from torch_pallas.backends import gpu
from torch_pallas.backends.host.launches import kernels_in
from torch_pallas.ir.emit import emit
from torch_pallas.ir.program import Program
from torch_pallas.targets import find_target

SM90 = find_target("sm90")


def traced(function, *args):
    return Program.trace(lambda *arrays: jax.tree.leaves(function(*arrays)), args, "kernel")


def repaired(function, *args, target=SM90):
    return gpu.repair(traced(function, *args), target)


def kernel_of(function, *args):
    (kernel,) = kernels_in(repaired(function, *args))
    return kernel


def simulated(function, *args):
    return [np.asarray(result) for result in gpu.simulate(repaired(function, *args), SM90)(*args)]


def compiled(program, target=SM90):
    return gpu.compile(gpu.lower(program, target), target)


def interpreted(function, *args):
    program = traced(function, *args).map_calls(lambda call, args: emit(call, args, interpret=True))
    # Fused, a store may overwrite what its value has yet to read.
    return jax.jit(program.__call__, compiler_options={"xla_disable_hlo_passes": "fusion"})(*args)


def as_kernel(function):
    """One step that loads every input, applies `function` and stores every result."""
    flat = lambda *values: jax.tree.leaves(function(*values))

    def kernel(*args):
        def body(*refs):
            for ref, value in zip(refs[len(args) :], flat(*(ref[...] for ref in refs[: len(args)]))):
                ref[...] = value

        return pl.pallas_call(body, out_shape=jax.eval_shape(flat, *args))(*args)

    return kernel


def assert_close(found, expected, tolerance=2e-5):
    """Integers must be equal. The error of a float may be relative to itself or to the typical one."""
    for position, (ours, theirs) in enumerate(zip(found, jax.tree.leaves(expected), strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), position
        if ours.dtype.kind in "biu":
            np.testing.assert_array_equal(ours, theirs, err_msg=f"result {position}")
            continue
        allowed = tolerance if ours.dtype.itemsize > 2 else 2**-7
        ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
        typical = np.median(np.append(abs(theirs[np.isfinite(theirs)]), 1e-30))
        np.testing.assert_allclose(ours, theirs, allowed, allowed * typical, err_msg=f"result {position}")
