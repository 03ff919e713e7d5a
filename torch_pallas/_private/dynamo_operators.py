"""Importing this lets Dynamo trace `~x` for an object of a user's class, which that of torch 2.9 cannot."""

from typing import Any

from torch._dynamo import variables

from torch_pallas._private import patches


def _invert(builtin: Any, translator: Any, operand: Any) -> Any:
    is_object = isinstance(operand, variables.UserDefinedObjectVariable)
    return operand.call_method(translator, "__invert__", [], {}) if is_object else None


if not hasattr(patches.DYNAMO_INVERT.holder(), patches.DYNAMO_INVERT.name):
    patches.DYNAMO_INVERT.add(_invert)
