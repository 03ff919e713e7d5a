"""A script that serves Triton's compiler over its standard streams, one JSON object a line.

The compiler aborts its process on some kernels, so it gets one of its own. This file imports only Triton.
"""

import base64
import json
import os
import re
import subprocess
import sys
import tempfile
from typing import Any

import triton
from triton.backends.compiler import GPUTarget


def compile_text(text: str, target: list[Any], options: dict[str, int]) -> Any:
    """Return Triton's `CompiledKernel`. Triton keeps it on disk, so another process gets it at once."""
    platform, arch, warp_size = target
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "kernel.ttir")
        with open(path, "w") as file:
            file.write(text)
        chip = GPUTarget("hip" if platform == "rocm" else platform, arch, warp_size)
        return triton.compile(path, target=chip, options=options)


def _stack_bytes(kernel: Any) -> int:
    if "amdgcn" in kernel.asm:
        return int(re.findall(r"\.private_segment_fixed_size: *(\d+)", kernel.asm["amdgcn"])[0])
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.kernel)
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    return int(re.findall(r"STACK:(\d+)", usage)[0])


def _described(kernel: Any) -> dict[str, Any]:
    return {
        "shared_bytes": kernel.metadata.shared,
        "tensor_columns": getattr(kernel.metadata, "tmem_size", None) or 0,
        "stack_bytes": _stack_bytes(kernel),
        "signature": list(kernel.src.signature.values()),
        "assembly": kernel.asm["ptx" if "ptx" in kernel.asm else "amdgcn"],
        "binary": base64.b64encode(kernel.kernel).decode(),
    }


def main() -> None:
    # The compiler may print, so replies keep the real standard output to themselves.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        printed_before = os.fstat(2).st_size
        try:
            reply = _described(compile_text(**json.loads(line)))
        except (OSError, MemoryError, ImportError):
            raise  # the machine's fault, which must not read as a refusal
        except Exception as error:  # Triton's passes and ptxas refuse with many kinds
            # MLIR prints its reasons to the standard error, which is a file, and raises without them.
            printed = os.pread(2, 2**20, printed_before).decode(errors="replace")
            reasons = [line.partition("error: ")[2] for line in printed.splitlines() if "error: " in line]
            reply = {"error": "\n".join([str(error) or repr(error), *reasons[:3]])}
        print(json.dumps(reply), file=replies, flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
