"""A script that serves libtpu's compiler and Mosaic's layout passes over its standard streams, one JSON object a line.

Either can abort the process that it runs in, so they get one of their own. This file imports only JAX.
"""

import base64
import functools
import inspect
import json
import os
import re
import sys
from typing import Any

import numpy as np
from jax._src import compiler, xla_bridge
from jax._src.interpreters import mlir
from jax._src.lib import tpu, xla_client
from jax._src.lib.mlir import ir, passmanager
from jax.experimental import topologies


@functools.cache
def _devices(topology: str) -> list[Any]:
    return list(topologies.get_topology_desc(topology, "tpu").devices)


def compile_module(topology: str, stablehlo: str | None = None, partitions: int = 1) -> dict[str, Any]:
    available = _devices(topology)
    if stablehlo is None:
        return {}
    if partitions > len(available):
        raise ValueError(f"the program needs {partitions} devices and {topology} has {len(available)}")
    devices = available[:partitions]
    options = compiler.get_compile_options(
        num_replicas=1, num_partitions=partitions, device_assignment=np.array([[d.id for d in devices]])
    )
    options.executable_build_options.use_spmd_partitioning = partitions > 1
    options.executable_build_options.use_shardy_partitioner = "sdy." in stablehlo
    if partitions > 1 and "sdy." not in stablehlo:
        # As torch_xla and JAX do: what has no sharding of its own takes the one that suits it.
        build, placed = options.executable_build_options, re.search(r"@main\(.*mhlo\.sharding", stablehlo)
        build.allow_spmd_sharding_propagation_to_output = [True]
        build.allow_spmd_sharding_propagation_to_parameters = [not placed]
    client, device_list = devices[0].client, xla_client.DeviceList(tuple(devices))
    with mlir.make_ir_context():
        module = ir.Module.parse(stablehlo)
        takes_bytes = "computation: bytes" in (inspect.getdoc(client.compile) or "")
        executable = client.compile(
            mlir.module_to_bytecode(module) if takes_bytes else module, device_list, options
        )
    memory = executable.get_compiled_memory_stats()
    return {
        "text": executable.hlo_modules()[0].to_string(),
        "temp_bytes": memory.temp_size_in_bytes,
        "argument_bytes": memory.argument_size_in_bytes,
        "output_bytes": memory.output_size_in_bytes,
        "alias_bytes": memory.alias_size_in_bytes,
        "code_bytes": memory.generated_code_size_in_bytes,
    }


def lay_out(body: str, generation: int, wants_text: bool) -> dict[str, Any]:
    """Run the passes in the order of JAX's last public pipeline, with the chip's registers and matrix unit."""
    chip = f"hardware-generation={generation}"
    registers = f"{chip} sublane-count=8 lane-count=128"
    side = 256 if generation >= 6 else 128
    units = f"mxu-contracting-size={side} mxu-noncontracting-size={side} max-sublanes-in-scratch=72"
    passes = (
        f"tpu-infer-memref-layout{{{registers}}},canonicalize,cse,tpu-canonicalize-mosaic{{{chip}}},"
        f"tpu-infer-vector-layout{{{registers}}},tpu-relayout-insertion{{{registers}}},"
        f"tpu-apply-vector-layout{{{registers} {units}}},canonicalize,cse"
    )
    with mlir.make_ir_context() as context:
        context.allow_unregistered_dialects = True
        tpu.register_dialect(context)
        pipeline = f"builtin.module(mosaic-serde{{serialize=false}},func.func({passes}))"

        def run(verified: bool) -> dict[str, Any]:
            module, manager = ir.Module.parse(base64.b64decode(body)), passmanager.PassManager.parse(pipeline)
            manager.enable_verifier(verified)
            try:
                manager.run(module.operation)
            except ir.MLIRError as error:
                # In the form that libtpu gives the same diagnostic.
                first = error.error_diagnostics[0] if error.error_diagnostics else None
                return {"error": f"{first.message}\n\nat location: {first.location}" if first else str(error)}
            return {"text": module.operation.get_asm(assume_verified=True) if wants_text else ""}

        reply = run(verified=True)
        # These passes pad a ref and not its bitcast, and then reject their own work. libtpu takes such kernels.
        is_their_own_fault = "'tpu.memref_bitcast' op Expected the same dim size" in reply.get("error", "")
        return run(verified=False) if is_their_own_fault else reply


_JOBS: dict[str, Any] = {"compile": compile_module, "lay_out": lay_out}


def main() -> None:
    # libtpu may print, so replies keep the real standard output to themselves.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    xla_bridge.get_backend("cpu")
    for line in sys.stdin:
        request = json.loads(line)
        try:
            reply = _JOBS[request.pop("job")](**request)
        except (RuntimeError, ValueError) as error:  # what XLA's statuses become; any other is our own fault
            reply = {"error": str(error) or repr(error)}
        print(json.dumps(reply), file=replies, flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
