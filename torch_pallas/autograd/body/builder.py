"""Build blocks of the SSA form, from single operations or from traced JAX functions."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_pallas._private import jaxprs
from torch_pallas._private.types import Equation, Jaxpr
from torch_pallas.autograd.body.nodes import (
    Block,
    Kind,
    Op,
    Ref,
    SsaValue,
    Underivable,
    Window,
    constant,
    whole,
    window_shape,
)
from torch_pallas.autograd.common import like

Names = dict[SsaValue, SsaValue]


class Builder:
    """Appends to `ops`. `source` is the user's equation whose source line the next operations get."""

    def __init__(
        self, read: Callable[["Builder", Jaxpr, Sequence[Any]], list[Any]], source: Equation | None = None
    ) -> None:
        self.ops: list[Op] = []
        self.source = source
        self._read = read

    def splice(self, jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
        source = self.source
        results = self._read(self, jaxpr, args)
        self.source = source
        return results

    def call(self, function: Callable[..., Sequence[Any]], *args: SsaValue) -> list[SsaValue]:
        """Append what a JAX function of `args` computes."""
        if self.source is None:
            return self.splice(jaxprs.trace(function, list(map(like, args))), args)
        with jaxprs.as_equation(self.source):
            jaxpr = jaxprs.trace(function, list(map(like, args)))
        return self.splice(jaxpr, args)

    def value(self, function: Callable[..., Any], *args: SsaValue) -> SsaValue:
        return self.call(lambda *arrays: [function(*arrays)], *args)[0]

    def cast(self, value: SsaValue, dtype: Any) -> SsaValue:
        if value.dtype == dtype:
            return value
        if value.literal is not None:
            return constant(value.literal, dtype)
        return self.value(lambda x: lax.convert_element_type(x, dtype), value)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> SsaValue:
        return self.value(lambda: jnp.zeros(shape, dtype)) if shape else constant(0, dtype)

    def affine(self, start: SsaValue, step: int, index: SsaValue) -> SsaValue:
        """Return `start + step * index`, in the dtype of `start`."""
        index = self.cast(index, start.dtype)
        if index.literal is not None and (start.literal is not None or index.literal == 0):
            return (
                start if index.literal == 0 else constant(start.literal + step * index.literal, start.dtype)
            )
        scaled = index if step == 1 else self.value(lambda i: i * step, index)
        return scaled if start.literal == 0 else self.value(lambda s, i: s + i, start, scaled)

    def copy(self, op: Op, names: Names) -> None:
        """Append a copy of `op` with its operands renamed by `names`, and add its new results to `names`."""
        outs = [SsaValue.like(out) for out in op.outs]
        self.ops.append(op.renamed(names).replace(outs=outs))
        names.update(zip(op.outs, outs))

    def alloc(self, shape: tuple[int, ...], dtype: Any, space: Any = None) -> Ref:
        ref = Ref(shape, np.dtype(dtype), space=space)
        self.ops.append(Op("alloc", ref=ref))
        return ref

    def load(
        self, ref: Ref, window: Window | None = None, mask: SsaValue | None = None, shape: Any = None
    ) -> SsaValue:
        """`shape` is that of the result, where `window` holds arrays of indices."""
        window = whole(ref.shape) if window is None else window
        out = SsaValue(window_shape(window) if shape is None else tuple(shape), ref.dtype)
        self.ops.append(Op("load", (), [out], ref=ref, window=window, mask=mask, eqn=self.source))
        return out

    def store(
        self,
        ref: Ref,
        value: SsaValue,
        window: Window | None = None,
        mask: SsaValue | None = None,
        kind: Kind = "store",
    ) -> None:
        window, value = whole(ref.shape) if window is None else window, self.cast(value, ref.dtype)
        self.ops.append(Op(kind, [value], ref=ref, window=window, mask=mask, eqn=self.source))

    def block(self, params: Sequence[SsaValue], fill: Callable[..., Sequence[SsaValue] | None]) -> Block:
        """Return the block of what `fill(*params)` appends to this builder, and of what it returns."""
        outer, source, self.ops = self.ops, self.source, []
        results = fill(*params) or []
        block, self.ops, self.source = Block(params, self.ops, list(results)), outer, source
        return block

    def refilled(self, op: Op, fill: Callable[[Block], Sequence[SsaValue]]) -> Op:
        """Return `op` with each block replaced by what `fill(block)` appends and returns."""
        blocks = [self.block(block.params, lambda *_, block=block: fill(block)) for block in op.blocks]
        return op.replace(blocks=blocks) if blocks else op

    def cond(
        self, index: SsaValue, branches: Sequence[Callable[[], Sequence[SsaValue] | None]]
    ) -> list[SsaValue]:
        blocks = [self.block((), branch) for branch in branches]
        outs = [SsaValue.like(result) for result in blocks[0].results]
        self.ops.append(Op("cond", [self.cast(index, np.int32)], outs, blocks, eqn=self.source))
        return outs

    def when(self, condition: SsaValue | None, then: Callable[[], None]) -> None:
        """With no condition, `then` always runs."""
        if condition is None:
            then()
        else:
            self.cond(condition, [lambda: None, then])

    def loop(
        self, count: SsaValue, carry: Sequence[SsaValue], body: Callable[..., Sequence[SsaValue] | None]
    ) -> list[SsaValue]:
        """Run `body(iteration, *carry)`, which returns the next carry, `count` times."""
        block = self.block([SsaValue((), np.dtype(np.int32)), *map(SsaValue.like, carry)], body)
        outs = [SsaValue.like(value) for value in carry]
        self.ops.append(Op("loop", [count, *carry], outs, [block], eqn=self.source))
        return outs

    def literal(self, value: Any, aval: Any) -> SsaValue:
        """Return the value of a jaxpr's constant. A kernel cannot capture an array, so all elements must be equal."""
        array = np.asarray(value, aval.dtype)
        if not array.shape:
            return constant(array, array.dtype)
        if not array.size or (array != array.flat[0]).any():
            raise Underivable("its derivative holds an array constant")
        return self.value(lambda: jnp.full(array.shape, array.flat[0], array.dtype))
