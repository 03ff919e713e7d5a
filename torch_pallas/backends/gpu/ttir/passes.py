"""Passes over a kernel's whole body. `triton.compile` leaves its own clean-ups out when it is given IR."""

import collections
import dataclasses

import numpy as np

from torch_pallas.backends.gpu.ttir.arith import span_of
from torch_pallas.backends.gpu.ttir.ops import BOOL, F32, Block, Op, Value, walk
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


def skip_idle_updates(body: Block) -> None:
    """Where a loop updates a block in registers and may make no turn, load and store the block only if it makes one."""
    uses = _uses(body)
    for loop in [op for op in body.ops if op.name == "scf.for" and len(op.results) == 1]:
        (start, stop, _, first), load = loop.operands, loop.operands[3].op
        store = next(
            (op for op in body.ops if op.name == "tt.store" and op.operands[1] is loop.results[0]), None
        )
        if (
            not (store and load in body.ops and load and load.name == "tt.load")
            or span_of(start)[1] < span_of(stop)[0]
        ):
            continue
        between = body.ops[body.ops.index(load) + 1 : body.ops.index(store)]
        is_alone = uses[first] == uses[loop.results[0]] == 1 and not any(
            "memory" in op.attrs for op in walk(Block([], between))
        )
        if is_alone and load.operands[:2] == [store.operands[0], *store.operands[2:]]:
            runs = Op("arith.cmpi", [start, stop], [Value((), BOOL)], {"test": "slt"}, pure=True)
            branch = Op("scf.if", runs.results, regions=[Block([], [load, loop, store]), Block()])
            body.ops = [
                n
                for op in body.ops
                if op not in (load, loop)
                for n in ([runs, branch] if op is store else [op])
            ]


def accumulate_in_loops(body: Block) -> None:
    """Where a loop adds up products from 0, and its result is only added to a total, let it start from that total."""
    uses = _uses(body)
    for block in _blocks(body):
        for loop in [op for op in block.ops if op.name == "scf.for" and len(op.results) == 1]:
            (result,), (_, total), step = loop.results, loop.regions[0].args, loop.regions[0].yields[0].op
            add = next((op for op in block.ops if op.name == "arith.addf" and result in op.operands), None)
            is_plain = step and step.name == "tt.dot" and step.operands[2] is total and uses[total] == 1
            if not (add and is_plain and number_of(loop.operands[3]) == 0 and uses[result] == 1):
                continue
            # The loop moves down to the addition, where the total is at hand.
            if all(op.pure and "memory" not in op.attrs for op in loop.regions[0].ops):
                loop.operands[3], loop.results = add.operands[add.operands[0] is result], add.results
                loop.results[0].op = loop
                block.ops = [loop if op is add else op for op in block.ops if op is not loop]


def negate_differences(body: Block) -> None:
    """Where a loop only takes products from a total, carry the total's negation, to which tensor cores can add."""
    uses = _uses(body)

    def negated(value: Value, result: Value) -> list[Op]:
        factor = Value(value.shape, F32)
        factor.op = Op(
            "arith.constant", [], [factor], {"bits": int(np.float32(-1).view(np.uint32))}, pure=True
        )
        result.op = Op("arith.mulf", [value, factor], [result], pure=True)
        return [factor.op, result.op]

    for block in _blocks(body):
        for loop in [op for op in block.ops if op.name == "scf.for"]:
            for n, (total, new) in enumerate(zip(loop.regions[0].args[1:], loop.regions[0].yields)):
                step = new.op
                if not (
                    step
                    and step.name == "arith.subf"
                    and step.operands[0] is total
                    and uses[total] == uses[new] == 1
                ):
                    continue
                if step.operands[1].op and step.operands[1].op.name == "tt.dot":
                    first, last, old, at = total.like(), total.like(), loop.results[n], block.ops.index(loop)
                    block.ops[at : at + 1] = [
                        *negated(loop.operands[3 + n], first),
                        loop,
                        *negated(last, old),
                    ]
                    step.name, loop.operands[3 + n], loop.results[n] = "arith.addf", first, last


def _blocks(body: Block) -> list[Block]:
    return [body, *(region for op in walk(body) for region in op.regions)]


def _uses(body: Block) -> collections.Counter[Value]:
    uses = collections.Counter(value for op in walk(body) for value in op.operands)
    return uses + collections.Counter(value for block in _blocks(body) for value in block.yields)


def accumulate_in_dots(body: Block) -> None:
    """Turn `c + dot(a, b, 0)` into `dot(a, b, c)`, which tensor cores do in one step."""
    uses = _uses(body)
    for block in _blocks(body):
        dots = {op.results[0]: op for op in block.ops if op.name == "tt.dot"}
        for op in block.ops:
            if op.name not in ("arith.addf", "arith.addi"):
                continue
            for product, other in (op.operands[::-1], op.operands):
                dot = dots.get(product)
                if dot is not None and uses[product] == 1 and number_of(dot.operands[2]) == 0:
                    op.name, op.operands, op.attrs = dot.name, [*dot.operands[:2], other], dot.attrs
                    break
