"""Replace a running maximum with its final value, which turns an online softmax's rescaled sums into plain ones.

    new = max(peak, x.max(1))                                   mass += exp(x - final).sum(1)
    mass = mass * exp(peak - new) + exp(x - new).sum(1)

The forward is still the user's, and saves only final values. The backward differentiates the plain sums, so it
needs no checkpoint for each step and its steps may run in any order. For attention this is FlashAttention's backward.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import lax

from torch_pallas.autograd.body.builder import Builder, Names
from torch_pallas.autograd.body.from_jaxpr import builder
from torch_pallas.autograd.body.nodes import Block, Op, SsaValue, walk
from torch_pallas.autograd.body.normalize import with_sums, without_idle_stores
from torch_pallas.autograd.body.shifts import Law
from torch_pallas.autograd.body.simplify import simplify
from torch_pallas.autograd.derived.checkpoints import Checkpoint, checkpoints, tape_of
from torch_pallas.autograd.derived.kernel import Kernel
from torch_pallas.autograd.derived.leads import Lead
from torch_pallas.autograd.derived.maxima import Maximum, Order, maxima
from torch_pallas.autograd.derived.primal import Primal
from torch_pallas.autograd.derived.tape import SavePoint, changing, sites


@dataclass(frozen=True)
class Settled:
    forward: Kernel  # the user's kernel, with a read of each final maximum added
    plain: Kernel  # the same outputs from plain sums. It loads the final maxima from checkpoints
    possible: dict[SavePoint, Checkpoint]  # what the forward can save
    unsettled: frozenset[SavePoint]  # those read before the last update, which `plain` cannot use


def settled(primal: Primal) -> Settled | None:
    """Return None where the kernel has no such maximum."""
    kernel, b = primal.kernel, builder()
    finals: dict[SavePoint, Maximum] = {}
    ops = list(kernel.ops)
    usable = [maximum for maximum in maxima(primal) if _divides_only_at_the_end(maximum)]
    for maximum in usable:
        # Two refs may hold the same maximum.
        if all(maximum.updates.keys().isdisjoint(other.updates) for other in finals.values()):
            ops = _reading_final(b, ops, maximum, finals)
    if not finals:
        return None
    forward = kernel.replace(ops=ops)
    leads = {site: Lead.of(maximum) for site, maximum in finals.items() if maximum.exits}
    ties: dict[SavePoint, SavePoint] = {}
    for site, lead in leads.items():
        forward, ties[site] = lead.counting(forward)
    results = [SavePoint(order.last, out) for order in map(Order, finals.values()) for out in order.results]
    reads = list(sites(kernel.ops, changing(kernel.ops)))
    # Adding the reads made new copies of the branches around them, so each save point's operation is looked up again.
    now = {
        value: op
        for op in walk(forward.ops)
        for value in (*op.outs, *(v for i in op.blocks for v in i.params))
    }
    wanted = [
        SavePoint(now[site.anchor], site.anchor, site.ref)
        for site in (*finals, *ties.values(), *results, *reads)
    ]
    possible = checkpoints(forward, wanted, primal.carried)
    unsettled = frozenset(
        site
        for site in reads
        for maximum in finals.values()
        if site.value in maximum.laws and not Order(maximum).is_late(site.op)
    )
    plain, tape = kernel, tape_of(possible)
    for site, maximum in finals.items():
        b = builder()
        final, dims = tape.read(b, site, site.value), maximum.laws[site.op.ins[0]].dims
        counted = (leads[site], tape.read(b, ties[site], ties[site].value)) if site in leads else None
        _Plain(b, maximum, final, dims, counted).run(Block((), list(plain.ops)))
        plain = plain.replace(ops=b.ops)
        plain = leads[site].given_to(plain, leads[site].total) if site in leads else plain
    opaque = {*changing(plain.ops), *(lead.total for lead in leads.values())}
    ops = with_sums(without_idle_stores(simplify(plain.ops, kernel.outputs, opaque=opaque)))
    return Settled(forward, plain.replace(ops=ops), possible, unsettled)


def _divides_only_at_the_end(maximum: Maximum) -> bool:
    """Whether divisions and logarithms wait for the last update. Against the final maximum, an early sum may be 0."""
    singular = (
        op
        for op in walk(maximum.primal.kernel.ops)
        if op.primitive in ("div", "log", "reciprocal", "integer_pow") and op.ins[-1] in maximum.laws
    )
    return all(map(Order(maximum).is_late, singular))


def _reading_final(
    b: Builder, ops: Sequence[Op], maximum: Maximum, finals: dict[SavePoint, Maximum]
) -> list[Op]:
    """Return `ops` with a read of the final maximum, and add that read's save point to `finals`."""
    primal, home = maximum.primal, maximum.home

    def read(value: SsaValue) -> None:
        law = maximum.laws[value]
        limits = [size if dim in law.dims else 1 for dim, size in enumerate(value.shape)]
        # Save one lane of a maximum that is broadcast along lanes. `x * 1` gives the save point a value of its own.
        final = b.value(
            lambda x: lax.slice(x, [0] * x.ndim, limits) if list(x.shape) != limits else x * 1, value
        )
        finals[SavePoint(b.ops[-1], final)] = maximum

    def read_home() -> None:
        value = b.load(home)  # type: ignore[arg-type]
        maximum.laws[value] = maximum.laws[home]
        read(value)

    def is_final(value: SsaValue) -> bool:
        return value in maximum.laws and maximum.laws[value].version is last

    def fill(block: Block) -> Sequence[SsaValue]:
        for op in block.ops:
            final = next(filter(is_final, op.outs), None) if op is last else None
            if op.kind == "cond" and last in walk([op]):
                op = b.refilled(op, fill)
            b.ops.append(op)
            if final is not None:
                read(final)
        return block.results

    last = Order(maximum).last
    if home in primal.written:
        b.ops = list(ops)
        fixed = primal.independent if maximum.is_carried else range(len(primal.grid))
        b.when(primal.kernel.route.at_end(b, primal.kernel.ids, fixed, last=True), read_home)
    else:
        b.ops = []
        fill(Block((), list(ops)))
    return b.ops


