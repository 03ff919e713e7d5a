"""Read Python values out of Dynamo while it traces. Importing this imports Dynamo, which is slow."""

import types
from typing import Any

import numpy as np
from torch._dynamo import graph_break, variables
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, GlobalSource, NumpyTensorSource
from torch._dynamo.variables.builder import VariableBuilder

__all__ = ["NotConstant", "comptime", "graph_break", "local_type", "local_value", "set_local"]

_BY_IDENTITY = (variables.UserDefinedObjectVariable, variables.UnspecializedNNModuleVariable)


class NotConstant(Exception):
    """`args[0]` describes a value that Dynamo knows only symbolically."""


def local_value(context: Any, name: str) -> Any:
    """In a `comptime` callback, return a local of the traced frame, and guard on it. Tensors are fake."""
    return _value(_variable(context, name), _translator(context))


def local_type(context: Any, name: str) -> type:
    try:
        return _variable(context, name).python_type()
    except NotImplementedError:
        return object


def _variable(context: Any, name: str) -> Any:
    return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize()


def _translator(context: Any) -> Any:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator()


def _numpy_scalar(variable: Any, translator: Any) -> Any:
    """Dynamo treats NumPy's scalars as data, but a scale such as `1 / np.sqrt(depth)` is a static."""
    node, output = variable.as_proxy().node, translator.output
    if node.meta["example_value"].ndim == 0:
        if variable.source is not None:
            source = (
                variable.source.base if isinstance(variable.source, NumpyTensorSource) else variable.source
            )
            name = source.name() if callable(source.name) else source.name
            value = eval(name, {"L": output.local_scope, "G": output.global_scope})
            if isinstance(value, np.generic):
                install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))
                return value
        elif _needs_no_input(node):
            return variable.get_real_value().numpy()[()]
    raise NotConstant("a NumPy value, which torch.compile treats as data")


def _needs_no_input(node: Any) -> bool:
    return node.op.startswith("call") and all(map(_needs_no_input, node.all_input_nodes))


def _value(variable: Any, translator: Any) -> Any:
    variable = variable.realize()
    if isinstance(variable, variables.TupleVariable) and variable.python_type() is tuple:
        return tuple(_value(item, translator) for item in variable.items)
    if isinstance(variable, variables.SymNodeVariable):
        return variable.evaluate_expr()
    if isinstance(variable, variables.NumpyNdarrayVariable):
        return _numpy_scalar(variable, translator)
    if isinstance(variable, variables.TensorVariable):
        return variable.as_proxy().node.meta["example_value"]
    try:
        if isinstance(variable, variables.NestedUserFunctionVariable):
            return variable.get_function()
        value = variable.guard_as_python_constant()
    except Exception as error:
        raise NotConstant(f"a {type(variable).__name__} that was made inside the compiled code") from error
    if isinstance(value, types.FunctionType) and variable.source is not None:
        # Dynamo compares functions by their code alone, and two closures may share that.
        install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
    elif type(variable) in _BY_IDENTITY and variable.source is not None:
        # It is compared by identity, and a setting on it may change between calls.
        for name, attribute in getattr(value, "__dict__", {}).items():
            if not name.startswith("_") and variables.ConstantVariable.is_literal(attribute):
                install_guard(AttrSource(variable.source, name).make_guard(GuardBuilder.CONSTANT_MATCH))
    return value


def set_local(context: Any, name: str, value: Any) -> None:
    """In a `comptime` callback, set a local of the traced frame to nested tuples of constants."""
    translator = _translator(context)

    def variable(part: Any) -> Any:
        if type(part) is tuple:
            return variables.TupleVariable([variable(item) for item in part])
        if variables.ConstantVariable.is_literal(part):
            return variables.ConstantVariable.create(part)
        # Dynamo can rebuild an instance after the graph only if it knows where to find its class.
        source = GlobalSource(translator.output.install_global_by_id("torch_pallas_constant", part))
        translator.output.update_co_names(source.global_name)
        return VariableBuilder(translator.output.root_tx, source)(part)

    translator.symbolic_locals[name] = variable(value)
