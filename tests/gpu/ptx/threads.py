"""The registers of one program. Each is an array with an entry for every thread."""

import re

import jax.numpy as jnp
import numpy as np

_WHOLE = {"b": "u", "u": "u", "s": "i"}
TYPES = {
    **{
        f"{name}{bits}": np.dtype(f"{k}{bits // 8}") for name, k in _WHOLE.items() for bits in (8, 16, 32, 64)
    },
    **{f"f{bits}": np.dtype(f"f{bits // 8}") for bits in (16, 32, 64)},
    "bf16": np.dtype(jnp.bfloat16),
    "tf32": np.dtype(np.float32),
    "pred": np.dtype(bool),
}


def is_float(dtype):
    return dtype.kind not in "biu"


def types_of(instruction):
    return [modifier for modifier in instruction.modifiers if modifier.removesuffix("x2") in TYPES]


def _number(text):
    return int(text[2:], 16) if text[:2] in ("0f", "0d", "0F", "0D") else int(text.rstrip("U"), 0)


class Threads:
    def __init__(self, listing, program, symbols):
        self.count, self._types = listing.threads, listing.register_types
        self.ids = np.arange(self.count, dtype=np.uint32)
        self.active = None  # a mask, where only some threads run the current instruction
        self.carry = False
        self._registers = {"%tid.x": self.ids, "%laneid": self.ids % 32}
        for name, value in {"%ctaid.x": program, **symbols}.items():
            self._registers[name] = np.zeros(self.count, np.uint64) + np.asarray(value, np.uint64)

    @property
    def running(self):
        return self.ids if self.active is None else np.flatnonzero(self.active)

    def _bits(self, operand):
        if operand not in self._registers:
            if operand.startswith("!"):
                return ~self._bits(operand[1:])
            kind = self._types.get(operand) or self._types.get(re.sub(r"\d+$", "", operand))
            dtype = bool if kind == "pred" else f"u{TYPES[kind or 'b64'].itemsize}"
            start = _number(operand) % 2**64 if kind is None else 0xDEADBEEFDEADBEEF
            self._registers[operand] = np.full(self.count, start, np.uint64).astype(dtype)
        return self._registers[operand]

    def get(self, operand, kind):
        """A packed kind, such as f16x2, gives two entries for each thread."""
        dtype = TYPES[kind.removesuffix("x2")]
        size = dtype.itemsize * (2 if kind.endswith("x2") else 1)
        return self._bits(operand).astype(bool if kind == "pred" else f"u{size}", copy=False).view(dtype)

    def put(self, register, values):
        if register == "_":
            return
        old, values = self._bits(register), np.ascontiguousarray(values)
        if is_float(values.dtype) or values.size != self.count:
            values = values.reshape(-1).view(f"u{values.nbytes // self.count}")
        values = values.astype(old.dtype, copy=False)
        self._registers[register] = values if self.active is None else np.where(self.active, values, old)

    def address(self, operand):
        base, _, offset = operand.strip("[]").partition("+")
        bits = self._bits(base)
        return (bits + np.uint64(int(offset or "0", 0) % 2**64).astype(bits.dtype)).astype(np.int64)
