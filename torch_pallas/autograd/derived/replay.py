"""Recompute a grid step in the backward, and record each loop's iterations so that it can be run in reverse."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_pallas.autograd.body.builder import Names
from torch_pallas.autograd.body.nodes import Op, Ref, SsaValue, constant
from torch_pallas.autograd.derived.block_places import tiled_bytes
from torch_pallas.autograd.derived.tape import Record, Restore, Tape, changing, sites, slot_for

# The most on-chip memory for a loop's recorded iterations. A longer loop is recomputed for each chunk that fits.
STACK_BYTES = 4 * 2**20
_UNBOUNDED_STRETCH = 64  # iterations in a chunk, where the trip count has no known bound

Iteration = Callable[..., Sequence[SsaValue]]
Backwards = Callable[[Sequence[SsaValue], Iteration], list[SsaValue]]


@dataclass
class Replay(Restore):
    """After a run, `backwards[loop](carry, step)` visits that loop's iterations from last to first.

    `step(replay, *carry)` gets a replay that has run the iteration, and returns the next carry.
    """

    limits: Mapping[SsaValue, int] = field(default_factory=dict)  # the most iterations, by the loop's index
    backwards: dict[Op, Backwards] = field(default_factory=dict)

    def again(self) -> "Replay":
        """Return a replay for a branch, which reuses the values that this one has computed."""
        return Replay(self.b, dict(self.names), set(), False, self.tape, self.taped, self.limits)

    def loop(self, op: Op, contents: Names) -> None:
        b, (body,) = self.b, op.blocks
        (index, *carried), (count, *start) = body.params, [self[value] for value in op.ins]
        taped = changing(body.ops)
        kept: dict[Hashable, SsaValue] = {site: site.value for site in sites(body.ops, taped)}
        kept.update((value, value) for value in carried)
        limit = self.limits.get(index)
        room = max(STACK_BYTES // max(sum(map(tiled_bytes, kept.values())), 1), 1)
        stretch = max(min(room, _UNBOUNDED_STRETCH if limit is None else limit), 1)
        fits = limit is not None and limit <= stretch
        slots = {key: slot_for(value, stretch) for key, value in kept.items()}
        b.ops.extend(Op("alloc", ref=ref) for ref in slots.values())

        def tape(iteration: SsaValue) -> Tape:
            return Tape(slots, (iteration if fits else b.value(lax.rem, iteration, constant(stretch)),))

        def record(count: SsaValue, writable: Collection[Ref]) -> tuple[list[SsaValue], Names]:
            own = self.with_own(contents, writable)

            def step(iteration: SsaValue, *carry: SsaValue) -> list[SsaValue]:
                where = tape(iteration)
                for key, value in zip(carried, carry):
                    where.write(b, key, value)
                return Record(b, dict(own.names), own.writable, tape=where).run(body, [iteration, *carry])

            b.source = op.eqn
            return b.loop(count, start, step), own.names

        outs, names = record(count, self.writable)
        self.names.update(zip(op.outs, outs))

        def between(
            stop: SsaValue, length: SsaValue, carry: Sequence[SsaValue], step: Iteration
        ) -> list[SsaValue]:
            def undo(done: SsaValue, *carry: SsaValue) -> Sequence[SsaValue]:
                iteration = b.value(lambda stop, done: stop - 1 - done, stop, done)
                where = tape(iteration)
                replay = Replay(b, dict(names), set(), False, where, taped, self.limits)
                replay.run(body, [iteration, *(where.read(b, value, value) for value in carried)])
                return step(replay, *carry)

            b.source = op.eqn
            return b.loop(length, carry, undo)

        def backwards(carry: Sequence[SsaValue], step: Iteration) -> list[SsaValue]:
            if fits:
                return between(count, count, carry, step)

            def undo(done: SsaValue, *carry: SsaValue) -> list[SsaValue]:
                stop = b.value(lambda count, done: count - done * stretch, count, done)

                def record_again() -> None:
                    record(stop, ())

                b.when(b.value(lambda done: done > 0, done), record_again)
                return between(stop, b.value(jnp.minimum, stop, constant(stretch)), carry, step)

            return b.loop(
                b.value(lambda n: lax.div(n + (stretch - 1), np.int32(stretch)), count), carry, undo
            )

        self.backwards[op] = backwards
