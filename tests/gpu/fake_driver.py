"""Run the CUDA runtime and Triton's real launcher against a stand-in `libcuda`. A script: it patches torch.

The stand-in hands each launch to the simulator, with the grid and the pointers that reached the driver.
"""

import contextlib
import ctypes
import math
import os
import re
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import torch
import triton
from corpus.kernels import CASES

import torch_pallas as tp
from torch_pallas.backends.gpu import compiler, runtime
from torch_pallas.backends.gpu.simulation import run_kernel
from torch_pallas.backends.host.launches import kernels_in
from torch_pallas.comparison import mismatch

STREAM, DEVICE = 0x5EED, 1
BACKEND = Path(triton.__file__).parent / "backends" / "nvidia"
SOURCE = """
typedef struct { unsigned sizes[7]; void *stream; } Launch;
void (*on_launch)(unsigned *, void *, void **);
int cuLaunchKernelEx(Launch *launch, void *function, void **params, void **extra) {
  on_launch(launch->sizes, launch->stream, params);
  return 0;
}
int cuCtxGetCurrent(void **context) { *context = (void *)1; return 0; }
int cuModuleLoadData(void **module, char *image) { *module = (void *)1; return image[1] != 'E'; }
int cuModuleGetFunction(void **function) { *function = (void *)1; return 0; }
int cuFuncGetAttribute(int *value, int which) { *value = which == 0 ? 1024 : 0; return 0; }
int cuDeviceGetAttribute(int *value) { *value = 227 * 1024; return 0; }
"""


def build_driver(folder):
    used = set(re.findall(r"\bcu[A-Z]\w+", "".join(path.read_text() for path in BACKEND.glob("driver.*"))))
    names = [
        name + suffix for name in used - set(re.findall(r"cu[A-Z]\w+", SOURCE)) for suffix in ("", "_v2")
    ]
    (folder / "driver.c").write_text(
        SOURCE + "".join(f"int {name}() {{ return 0; }}\n" for name in set(names))
    )
    library = folder / "libcuda.so.1"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, folder / "driver.c"],
        check=True,
    )
    (folder / "libcuda.so").symlink_to(library)
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def pretend_two_cards():
    current = [0]

    @contextlib.contextmanager
    def on(index):
        current.append(index)
        yield
        current.pop()

    card = types.SimpleNamespace(major=8, minor=9, shared_memory_per_block_optin=99 * 1024)
    torch.cuda.current_device, torch.cuda.device = lambda: current[-1], on
    torch.cuda.get_device_properties, torch.cuda.get_device_capability = lambda _: card, lambda _: (8, 9)
    torch.cuda.is_current_stream_capturing = lambda: False
    torch._C._cuda_getCurrentRawStream = lambda index: STREAM + index
    from triton.backends.nvidia.driver import CudaDriver

    triton.runtime.driver.set_active(CudaDriver())


def main(folder, *names):
    driver, launches, device = build_driver(Path(folder)), [], torch.device("cpu", DEVICE)
    pretend_two_cards()
    target = runtime.target_of(device)

    @ctypes.CFUNCTYPE(
        None, ctypes.POINTER(ctypes.c_uint), ctypes.c_void_p, ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p))
    )
    def on_launch(sizes, stream, params):
        arrays = []
        for position, argument in enumerate((*kernel.operands, *kernel.results)):
            memory = ctypes.c_char * (math.prod(argument.shape) * argument.dtype.itemsize)
            arrays.append(np.frombuffer(memory.from_address(params[position][0]), argument.dtype))
        run_kernel(kernel, arrays)
        launches.append((sizes[:7], stream))

    ctypes.c_void_p.in_dll(driver, "on_launch").value = ctypes.cast(on_launch, ctypes.c_void_p).value
    for case in (case for case in CASES if case.name in names):
        inputs = case.inputs()
        program = tp.lower(tp.kernel(case.fn), inputs, target=target).module.program
        (kernel,) = kernels_in(program)
        (found,) = runtime.load(types.SimpleNamespace(repaired=lambda: program, device=device))(inputs)  # noqa: B023
        shared = compiler.report_on(kernel, target).on_chip_bytes
        assert launches.pop() == (
            [kernel.programs, 1, 1, 32 * kernel.num_warps, 1, 1, shared],
            STREAM + DEVICE,
        )
        assert mismatch(found, case.reference(*inputs), case.tol) is None
        print(target, case.name)


if __name__ == "__main__":
    main(*sys.argv[1:])
