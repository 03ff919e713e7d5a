"""Print a kernel as the text that `triton.compile` reads from a `.ttir` file."""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from torch_pallas.backends.gpu.ttir.casts import FLOAT8
from torch_pallas.backends.gpu.ttir.ops import BOOL, Block, Op, Value
from torch_pallas.backends.gpu.ttir.tensors import bits_of
from torch_pallas.backends.host.launches import ALIGNMENT

_FLOATS = {"bfloat16": "bf16", "float16": "f16", "float32": "f32", "float64": "f64"}
_CAST = "{operands} : {t[0]} to {result}"
_MOVE = "{operands} : {t[0]} -> {result}"
_COMPARE = "{test}, {operands} : {t[0]}"
_FORMATS = {
    **{f"arith.{name}": _CAST for name in ("extf", "truncf", "extsi", "extui", "trunci")},
    **{f"arith.{name}": _CAST for name in ("sitofp", "uitofp", "fptosi", "fptoui")},
    **dict.fromkeys(("tt.splat", "tt.broadcast", "tt.reshape", "tt.bitcast"), _MOVE),
    "arith.cmpi": _COMPARE,
    "arith.cmpf": _COMPARE,
    "arith.select": "{operands} : {t[0]}, {result}",
    "arith.constant": "{literal} : {result}",
    "gpu.barrier": "",
    "tt.get_program_id": "x : i32",
    "tt.make_range": "{{end = {size} : i32, start = 0 : i32}} : {result}",
    "tt.expand_dims": "{operands} {{axis = {axis} : i32}} : {t[0]} -> {result}",
    "tt.trans": "{operands} {{order = array<i32: {order}>}} : {t[0]} -> {result}",
    "tt.addptr": "{operands} : {types}",
    "tt.load": "{operands} {hints}: {t[0]}",
    "tt.store": "{operands} : {t[0]}",
    "tt.atomic_rmw": "{kind}, {order}, gpu, {operands} : ({types}) -> {result}",
    "tt.atomic_cas": "acq_rel, gpu, {operands} : ({types}) -> {result}",
    "tt.dot": "{operands}, inputPrecision = {precision} : {t[0]} * {t[1]} -> {result}",
    "tt.gather": "{o[0]}[{o[1]}] {{axis = 0 : i32}} : ({types}) -> {result}",
    "tt.extern_elementwise": (
        '{operands} {{libname = "", libpath = "", pure = true, symbol = "{symbol}"}} : ({types}) -> {result}'
    ),
    "tt.elementwise_inline_asm": (
        "{asm} {{constraints = {constraints}, packed_element = {pack} : i32, pure = true}}"
        " {operands} : {types} -> {result}"
    ),
    "tt.assert": "{operands}, {message} : i1",
    "tt.print": "{prefix} {{hex = false, isSigned = array<i32{signed}>}}{printed}",
}
# Fields that are worked out from the operation and not kept in it.
_FIELDS: dict[str, Callable[[Op], dict[str, object]]] = {
    "arith.constant": lambda op: {"literal": _literal(op.results[0], op.attrs["bits"])},
    "tt.make_range": lambda op: {"size": op.results[0].shape[0]},
    "tt.trans": lambda op: {"order": ", ".join(map(str, op.attrs["order"]))},
    "tt.elementwise_inline_asm": lambda op: {key: _quoted(op.attrs[key]) for key in ("asm", "constraints")},
    "tt.assert": lambda op: {"message": _quoted(op.attrs["message"])},
    "tt.print": lambda op: {
        "prefix": _quoted(op.attrs["prefix"]),
        "signed": "".join(
            f"{',' if i else ':'} {int(v.dtype.kind == 'i')}" for i, v in enumerate(op.operands)
        ),
    },
}


