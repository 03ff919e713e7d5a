"""Read Python values out of Dynamo while it traces. Importing this imports Dynamo, which is slow."""

import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch._dynamo import graph_break, variables
from torch._dynamo.comptime import ComptimeContext as Context
from torch._dynamo.comptime import comptime
from torch._dynamo.exc import Unsupported
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, CallMethodItemSource, GlobalSource, NumpyTensorSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Translator
from torch._dynamo.variables import VariableTracker
from torch._dynamo.variables.builder import VariableBuilder

__all__ = ["Context", "comptime", "graph_break"]


class NotConstant(Exception):
    """`args[0]` describes a value that Dynamo knows only symbolically."""


def local_value(context: Context, name: str) -> Any:
    """In a `comptime` callback, return a local of the traced frame, and guard on it. Tensors are fake."""
    return _value(_variable(context, name))


def local_type(context: Context, name: str) -> type:
    try:
        return _variable(context, name).python_type()
    except NotImplementedError:
        return object


def local_attributes(context: Context, name: str) -> list[str]:
    """Return the names in an instance's `__dict__`, but for NumPy's arrays, which cannot be constants."""
    variable = _variable(context, name)
    attributes = dict(getattr(getattr(variable, "value", None), "__dict__", {}))
    attributes |= _translator(context).output.side_effects.store_attr_mutations.get(variable, {})

    def is_array(item: VariableTracker) -> bool:
        if type(item) is variables.NumpyNdarrayVariable:
            return bool(item.as_proxy().node.meta["example_value"].ndim)
        return type(item) is np.ndarray

    return [attribute for attribute, item in attributes.items() if not is_array(item)]


def unchanged_inputs(context: Context, name: str) -> list[bool]:
    """For each tensor of a local list, whether it is an input of the graph that nothing has written to yet."""
    nodes = [item.realize().as_proxy().node for item in _variable(context, name).items]  # type: ignore[attr-defined]
    examples = [node.meta["example_value"] for node in nodes]
    return [
        node.op == "placeholder" and not fake.is_inference() and not fake._version and fake._base is None
        for node, fake in zip(nodes, examples)
    ]


def has_changed(context: Context, value: object) -> bool:
    """Whether the code that has been traced so far changes an object that was there before."""
    effects = _translator(context).output.side_effects
    return value in effects and bool(effects.is_modified(effects[value]))


def has_assigned(context: Context, name: str) -> bool:
    """Whether the code that has been traced so far assigns to a global of this name, in any module."""
    stores = _translator(context).output.side_effects.store_attr_mutations
    owners = (variables.NewGlobalVariable, variables.PythonModuleVariable)
    return any(name in names for owner, names in stores.items() if isinstance(owner, owners))


class _Condition:
    def __init__(self, test: Callable[[], bool]) -> None:
        self._test = test

    @property
    def holds(self) -> bool:
        return self._test()


def guard_on(context: Context, test: Callable[[], bool]) -> None:
    """Let the graph that is being traced run only while `test()` is true."""
    output = _translator(context).output
    source = GlobalSource(output.install_global_by_id("torch_pallas_condition", _Condition(test)))
    install_guard(AttrSource(source, "holds").make_guard(GuardBuilder.CONSTANT_MATCH))


def _variable(context: Context, name: str) -> VariableTracker:
    return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize()


def _translator(context: Context) -> Translator:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator()


def _numpy_scalar(variable: VariableTracker) -> np.generic:
    """Return a NumPy scalar's value. Dynamo treats those as data, but a scale such as `1 / np.sqrt(d)` is static."""
    node, source = variable.as_proxy().node, variable.source
    if node.meta["example_value"].ndim or (source is None and not _needs_no_input(node)):
        raise NotConstant("a NumPy value, which torch.compile treats as data")
    if source is not None:
        scalar = source.base if isinstance(source, NumpyTensorSource) else source
        install_guard(CallMethodItemSource(scalar).make_guard(GuardBuilder.EQUALS_MATCH))
    return variable.get_real_value().numpy()[()]


def _needs_no_input(node: torch.fx.Node) -> bool:
    return node.op.startswith("call") and all(map(_needs_no_input, node.all_input_nodes))


def _value(variable: VariableTracker) -> Any:
    variable = variable.realize()
    if isinstance(variable, variables.TupleVariable) and variable.python_type() is tuple:
        return tuple(_value(item) for item in variable.items)
    if isinstance(variable, variables.SymNodeVariable):
        return variable.evaluate_expr()
    if isinstance(variable, variables.NumpyNdarrayVariable):
        return _numpy_scalar(variable)
    if isinstance(variable, variables.TensorVariable):
        return variable.as_proxy().node.meta["example_value"]
    try:
        if isinstance(variable, variables.NestedUserFunctionVariable):
            return variable.get_function()
        value = variable.guard_as_python_constant()
    except (NotImplementedError, Unsupported) as error:
        raise NotConstant(f"a {type(variable).__name__} that was made inside the compiled code") from error
    if isinstance(value, types.FunctionType) and variable.source is not None:
        # Dynamo compares functions by their code alone, and two closures may share that.
        install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
    return value


def set_local(context: Context, name: str, value: object) -> None:
    """In a `comptime` callback, set a local of the traced frame to nested tuples of constants."""
    translator = _translator(context)

    def variable(part: object) -> VariableTracker:
        if type(part) is tuple:
            return variables.TupleVariable([variable(item) for item in part])
        if variables.ConstantVariable.is_literal(part):
            return variables.ConstantVariable.create(part)
        # Dynamo can rebuild an instance after the graph only if it knows where to find its class.
        source = GlobalSource(translator.output.install_global_by_id("torch_pallas_constant", part))
        translator.output.update_co_names(source.global_name)
        return VariableBuilder(translator.output.root_tx, source)(part)

    translator.symbolic_locals[name] = variable(value)
