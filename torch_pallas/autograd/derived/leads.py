"""The gradient of a running maximum that the epilogue depends on, as in `total / (mass + 1e-9)`.

`settling.py` treats the final maximum as a constant. Its gradient is restored through an accumulator, `lead`, that
always reads as zero:

    lead += where(block_maximum == final, block_maximum / ties, 0)        at each update
    final + lead,  mass * exp(-lead)                                      in the epilogue

Blocks that tie for the maximum share its gradient evenly, so the forward counts them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_pallas.autograd.body.builder import Builder
from torch_pallas.autograd.body.from_jaxpr import builder
from torch_pallas.autograd.body.nodes import Block, Op, Phantom, Ref, SsaValue
from torch_pallas.autograd.body.shifts import Law
from torch_pallas.autograd.derived.kernel import Kernel
from torch_pallas.autograd.derived.maxima import Maximum
from torch_pallas.autograd.derived.tape import SavePoint


@dataclass(frozen=True)
class Lead:
    maximum: Maximum
    ties: Ref
    total: Phantom

    @staticmethod
    def of(maximum: Maximum) -> "Lead":
        rows = [size if dim in maximum.dims else 1 for dim, size in enumerate(maximum.home.shape)]
        return Lead(
            maximum, Ref(tuple(rows), np.dtype(np.float32)), Phantom(tuple(rows), np.dtype(np.float32))
        )

    def given_to(self, kernel: Kernel, ref: Ref) -> Kernel:
        """Return `kernel` with `ref` allocated: as scratch if the maximum is carried across steps, else per step."""
        if self.maximum.is_carried:
            return kernel.replace(scratch=[*kernel.scratch, ref])
        return kernel.replace(ops=[Op("alloc", ref=ref), *kernel.ops])

    def _rows(self, x: Any) -> Any:
        """Return one float32 for each row of `x`, whose lanes are all equal."""
        x = jnp.broadcast_to(x, np.broadcast_shapes(x.shape, self.ties.shape))
        return lax.slice(x, [0] * x.ndim, self.ties.shape).astype(np.float32)

    def counting(self, kernel: Kernel) -> tuple[Kernel, SavePoint]:
        """Return the forward with a count of ties added, and the save point of the final count."""
        b, primal, updates = builder(), self.maximum.primal, self.maximum.updates
        fixed = primal.independent if self.maximum.is_carried else range(len(primal.grid))
        counts: list[SavePoint] = []

        def count(ties: Any, old: Any, other: Any) -> Any:
            old, other = self._rows(old), self._rows(other)
            return jnp.where(other > old, 1, jnp.where(other == old, ties + 1, ties))

        def fill(block: Block) -> Sequence[SsaValue]:
            for op in block.ops:
                b.ops.append(b.refilled(op, fill))
                if op in updates:
                    old = op.ins[op.ins[0] is updates[op]]
                    b.store(self.ties, b.value(count, b.load(self.ties), old, updates[op]))
            return block.results

        def read() -> None:
            final = b.load(self.ties)
            counts.append(SavePoint(b.ops[-1], final))

        clear = lambda: b.store(self.ties, b.zeros(self.ties.shape, self.ties.dtype))
        b.when(kernel.route.at_end(b, kernel.ids, fixed, last=False), clear)
        fill(Block((), list(kernel.ops)))
        b.when(kernel.route.at_end(b, kernel.ids, fixed, last=True), read)
        return self.given_to(kernel.replace(ops=b.ops), self.ties), counts[0]

    def add(self, b: Builder, other: SsaValue, final: SsaValue, ties: SsaValue) -> None:
        def share(other: Any, final: Any, ties: Any) -> Any:
            other = self._rows(other)
            return other * jnp.where(other == self._rows(final), 1 / ties, 0)

        b.store(self.total, b.value(share, other, final, ties), kind="add")

    def moved(self, b: Builder, value: SsaValue, law: Law, spread: Callable[[Any], Any]) -> SsaValue:
        """Return `value` unchanged, but with its derivative with respect to the maximum."""
        (rate,) = map(float, law.rates.values())
        # `lead` is zero, so the first-order term of the exponential gives the exact value and derivative.
        step = lambda x, lead: x + spread(lead * rate) * (x if law.scales else 1)
        return b.value(step, value, b.load(self.total))
