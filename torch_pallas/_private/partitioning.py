"""Edit the GSPMD annotations of a StableHLO module."""

from typing import Any

import numpy as np
from jax._src.lib import xla_client
from jax._src.lib.mlir import ir
from jax._src.lib.mlir.dialects import func, hlo

from torch_pallas._private.stablehlo import operations

_SHARDING = "mhlo.sharding"


def replicate(module: Any) -> None:
    """Make every device compute all of the module, on whole operands. The partitioner then keeps out of it."""
    with module.context, ir.Location.unknown():
        main = ir.SymbolTable(module.operation)["main"]
        block = main.regions[0].blocks[0]
        with ir.InsertionPoint.at_block_begin(block):
            for argument in block.arguments:
                uses = [(use.owner, use.operand_number) for use in argument.uses]
                own = _annotated(
                    _annotated(argument, "Sharding", "{replicated}"), "SPMDFullToShardShape", "{manual}"
                )
                for owner, position in uses:
                    owner.operands[position] = own
        end = next(operation for operation in block.operations if isinstance(operation, func.ReturnOp))
        with ir.InsertionPoint(end):
            for position, result in enumerate(list(end.operands)):
                own = _annotated(result, "Sharding", "{manual}")
                end.operation.operands[position] = _annotated(own, "SPMDShardToFullShape", "{replicated}")


def _annotated(value: Any, target: str, sharding: str) -> Any:
    call = hlo.CustomCallOp([value.type], [value], call_target_name=ir.StringAttr.get(target))
    call.attributes[_SHARDING] = ir.StringAttr.get(sharding)
    return call.result


def place(module: Any, devices: np.ndarray) -> None:
    """Move a module for `len(devices)` partitions to more, or to others: each in row `i` becomes partition `i`."""
    with module.context, ir.Location.unknown():
        for operation in list(operations(module.operation)):
            attributes = operation.attributes
            if _SHARDING in attributes:
                attributes[_SHARDING] = ir.StringAttr.get(_placed(attributes[_SHARDING].value, devices))
            for name in ("replica_groups", "source_target_pairs"):
                if name in attributes:
                    groups = _numbers(attributes[name])
                    # Each column of `devices` is a whole copy of the program, and talks only to itself.
                    moved = np.concatenate([column[groups] for column in devices.T])
                    attributes[name] = ir.DenseIntElementsAttr.get(np.ascontiguousarray(moved, np.int64))
            if operation.name == "stablehlo.partition_id":
                _renumber(operation, devices)


def _numbers(attribute: Any) -> np.ndarray:
    return np.array(list(ir.DenseIntElementsAttr(attribute))).reshape(attribute.type.shape)


def _placed(text: str, devices: np.ndarray) -> str:
    sharding = xla_client.HloSharding.from_string(text)
    if sharding.is_replicated() or sharding.is_manual() or not sharding.is_tiled():
        return text
    tiles, copies = list(sharding.tile_assignment_dimensions()), devices.shape[1]
    if sharding.replicate_on_last_tile_dim():
        copies *= tiles.pop()
    numbers = ",".join(map(str, devices[list(sharding.tile_assignment_devices())].ravel()))
    if copies == 1:
        return f"{{devices={tiles}{numbers}}}".replace(" ", "")
    return f"{{devices={[*tiles, copies]}{numbers}".replace(" ", "") + " last_tile_dim_replicate}"


def _renumber(operation: Any, devices: np.ndarray) -> None:
    rows = np.empty(devices.size, np.uint32)
    rows[devices] = np.arange(len(devices))[:, None]
    with ir.InsertionPoint(operation):
        table = hlo.constant(ir.DenseElementsAttr.get(rows, signless=False))
        row = hlo.dynamic_slice(table, [hlo.partition_id()], ir.DenseI64ArrayAttr.get([1]))
        operation.result.replace_all_uses_with(hlo.reshape(operation.result.type, row))
    operation.erase()
