"""Swap functions of a StableHLO module for other modules."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from jax._src.interpreters import mlir
from jax._src.lib.mlir import ir, passmanager
from jax._src.lib.mlir.dialects import func, hlo

from torch_pallas._private.stablehlo import operations


def splice(
    text: str, marker: re.Pattern[str], replacement: Callable[[str], str], aliases: Mapping[int, int]
) -> Any:
    """Return the module `text`, with each function that calls a marked one replaced.

    `replacement(name)` gives the module for the function whose name `marker` found. `aliases` maps
    arguments of the whole module to the results that reuse their memory.
    """
    with mlir.make_ir_context(), ir.Location.unknown():
        module = ir.Module.parse(text)
        symbols, added = ir.SymbolTable(module.operation), dict[str, Any]()
        for call in _calls(module.operation):
            inner = [marker.search(_callee(nested)) for nested in _calls(symbols[_callee(call)].operation)]
            name = next((names[0] for names in inner if names), None)
            if name is not None:
                if name not in added:
                    added[name] = _merge(module, replacement(name), f"{name}_for_chip")
                _redirect(call, added[name])
        passmanager.PassManager.parse("builtin.module(symbol-dce)").run(module.operation)
        _alias(module, aliases)
        return module


def main_of(name: str) -> str:
    """What `splice` calls the entry of the replacement for `name`."""
    return f"{name}_for_chip_main"


def _calls(operation: Any) -> list[Any]:
    return [inner for inner in operations(operation) if inner.name == "func.call"]


def _callee(call: Any) -> str:
    return str(ir.FlatSymbolRefAttr(call.attributes["callee"]).value)


def _merge(module: Any, text: str, prefix: str) -> Any:
    other = ir.Module.parse(text)
    functions = [operation for operation in other.body.operations if isinstance(operation, func.FuncOp)]
    for function in functions:
        old = function.name.value
        for user in functions:
            ir.SymbolTable.replace_all_symbol_uses(old, f"{prefix}_{old}", user.operation)
        ir.SymbolTable.set_symbol_name(function.operation, f"{prefix}_{old}")
        ir.SymbolTable.set_visibility(function.operation, "private")
    with ir.InsertionPoint(module.body):
        copies = [function.operation.clone() for function in functions]
    return next(copy for copy in copies if copy.name.value == f"{prefix}_main")


def _redirect(call: Any, function: Any) -> None:
    with ir.InsertionPoint(call):
        (old,), results = call.results, func.CallOp(function, list(call.operands)).results
        old.replace_all_uses_with(
            hlo.tuple(list(results)) if isinstance(old.type, ir.TupleType) else results[0]
        )
    call.erase()


def _alias(module: Any, aliases: Mapping[int, int]) -> None:
    main = ir.SymbolTable(module.operation)["main"]
    present = main.arg_attrs if "arg_attrs" in main.attributes else [[]] * len(main.type.inputs)
    attributes = [{entry.name: entry.attr for entry in entries} for entries in present]
    for argument, result in aliases.items():
        attributes[argument]["tf.aliasing_output"] = ir.IntegerAttr.get(
            ir.IntegerType.get_signless(32), result
        )
    # An argument that has no memory can be marked as sharded only inside the graph.
    for argument, own in zip(main.arguments, attributes):
        marks = [use.owner.attributes for use in argument.uses]
        marks = [mark for mark in marks if "call_target_name" in mark and "mhlo.sharding" in mark]
        if marks and str(marks[0]["call_target_name"]) == '"Sharding"':
            own.setdefault("mhlo.sharding", marks[0]["mhlo.sharding"])
    main.arg_attrs = ir.ArrayAttr.get([ir.DictAttr.get(entries) for entries in attributes])
    if "mhlo.input_output_alias" in module.operation.attributes:
        del module.operation.attributes["mhlo.input_output_alias"]
