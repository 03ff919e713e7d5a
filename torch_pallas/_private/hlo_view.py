"""A StableHLO module as plain records, so that it can be read without MLIR's own types."""

import functools
import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from torch_pallas._private import stablehlo

_TENSOR = re.compile(r"tensor<((?:\d+x)*)([^>,]+)")


@dataclass(frozen=True)
class HloValue:
    id: Hashable
    array: jax.ShapeDtypeStruct  # a scalar for a token or a tuple


@dataclass(frozen=True)
class Block:
    arguments: list[HloValue]
    operations: list["Operation"]  # the last one returns the block's results


class Operation:
    def __init__(self, operation: Any) -> None:
        self._operation = operation
        self.name: str = operation.name.partition(".")[2]
        self.operands = [*map(_value, operation.operands)]
        self.results = [*map(_value, operation.results)]

    @functools.cached_property
    def regions(self) -> list[Block]:
        return [_block(block) for region in self._operation.regions for block in region.blocks]

    def attribute(self, name: str) -> str:
        """As MLIR prints it, or empty where there is none."""
        attributes = self._operation.attributes
        return str(attributes[name]) if name in attributes else ""


@dataclass(frozen=True)
class Module:
    functions: Mapping[str, Operation]
    partitions: int
    owner: Any  # MLIR frees the operations with it


def read(text: str) -> Module:
    module = stablehlo.parse(text)
    operations = [Operation(inner.operation) for inner in module.body.operations]
    functions = {op.attribute("sym_name").strip('"'): op for op in operations if op.name == "func"}
    partitions = Operation(module.operation).attribute("mhlo.num_partitions")
    return Module(functions, int(partitions.partition(":")[0] or 1), module)


def _block(block: Any) -> Block:
    return Block([*map(_value, block.arguments)], [Operation(inner.operation) for inner in block.operations])


def _value(value: Any) -> HloValue:
    return HloValue(hash(value), _array(str(value.type)))


@functools.lru_cache(maxsize=1024)
def _array(text: str) -> jax.ShapeDtypeStruct:
    match = _TENSOR.match(text)
    if match is None:
        return jax.ShapeDtypeStruct((), np.int32)
    name = {"i1": "bool", "complex<f32": "complex64", "complex<f64": "complex128"}.get(match[2], match[2])
    for short, long in (("bf", "bfloat"), ("f", "float"), ("ui", "uint"), ("i", "int")):
        name = re.sub(rf"^{short}(?=\d)", long, name)
    return jax.ShapeDtypeStruct(
        tuple(map(int, match[1].split("x")[:-1])), jnp.dtype(name.replace("E", "_e").lower())
    )
