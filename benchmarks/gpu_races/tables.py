"""The integer operands of each launch in a lowered program, on which its loops and branches depend."""

import math
import re

import numpy as np
import torch


def operations(op):
    return [inner.operation for region in op.regions for block in region.blocks for inner in block.operations]


def parsed(stablehlo):
    """The module with its functions written out, and the operations of `main`."""
    from jax.extend.mlir import ir
    from jax.interpreters import mlir

    module = ir.Module.parse(stablehlo, mlir.make_ir_context())
    main, *others = operations(module.operation)
    functions, pending = (
        {function.attributes["sym_name"].value: function for function in others},
        operations(main),
    )
    while pending:
        pending += operations(op := pending.pop())
        if op.name == "func.call":
            copy = functions[op.attributes["callee"].value].clone(ir.InsertionPoint(main)).operation
            *body, end = operations(copy)
            for formal, actual in zip(copy.regions[0].blocks[0].arguments, op.operands):
                formal.replace_all_uses_with(actual)
            for result, value in zip(op.results, end.operands):
                result.replace_all_uses_with(value)
            for inner in body:
                inner.move_before(op)
            pending += body
            op.erase(), copy.erase()
    for function in others:
        function.erase()
    return module, operations(main)


def bytes_of(value):
    *shape, dtype = str(value.type)[len("tensor<") : -1].split("x")
    return math.prod(map(int, shape)) * -(-int(re.search(r"\d+", dtype)[0]) // 8)


def is_launch(op):
    return op.name == "stablehlo.custom_call"


def tables_of(stablehlo, args):
    """For each launch, its int32 operands by position. StableHLO's interpreter runs the code that makes them."""
    from jax.extend.mlir import ir, passmanager
    from jax.extend.mlir.dialects import stablehlo as dialect

    (module, ops), given = parsed(stablehlo), [arg.numpy() for arg in args if isinstance(arg, torch.Tensor)]
    main, launches = module.body.operations[0], [*filter(is_launch, ops)]
    block, is_table = main.regions[0].blocks[0], lambda value: str(value.type).endswith("i32>")
    with module.context, ir.Location.unknown():
        inputs, unused = [], [result for op in launches for result in op.results]
        for value in block.arguments:
            is_given = given and is_table(value) and tuple(value.type.shape) == given[0].shape
            inputs.append(given.pop(0) if is_given else np.zeros((), np.int32))
            unused += [] if is_given else [value]
        for value in unused:
            zeros = ir.Attribute.parse(f"dense<{'0.0' if 'f' in str(value.type) else 0}> : {value.type}")
            with ir.InsertionPoint.at_block_begin(block):
                made = ir.Operation.create("stablehlo.constant", [value.type], attributes={"value": zeros})
            value.replace_all_uses_with(made.result)
            value.set_type(ir.Type.parse("tensor<i32>"))
        places = [(n, at) for n, op in enumerate(launches) for at, v in enumerate(op.operands) if is_table(v)]
        wanted = [launches[n].operands[at] for n, at in places]
        ir.Operation.create("func.return", [], wanted, ip=ir.InsertionPoint(ops[-1]))
        for op in (ops[-1], *launches):
            op.erase()
        kind = ir.FunctionType.get(
            [value.type for value in block.arguments], [value.type for value in wanted]
        )
        main.attributes["function_type"] = ir.TypeAttr.get(kind)
        del main.attributes["res_attrs"]
        dialect.register_stablehlo_passes()
        for op in operations(main)[-2::-1]:  # Nothing reads the large arrays now.
            if not any(list(result.uses) for result in op.results):
                op.erase()
        passmanager.PassManager.parse("builtin.module(func.func(chlo-legalize-to-stablehlo))").run(
            module.operation
        )
        arrays = dialect.eval_module(module, [ir.DenseElementsAttr.get(x.copy()) for x in inputs])
    tables = [{} for _ in launches]
    for (n, at), array in zip(places, arrays):
        tables[n][at] = np.array(array).ravel()
    return tables
