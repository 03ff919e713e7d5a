"""What the integer instructions of an H100's machine code (SASS) compute, as Python, for one thread.

    IADD3 R2, R0, 0x40, RZ       [("R2", "R0+64+0")]

Registers hold unsigned words, and predicates 0 or 1. Only the arithmetic that branches need is here. Any other
instruction sets its results to None. Pointer argument n is given the address `(n + 1) << ADDRESS_BITS`.
"""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

REGISTER = re.compile(r"\bU?[RP]\d+\b")
ADDRESS_BITS = 40
_FIRST_ARGUMENT = 0x210  # in the bank of constants
_PREDICATE = re.compile(r"!?U?P(\d|T)")
_WRITE_NOTHING = (
    "ST",
    "RED",
    "BAR",
    "BRA",
    "EXIT",
    "LDGSTS",
    "WARPSYNC",
    "CALL",
    "RET",
    "BSSY",
    "BSYNC",
    "UTMA",
)
_RELATIONS = {"LT": "<", "LE": "<=", "GT": ">", "GE": ">=", "EQ": "==", "NE": "!="}
_CONSTANTS = {"RZ": "0", "URZ": "0", "SRZ": "0", "PT": "1", "UPT": "1", "SR_CTAID.X": "program"}


def _by_table(a: int, b: int, c: int, table: int) -> int:
    rows = [
        (a if n & 4 else ~a) & (b if n & 2 else ~b) & (c if n & 1 else ~c) for n in range(8) if table >> n & 1
    ]
    return functools.reduce(int.__or__, rows, 0)


# What the expressions call.
HELPERS: dict[str, object] = {
    "MASK": 0xFFFFFFFF,
    "signed": lambda x, bits=32: x - (x >> bits - 1 << bits),
    "by_table": _by_table,
    "as_bits": lambda x: int(np.float32(x).view(np.uint32)),
    "as_float": lambda x: float(np.uint32(x + 0).view(np.float32)),
}


