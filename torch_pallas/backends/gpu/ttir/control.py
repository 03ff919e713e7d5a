"""Loops and branches."""

from collections.abc import Callable, Sequence

from torch_pallas.backends.gpu.ttir import arith
from torch_pallas.backends.gpu.ttir.ops import I32, Op, Value, append, region
from torch_pallas.backends.gpu.ttir.tensors import broadcast, constant, number_of

Values = Sequence[Value]


def _shaped(values: Values, types: Values) -> list[Value]:
    return [broadcast(value, like.shape) for value, like in zip(values, types, strict=True)]


def loop(
    start: Value | int,
    stop: Value | int,
    carried: Values,
    body: Callable[[Value, Values], Values],
    *,
    step: int = 1,
    disjoint: bool = False,
) -> list[Value]:
    """Run `body(counter, carried)`. `disjoint` promises that no turn touches memory that another writes."""
    first, last = (bound if isinstance(bound, Value) else constant(bound, I32) for bound in (start, stop))
    (low, first_high), (last_low, high) = arith.span_of(first), arith.span_of(last)
    if high <= low:
        return list(carried)
    if low == first_high and last_low == high <= low + step:
        return _shaped(body(first, carried), carried)
    bounds = [first, last, constant(step, first.dtype)]
    highest = high - 1 - ((high - 1 - low) % step if low == first_high else 0)
    with region([Value((), first.dtype, (low, highest)), *(value.like() for value in carried)]) as block:
        block.yields = _shaped(body(block.args[0], block.args[1:]), carried)
    results = [value.like() for value in carried]
    return append(Op("scf.for", [*bounds, *carried], results, {"disjoint": disjoint}, [block]))


def branch(condition: Value, if_true: Callable[[], Values], if_false: Callable[[], Values]) -> list[Value]:
    """Both functions must give values of the same shapes and types."""
    if (known := number_of(condition)) is not None:
        return list(if_true() if known else if_false())
    blocks = []
    for arm in (if_true, if_false):
        with region([]) as block:
            block.yields = list(arm())
        blocks.append(block)
    return append(Op("scf.if", [condition], [value.like() for value in blocks[0].yields], {}, blocks))


def loop_while(carried: Values, body: Callable[[Values], Values]) -> list[Value]:
    """The last of `carried`, and of what `body` gives, says whether to go on. `body` gets the others.

    Triton drops the results that only a condition uses, and then looks tensors up by their old positions.
    """
    with region([value.like() for value in carried]) as before:
        before.yields = [before.args[-1], *before.args]
    with region([value.like() for value in carried]) as after:
        after.yields = _shaped(body(after.args[:-1]), carried)
    results = [value.like() for value in carried]
    return append(Op("scf.while", list(carried), results, {}, [before, after]))[:-1]
