"""Read sm90 machine code, and follow one thread through it."""

import collections
import functools
import math
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass

import numpy as np
import triton

TOOLS = os.path.join(os.path.dirname(triton.__file__), "backends", "nvidia", "bin")
REGISTER = re.compile(r"\bU?[RP]\d+\b")
WRITE_NOTHING = (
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
COMPARISONS = {"LT": "<", "LE": "<=", "GT": ">", "GE": ">=", "EQ": "==", "NE": "!="}


@dataclass
class Instruction:
    guard: str | None
    name: str
    flags: list[str]
    operands: list[str]

    @property
    def width(self):
        """The bytes that one thread loads or stores."""
        bits = next(
            (int(flag.lstrip("US")) for flag in self.flags if re.fullmatch(r"[US]?(8|16|64|128)", flag)), 32
        )
        return 4 * next((int(flag[-1]) for flag in self.flags if flag in ("F32x2", "F32x4")), bits / 32)


def signed(x, bits=32):
    return x - (x >> bits - 1 << bits)


def table_of_bits(a, b, c, table):
    terms = [
        (a if n & 4 else ~a) & (b if n & 2 else ~b) & (c if n & 1 else ~c) for n in range(8) if table >> n & 1
    ]
    return functools.reduce(int.__or__, terms, 0)


def as_bits(x):
    return int(np.float32(x).view(np.uint32))


def as_float(x):
    return float(np.uint32(x + 0).view(np.float32))


def term(text, high=0):
    """An operand as a Python expression. Registers hold unsigned words, and predicates 0 or 1."""
    if text[0] in "-~!" and not text[1].isdigit():
        inner = term(text[1:], high)
        return f"(1-{inner})" if text[0] == "!" else f"(({inner}^MASK)+{int(text[0] == '-')})"
    if found := re.fullmatch(r"(U?[RP])(\d+)", text):
        return f"{found[1]}{int(found[2]) + high}"
    if found := re.fullmatch(r"c\[0x0\]\[(0x\w+)\]", text):
        # Argument n is at 0x210 + 8 n. It is given the address (n + 1) << 40.
        slot, upper = divmod(int(found[1], 16) + 4 * high - 0x210, 8)
        return str((slot + 1) << 8 if upper else 0)
    known = {"RZ": "0", "URZ": "0", "SRZ": "0", "PT": "1", "UPT": "1", "SR_CTAID.X": "program"}
    if text in known or text.startswith("SR_"):
        return known.get(text, "0")
    return str(int(text, 16) >> 32 * high & 0xFFFFFFFF) if re.fullmatch(r"-?0x\w+", text) else "None"


def effects(ins):
    """What thread 0 assigns, as (register, expression). Only the arithmetic that branches need is known."""
    name, flags, texts = ins.name.removeprefix("U"), ins.flags, ins.operands
    words, is_predicate = range(max(int(ins.width) // 4, 1)), lambda text: re.fullmatch(r"!?U?P(\d|T)", text)
    if name in ("STL", "LDL"):
        slot = int((re.findall(r"0x\w+", texts[name == "LDL"]) or ["0"])[0], 16) // 4
        pairs = [(f"R{1000 + slot + n}", term(texts[name == "STL"], n)) for n in words]
        return pairs if name == "STL" else [pair[::-1] for pair in pairs]
    if not texts or ins.name.startswith(WRITE_NOTHING):
        return []
    if name == "R2P":
        first = 8 * next((int(flag[1]) for flag in texts[1].split(".")[1:]), 0)
        return [
            (f"P{n}", f"{term(texts[1].split('.')[0])}>>{first + n}&1")
            for n in range(7)
            if int(texts[2], 16) >> n & 1
        ]
    count = 2 if name.endswith("SETP") or is_predicate(texts[0]) else 1
    while (
        name in ("IADD3", "LEA", "IMAD", "VOTE", "VOTEU")
        and count < len(texts) - 1
        and is_predicate(texts[count])
    ):
        count += 1
    targets, texts = texts[:count], texts[count:]
    a, b, c, d, e, *_ = [*map(term, texts), *["0"] * 5]
    number = (lambda x: x) if "U32" in flags else (lambda x: f"signed({x})")
    carried = "".join(f"+{term(text)}" for text in texts if is_predicate(text)) if "X" in flags else ""
    total, values, size = None, None, 1
    if name in ("MOV", "R2UR", "S2R", "S2UR", "LDC", "CS2R"):
        size = 2 if "64" in flags or name == "CS2R" and "32" not in flags else 1
        values = [term(texts[0], n) for n in range(size)]
    elif name in ("IADD3", "VIADD"):
        total = f"{a}+{b}+{c}{carried}"
    elif name == "IMAD" and ("WIDE" in flags or "HI" in flags):
        wide = f"({number(a)}*{number(b)}+{c}+({term(texts[2], 1)}<<32){carried})"
        size, values = (2, [wide, f"{wide}>>32"]) if "WIDE" in flags else (1, [f"{wide}>>32"])
    elif name == "IMAD":
        total = f"({a}*{b}&MASK)+{c}{carried}"
    elif name == "LEA" and "HI" in flags:
        pair, shift = (f"signed({a})", c) if "SX32" in flags else (f"({c}<<32|{a})", d)
        total = f"({pair}<<{shift}>>32&MASK)+{b}{carried}"
    elif name == "LEA":
        total = f"({a}<<{c}&MASK)+{b}{carried}"
    elif name == "SHF":
        pair = f"signed({c}<<32|{a},64)" if {"S32", "S64"} & set(flags) else f"({c}<<32|{a})"
        by = f"({b}&31)" if "W" in flags else f"min({b},{63 if flags[1].endswith('64') else 32})"
        values = [f"{pair}{'<<' if 'L' in flags else '>>'}{by}>>{32 * ('HI' in flags)}"]
    elif name == "LOP3":
        bits = f"table_of_bits({a},{b},{c},{d})"
        values = [f"int({bits}&MASK!=0)|{e}", bits][-count:]
    elif name == "PLOP3":
        values = [f"table_of_bits({a},{b},{c},{table})&1" for table in (d, e)]
    elif name == "ISETP":
        holds = f"int({number(a)}-{number(b)}{COMPARISONS[flags[0]]}0)"
        holds = f"({d}+0 if {a}=={b} else {holds})" if "EX" in flags else holds
        join = "&" if "AND" in flags else "|" if "OR" in flags else "^"
        values = [f"{holds}{join}{c}", f"(1-{holds}){join}{c}"]
    elif name == "SEL":
        values = [f"{a} if {c}+0 else {b}"]
    elif name in ("VIMNMX", "IMNMX", "VIADDMNMX"):
        a, b, c = (f"({a}+{b}&MASK)", c, d) if name == "VIADDMNMX" else (a, b, c)
        best = f"(min if {c} else max)({number(a)},{number(b)})"
        values = [f"max({best},0)" if "RELU" in flags else best]
    elif name == "IABS":
        values = [f"abs(signed({a}))"]
    elif name == "SGXT":
        values = [f"{a}&(1<<{b})-1" if "U32" in flags else f"signed({a}&(1<<{b})-1,{b})"]
    elif name == "PRMT":
        byte = f"(({c}<<32|{a})>>8*({b}>>4*n&7)&255)"
        values = [f"sum((255*({byte}>>7) if {b}>>4*n&8 else {byte})<<8*n for n in range(4))"]
    elif name == "P2R":
        first = 8 * next((int(flag[1]) for flag in flags), 0)
        bits = "".join(f"|P{n}<<{first + n}" for n in range(7) if int(texts[2], 16) >> n & 1)
        values = [f"{b}&~({c}<<{first}){bits}"]
    elif (
        name == "HFMA2" and texts[:2] == ["-RZ", "RZ"] and len(texts) == 4
    ):  # ptxas's other way to load a constant
        values = [str(int(np.array(texts[:1:-1], np.float16).view(np.uint32)[0]))]
    elif name == "I2F":  # with the next two, a division of integers
        values = [f"as_bits({number(a)})"]
    elif name == "MUFU" and flags == ["RCP"]:
        values = [f"as_bits(1/as_float({a}))"]
    elif name == "F2I":
        values = [f"int(as_float({a}))"]
    elif name in ("VOTE", "VOTEU") or name == "SHFL" and "IDX" in flags:
        values = [a] * count
    elif name == "LDG" and (found := re.search(r"\[(R\d+)\.64(?:\+(-?0x\w+))?\]$", texts[0])):
        address, size = f"({term(found[1], 1)}<<32|{found[1]})+{found[2] or 0}", len(words)
        values = [f"load({address}+{4 * n})" for n in words]
    if total is not None:
        values = [total, f"min({total}>>32,1)", f"({total})>>33"]
    if values is None:
        size, values = 2 if "WIDE" in flags else len(words), ["None"] * 8
    names = [*(term(targets[0], n) for n in range(size)), *map(term, targets[1:])]
    return [(target, value) for target, value in zip(names, values) if REGISTER.fullmatch(target)]


class Code:
    """A cubin's basic blocks. `walk` follows thread 0 of one program, and counts how often it enters each."""

    def __init__(self, cubin):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(cubin), file.flush()
            tool = lambda name, option: subprocess.check_output(
                [os.path.join(TOOLS, name), option, file.name], text=True
            )
            listing, usage = tool("nvdisasm", "-c"), tool("cuobjdump", "-res-usage")
        self.registers, self.stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        self.blocks, labels = [[]], {}
        for line in listing.splitlines():
            if line.startswith(".L_x_"):
                labels[line.rstrip(":")] = len(self.blocks)
                self.blocks.append([])
            elif found := re.match(r"\s+/\*\w+\*/\s+(?:@(\S+) )?([\w.]+)\s*(.*?)\s*;", line):
                name, *flags = found[2].split(".")
                operands = [text.strip() for text in found[3].replace(".reuse", "").split(",") if text]
                self.blocks[-1].append(Instruction(found[1], name, flags, operands))
                self.blocks += [[]] * (name in ("BRA", "EXIT"))
        self.exits = [self._exit(block, labels) for block in self.blocks]
        self.steering = set()  # the ids of the instructions that a branch depends on
        self.scripts = self._scripts()
        self.counts = functools.cache(self._counts)

    @staticmethod
    def _exit(block, labels):
        """When the block jumps, and where to. Past the last block is the end."""
        last = block[-1] if block else None
        if last is None or last.name not in ("BRA", "EXIT") or "DIV" in last.flags:
            return "0", None
        condition = "&".join(term(text) for text in [last.guard or "PT", *last.operands[:-1]])
        return condition, labels[last.operands[-1].strip("`()")] if last.name == "BRA" else math.inf

    def _scripts(self):
        """For each block, Python for just the instructions that some branch depends on."""
        assigned = [[(ins, effects(ins)) for ins in reversed(block)] for block in self.blocks]
        needs, lines, changed = collections.defaultdict(set), {}, True
        while changed:
            changed = False
            for at in reversed(range(len(self.blocks))):
                condition, target = self.exits[at]
                live = {
                    *REGISTER.findall(condition),
                    *needs[target],
                    *(needs[at + 1] if condition != "1" else ()),
                }
                lines[at] = [f"try: jumps = {condition}+0\nexcept TypeError: jumps = None"]
                for ins, pairs in assigned[at]:
                    if not (pairs := [pair for pair in pairs if pair[0] in live]):
                        continue
                    self.steering.add(id(ins))
                    names = ",".join(name for name, _ in pairs)
                    values = ",".join(f"({value})&MASK" for _, value in pairs)
                    guard, unknown = term(ins.guard or "PT"), "=".join(name for name, _ in pairs)
                    lines[at].append(
                        f"try:\n if {guard}+0: {names} = {values}\nexcept UNKNOWN: {unknown} = None"
                    )
                    live -= set() if ins.guard else {name for name, _ in pairs}
                    live |= set(REGISTER.findall(f"{guard} {values}"))
                changed, needs[at] = changed or live != needs[at], live
        self.source = "\n".join(line for block in lines.values() for line in block)
        return [compile("\n".join(reversed(lines[at])), "sass", "exec") for at in range(len(self.blocks))]

    def walk(self, program, tables):
        def load(address):
            table, at = tables().get((address >> 40) - 1), address % 2**40 // 4
            return int(table[at]) if table is not None and at < len(table) else None

        helpers = {f.__name__: f for f in (signed, table_of_bits, as_bits, as_float, load)}
        state = dict.fromkeys(REGISTER.findall(self.source), 0) | helpers
        state |= {"MASK": 0xFFFFFFFF, "UNKNOWN": (TypeError, ArithmeticError, ValueError), "program": program}
        visits, at, guessed = collections.Counter(), 0, False
        for _ in range(5_000_000):
            if at >= len(self.blocks):
                return visits, guessed
            visits[at] += 1
            exec(self.scripts[at], state)
            target = self.exits[at][1]
            # Floats decide a few short skips, as around a slow division. An unknown loop or long skip is a guess.
            if state["jumps"] is None:
                guessed |= (
                    not at < target < len(self.blocks) or sum(map(len, self.blocks[at + 1 : target])) > 64
                )
            at = target if state["jumps"] else at + 1
        raise RuntimeError("a program did not end in 5 million blocks")

    def _counts(self, at):
        """What one warp does in one pass through a block."""
        counts = collections.Counter(instructions=len(self.blocks[at]))
        for ins in self.blocks[at]:
            if ins.name in ("HGMMA", "HMMA"):
                shape = ins.flags[0]
                flops = (
                    math.prod(map(int, shape.split("x"))) // 2
                    if "x" in shape
                    else 2 * 16 * 8 * int(shape[3:])
                )
                kind = f"{'wgmma' if 'x' in shape else 'mma'} {shape}{' tf32' * ('TF32' in ins.flags)}"
                counts.update({"flops": flops, "tensor": flops * (1 + ("TF32" in ins.flags)), kind: flops})
            elif ins.name in ("LDG", "LDGSTS") and id(ins) not in self.steering:
                counts.update({"loaded": 32 * ins.width, f"loads of {int(8 * ins.width)}": 32 * ins.width})
                counts["cp.async"] += 32 * ins.width * (ins.name == "LDGSTS")
            elif ins.name in ("STG", "RED", "REDG", "ATOMG"):
                counts["stored"] += 32 * ins.width
            elif ins.name in ("LDL", "STL"):
                counts["spilled"] += 32 * ins.width
            elif ins.name in ("BAR", "UTMALDG"):
                counts[ins.name] += 1
        # Round trips that cannot overlap. Beside wide loads, a narrow one is of a table, and hits the L1.
        least, arrives = 8 if 2 * counts["loads of 32"] < counts["loaded"] else 0, {}
        for ins in self.blocks[at]:
            used = (arrives.get(name, 0) for name in REGISTER.findall(" ".join(ins.operands)))
            counts["waits"] = max([counts["waits"], *used])
            if ins.name == "LDG" and ins.width >= least and id(ins) not in self.steering:
                arrives |= {name: counts["waits"] + 1 for name, _ in effects(ins)}
        return counts
