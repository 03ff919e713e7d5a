"""A script that serves libtpu's compiler over its standard streams, one JSON object a line.

libtpu can abort the process that loads it, so it gets one of its own. This file imports only JAX.
"""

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
from jax._src.lib import xla_client
from jax._src.lib.mlir import ir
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


def main() -> None:
    # libtpu may print, so replies keep the real standard output to themselves.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    xla_bridge.get_backend("cpu")
    for line in sys.stdin:
        try:
            reply = compile_module(**json.loads(line))
        except Exception as error:
            reply = {"error": str(error) or repr(error)}
        print(json.dumps(reply), file=replies, flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
