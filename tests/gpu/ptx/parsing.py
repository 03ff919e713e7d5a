"""Read the entry function of a PTX module."""

import re
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Instruction:
    name: str
    modifiers: tuple[str, ...]
    operands: list  # each is a string, or a list of them for a vector
    guard: str | None
    text: str


@dataclass
class Listing:
    threads: int
    tables: dict[str, list[int]]  # the bytes of each constant in global memory
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    register_types: dict[str, str] = field(default_factory=dict)  # by name, or by the prefix of a range


def parse(ptx):
    entry = re.sub(r"//.*|\.loc\s.*", "", ptx[ptx.index(".visible .entry") :])
    found = re.findall(r"\.global .*\.b8 (\w+)\[\d+\] = \{(.*)\}", ptx)
    tables = {name: [*map(int, numbers.split(",")), 0, 0, 0] for name, numbers in found}
    listing = Listing(int(re.search(r"\.reqntid (\d+)", entry)[1]), tables)
    for statement in re.split(r"\.(?:file|section|func)\s", entry[entry.index("{") :])[0].split(";"):
        head = re.match(r"(?:[\s{}]|[$\w]+:(?!:))*", statement)[0]
        listing.labels.update(dict.fromkeys(re.findall(r"[$\w]+", head), len(listing.instructions)))
        text = " ".join(statement[len(head) :].split())
        if declared := re.match(r"\.reg ?\.(\w+) (.*)", text):
            names = re.findall(r"[%\w]+", re.sub(r"<\d+>", "", declared[2]))
            listing.register_types.update(dict.fromkeys(names, declared[1]))
        elif text and not text.startswith("."):
            listing.instructions.append(_instruction(text))
    return listing


def _instruction(text):
    guard, opcode, rest = re.match(r"(?:@(\S+) )?([\w.:]+)(.*)", text).groups()
    name, *modifiers = opcode.split(".")
    parts = re.findall(r"\{.*?\}|[^,]+", rest.replace(" ", ""))
    operands = [part[1:-1].split(",") if part.startswith("{") else part for part in parts]
    return Instruction(name, tuple(modifiers), operands, guard, text)
