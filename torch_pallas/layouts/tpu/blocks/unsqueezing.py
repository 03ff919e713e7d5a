"""Pallas forgets a block's squeezed dimensions when it lowers a copy. The body can squeeze them itself.

BlockSpec((None, 8, 128)), copy(page, ...)     BlockSpec((1, 8, 128)), copy(page.at[0], ...)
"""

from collections.abc import Callable

from jax.experimental import pallas as pl

from torch_pallas.ir.effects import COPIES, uses_of
from torch_pallas.ir.operands import Change, change_operands
from torch_pallas.ir.record import Call, Operand


def repair_copied_blocks(call: Call, lowers: Callable[[Call], bool]) -> Call:
    """Unsqueeze the blocks that DMAs use, unless the call `lowers`. Which ones fail depends on the JAX version."""
    copied = [
        ref
        for ref in call.blocked
        if len(call.operands[ref].ref_shape) < len(call.operands[ref].shape)
        and any(eqn.primitive.name in COPIES for eqn in uses_of(call.jaxpr, call.jaxpr.invars[ref]))
    ]
    if not copied or lowers(call):
        return call
    repaired = change_operands(call, {ref: _unsqueezed(call.operands[ref]) for ref in copied})
    for name in (call.operands[ref].name for ref in copied):
        why = "Pallas cannot lower a copy with a squeezed block at one end"
        repaired = repaired.noting(f"squeezed the block of `{name}` in the body", why, argument=name)
    return repaired


def _unsqueezed(operand: Operand) -> Change:
    index = tuple(0 if isinstance(dim, pl.Squeezed) else slice(None) for dim in operand.block)
    block = tuple(pl.Blocked(1) if isinstance(dim, pl.Squeezed) else dim for dim in operand.block)
    return Change(operand.replace(block=block), view=lambda ref, *_: ref.at[index])