@dataclass(frozen=True, eq=False)
class Instruction:
    guard: str  # the predicate under which it runs
    name: str
    flags: list[str]
    operands: list[str]

    @property
    def width(self) -> int:
        """The bytes that one thread loads or stores."""
        for flag in self.flags:
            if flag in ("F32x2", "F32x4"):
                return 4 * int(flag[-1])
        return next(
            (int(flag.lstrip("US")) // 8 for flag in self.flags if re.fullmatch(r"[US]?(8|16|64|128)", flag)),
            4,
        )

    @property
    def flops(self) -> int:
        """What one warp asks of the tensor cores."""
        if self.name not in ("HGMMA", "HMMA"):
            return 0
        shape = self.flags[0]
        return math.prod(map(int, shape.split("x"))) // 2 if "x" in shape else 2 * 16 * 8 * int(shape[3:])

    @property
    def words(self) -> range:
        return range(max(self.width // 4, 1))

    @functools.cached_property
    def effects(self) -> list[tuple[str, str]]:
        """Each register that it sets, with the expression."""
        name, texts = self.name.removeprefix("U"), self.operands
        if name in ("STL", "LDL"):  # A word of the stack counts as one more register.
            slot = int((re.findall(r"0x\w+", texts[name == "LDL"]) or ["0"])[0], 16) // 4
            pairs = [(f"R{1000 + slot + n}", term(texts[name == "STL"], n)) for n in self.words]
            return pairs if name == "STL" else [(register, word) for word, register in pairs]
        if not texts or self.name.startswith(_WRITE_NOTHING):
            return []
        if name == "R2P":
            source, *byte = texts[1].split(".")
            first = 8 * int(byte[0][1]) if byte else 0
            return [(f"P{n}", f"{term(source)}>>{first + n}&1") for n in _bits_of(texts[2])]
        count = 2 if name.endswith("SETP") or _PREDICATE.fullmatch(texts[0]) else 1
        while (
            name in ("IADD3", "LEA", "IMAD", "VOTE", "VOTEU")
            and count < len(texts) - 1
            and _PREDICATE.fullmatch(texts[count])
        ):
            count += 1
        words, others = (_RULES.get(name, _unknown))(_Operands(self, texts[count:], count))
        targets = [*(term(texts[0], n) for n in range(len(words))), *map(term, texts[1:count])]
        return [pair for pair in zip(targets, [*words, *others]) if REGISTER.fullmatch(pair[0])]


def _bits_of(mask: str) -> list[int]:
    return [n for n in range(7) if int(mask, 16) >> n & 1]


def term(text: str, high: int = 0) -> str:
    """An operand as an expression, or the word that is `high` above it."""
    if text[0] in "-~!" and not text[1].isdigit():
        inner = term(text[1:], high)
        return f"(1-{inner})" if text[0] == "!" else f"(({inner}^MASK)+{int(text[0] == '-')})"
    if found := re.fullmatch(r"(U?[RP])(\d+)", text):
        return f"{found[1]}{int(found[2]) + high}"
    if found := re.fullmatch(r"c\[0x0\]\[(0x\w+)\]", text):
        argument, is_upper = divmod(int(found[1], 16) + 4 * high - _FIRST_ARGUMENT, 8)
        return str((argument + 1) << (ADDRESS_BITS - 32) if is_upper else 0)
    if text in _CONSTANTS or text.startswith("SR_"):
        return _CONSTANTS.get(text, "0")
    return str(int(text, 16) >> 32 * high & 0xFFFFFFFF) if re.fullmatch(r"-?0x\w+", text) else "None"


class _Operands:
    def __init__(self, instruction: Instruction, texts: list[str], results: int) -> None:
        self.instruction, self.flags, self.texts, self.results = (
            instruction,
            instruction.flags,
            texts,
            results,
        )
        self.a, self.b, self.c, self.d, self.e, *_ = [*map(term, texts), *["0"] * 5]
        self.carried = (
            "".join(f"+{term(t)}" for t in texts if _PREDICATE.fullmatch(t)) if "X" in self.flags else ""
        )

    def number(self, word: str) -> str:
        return word if "U32" in self.flags else f"signed({word})"


# The words of the first result, and then the other results.
Results = tuple[list[str], list[str]]


def _unknown(x: _Operands) -> Results:
    return ["None"] * (2 if "WIDE" in x.flags else len(x.instruction.words)), ["None"] * x.results


def _sum(total: str, x: _Operands) -> Results:
    return [total + x.carried], [f"min({total}{x.carried}>>32,1)", f"({total}{x.carried})>>33"]


def _move(x: _Operands) -> Results:
    is_pair = "64" in x.flags or (x.instruction.name == "CS2R" and "32" not in x.flags)
    return [term(x.texts[0], n) for n in range(1 + is_pair)], []


def _multiply_add(x: _Operands) -> Results:
    if "WIDE" not in x.flags and "HI" not in x.flags:
        return _sum(f"({x.a}*{x.b}&MASK)+{x.c}", x)
    wide = f"({x.number(x.a)}*{x.number(x.b)}+{x.c}+({term(x.texts[2], 1)}<<32){x.carried})"
    return [wide, f"{wide}>>32"][("HI" in x.flags) :], []


def _shift_add(x: _Operands) -> Results:
    if "HI" not in x.flags:
        return _sum(f"({x.a}<<{x.c}&MASK)+{x.b}", x)
    pair, shift = (f"signed({x.a})", x.c) if "SX32" in x.flags else (f"({x.c}<<32|{x.a})", x.d)
    return _sum(f"({pair}<<{shift}>>32&MASK)+{x.b}", x)


def _shift(x: _Operands) -> Results:
    pair = f"signed({x.c}<<32|{x.a},64)" if {"S32", "S64"} & {*x.flags} else f"({x.c}<<32|{x.a})"
    by = f"({x.b}&31)" if "W" in x.flags else f"min({x.b},{63 if x.flags[1].endswith('64') else 32})"
    return [f"{pair}{'<<' if 'L' in x.flags else '>>'}{by}>>{32 * ('HI' in x.flags)}"], []


def _logic(x: _Operands) -> Results:
    bits = f"by_table({x.a},{x.b},{x.c},{x.d})"
    return ([bits], []) if x.results == 1 else ([f"int({bits}&MASK!=0)|{x.e}"], [bits])


def _compare(x: _Operands) -> Results:
    holds = f"int({x.number(x.a)}-{x.number(x.b)}{_RELATIONS[x.flags[0]]}0)"
    holds = f"({x.d}+0 if {x.a}=={x.b} else {holds})" if "EX" in x.flags else holds
    join = "&" if "AND" in x.flags else "|" if "OR" in x.flags else "^"
    return [f"{holds}{join}{x.c}"], [f"(1-{holds}){join}{x.c}"]


def _extreme(x: _Operands) -> Results:
    adds = "ADD" in x.instruction.name
    first, second, is_least = (f"({x.a}+{x.b}&MASK)", x.c, x.d) if adds else (x.a, x.b, x.c)
    best = f"(min if {is_least} else max)({x.number(first)},{x.number(second)})"
    return [f"max({best},0)" if "RELU" in x.flags else best], []


def _permute(x: _Operands) -> Results:
    byte = f"(({x.c}<<32|{x.a})>>8*({x.b}>>4*n&7)&255)"
    return [f"sum((255*({byte}>>7) if {x.b}>>4*n&8 else {byte})<<8*n for n in range(4))"], []


def _pack_predicates(x: _Operands) -> Results:
    first = 8 * int(x.flags[0][1]) if x.flags else 0
    return [f"{x.b}&~({x.c}<<{first})" + "".join(f"|P{n}<<{first + n}" for n in _bits_of(x.texts[2]))], []


def _half_constant(x: _Operands) -> Results:
    """ptxas loads some constants as two halves."""
    if x.texts[:2] != ["-RZ", "RZ"] or len(x.texts) != 4:
        return _unknown(x)
    return [str(int(np.array(x.texts[:1:-1], np.float16).view(np.uint32)[0]))], []


def _load(x: _Operands) -> Results:
    if not (found := re.search(r"\[(R\d+)\.64(?:\+(-?0x\w+))?\]$", x.texts[0])):
        return _unknown(x)
    address = f"({term(found[1], 1)}<<32|{found[1]})+{found[2] or 0}"
    return [f"load({address}+{4 * n})" for n in x.instruction.words], []


_RULES: dict[str, Callable[[_Operands], Results]] = {
    **dict.fromkeys(("MOV", "R2UR", "S2R", "S2UR", "LDC", "CS2R"), _move),
    **dict.fromkeys(("IADD3", "VIADD"), lambda x: _sum(f"{x.a}+{x.b}+{x.c}", x)),
    **dict.fromkeys(("VIMNMX", "IMNMX", "VIADDMNMX"), _extreme),
    **dict.fromkeys(("VOTE", "VOTEU"), lambda x: ([x.a], [x.a] * x.results)),
    "SHFL": lambda x: ([x.a], [x.a]) if "IDX" in x.flags else _unknown(x),
    "IMAD": _multiply_add,
    "LEA": _shift_add,
    "SHF": _shift,
    "LOP3": _logic,
    "PLOP3": lambda x: ([f"by_table({x.a},{x.b},{x.c},{x.d})&1"], [f"by_table({x.a},{x.b},{x.c},{x.e})&1"]),
    "ISETP": _compare,
    "SEL": lambda x: ([f"{x.a} if {x.c}+0 else {x.b}"], []),
    "IABS": lambda x: ([f"abs(signed({x.a}))"], []),
    "SGXT": lambda x: (
        [f"{x.a}&(1<<{x.b})-1" if "U32" in x.flags else f"signed({x.a}&(1<<{x.b})-1,{x.b})"],
        [],
    ),
    "PRMT": _permute,
    "P2R": _pack_predicates,
    "HFMA2": _half_constant,
    "LDG": _load,
    # These three are how integers are divided.
    "I2F": lambda x: ([f"as_bits({x.number(x.a)})"], []),
    "MUFU": lambda x: ([f"as_bits(1/as_float({x.a}))"], []) if x.flags == ["RCP"] else _unknown(x),
    "F2I": lambda x: ([f"int(as_float({x.a}))"], []),
}
