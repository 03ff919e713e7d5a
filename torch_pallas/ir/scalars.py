"""Work out, with NumPy, the scalars that depend on nothing but the grid indices.

A known scalar is an array that broadcasts to the grid, with one entry for each step. None is unknown.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torch_pallas._private import jaxprs
from torch_pallas._private.jaxprs import Equation, Jaxpr, Var
from torch_pallas.ir.interpret import CALLS

Known = np.ndarray | None


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.sign(a) * np.sign(b) * (np.abs(a) // np.abs(b))


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "max": np.maximum,
    "min": np.minimum,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": np.left_shift,
    "shift_right_arithmetic": np.right_shift,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "select_n": lambda which, *cases: functools.reduce(
        lambda chosen, case: np.where(which == case[0], case[1], chosen), enumerate(cases), cases[0]
    ),
    **dict.fromkeys(("convert_element_type", "multiple_of", "max_contiguous", "copy", "pvary"), lambda x: x),
}


def grid_indices(grid: Sequence[int | None]) -> list[Known]:
    """Return the index along each axis. That of an axis with a dynamic size is unknown."""
    return [
        None if size is None else np.arange(size, dtype=np.int32).reshape(-1, *[1] * (len(grid) - axis - 1))
        for axis, size in enumerate(grid)
    ]


def lookup(env: dict[Var, Known], atom: Any) -> Known:
    if not jaxprs.is_literal(atom):
        return env.get(atom)
    return np.asarray(atom.val, atom.aval.dtype) if _is_integer_scalar(atom.aval) else None


def evaluate_known(jaxpr: Jaxpr, args: Sequence[Known], ids: Sequence[Known] = ()) -> list[Known]:
    """Return the results of `jaxpr`. `ids` is what `program_id` gives along each axis."""
    inner = jaxprs.opened(jaxpr)
    env = dict(zip(inner.invars, args))
    for eqn in inner.eqns:
        env.update(zip(eqn.outvars, apply_known(eqn, [lookup(env, atom) for atom in eqn.invars], ids)))
    return [lookup(env, atom) for atom in inner.outvars]


def apply_known(eqn: Equation, args: Sequence[Known], ids: Sequence[Known]) -> list[Known]:
    name = eqn.primitive.name
    unknown: list[Known] = [None] * len(eqn.outvars)
    if not any(_is_integer_scalar(var.aval) for var in eqn.outvars):
        return unknown
    if name == "program_id" and ids:
        return [ids[eqn.params["axis"]]]
    if name in CALLS:
        return evaluate_known(jaxprs.subjaxprs(eqn)[0], args, ids)
    if name == "cond" and args[0] is not None:
        cases = zip(*(evaluate_known(branch, args[1:], ids) for branch in eqn.params["branches"]))
        select = _OPERATIONS["select_n"]
        return [None if any(c is None for c in case) else select(args[0], *case) for case in cases]
    if name not in _OPERATIONS or any(arg is None for arg in args):
        return unknown
    with np.errstate(all="ignore"):
        return [np.asarray(_OPERATIONS[name](*args)).astype(eqn.outvars[0].aval.dtype)]


def _is_integer_scalar(aval: Any) -> bool:
    dtype = getattr(aval, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind in "biu" and aval.shape == ()