def has_type(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and (dtype.kind in "biu" or dtype.name in (*_FLOATS, *FLOAT8))


def type_of(value: Value) -> str:
    dtype = value.dtype
    name = "i1" if dtype == BOOL else _FLOATS.get(dtype.name, f"i{8 * dtype.itemsize}")
    name = name if value.argument is None else f"!tt.ptr<{name}>"
    return f"tensor<{'x'.join([*map(str, value.shape), name])}>" if value.shape else name


def module_text(name: str, body: Block) -> str:
    printer = _Printer()
    aligned = f"{{tt.divisibility = {ALIGNMENT} : i32}}"
    args = ", ".join(f"{printer.declared([arg])} {aligned}" for arg in body.args)
    head = f"  tt.func public @{name}({args}) attributes {{noinline = false}} {{"
    return "\n".join(
        ["module {", head, *(f"  {line}" for line in printer.block(body, "tt.return")), "  }", "}\n"]
    )


def _quoted(text: str) -> str:
    return json.dumps(re.sub(r"[^ -~\n\t]", "?", text))


def _literal(value: Value, bits: int) -> str:
    if value.dtype == BOOL:
        text = ("false", "true")[bits] if value.shape else str(bits)
    elif value.dtype.name in _FLOATS:
        text = f"0x{bits:0{2 * value.dtype.itemsize}X}"
    else:
        text = str(np.asarray(bits, f"u{value.dtype.itemsize}").view(bits_of(value.dtype)))
    return f"dense<{text}>" if value.shape else text


def _types(values: Sequence[Value]) -> str:
    return ", ".join(map(type_of, values))


class _Printer:
    def __init__(self) -> None:
        self._names: dict[Value, str] = {}
        self._numbers = itertools.count()

    def name(self, value: Value) -> str:
        if value not in self._names:
            self._names[value] = f"%{next(self._numbers)}"
        return self._names[value]

    def names(self, values: Sequence[Value]) -> str:
        return ", ".join(map(self.name, values))

    def declared(self, values: Sequence[Value]) -> str:
        return ", ".join(f"{self.name(value)}: {type_of(value)}" for value in values)

    def typed(self, values: Sequence[Value]) -> str:
        return f" {self.names(values)} : {_types(values)}" if values else ""

    def started(self, args: Sequence[Value], starts: Sequence[Value]) -> str:
        return ", ".join(f"{self.name(arg)} = {self.name(start)}" for arg, start in zip(args, starts))

    def block(self, block: Block, end: str = "scf.yield", skipped: int = 0) -> Iterator[str]:
        for op in block.ops:
            results = f"{self.names(op.results)} = " if op.results else ""
            first, *rest = self.operation(op)
            yield from (f"  {line}" for line in (results + first, *rest))
        yield f"  {end}{self.typed(block.yields[skipped:])}"

    def operation(self, op: Op) -> Iterator[str]:
        results = _types(op.results)
        if op.name == "scf.for":
            (counter, *args), (start, stop, step) = op.regions[0].args, map(self.name, op.operands[:3])
            carried = f" iter_args({self.started(args, op.operands[3:])}) -> ({results})" if args else ""
            yield f"scf.for {self.name(counter)} = {start} to {stop} step {step}{carried} : {type_of(counter)} {{"
            yield from self.block(op.regions[0])
            stages = 1 if op.attrs["serial"] else op.attrs.get("stages")
            yield f"}} {{tt.num_stages = {stages} : i32}}" if stages else "}"
        elif op.name == "scf.if":
            yield f"scf.if {self.names(op.operands)}{f' -> ({results})' if results else ''} {{"
            yield from (*self.block(op.regions[0]), "} else {", *self.block(op.regions[1]), "}")
        elif op.name == "scf.while":
            before, after = op.regions
            started = f" ({self.started(before.args, op.operands)})" if op.operands else ""
            yield f"scf.while{started} : ({results}) -> ({results}) {{"
            yield from self.block(before, f"scf.condition({self.name(before.yields[0])})", skipped=1)
            yield from ("} do {", f"^bb0({self.declared(after.args)}):", *self.block(after), "}")
        elif op.name in ("tt.reduce", "tt.scan"):
            a, b, c = (Value((), op.results[0].dtype) for _ in range(3))
            options = f"axis = {op.attrs['axis']} : i32" + ", reverse = false" * (op.name == "tt.scan")
            yield f'"{op.name}"({self.names(op.operands)}) <{{{options}}}> ({{'
            yield f"^bb0({self.declared([a, b])}):"
            yield from self.block(Block([], [Op(op.attrs["combine"], [a, b], [c])], [c]), f"{op.name}.return")
            yield f"}}) : ({_types(op.operands)}) -> {results}"
        else:
            fields = {
                **op.attrs,
                "o": [self.name(value) for value in op.operands],
                "t": [type_of(value) for value in op.operands],
                "operands": self.names(op.operands),
                "types": _types(op.operands),
                "result": results,
                "hints": f"{{{', '.join(op.attrs['hints'])}}} " if op.attrs.get("hints") else "",
                "printed": f" :{self.typed(op.operands)}" if op.operands else "",
                **(_FIELDS[op.name](op) if op.name in _FIELDS else {}),
            }
            yield f"{op.name} {_FORMATS.get(op.name, '{operands} {hints}: {result}').format(**fields)}".rstrip()
