"""Passes over a kernel's whole body. `triton.compile` leaves its own clean-ups out when it is given IR."""

import collections
import dataclasses

from torch_pallas.backends.gpu.ttir.ops import F32, Block, Op, Value, walk
from torch_pallas.backends.gpu.ttir.tensors import number_of

CHECK = "check"  # an assertion that only the simulator runs

_ROUNDING = ("floor", "ceil", "rint", "round", "arith.fptosi", "arith.fptoui")
_PRECISE = {"arith.divf": "tt.precise_divf", "sqrt": "tt.precise_sqrt"}


def pruned(block: Block, *, checks: bool) -> Block:
    """Return `block` without the operations that nothing needs."""
    return _pruned(block, set(), checks)


def _pruned(block: Block, needed: set[Value], checks: bool) -> Block:
    needed.update(block.yields)
    kept: list[Op] = []
    for op in reversed(block.ops):
        used = not needed.isdisjoint(op.results)
        if (op.pure and not used) or (op.name == CHECK and not checks):
            continue
        if op.regions:
            if not used and op.name != "scf.while" and not any(map(_has_effects, op.regions)):
                continue
            op = dataclasses.replace(op, regions=[_pruned(region, needed, checks) for region in op.regions])
        needed.update(op.operands)
        kept.append(op)
    return Block(block.args, kept[::-1], block.yields)


def _has_effects(block: Block) -> bool:
    return any(not op.pure and op.name not in ("scf.for", "scf.if") for op in walk(block))


def _function(op: Op) -> str:
    return str(op.attrs.get("function", op.name))


def round_exact_values(body: Block) -> None:
    """Make the quotients and roots that are rounded to whole numbers exact. By default, 21 / 7 may be below 3."""
    waiting, seen = [op for op in walk(body) if _function(op) in _ROUNDING], set[Op]()
    while waiting:
        op = waiting.pop()
        if _function(op) in _PRECISE and op.results[0].dtype == F32:
            op.name, op.attrs = _PRECISE[_function(op)], {}
        sources = {value.op for value in op.operands if value.op is not None} - seen
        seen |= sources
        waiting += sources


def accumulate_in_dots(body: Block) -> None:
    """Turn `c + dot(a, b, 0)` into `dot(a, b, c)`, which tensor cores do in one step."""
    blocks = [body, *(region for op in walk(body) for region in op.regions)]
    uses = collections.Counter(value for op in walk(body) for value in op.operands)
    uses.update(value for block in blocks for value in block.yields)
    for block in blocks:
        dots = {op.results[0]: op for op in block.ops if op.name == "tt.dot"}
        for op in block.ops:
            if op.name not in ("arith.addf", "arith.addi"):
                continue
            for product, other in (op.operands[::-1], op.operands):
                dot = dots.get(product)
                if dot is not None and uses[product] == 1 and number_of(dot.operands[2]) == 0:
                    op.name, op.operands, op.attrs = dot.name, [*dot.operands[:2], other], dot.attrs
                    break
