"""Forward mode for one `pallas_call`: one kernel that computes a tangent beside each value and each ref."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from torch_pallas.autograd.body import dependence
from torch_pallas.autograd.body.builder import Names
from torch_pallas.autograd.body.from_jaxpr import builder
from torch_pallas.autograd.body.nodes import WRITES, Block, Op, Ref, SsaValue, refs_in
from torch_pallas.autograd.common import Arrays, is_inexact, merge, pick, present, vjp, zeros
from torch_pallas.autograd.derived.forms import Form
from torch_pallas.autograd.derived.from_call import read_kernel
from torch_pallas.autograd.derived.preparing import prepared
from torch_pallas.autograd.derived.tape import Copy
from torch_pallas.autograd.derived.vjps import differentiable
from torch_pallas.ir.record import Call


def with_tangents(call: Call, args: Arrays, tangents: Arrays) -> tuple[list[Any], list[Any]]:
    """Return the results of `call` and their tangents, from one kernel, or raise `Underivable`."""
    kernel = read_kernel(prepared(call), Form())
    given = {**kernel.prefetch, **kernel.inputs}
    moving = pick(present(tangents), given)
    varied = dependence.varied(kernel.ops, [*moving, *(o for o, s in kernel.aliases.items() if s in moving)])
    varied.update(source for out, source in kernel.aliases.items() if out in varied)
    twins = {
        ref: Ref(ref.shape, ref.dtype, space=ref.space, staged=ref.staged)
        for ref in (*given, *kernel.outputs, *kernel.scratch)
        if ref in varied
    }
    b, written = builder(), set(refs_in(kernel.ops, *WRITES))
    _Both(b, {}, written, True, varied, dict(twins.items())).run(Block((), list(kernel.ops)))
    both = kernel.replace(
        name=f"{kernel.name}_tangent",
        ops=b.ops,
        inputs={**kernel.inputs, **{twins[ref]: operand for ref, operand in given.items() if ref in twins}},
        outputs={
            **kernel.outputs,
            **{twins[r]: operand for r, operand in kernel.outputs.items() if r in twins},
        },
        scratch=[*kernel.scratch, *(twins[ref] for ref in kernel.scratch if ref in twins)],
        aliases={**kernel.aliases, **{twins[o]: twins[s] for o, s in kernel.aliases.items() if o in twins}},
    ).simplified()
    starts = {twins[r]: zeros(a) if t is None else t for r, a, t in zip(given, args, tangents) if r in twins}
    made = both({**dict(zip(given, args)), **starts})
    changes = [made[twins[ref]] if ref in twins else None for ref in kernel.outputs]
    return [made[ref] for ref in kernel.outputs], changes


@dataclass
class _Both(Copy):
    """Copies a body, and computes the tangent of each varied value beside it."""

    varied: Collection[SsaValue] = ()
    tangents: Names = field(default_factory=dict)

    def _tangent(self, value: SsaValue) -> SsaValue:
        return self.tangents.get(value) or self.b.zeros(value.shape, value.dtype)

    def _paired(self, values: Sequence[SsaValue], kinds: Sequence[SsaValue]) -> list[SsaValue]:
        """Return the copies of `values`, and then the tangents of those whose counterpart in `kinds` is varied."""
        moving = (value for value, kind in zip(values, kinds) if kind in self.varied)
        return [*(self[value] for value in values), *map(self._tangent, moving)]

    def _name(
        self, values: Sequence[SsaValue], paired: Sequence[SsaValue], kinds: Sequence[SsaValue]
    ) -> None:
        self.names.update(zip(values, paired))
        moving = (value for value, kind in zip(values, kinds) if kind in self.varied)
        self.tangents.update(zip(moving, paired[len(values) :], strict=True))

    def op(self, op: Op) -> None:
        b = self.b
        if op.kind == "cond":

            def branch(block: Block) -> list[SsaValue]:
                self.run(block)
                return self._paired(block.results, op.outs)

            branches = [functools.partial(branch, block) for block in op.blocks]
            return self._name(op.outs, b.cond(self[op.ins[0]], branches), op.outs)
        if op.kind == "loop":
            (body,), carried = op.blocks, op.blocks[0].params[1:]

            def step(iteration: SsaValue, *carry: SsaValue) -> list[SsaValue]:
                self._name(carried, carry, carried)
                self.run(body, [iteration, *carry[: len(carried)]])
                return self._paired(body.results, carried)

            return self._name(
                op.outs, b.loop(self[op.ins[0]], self._paired(op.ins[1:], carried), step), carried
            )
        super().op(op)
        if op.kind == "pure":
            self._first_order(op)
        elif op.ref in self.varied and op.kind == "alloc":
            self.tangents[op.ref] = b.alloc(op.ref.shape, op.ref.dtype, op.ref.space)
        elif op.ref in self.varied:
            access, twin = op.renamed(self.names), self.tangents[op.ref]
            outs, ins = [SsaValue.like(out) for out in op.outs], list(map(self._tangent, op.ins))
            b.ops.append(access.replace(ref=twin, ins=ins, outs=outs))
            self.tangents.update(zip(op.outs, outs))
        return None

    def _first_order(self, op: Op) -> None:
        moving = tuple(value in self.tangents for value in op.ins)
        wanted = tuple(out in self.varied for out in op.outs)
        if not any(moving) or not any(wanted):
            return
        count = len(op.ins)

        def push(*values: Any) -> Arrays:
            args, given = values[:count], list(values[count:])
            function = differentiable(op.eqn)
            if op.primitive != "custom_vjp_call":
                return jax.jvp(
                    lambda *x: pick(wanted, function(*merge(moving, x, args))), pick(moving, args), given
                )[1]
            # The user's rule is linear in the cotangents, so its own VJP is the JVP that it implies.
            origin = [zeros(out) for out in pick(wanted, op.outs)]
            pullback = vjp(function, args, moving, wanted)
            return vjp(pullback, origin, tuple(map(is_inexact, origin)), (True,) * len(given))(*given)

        operands = [
            *(self[value] for value in op.ins),
            *(self.tangents[value] for value in pick(moving, op.ins)),
        ]
        self.tangents.update(zip(pick(wanted, op.outs), self.b.call(push, *operands)))
