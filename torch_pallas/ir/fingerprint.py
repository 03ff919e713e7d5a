"""A hash of what a traced program computes. Source lines and Python names are not part of it.

Exported programs store these hashes: a change to how they are made needs a new format version there.
"""

import dataclasses
import enum
import hashlib
import re
import uuid
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from torch_pallas._private import jaxprs
from torch_pallas._private.types import Jaxpr

# Names, and derivative rules: a program is differentiated before it is hashed.
_IGNORED = {
    "name",
    "origin",
    "debug_info",
    "interpret",
    "jvp_jaxpr_fun",
    "fwd_jaxpr_thunk",
    "bwd",
    "out_trees",
}
_IGNORED |= {"policy", "index_map_tree"}
_ADDRESS = re.compile(r" at 0x[0-9a-f]+|<function |<lambda>")


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    digest: str
    # False where the program holds something that we cannot see into, such as a Python callback.
    complete: bool

    @property
    def unique(self) -> str:
        """The digest if it covers the whole program, and otherwise a string that equals no other."""
        return self.digest if self.complete else f"{self.digest}-{uuid.uuid4().hex}"


def fingerprint(jaxpr: Jaxpr) -> Fingerprint:
    writer = _Writer()
    return Fingerprint(writer.jaxpr(jaxpr), writer.complete)


class _Writer:
    def __init__(self) -> None:
        self.complete = True
        self._seen: dict[int, str] = {}

    def jaxpr(self, jaxpr: Jaxpr) -> str:
        if id(jaxpr) not in self._seen:
            self._seen[id(jaxpr)] = hashlib.sha256(self._lines(jaxpr).encode()).hexdigest()[:32]
        return self._seen[id(jaxpr)]

    def _lines(self, jaxpr: Jaxpr) -> str:
        inner, numbers = jaxprs.opened(jaxpr), dict[Any, int]()

        def atom(item: Any) -> str:
            if jaxprs.is_literal(item):
                return f"{item.aval}={self.value(np.asarray(item.val))}"
            return f"{numbers.setdefault(item, len(numbers))}:{item.aval}"

        known = [
            constant for constant in jaxprs.constants(jaxpr) if not isinstance(constant, jax.core.Tracer)
        ]
        lines = [self.value(known), " ".join(map(atom, [*inner.constvars, *inner.invars]))]
        for eqn in inner.eqns:
            operands = " ".join(map(atom, [*eqn.invars, *eqn.outvars]))
            lines.append(f"{eqn.primitive.name} {operands} {self.value(eqn.params)}")
        return "\n".join([*lines, " ".join(map(atom, inner.outvars))])

    def value(self, value: Any) -> str:
        if value is None or isinstance(value, bool | int | float | str | enum.Enum | np.dtype):
            return repr(value)
        if jaxprs.is_jaxpr(value):
            return self.jaxpr(value)
        if isinstance(value, tuple | list):
            return f"({', '.join(map(self.value, value))})"
        if isinstance(value, set | frozenset):
            return self.value(sorted(map(self.value, value)))
        if isinstance(value, Mapping):
            return self.value(sorted(f"{k}={self.value(v)}" for k, v in value.items() if k not in _IGNORED))
        if isinstance(value, jax.Array) and jaxprs.is_key(value.dtype):
            return f"{value.dtype} {self.value(jax.random.key_data(value))}"
        if hasattr(value, "__array__") and not isinstance(value, type):
            array = np.asarray(value)
            return f"{array.dtype}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            return f"{type(value).__name__}{self.value(fields)}"
        text = repr(value)
        if _ADDRESS.search(text):
            self.complete = False
            return type(value).__name__
        return text
