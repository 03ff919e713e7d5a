"""Run functions as native kernels, between pages that may not be touched."""

import contextlib
import ctypes
import mmap
from unittest import mock

import jax
import numpy as np
import torch
from jax.experimental import pallas as pl

import torch_pallas as tp
from torch_pallas.backends.cpu import policy
from torch_pallas.backends.cpu.kernel import Kernel
from torch_pallas.backends.dtypes import TO_JAX, TO_TORCH
from torch_pallas.backends.host.launches import kernels_in
from torch_pallas.bridge.offline.lowered import plan_on
from torch_pallas.targets import CPU


def repaired(kernel, *tensors):
    return plan_on(kernel, tensors, None, CPU, "a test")[0].repaired


def native_kernels(kernel, *tensors):
    program = repaired(kernel, *tensors)
    assert not program.calls, program.rewrites
    return kernels_in(program)


def to_torch(array):
    array = np.array(array, order="C")
    return torch.from_numpy(array.reshape(-1).view(np.uint8)).view(TO_TORCH[array.dtype]).reshape(array.shape)


def to_numpy(tensor):
    return tensor.reshape(-1).view(torch.uint8).numpy().view(TO_JAX[tensor.dtype]).reshape(tensor.shape)


def whole(function):
    """A kernel with no grid that applies `function`, which may return several arrays."""

    def kernel(*args):
        def body(*refs):
            results = function(*(ref[...] for ref in refs[: len(args)]))
            for ref, result in zip(refs[len(args) :], jax.tree.leaves(results), strict=True):
                ref[...] = result

        return pl.pallas_call(body, jax.tree.leaves(jax.eval_shape(function, *args)))(*args)

    return tp.kernel(
        lambda *args: jax.tree.unflatten(jax.tree.structure(jax.eval_shape(function, *args)), kernel(*args))
    )


def natively(function, *arrays):
    """Return the results of `function` as a list of NumPy arrays."""
    kernel, tensors = whole(function), list(map(to_torch, arrays))
    with guard_pages():
        assert native_kernels(kernel, *tensors)
        return list(map(to_numpy, jax.tree.leaves(kernel(*tensors))))


def as_if_large():
    """Small kernels that are loaded meanwhile are tiled, cut into partial sums and shared among threads."""
    limits = {"WORTH_THREADS": 4, "_AIM": 64, "_AIM_WITH_DOTS": 256, "_LEAST_RUN": 4, "_LEAST_SIDE": 4}
    return mock.patch.multiple(policy, **limits)


def _guarded(tensor, at_end):
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, size + 2 * mmap.PAGESIZE)
    raw = torch.frombuffer(memory, dtype=torch.uint8)
    for page in (0, mmap.PAGESIZE + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(raw.data_ptr() + page), mmap.PAGESIZE, 0) == 0
    first = mmap.PAGESIZE + (size - tensor.nbytes) * at_end
    return raw[first : first + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@contextlib.contextmanager
def guard_pages():
    """Kernels that are loaded meanwhile run twice: with each array right after such a page, and right before one."""
    unguarded = Kernel.launcher

    def launcher(kernel):
        launch = unguarded(kernel)

        def guarded(tensors):
            for at_end in (False, True):
                copies = {id(tensor): _guarded(tensor, at_end) for tensor in tensors}
                launch([copies[id(tensor)] for tensor in tensors])
            for tensor in tensors[len(kernel.operands) :]:
                tensor.copy_(copies[id(tensor)])

        return guarded

    with mock.patch.object(Kernel, "launcher", launcher):
        yield