@dataclass
class _Plain:
    """Copies a body with `final` in place of each version of the maximum. Other values stay the same objects."""

    b: Builder
    maximum: Maximum
    final: SsaValue
    dims: tuple[int, ...]  # along which `final` differs
    counted: tuple[Lead, SsaValue] | None  # if the maximum has a gradient: its `Lead`, and the ties
    names: Names = field(default_factory=dict)

    def run(self, block: Block) -> list[SsaValue]:
        b, laws = self.b, self.maximum.laws
        self._settle(block.params)
        for op in block.ops:
            b.source, factors = op.eqn, op.ins if op.primitive == "mul" else ()
            for x, y in zip(factors, factors[::-1]):
                if y in laws and laws[y].is_one_once_settled and x.shape == op.outs[0].shape:
                    self.names[op.outs[0]] = self.names.get(x, x)
            b.ops.append(b.refilled(op, self.run).renamed(self.names))
            if op.kind != "pure" or op.primitive == "max":
                self._settle(op.outs)
            if self.counted:
                self._lead(op, *self.counted)
        return [self.names.get(value, value) for value in block.results]

    def _lead(self, op: Op, lead: Lead, ties: SsaValue) -> None:
        for update, other in self.maximum.updates.items():
            if update.outs[0] in op.outs:
                lead.add(self.b, self.names.get(other, other), self.final, ties)
        for out in op.outs:
            if law := self.maximum.exits.get(out):
                spread = functools.partial(_spread, self.maximum.dims, out, law)
                self.names[out] = lead.moved(self.b, self.names.get(out, out), law, spread)

    def _settle(self, values: Sequence[SsaValue]) -> None:
        for value in values:
            if (law := self.maximum.laws.get(value)) and law.version:
                self.names[value] = self.b.value(
                    functools.partial(_spread, self.dims, value, law), self.final
                )


def _spread(dims: tuple[int, ...], like: SsaValue, law: Law, rows: jax.Array) -> jax.Array:
    """Broadcast `rows`, which vary along `dims`, to the shape of `like` and along the dimensions of `law`."""
    if (rows.ndim, dims) == (len(like.shape), law.dims):
        return jnp.broadcast_to(rows, like.shape).astype(like.dtype)
    rows = lax.squeeze(rows, [dim for dim in range(rows.ndim) if dim not in dims])
    ranks = [sorted(dims).index(dim) for _, dim in sorted(zip(law.dims, dims))]
    return lax.broadcast_in_dim(rows.transpose(ranks), like.shape, sorted(law.dims)).astype(like.dtype)
