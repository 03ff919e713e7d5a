"""Compile for JAX's CPU client, and call the executable with no Python in between."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax._src import config
from jax._src.lib import _jax, xla_client

from torch_pallas._private import stablehlo

# The (object, attribute) of each JAX setting that changes what a function traces to.
TRACE_SETTINGS = ((config.enable_x64, "value"), (config.default_matmul_precision, "value"))

import_buffer: Callable[..., Any] = _jax.dlpack_managed_tensor_to_buffer  # (capsule, device, stream)
export_buffer: Callable[[Any], Any] = _jax.buffer_to_dlpack_managed_tensor


@functools.cache
def device() -> Any:
    return jax.local_devices(backend="cpu")[0]


def lower(name: str, function: Callable[..., Any], avals: Sequence[Any]) -> Any:
    with jax.default_device(device()):
        return stablehlo.lower_for("cpu", name, function, avals)


def compile(lowered: Any, options: Mapping[str, Any]) -> Any:
    with jax.default_device(device()):
        return lowered.compile(compiler_options=dict(options) or None)


def stands_alone(compiled: Any) -> bool:
    """Whether the executable needs nothing from JAX's Python side: no callbacks, tokens or mesh."""
    call = compiled._executable.unsafe_call
    effects = call.ordered_effects or call.has_unordered_effects or call.has_host_callbacks
    return not effects and len(compiled.runtime_executable().local_devices()) == 1


def serialize(executable: Any) -> bytes:
    return bytes(device().client.serialize_executable(executable))


def deserialize(data: bytes) -> Any:
    return device().client.deserialize_executable(data, xla_client.DeviceList((device(),)))


def execute(executable: Any, buffers: list[Any]) -> list[Any]:
    return [
        shards[0] for shards in executable.execute_sharded(buffers).disassemble_into_single_device_arrays()
    ]
